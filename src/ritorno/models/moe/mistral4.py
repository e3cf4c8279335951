"""Mistral Small 4: DeepSeek-V3 with a softmax router, and queries that grow with their position."""

from dataclasses import replace
from typing import Literal

from ritorno.checkpoint.gguf.architecture import Architecture
from ritorno.checkpoint.gguf.header import Header, Settings
from ritorno.checkpoint.model_config import Count, ModelConfig, Positive, Size
from ritorno.checkpoint.tensors import Tensor
from ritorno.checkpoint.weights import Weights
from ritorno.ir.ops.route import RouterSpec
from ritorno.layers.attention import (
    QueryGrowth,
)
from ritorno.layers.configs import ExpertCount, with_default_rope
from ritorno.layers.experts import Router
from ritorno.layers.latent_attention import LatentSpec
from ritorno.layers.linear import exact_linear
from ritorno.models.dense.llama import Llama
from ritorno.models.family import Family
from ritorno.models.moe.deepseek_v3 import DeepseekConfig, gguf_settings

_USUAL_ROPE = {
    "rope_type": "yarn",
    "factor": 128,
    "original_max_position_embeddings": 8192,
    "mscale": 1,
    "mscale_all_dim": 1,
    "llama_4_scaling_beta": 0.1,
}


class Mistral4Config(DeepseekConfig):
    max_position_embeddings: Size = 1_048_576
    intermediate_size: Size = 12_288
    n_routed_experts: ExpertCount = 128
    num_experts_per_tok: Size = 4
    n_group: Literal[1] = 1
    topk_group: Literal[1] = 1
    routed_scaling_factor: Positive = 1
    first_k_dense_replace: Count = 0
    q_lora_rank: Size | None = 1024
    kv_lora_rank: Size = 256
    qk_nope_head_dim: Size = 64

    @classmethod
    def respell(cls, given: ModelConfig) -> ModelConfig:
        given = super().respell(with_default_rope(given, **_USUAL_ROPE))
        # It is saved as the share of a whole head that qk_rope_head_dim already is.
        return given.replace(rope=given.section("rope").replace(partial_rotary_factor=None))

    def latent(self, layer: int) -> LatentSpec:
        return replace(super().latent(layer), growth=QueryGrowth.of(self.rope))

    def router(self, weights: Weights, name: str, hidden: int) -> Router:
        self.require_top_k("num_experts_per_tok", self.n_routed_experts)
        logits = exact_linear(weights, Tensor(f"{name}.weight", (self.n_routed_experts, hidden)))
        return Router(logits, RouterSpec(self.num_experts_per_tok, self.norm_topk_prob))


FAMILY = Family(Mistral4Config, Llama)


def _gguf_settings(header: Header) -> Settings:
    settings: Settings = gguf_settings(header) | {"scoring_func": None}
    growth = header.take(llama_4_scaling_beta="attention.temperature_scale")
    usual = {"llama_4_scaling_beta": _USUAL_ROPE["llama_4_scaling_beta"]}
    return settings | {"rope_parameters": settings["rope_parameters"] | usual | growth}


GGUF = Architecture("mistral4", _gguf_settings)
