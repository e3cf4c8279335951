"""DeepSeek-V3 and its kin, GLM-4.7-Flash among them: latent attention, and experts in groups.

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
from ritorno.ir.ops import Ops
from ritorno.ir.ops.rope import MAX_HEAD_SIZE
from ritorno.layers.blueprint import Blueprint
from ritorno.layers.configs import ExpertCount, respelled
from ritorno.layers.draft_heads import MtpHead, MtpNames
from ritorno.layers.experts import ExpertMlps, ExpertsSpec, GroupedRouterConfig
from ritorno.layers.latent_attention import LatentAttention, LatentSpec
from ritorno.layers.mlp import gated_mlp
from ritorno.layers.norms import RmsNorm
from ritorno.models.dense.llama import FeedForward, Llama, LlamaCloneConfig, LlamaLayer, Mixer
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
        return super().respell(respelled(given, num_nextn_predict_layers="num_mtp_layers"))

    def skipped_keys(self, layer: int) -> int:
        """The MTP head starts at position 1."""
        return int(layer == self.num_hidden_layers)

    def feed_forward(self, weights: Weights, name: str, layer: int) -> FeedForward:
        is_dense = layer < self.first_k_dense_replace
        if self.mlp_layer_types is not None:
            kinds = [*self.layer_kinds("mlp_layer_types", ("dense", "sparse")), "sparse"]
            is_dense = kinds[layer] == "dense"
        if is_dense:
            return super().feed_forward(weights, name, layer)
        return _Experts(self, weights, name)


class _Experts:
    def __init__(self, config: DeepseekMoeConfig, weights: Weights, name: str) -> None:
        hidden, inner, activation = (
            config.hidden_size,
            config.moe_intermediate_size,
            config.activation,
        )
        self._router = config.router(weights, f"{name}.gate", hidden)
        spec = ExpertsSpec(config.n_routed_experts, hidden, inner, activation)
        self._mlps = ExpertMlps(weights, f"{name}.experts", spec)
        self._scale, self._shared = config.routed_scaling_factor, None
        if shared := inner * config.n_shared_experts:
            self._shared = gated_mlp(weights, f"{name}.shared_experts", hidden, shared, activation)

    def __call__(self, ops: Ops, source: Buffer) -> Buffer:
        routed = ops.scale(self._mlps(ops, source, self._router(ops, source)), self._scale)
        return ops.add(routed, self._shared(ops, source)) if self._shared else routed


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
        rope, scale = self.rope, (self.qk_nope_head_dim + self.qk_rope_head_dim) ** -0.5
        if rope.rope_type != "default":  # YaRN's growth is for the dimensions that do not turn too.
            scale *= (1 + 0.1 * rope.mscale_all_dim * math.log(max(rope.factor or 1, 1))) ** 2
        spec = LatentSpec(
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
        return LatentAttention(blueprint, name, spec)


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


def mtp_head(config: DeepseekMoeConfig, blueprint: Blueprint) -> MtpHead:
    """The checkpoint's copies of the embeddings and the LM head are not loaded."""
    has_head, number = config.num_nextn_predict_layers, config.num_hidden_layers
    config.require(has_head, "num_nextn_predict_layers", "the method mtp needs an MTP head")
    name, parts = f"model.layers.{number}", ("enorm", "hnorm", "eh_proj", "shared_head.norm")
    names = MtpNames(*(f"{name}.{part}" for part in parts))
    norm = partial(RmsNorm, blueprint.weights, size=config.hidden_size, epsilon=config.rms_norm_eps)
    layer = LlamaLayer(config, blueprint, name, number)
    return MtpHead(config, blueprint, names, norm, [layer], config.rotary(blueprint))


FAMILY = Family(DeepseekConfig, Llama, mtp_head)
GLM_LITE = Family(GlmLiteConfig, Llama, mtp_head)


def _gguf_settings(header: Header) -> Settings:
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


GGUF = Architecture("deepseek_v3", _gguf_settings)
