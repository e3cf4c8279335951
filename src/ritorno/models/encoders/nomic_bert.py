"""Nomic Embed: BERT with rotary positions and a gated MLP."""

from typing import Annotated, Literal

from msgspec import Meta

from ritorno.checkpoint.gguf.architecture import Architecture
from ritorno.checkpoint.gguf.header import Header
from ritorno.checkpoint.model_config import ModelConfig, Positive, Size
from ritorno.checkpoint.tensors import Tensor
from ritorno.checkpoint.weights import Weights
from ritorno.ir.buffers import Buffer
from ritorno.ir.ops import Ops
from ritorno.ir.ops.segment_attention import ANY_DISTANCE
from ritorno.layers.blueprint import Blueprint
from ritorno.layers.configs import (
    ACTIVATIONS,
    ActivationName,
    RopeConfig,
    respelled,
    rope_settings,
)
from ritorno.layers.linear import exact_linear, linear
from ritorno.layers.mlp import gated_mlp
from ritorno.layers.norms import LayerNorm
from ritorno.layers.step_inputs import StepInputs
from ritorno.layers.text_encoder import EncoderConfig, TextEncoder
from ritorno.layers.vision import require_heads
from ritorno.models.encoders.bert import GGUF_NAMES
from ritorno.models.family import Family


class NomicConfig(EncoderConfig):
    max_position_embeddings: Size = 2048
    type_vocab_size: Size = 2
    layer_norm_eps: Positive = 1e-12
    hidden_act: ActivationName = "silu"
    rope: RopeConfig
    # The published configs have these too, for code of their own that does much else.
    activation_function: Literal["swiglu"] = "swiglu"
    prenorm: Literal[False] = False
    rotary_emb_interleaved: Literal[False] = False
    rotary_emb_fraction: Annotated[float, Meta(ge=1, le=1)] = 1
    moe_every_n_layers: Literal[0] = 0

    @classmethod
    def respell(cls, given: ModelConfig) -> ModelConfig:
        given = respelled(
            given,
            hidden_size="n_embd",
            num_hidden_layers="n_layer",
            num_attention_heads="n_head",
            intermediate_size="n_inner",
            layer_norm_eps="layer_norm_epsilon",
            rope_theta="rotary_emb_base",
        )
        return given.replace(rope=rope_settings(given))

    def check(self) -> None:
        require_heads(self, "num_attention_heads", self.hidden_size, multiple=2)
        self.rope.require(self.rope.rope_type == "default", "rope_type", "it cannot be scaled")

    def norm(self, weights: Weights, name: str) -> LayerNorm:
        return LayerNorm(weights, name, self.hidden_size, self.layer_norm_eps)


class _Layer:
    def __init__(self, config: NomicConfig, weights: Weights, name: str) -> None:
        hidden, parts = config.hidden_size, {f"{name}.attn.Wqkv": 3 * config.hidden_size}
        if not weights.has(f"{name}.attn.Wqkv.weight"):
            parts = {f"{name}.self_attn.{part}_proj": hidden for part in "qkv"}
        self.qkv = linear(weights, parts, hidden)
        self.output = linear(weights, {f"{name}.self_attn.o_proj": hidden}, hidden)
        self.attention_norm = config.norm(weights, f"{name}.post_attention_layernorm")
        activation = ACTIVATIONS[config.hidden_act]
        self.mlp = gated_mlp(weights, f"{name}.mlp", hidden, config.intermediate_size, activation)
        self.mlp_norm = config.norm(weights, f"{name}.post_mlp_layernorm")


class NomicBert(TextEncoder):
    def __init__(self, config: NomicConfig, blueprint: Blueprint) -> None:
        weights, hidden = blueprint.weights, config.hidden_size
        super().__init__(config, weights, "embeddings.word_embeddings")
        self.token_types, size = config.type_vocab_size, hidden // config.num_attention_heads
        types = Tensor("embeddings.token_type_embeddings.weight", (self.token_types, hidden))
        self._types = exact_linear(weights, types).weight
        theta = config.rope.rope_theta or 1000
        self._frequencies = weights.constant([theta ** (-2 * at / size) for at in range(size // 2)])
        self._norm = config.norm(weights, "embeddings.LayerNorm")
        self._layers = [
            _Layer(config, weights, f"layers.{n}") for n in range(config.num_hidden_layers)
        ]

    def forward(self, ops: Ops, step: StepInputs) -> Buffer:
        assert step.token_types
        angles = ops.rope_angles(step.positions, self._frequencies, 1)
        hidden = ops.embed(step.tokens, self._embedding)
        hidden = self._norm(ops, ops.add(hidden, ops.embed(step.token_types, self._types)))
        for layer in self._layers:
            attended = self.attend(ops, layer.qkv, hidden, step, ANY_DISTANCE, angles)
            hidden = layer.attention_norm(ops, ops.add(hidden, layer.output(ops, attended)))
            hidden = step.tap(layer.mlp_norm(ops, ops.add(hidden, layer.mlp(ops, hidden))))
        return hidden


_RENAMES = [
    ("layers.", "encoder.layers."),
    ("embeddings.LayerNorm", "emb_ln"),
    ("self_attn.o_proj", "attn.out_proj"),
    ("up_proj", "fc11"),
    ("gate_proj", "fc12"),
    ("down_proj", "fc2"),
    ("post_attention_layernorm", "norm1"),
    ("post_mlp_layernorm", "norm2"),
    ("", "nomic_bert."),
]
FAMILY = Family(NomicConfig, NomicBert, renames=_RENAMES, unstated_dtype="float32")
GGUF = Architecture("nomic_bert", Header.encoder, names=GGUF_NAMES)
