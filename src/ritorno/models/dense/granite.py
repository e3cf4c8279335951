"""Dense Granite: Llama with four multipliers."""

from dataclasses import replace

from ritorno.checkpoint.gguf.architecture import Architecture
from ritorno.checkpoint.gguf.header import Header, Settings
from ritorno.checkpoint.model_config import Positive
from ritorno.checkpoint.weights import Weights
from ritorno.ir.buffers import Buffer
from ritorno.ir.ops import Ops
from ritorno.layers.attention import AttentionSpec
from ritorno.layers.blueprint import Blueprint
from ritorno.layers.step_inputs import StepInputs
from ritorno.models.dense.llama import FeedForward, Llama, LlamaConfig, Mixer
from ritorno.models.family import Family


class GraniteConfig(LlamaConfig):
    attention_multiplier: Positive = 1
    embedding_multiplier: Positive = 1
    residual_multiplier: Positive = 1
    logits_scaling: Positive = 1

    def attention(self, layer: int) -> AttentionSpec:
        return replace(super().attention(layer), scale=self.attention_multiplier)

    def mixer(self, blueprint: Blueprint, name: str, layer: int) -> Mixer:
        attention, scale = super().mixer(blueprint, name, layer), self.residual_multiplier
        return lambda ops, *inputs: ops.scale(attention(ops, *inputs), scale)

    def feed_forward(self, weights: Weights, name: str, layer: int) -> FeedForward:
        mlp = super().feed_forward(weights, name, layer)
        return lambda ops, source: ops.scale(mlp(ops, source), self.residual_multiplier)


class Granite(Llama):
    def __init__(self, config: GraniteConfig, blueprint: Blueprint) -> None:
        super().__init__(config, blueprint)
        self._config = config

    def embed(self, ops: Ops, step: StepInputs, scale: float = 1) -> Buffer:
        return super().embed(ops, step, scale * self._config.embedding_multiplier)

    def logits(self, ops: Ops, hidden: Buffer) -> Buffer:
        return ops.scale(super().logits(ops, hidden), 1 / self._config.logits_scaling)


FAMILY = Family(GraniteConfig, Granite)


def gguf_settings(header: Header) -> Settings:
    return header.take(
        attention_multiplier="attention.scale",
        embedding_multiplier="embedding_scale",
        residual_multiplier="residual_scale",
        logits_scaling="logit_scale",
    ) | {"mlp_bias": header.file.has(r"ffn_up\.bias")}


GGUF = Architecture("granite", gguf_settings, pairs_neighbours=True)
