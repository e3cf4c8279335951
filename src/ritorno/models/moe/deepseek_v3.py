"""DeepSeek-V3 and its kin, such as Kimi K2 and GLM-4.7-Flash: latent attention, grouped experts.

An MTP head is saved as one more layer, after the last.
"""

import math
from functools import partial
from typing import Literal

from ritorno.checkpoint.gguf.architecture import Architecture
from ritorno.checkpoint.gguf.header import Header, Settings
from ritorno.checkpoint.model_config import Count, ModelConfig, Positive, Size
from ritorno.checkpoint.weights import Weights
from ritorno.ir.buffers import Buffer
from ritorno.ir.launch import Activation
from ritorno.ir.ops import Ops
from ritorno.ir.ops.clamped_glu import Clamping
from ritorno.ir.ops.rope import MAX_HEAD_SIZE
from ritorno.layers.blueprint import Blueprint
from ritorno.layers.configs import ExpertCount, respelled, with_defaults
from ritorno.layers.draft_heads import MtpHead, MtpNames
from ritorno.layers.experts import ExpertMlps, ExpertsSpec, GroupedRouterConfig
from ritorno.layers.latent_attention import LatentAttention, LatentSpec
from ritorno.layers.mlp import gated_mlp
from ritorno.models.dense.llama import FeedForward, Llama, LlamaCloneConfig, Mixer
from ritorno.models.family import Family


class DeepseekMoeConfig(LlamaCloneConfig, GroupedRouterConfig):
    """The experts and the MTP head, which GLM-4.5 has too."""

    moe_intermediate_size: Size
    n_shared_experts: Count = 1
    first_k_dense_replace: Count = 1
    moe_layer_freq: Literal[1] = 1
    mlp_layer_types: tuple[str, ...] | None = None
    attention_bias: bool = False
    num_nextn_predict_layers: Count = 1

    @classmethod
    def respell(cls, given: ModelConfig) -> ModelConfig:
        given = respelled(given, num_nextn_predict_layers="num_mtp_layers")
        return super().respell(mlp_kinds(given))

    def skipped_keys(self, layer: int) -> int:
        """The MTP head starts at position 1."""
        return int(layer == self.num_hidden_layers)

    @property
    def shared_size(self) -> int:
        return self.moe_intermediate_size * self.n_shared_experts

    def glu_of(self, layer: int, is_routed: bool) -> Activation | Clamping:
        return self.activation

    def mlp(self, weights: Weights, name: str, inner: int, layer: int) -> FeedForward:
        return gated_mlp(weights, name, self.hidden_size, inner, self.glu_of(layer, False))

    def is_dense(self, layer: int) -> bool:
        if self.mlp_layer_types is None:
            return layer < self.first_k_dense_replace
        kinds = [*self.layer_kinds("mlp_layer_types", ("dense", "sparse")), "sparse"]
        return kinds[layer] == "dense"

    def feed_forward(self, weights: Weights, name: str, layer: int) -> FeedForward:
        if self.is_dense(layer):
            return self.mlp(weights, name, self.intermediate_size, layer)
        router = self.router(weights, f"{name}.gate", self.hidden_size)
        experts = SharedAndRouted(self, weights, name, layer)
        return lambda ops, source: experts(ops, source, router(ops, source))


class SharedAndRouted:
    def __init__(self, config: DeepseekMoeConfig, weights: Weights, name: str, layer: int) -> None:
        sizes = config.hidden_size, config.moe_intermediate_size
        spec = ExpertsSpec(config.n_routed_experts, *sizes, config.glu_of(layer, True))
        self._mlps = ExpertMlps(weights, f"{name}.experts", spec)
        self._scale, self._shared = config.routed_scaling_factor, None
        if inner := config.shared_size:
            self._shared = config.mlp(weights, f"{name}.shared_experts", inner, layer)

    def __call__(self, ops: Ops, source: Buffer, routing: Buffer) -> Buffer:
        routed = ops.scale(self._mlps(ops, source, routing), self._scale)
        return ops.add(routed, self._shared(ops, source)) if self._shared else routed


def mlp_kinds(given: ModelConfig) -> ModelConfig:
    """Some list for each layer whether it has experts, under the key of DeepSeek's interval."""
    if not isinstance(given.unchecked("moe_layer_freq"), list):
        return given
    kinds = ["sparse" if one else "dense" for one in given.get("moe_layer_freq", list[int])]
    return with_defaults(given, mlp_layer_types=kinds).replace(moe_layer_freq=None)


