"""Hy3: DeepSeek's experts and MTP head, with Qwen3's attention."""

from functools import partial
from typing import Literal

from ritorno.checkpoint.gguf.architecture import Architecture
from ritorno.checkpoint.gguf.header import Header, Settings
from ritorno.checkpoint.model_config import ModelConfig, Positive, Size
from ritorno.layers.attention import (
    AttentionSpec,
)
from ritorno.layers.configs import ExpertCount, respelled
from ritorno.models.dense.llama import Llama
from ritorno.models.family import Family
from ritorno.models.moe.deepseek_v3 import DeepseekMoeConfig, mtp_head


class HyV3Config(DeepseekMoeConfig):
    num_key_value_heads: Size = 8
    head_dim: Size = 128
    max_position_embeddings: Size = 131_072
    rms_norm_eps: Positive = 1e-5
    rope_theta: Positive = 11_158_840
    intermediate_size: Size = 13_312
    moe_intermediate_size: Size = 1536
    n_routed_experts: ExpertCount = 192
    num_experts_per_tok: Size = 8
    routed_scaling_factor: Positive = 2.826
    mlp_bias: Literal[False] = False
    qk_norm: Literal[True] = True
    route_norm: Literal[True] = True
    moe_router_use_sigmoid: Literal[True] = True

    @classmethod
    def respell(cls, given: ModelConfig) -> ModelConfig:
        keys = {"n_routed_experts": "num_experts", "n_shared_experts": "num_shared_experts"}
        return super().respell(
            respelled(given, **keys, routed_scaling_factor="router_scaling_factor")
        )

    def attention(self, layer: int) -> AttentionSpec:
        return AttentionSpec(
            *self.heads,
            qkv_bias=self.attention_bias,
            output_bias=self.attention_bias,
            head_norm_epsilon=self.rms_norm_eps,
            skipped_keys=self.skipped_keys(layer),
        )


_RENAMES = [
    ("mlp.gate.weight", "mlp.router.gate.weight"),
    ("gate.e_score_correction_bias", "expert_bias"),
    ("gate.e_score_correction_bias", "e_score_correction_bias"),
    (".shared_experts.", ".shared_mlp."),
]
FAMILY = Family(
    HyV3Config, Llama, partial(mtp_head, final_norm="final_layernorm"), renames=_RENAMES
)


def _gguf_settings(header: Header) -> Settings:
    shared = header.size("expert_shared_feed_forward_length")
    return header.grouped_experts() | {
        "mlp_layer_types": header.mlp_kinds(),
        "n_shared_experts": shared // header.size("expert_feed_forward_length"),
    }


GGUF = Architecture("hy_v3", _gguf_settings, names={".*_bias": "exp_probs_b.bias exp_probs_b"})
