"""Qwen1.5 and Qwen2 with experts. Later generations have the same shared expert."""

from dataclasses import replace
from typing import Protocol

from ritorno.checkpoint.gguf.architecture import Architecture
from ritorno.checkpoint.gguf.header import Header, Settings
from ritorno.checkpoint.model_config import Size
from ritorno.checkpoint.tensors import Tensor
from ritorno.checkpoint.weights import Weights
from ritorno.ir.buffers import Buffer
from ritorno.ir.launch import Activation
from ritorno.ir.ops import Ops
from ritorno.ir.ops.route import RouterSpec
from ritorno.layers.attention import (
    AttentionSpec,
)
from ritorno.layers.configs import ExpertCount
from ritorno.layers.experts import Experts, ExpertsSpec
from ritorno.layers.linear import exact_linear
from ritorno.layers.mlp import gated_mlp
from ritorno.models.dense.llama import (
    FeedForward,
    Llama,
)
from ritorno.models.family import Family
from ritorno.models.qwen.qwen2 import Qwen2Config


class SparseSizes(Protocol):
    @property
    def hidden_size(self) -> int: ...
    @property
    def activation(self) -> Activation: ...
    @property
    def num_experts(self) -> int: ...
    @property
    def num_experts_per_tok(self) -> int: ...
    @property
    def moe_intermediate_size(self) -> int: ...
    @property
    def shared_expert_intermediate_size(self) -> int: ...


class SparseMlp:
    """Routed experts, and a shared one that a gate of its own weighs."""

    def __init__(self, config: SparseSizes, weights: Weights, name: str, renormalize: bool) -> None:
        hidden, activation = config.hidden_size, config.activation
        spec = ExpertsSpec(config.num_experts, hidden, config.moe_intermediate_size, activation)
        routing = RouterSpec(config.num_experts_per_tok, renormalize)
        self._experts = Experts(weights, name, spec, routing)
        inner = config.shared_expert_intermediate_size
        self._shared = gated_mlp(weights, f"{name}.shared_expert", hidden, inner, activation)
        self._gate = exact_linear(weights, Tensor(f"{name}.shared_expert_gate.weight", (1, hidden)))

    def __call__(self, ops: Ops, source: Buffer) -> Buffer:
        weight = ops.activate(self._gate(ops, source), Activation.SIGMOID)
        shared = ops.multiply(self._shared(ops, source), weight)
        return ops.add(shared, self._experts(ops, source))


class Qwen2MoeConfig(Qwen2Config):
    max_position_embeddings: Size = 32_768
    intermediate_size: Size = 5632
    moe_intermediate_size: Size = 1408
    shared_expert_intermediate_size: Size = 5632
    num_experts: ExpertCount = 60
    num_experts_per_tok: Size = 4
    norm_topk_prob: bool = False
    decoder_sparse_step: Size = 1
    mlp_only_layers: tuple[int, ...] = ()
    qkv_bias: bool = True

    def window(self, layer: int) -> int | None:
        if self.layer_types is not None:
            return super().window(layer)
        slides = self.use_sliding_window and layer % 2 == 0 and layer < self.max_window_layers
        return self.sliding_window if slides else None

    def attention(self, layer: int) -> AttentionSpec:
        return replace(super().attention(layer), qkv_bias=self.qkv_bias)

    def feed_forward(self, weights: Weights, name: str, layer: int) -> FeedForward:
        is_dense = layer in self.mlp_only_layers or (layer + 1) % self.decoder_sparse_step
        if is_dense or not self.num_experts:
            return super().feed_forward(weights, name, layer)
        self.require_top_k("num_experts_per_tok", self.num_experts)
        return SparseMlp(self, weights, name, self.norm_topk_prob)


FAMILY = Family(Qwen2MoeConfig, Llama)


def _gguf_settings(header: Header) -> Settings:
    shared = header.size("expert_shared_feed_forward_length", header.size("feed_forward_length"))
    return {
        "num_experts": header.size("expert_count"),
        "moe_intermediate_size": header.file.tensor("blk.0.ffn_down_exps.weight").columns,
        "shared_expert_intermediate_size": shared,
    }


GGUF = Architecture("qwen2_moe", _gguf_settings)