class DeepseekConfig(DeepseekMoeConfig):
    max_position_embeddings: Size = 4096
    intermediate_size: Size = 18_432
    moe_intermediate_size: Size = 2048
    n_routed_experts: ExpertCount = 256
    num_experts_per_tok: Size = 8
    n_group: Size = 8
    topk_group: Size = 4
    routed_scaling_factor: Positive = 2.5
    first_k_dense_replace: Count = 3
    q_lora_rank: Size | None = 1536
    kv_lora_rank: Size = 512
    qk_nope_head_dim: Size = 128
    qk_rope_head_dim: Size = 64
    v_head_dim: Size = 128
    rope_interleave: bool = True

    @property
    def heads(self) -> tuple[int, int, int]:
        """As the rotation sees them."""
        return self.num_attention_heads, 1, self.qk_rope_head_dim

    def check(self) -> None:
        self.require(self.qk_rope_head_dim % 2 == 0, "qk_rope_head_dim", "it must be even")
        most = MAX_HEAD_SIZE - self.qk_rope_head_dim
        self.require(self.kv_lora_rank <= most, "kv_lora_rank", f"the limit is {most}")

    def mixer(self, blueprint: Blueprint, name: str, layer: int) -> Mixer:
        return LatentAttention(blueprint, name, self.latent(layer))

    def latent(self, layer: int) -> LatentSpec:
        rope, scale = self.rope, (self.qk_nope_head_dim + self.qk_rope_head_dim) ** -0.5
        if rope.rope_type != "default":  # YaRN's growth is for the dimensions that do not turn too.
            scale *= (1 + 0.1 * rope.mscale_all_dim * math.log(max(rope.factor or 1, 1))) ** 2
        return LatentSpec(
            hidden=self.hidden_size,
            heads=self.num_attention_heads,
            query_rank=self.q_lora_rank,
            latent_size=self.kv_lora_rank,
            still_size=self.qk_nope_head_dim,
            turned_size=self.qk_rope_head_dim,
            value_size=self.v_head_dim,
            scale=scale,
            bias=self.attention_bias,
            interleaved=self.rope_interleave,
            skipped_keys=self.skipped_keys(layer),
        )


class GlmLiteConfig(DeepseekConfig):
    max_position_embeddings: Size = 202_752
    rms_norm_eps: Positive = 1e-5
    intermediate_size: Size = 10_240
    moe_intermediate_size: Size = 1536
    n_routed_experts: ExpertCount = 64
    num_experts_per_tok: Size = 4
    n_group: Size = 1
    topk_group: Size = 1
    routed_scaling_factor: Positive = 1.8
    first_k_dense_replace: Count = 1
    q_lora_rank: Size | None = 768
    qk_nope_head_dim: Size = 192
    v_head_dim: Size = 256


def mtp_head(
    config: DeepseekMoeConfig, blueprint: Blueprint, final_norm: str = "shared_head.norm"
) -> MtpHead:
    """The checkpoint's copies of the embeddings and the LM head are not loaded."""
    has_head, number = config.num_nextn_predict_layers, config.num_hidden_layers
    config.require(has_head, "num_nextn_predict_layers", "the method mtp needs an MTP head")
    name = f"model.layers.{number}"
    names = MtpNames(*(f"{name}.{part}" for part in ("enorm", "hnorm", "eh_proj", final_norm)))
    layer, norm = config.layer(blueprint, name, number), partial(config.norm, blueprint.weights)
    return MtpHead(config, blueprint, names, norm, [layer], config.rotary(blueprint))


FAMILY = Family(DeepseekConfig, Llama, mtp_head)
GLM_LITE = Family(GlmLiteConfig, Llama, mtp_head)


def gguf_settings(header: Header) -> Settings:
    def size(key: str) -> int:  # Older files have no latent cache, and so no other sizes.
        return header.size(f"attention.{key}_mla", header.size(f"attention.{key}"))

    turned = header.size("rope.dimension_count")
    growth = 10 * header.get("rope.scaling.yarn_log_multiplier", float, 0)
    return header.grouped_experts() | {
        "q_lora_rank": header.get("attention.q_lora_rank", Count, 0) or None,
        "kv_lora_rank": header.size("attention.kv_lora_rank"),
        "qk_rope_head_dim": turned,
        "qk_nope_head_dim": size("key_length") - turned,
        "v_head_dim": size("value_length"),
        "rope_parameters": header.rope(mscale=growth, mscale_all_dim=growth),
    }


GGUF = Architecture("deepseek_v3", gguf_settings)
