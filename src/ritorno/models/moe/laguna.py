"""Laguna: attention under a softplus gate, with more heads in its sliding layers."""

from dataclasses import replace
from typing import Annotated, Literal

from msgspec import Meta

from ritorno.checkpoint.gguf.architecture import Architecture
from ritorno.checkpoint.gguf.header import Header, Settings, share
from ritorno.checkpoint.model_config import ModelConfig, Size
from ritorno.checkpoint.weights import Weights
from ritorno.ir.launch import Activation
from ritorno.layers.attention import (
    AttentionSpec,
    GatedAttention,
)
from ritorno.layers.blueprint import Blueprint
from ritorno.layers.configs import (
    ExpertCount,
    respelled,
)
from ritorno.layers.experts import Router
from ritorno.models.dense.llama import (
    Llama,
    Mixer,
)
from ritorno.models.dense.sliding import KINDS, SlidingConfig, with_ropes
from ritorno.models.family import Family
from ritorno.models.moe.deepseek_v3 import DeepseekMoeConfig


class LagunaConfig(SlidingConfig, DeepseekMoeConfig):
    num_key_value_heads: Size = 8
    head_dim: Size = 128
    max_position_embeddings: Size = 131_072
    sliding_window: Size | None = 512
    num_attention_heads_per_layer: tuple[Size, ...] = ()
    gating: Literal[True, False, "per-head", "per-element"] = True
    intermediate_size: Size = 8192
    moe_intermediate_size: Size = 512
    shared_expert_intermediate_size: Size = 512
    n_routed_experts: ExpertCount = 256
    num_experts_per_tok: Size = 8
    moe_apply_router_weight_on_input: Literal[False] = False
    moe_router_logit_softcapping: Annotated[float, Meta(ge=0)] = 0

    @classmethod
    def respell(cls, given: ModelConfig) -> ModelConfig:
        keys = {
            "n_routed_experts": "num_experts",
            "routed_scaling_factor": "moe_routed_scaling_factor",
        }
        full = {"rope_theta": 5e5, "partial_rotary_factor": 0.5}
        return super().respell(with_ropes(respelled(given, **keys), full, {"rope_theta": 1e4}))

    @property
    def usual_share(self) -> float:
        return 1

    @property
    def shared_size(self) -> int:
        return self.shared_expert_intermediate_size

    def router(self, weights: Weights, name: str, hidden: int) -> Router:
        return replace(super().router(weights, name, hidden), cap=self.moe_router_logit_softcapping)

    def mixer(self, blueprint: Blueprint, name: str, layer: int) -> Mixer:
        heads, kv_heads, size = self.heads
        if each := self.num_attention_heads_per_layer:
            is_sound = layer < len(each) and each[layer] % kv_heads == 0
            rule = f"each layer needs a multiple of {kv_heads}"
            self.require(is_sound, "num_attention_heads_per_layer", rule)
            heads = each[layer]
        bias, epsilon = self.attention_bias, self.rms_norm_eps
        spec = AttentionSpec(heads, kv_heads, size, bias, bias, self.window(layer), epsilon)
        gates = heads if self.gating in (True, "per-head") else spec.outputs
        return GatedAttention(
            blueprint, name, self.hidden_size, spec, gates, "g_proj", Activation.SOFTPLUS
        )


_RENAMES = [(".gate.e_score", ".experts.e_score"), (".shared_experts.", ".shared_expert.")]
FAMILY = Family(LagunaConfig, Llama, renames=_RENAMES)


def _gguf_settings(header: Header) -> Settings:
    heads, size = header.each_layer("attention.head_count"), header.size("attention.key_length")
    ropes = header.ropes_by_kind(shares_base=True)
    for kind, key in zip(KINDS, ("rope.dimension_count", "rope.dimension_count_swa"), strict=True):
        turned = header.size(key, header.size("rope.dimension_count"))
        ropes[kind]["partial_rotary_factor"] = share(turned, size)
    is_per_head = header.file.tensor("blk.0.attn_gate.weight").rows == heads[0]
    return header.grouped_experts() | {
        "num_attention_heads": heads[0],
        "num_attention_heads_per_layer": heads,
        "gating": "per-head" if is_per_head else "per-element",
        "shared_expert_intermediate_size": header.size("expert_shared_feed_forward_length"),
        "rope_parameters": ropes,
        "layer_types": header.kinds_by_period(0),
        "mlp_layer_types": header.mlp_kinds(),
    }


GGUF = Architecture("laguna", _gguf_settings, names={r"self_attn\.g_proj": "attn_gate"})
