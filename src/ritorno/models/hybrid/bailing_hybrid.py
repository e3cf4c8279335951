"""Ling 3: Kimi Linear with gates of full rank, gated latent attention, and clamped experts."""

from dataclasses import replace
from functools import partial
from typing import Annotated

from msgspec import Meta

from ritorno.checkpoint.gguf.architecture import Architecture
from ritorno.checkpoint.gguf.header import Header, Settings
from ritorno.checkpoint.model_config import Count, ModelConfig, Positive, Size
from ritorno.checkpoint.weights import Weights
from ritorno.layers.configs import (
    ExpertCount,
    Layers,
    respelled,
    with_defaults,
)
from ritorno.layers.latent_attention import LatentSpec
from ritorno.layers.linear import Layer, linear
from ritorno.layers.mlp import gated_mlp
from ritorno.models.dense.llama import (
    FeedForward,
    Llama,
)
from ritorno.models.family import Family
from ritorno.models.hybrid.kimi_linear import (
    DELTA_NAMES,
    FORGET_GATES,
    KINDS,
    DeltaLatentConfig,
    delta_latent_settings,
)
from ritorno.models.moe.clamped import GGUF_LIMITS, ClampedConfig
from ritorno.models.moe.deepseek_v3 import (
    mtp_head,
)


class BailingConfig(DeltaLatentConfig, ClampedConfig):
    max_position_embeddings: Size = 262_144
    rope_theta: Positive = 6e6
    intermediate_size: Size = 6144
    moe_intermediate_size: Size = 768
    n_routed_experts: ExpertCount = 512
    first_k_dense_replace: Count = 2
    kda_safe_gate: bool = True
    kda_lower_bound: Annotated[float, Meta(lt=0)] = -5

    @classmethod
    def respell(cls, given: ModelConfig) -> ModelConfig:
        given = respelled(
            given,
            linear_conv_kernel_dim="short_conv_kernel_size",
            swiglu_limits="expert_swiglu_limit_list",
            swiglu_limits_shared="share_expert_swiglu_limit_list",
        )
        period, layers = given.size("layer_group_size", 6), given.get("num_hidden_layers", Layers)
        given = with_defaults(
            given,
            layer_types=[KINDS[(layer + 1) % period == 0] for layer in range(layers)],
            linear_num_heads=given.unchecked("num_attention_heads"),
            linear_head_dim=given.unchecked("head_dim"),
        )
        given = super().respell(given)
        # It is saved as the share of head_dim that qk_rope_head_dim already is.
        return given.replace(rope=given.section("rope").replace(partial_rotary_factor=None))

    @property
    def decay_floor(self) -> float:
        return self.kda_lower_bound * self.kda_safe_gate

    def gate(self, weights: Weights, name: str) -> Layer:
        width = self.linear_num_heads * self.linear_head_dim
        return linear(weights, {f"{name}_proj": width}, self.hidden_size)

    def latent(self, layer: int) -> LatentSpec:
        return replace(super().latent(layer), has_head_gates=True)

    def feed_forward(self, weights: Weights, name: str, layer: int) -> FeedForward:
        if self.is_dense(layer):  # The limits are only for experts.
            return gated_mlp(
                weights, name, self.hidden_size, self.intermediate_size, self.activation
            )
        return super().feed_forward(weights, name, layer)


_RENAMES = [
    *FORGET_GATES,
    ("embed_tokens", "word_embeddings"),
    (".self_attn.", ".attention."),
    (".o_proj.", ".dense."),
    ("e_score_correction_bias", "expert_bias"),
]
FAMILY = Family(
    BailingConfig, Llama, partial(mtp_head, final_norm="final_layernorm"), renames=_RENAMES
)


def _gguf_settings(header: Header) -> Settings:
    return delta_latent_settings(header) | header.take(
        kda_lower_bound="kda.gate_lower_bound", kda_safe_gate="kda.safe_gate", **GGUF_LIMITS
    )


_GGUF_NAMES = {r"self_attn\.f_proj": "ssm_f_a", r"self_attn\.g_proj": "ssm_g_a attn_gate"}
GGUF = Architecture("bailing_hybrid", _gguf_settings, names=DELTA_NAMES | _GGUF_NAMES)
