"""MiniMax-M2: a sigmoid router, and norms of the queries and the keys that span all heads."""

from typing import Literal

from ritorno.checkpoint.gguf.architecture import Architecture
from ritorno.checkpoint.gguf.header import Header, Settings
from ritorno.checkpoint.model_config import Positive, Size
from ritorno.checkpoint.tensors import Tensor
from ritorno.checkpoint.weights import Weights
from ritorno.ir.buffers import DType
from ritorno.ir.ops.route import RouterSpec
from ritorno.layers.attention import AttentionSpec
from ritorno.layers.blueprint import Blueprint
from ritorno.layers.configs import ExpertCount
from ritorno.layers.experts import Experts, ExpertsSpec
from ritorno.layers.mlp import NUMBERED_MLPS
from ritorno.layers.rope import Rope
from ritorno.models.dense.llama import FeedForward, Llama, LlamaCloneConfig
from ritorno.models.family import Family


class MiniMaxConfig(LlamaCloneConfig):
    num_key_value_heads: Size = 8
    head_dim: Size = 128
    max_position_embeddings: Size = 196_608
    rope_theta: Positive = 5_000_000
    rotary_dim: Size | None = None
    num_local_experts: ExpertCount = 256
    num_experts_per_tok: Size = 8
    scoring_func: Literal["sigmoid"] = "sigmoid"
    qk_norm_type: Literal["per_layer"] = "per_layer"
    shared_intermediate_size: Literal[0] = 0

    def check(self) -> None:
        super().check()
        self.require(self.num_local_experts, "num_local_experts", "every layer has experts")
        self.require_top_k("num_experts_per_tok", self.num_local_experts)
        size = self.head_dim
        self.require((self.rotary_dim or size) <= size, "rotary_dim", f"a head has {size}")

    def rotary(self, blueprint: Blueprint) -> Rope:
        share = (self.rotary_dim or self.head_dim) / self.head_dim
        return Rope(blueprint, self, partial_factor=share)

    def attention(self, layer: int) -> AttentionSpec:
        return AttentionSpec(*self.heads, head_norm_epsilon=self.rms_norm_eps, norms="across heads")

    def feed_forward(self, weights: Weights, name: str, layer: int) -> FeedForward:
        count = self.num_local_experts
        spec = ExpertsSpec(count, self.hidden_size, self.intermediate_size, self.activation)
        routing = RouterSpec(self.num_experts_per_tok, is_sigmoid=True)
        bias = weights.vector(Tensor(f"{name}.e_score_correction_bias", (count,)))
        return Experts(weights, name, spec, routing, bias, DType.FLOAT32)


FAMILY = Family(MiniMaxConfig, Llama, renames=[(".mlp.", ".block_sparse_moe."), *NUMBERED_MLPS])


def _gguf_settings(header: Header) -> Settings:
    return header.take(num_local_experts="expert_count", rotary_dim="rope.dimension_count")


GGUF = Architecture("minimax_m2", _gguf_settings)
