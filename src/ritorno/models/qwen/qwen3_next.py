"""Qwen3-Next: Qwen3.5 with experts, whose delta layers save their input weights by key head."""

from dataclasses import replace

from ritorno.checkpoint.model_config import Size
from ritorno.checkpoint.tensors import Tensor
from ritorno.checkpoint.weights import Weights
from ritorno.ir.buffers import DeltaShape
from ritorno.layers.configs import ExpertCount, Layers
from ritorno.models.dense.llama import FeedForward
from ritorno.models.family import Family
from ritorno.models.qwen import qwen3_5
from ritorno.models.qwen.qwen2_moe import SparseMlp
from ritorno.models.qwen.qwen3_5 import (
    Qwen35,
    Qwen35Config,
    Qwen35MoeConfig,
    mtp_head,
)


class Qwen3NextConfig(Qwen35MoeConfig):
    vocab_size: Size = 151_936
    num_hidden_layers: Layers = 48
    intermediate_size: Size = 5632
    num_experts: ExpertCount = 512
    num_experts_per_tok: Size = 10
    norm_topk_prob: bool = True
    decoder_sparse_step: Size = 1
    mlp_only_layers: tuple[int, ...] = ()

    def feed_forward(self, weights: Weights, name: str, layer: int) -> FeedForward:
        is_dense = layer in self.mlp_only_layers or (layer + 1) % self.decoder_sparse_step
        if is_dense or not self.num_experts:
            return Qwen35Config.feed_forward(self, weights, name, layer)
        return SparseMlp(self, weights, name, self.norm_topk_prob)

    def delta_inputs(self, name: str, shape: DeltaShape) -> tuple[list[Tensor], list[Tensor]]:
        served = shape.value_heads // shape.key_heads
        widths = [shape.key_size] * 2 + [served * shape.value_size] * 2
        qkvz = Tensor(
            f"{name}.in_proj_qkvz.weight", (shape.key_heads * sum(widths), self.hidden_size)
        )
        ba = Tensor(f"{name}.in_proj_ba.weight", (2 * shape.value_heads, self.hidden_size))
        return qkvz.split(*widths), ba.split(served, served)


FAMILY = Family(Qwen3NextConfig, Qwen35, mtp_head)


# The converter lays its delta layers out as Qwen3.5's, but leaves the value heads in order.
GGUF = replace(qwen3_5.GGUF_MOE, deals_value_heads=False)
