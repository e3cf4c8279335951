"""Mixtral: Mistral with experts."""

from ritorno.checkpoint.model_config import Positive, Size
from ritorno.checkpoint.weights import Weights
from ritorno.ir.ops.route import RouterSpec
from ritorno.layers.configs import ExpertCount
from ritorno.layers.experts import Experts, ExpertsSpec
from ritorno.layers.mlp import NUMBERED_MLPS
from ritorno.models.dense.llama import (
    FeedForward,
    Llama,
)
from ritorno.models.dense.mistral import MistralConfig
from ritorno.models.family import Family


class MixtralConfig(MistralConfig):
    num_key_value_heads: Size | None = 8
    max_position_embeddings: Size = 131_072
    rms_norm_eps: Positive = 1e-5
    rope_theta: Positive = 1e6
    sliding_window: Size | None = None
    num_local_experts: ExpertCount = 8
    num_experts_per_tok: Size = 2

    def feed_forward(self, weights: Weights, name: str, layer: int) -> FeedForward:
        count = self.num_local_experts
        self.require(count, "num_local_experts", "every layer has experts")
        self.require_top_k("num_experts_per_tok", count)
        spec = ExpertsSpec(count, self.hidden_size, self.intermediate_size, self.activation)
        return Experts(weights, name, spec, RouterSpec(self.num_experts_per_tok))


FAMILY = Family(MixtralConfig, Llama, renames=[(".mlp.", ".block_sparse_moe."), *NUMBERED_MLPS])
