"""Gemma 2: Gemma 3's layers with capped scores in place of the heads' norms."""

import math

from ritorno.checkpoint.gguf.architecture import Architecture
from ritorno.checkpoint.gguf.header import Header, Settings
from ritorno.checkpoint.model_config import Positive, Size
from ritorno.checkpoint.weights import Weights
from ritorno.ir.buffers import Buffer
from ritorno.ir.launch import Activation
from ritorno.ir.ops import Ops
from ritorno.layers.attention import AttentionSpec
from ritorno.layers.blueprint import Blueprint
from ritorno.layers.configs import (
    ACTIVATIONS,
    ActivationName,
)
from ritorno.layers.language_model import DecoderLayer
from ritorno.layers.norms import RmsNorm
from ritorno.layers.step_inputs import StepInputs
from ritorno.models.dense.llama import Llama, LlamaCloneConfig
from ritorno.models.family import Family
from ritorno.models.gemma.gemma3 import KINDS, SandwichLayer


class Gemma2Config(LlamaCloneConfig):
    num_key_value_heads: Size = 4
    head_dim: Size = 256
    max_position_embeddings: Size = 8192
    tie_word_embeddings: bool = True
    hidden_activation: ActivationName = "gelu_pytorch_tanh"
    attention_bias: bool = False
    query_pre_attn_scalar: Positive = 256
    sliding_window: Size | None = 4096
    layer_types: tuple[str, ...] | None = None
    attn_logit_softcapping: Positive | None = 50
    final_logit_softcapping: Positive | None = 30

    @property
    def activation(self) -> Activation:
        return ACTIVATIONS[self.hidden_activation]

    def attention(self, layer: int) -> AttentionSpec:
        slides = layer % 2 == 0
        if self.layer_types is not None:
            slides = self.layer_kinds("layer_types", KINDS)[layer] == "sliding_attention"
        return AttentionSpec(
            *self.heads,
            qkv_bias=self.attention_bias,
            output_bias=self.attention_bias,
            window=self.sliding_window if slides else None,
            scale=self.query_pre_attn_scalar**-0.5,
            score_cap=self.attn_logit_softcapping or 0,
        )

    def norm(self, weights: Weights, name: str) -> RmsNorm:
        return RmsNorm(weights, name, self.hidden_size, self.rms_norm_eps, zero_centered=True)

    def layer(self, blueprint: Blueprint, name: str, layer: int) -> DecoderLayer:
        attention = self.mixer(blueprint, f"{name}.self_attn", layer)
        mlp = self.feed_forward(blueprint.weights, f"{name}.mlp", layer)
        return SandwichLayer(blueprint.weights, name, self, attention, mlp, self.rms_norm_eps)


class Gemma2(Llama):
    def __init__(self, config: Gemma2Config, blueprint: Blueprint) -> None:
        super().__init__(config, blueprint)
        self._logit_cap = config.final_logit_softcapping

    def embed(self, ops: Ops, step: StepInputs, scale: float = 1) -> Buffer:
        return super().embed(ops, step, scale * math.sqrt(self.hidden_size))

    def logits(self, ops: Ops, hidden: Buffer) -> Buffer:
        logits = super().logits(ops, hidden)
        return ops.soft_cap(logits, self._logit_cap) if self._logit_cap else logits


FAMILY = Family(Gemma2Config, Gemma2)


def _gguf_settings(header: Header) -> Settings:
    scalar = header.size("attention.key_length")
    width, heads = header.size("embedding_length"), header.size("attention.head_count")
    return header.take(attn_logit_softcapping="attn_logit_softcapping") | {
        "query_pre_attn_scalar": width // heads if (width, heads, scalar) == _LARGEST else scalar,
        "sliding_window": header.size("attention.sliding_window", 4096),
    }


_LARGEST = 4608, 32, 128  # Its width, heads and head size. Its queries have another scale.
GGUF = Architecture("gemma2", _gguf_settings, centered_norms=r"norm\.weight$")
