"""BERT, and the encoders that differ from it only in their positions and their heads: RoBERTa,
XLM-R, MPNet and DistilBERT."""

import math
from typing import Literal

from ritorno.checkpoint.gguf.architecture import Architecture
from ritorno.checkpoint.gguf.header import Header, Settings
from ritorno.checkpoint.model_config import Count, ModelConfig, Positive
from ritorno.checkpoint.pooling import Dense
from ritorno.checkpoint.tensors import Tensor
from ritorno.checkpoint.weights import Weights
from ritorno.ir.buffers import Buffer
from ritorno.ir.launch import Activation
from ritorno.ir.ops import Ops
from ritorno.ir.ops.segment_attention import Distances
from ritorno.layers.blueprint import Blueprint
from ritorno.layers.configs import ACTIVATIONS, ActivationName, Layers, respelled
from ritorno.layers.linear import Layer, dense_layer, exact_linear, linear
from ritorno.layers.mlp import plain_mlp, relu
from ritorno.layers.norms import LayerNorm
from ritorno.layers.step_inputs import StepInputs
from ritorno.layers.text_encoder import EncoderConfig, TextEncoder
from ritorno.models.family import Family

_FARTHEST = 128  # From this distance on, MPNet's buckets are all one.


class BertConfig(EncoderConfig):
    hidden_act: ActivationName = "gelu"
    layer_norm_eps: Positive = 1e-12
    type_vocab_size: Count = 2
    position_embedding_type: Literal["absolute"] = "absolute"
    is_decoder: bool = False

    @property
    def first_position(self) -> int:
        return 0

    def check(self) -> None:
        super().check()
        self.require(not self.is_decoder, "is_decoder", "only the encoder is supported")
        has_room = self.first_position < self.max_position_embeddings
        self.require(has_room, "max_position_embeddings", "padding takes all the positions")

    def distances(self, weights: Weights) -> Distances:
        return Distances()


class RobertaConfig(BertConfig):
    pad_token_id: Count = 1

    @property
    def first_position(self) -> int:
        return self.pad_token_id + 1


class MpnetConfig(RobertaConfig):
    type_vocab_size: Count = 0
    relative_attention_num_buckets: Literal[32] = 32

    def distances(self, weights: Weights) -> Distances:
        """Each direction has 16 buckets: 8 for the nearest keys, and 8 that grow in width."""

        def bucket(distance: int) -> int:
            far = abs(distance)
            own = far if far < 8 else min(8 + math.floor(2 * math.log2(far / 8)), 15)
            return own + 16 * (distance > 0)

        table = Tensor("encoder.relative_attention_bias.weight", (32, self.num_attention_heads))
        buckets = weights.constant([*map(bucket, range(-_FARTHEST, _FARTHEST + 1))])
        return Distances(biases=weights.vector(table), buckets=buckets)


class DistilBertConfig(BertConfig):
    num_hidden_layers: Layers = 6

    @classmethod
    def respell(cls, given: ModelConfig) -> ModelConfig:
        return respelled(
            given.replace(type_vocab_size=0, layer_norm_eps=None),
            hidden_size="dim",
            intermediate_size="hidden_dim",
            num_hidden_layers="n_layers",
            num_attention_heads="n_heads",
            hidden_act="activation",
        )


class BertLayer:
    def __init__(self, config: BertConfig, weights: Weights, name: str) -> None:
        hidden, epsilon = config.hidden_size, config.layer_norm_eps
        parts = {f"{name}.attention.self.{part}": hidden for part in ("query", "key", "value")}
        self.qkv = linear(weights, parts, hidden, bias=True)
        self.output = linear(weights, {f"{name}.attention.output.dense": hidden}, hidden, bias=True)
        self.norm = LayerNorm(weights, f"{name}.attention.output.LayerNorm", hidden, epsilon)
        names = f"{name}.intermediate.dense", f"{name}.output.dense"
        activation = ACTIVATIONS[config.hidden_act]
        self.mlp = plain_mlp(weights, *names, hidden, config.intermediate_size, activation, True)
        self.mlp_norm = LayerNorm(weights, f"{name}.output.LayerNorm", hidden, epsilon)


class Bert(TextEncoder):
    def __init__(self, config: BertConfig, blueprint: Blueprint) -> None:
        weights, hidden = blueprint.weights, config.hidden_size
        super().__init__(config, weights, "embeddings.word_embeddings")
        rows, first = config.max_position_embeddings, config.first_position
        self.max_positions = rows - first
        name = "embeddings.position_embeddings.weight"
        positions = Tensor(name, (rows, hidden), kept=range(first, rows), period=rows)
        self._positions = exact_linear(weights, positions).weight
        self.token_types = config.type_vocab_size
        types = Tensor("embeddings.token_type_embeddings.weight", (self.token_types, hidden))
        self._types = exact_linear(weights, types).weight if self.token_types else None
        self._norm = LayerNorm(weights, "embeddings.LayerNorm", hidden, config.layer_norm_eps)
        self._distances = config.distances(weights)
        self._layers = [
            BertLayer(config, weights, f"encoder.layer.{layer}")
            for layer in range(config.num_hidden_layers)
        ]

    def forward(self, ops: Ops, step: StepInputs) -> Buffer:
        hidden = ops.embed(step.tokens, self._embedding)
        if self._types and step.token_types:
            hidden = ops.add(hidden, ops.embed(step.token_types, self._types))
        hidden = self._norm(ops, ops.add(hidden, ops.embed(step.positions, self._positions)))
        for layer in self._layers:
            attended = self.attend(ops, layer.qkv, hidden, step, self._distances)
            hidden = layer.norm(ops, ops.add(hidden, layer.output(ops, attended)))
            hidden = step.tap(layer.mlp_norm(ops, ops.add(hidden, layer.mlp(ops, hidden))))
        return hidden

    def classifier(self, weights: Weights, labels: int, of_tokens: bool) -> list[Layer]:
        last = dense_layer(weights, Dense("classifier", self.hidden_size, labels))
        return [last] if of_tokens else [*self._before_classifier(weights), last]

    def _before_classifier(self, weights: Weights) -> list[Layer]:
        hidden = self.hidden_size
        return [dense_layer(weights, Dense("pooler.dense", hidden, hidden, True, Activation.TANH))]


class DistilBert(Bert):
    def _before_classifier(self, weights: Weights) -> list[Layer]:
        hidden = self.hidden_size
        return [dense_layer(weights, Dense("pre_classifier", hidden, hidden)), relu(weights)]


def _renames(prefix: str) -> list[tuple[str, str]]:
    """A checkpoint with a head has the encoder under a prefix. The oldest name norms otherwise."""
    norms = [("LayerNorm.weight", "LayerNorm.gamma"), ("LayerNorm.bias", "LayerNorm.beta")]
    return [*norms, ("", f"{prefix}.")]


_ROBERTA_HEAD = [("pooler.dense", "classifier.dense"), ("classifier.", "classifier.out_proj.")]
_MPNET_NAMES = [
    *((f"self.{part}", f"attn.{part[0]}") for part in ("query", "key", "value")),
    ("attention.output.dense", "attention.attn.o"),
    ("attention.output.LayerNorm", "attention.LayerNorm"),
]
_DISTILBERT_NAMES = [
    ("encoder.layer", "transformer.layer"),
    *((f"self.{part}", f"{part[0]}_lin") for part in ("query", "key", "value")),
    ("attention.output.dense", "attention.out_lin"),
    ("attention.output.LayerNorm", "sa_layer_norm"),
    ("intermediate.dense", "ffn.lin1"),
    ("output.dense", "ffn.lin2"),
    ("output.LayerNorm", "output_layer_norm"),
]

BERT = Family(BertConfig, Bert, renames=_renames("bert"), unstated_dtype="float32")
ROBERTA = Family(
    RobertaConfig, Bert, renames=_ROBERTA_HEAD + _renames("roberta"), unstated_dtype="float32"
)
MPNET = Family(
    MpnetConfig,
    Bert,
    renames=_ROBERTA_HEAD + _MPNET_NAMES + _renames("mpnet"),
    unstated_dtype="float32",
)
DISTILBERT = Family(
    DistilBertConfig,
    DistilBert,
    renames=_DISTILBERT_NAMES + _renames("distilbert"),
    unstated_dtype="float32",
)


def _gguf_settings(header: Header) -> Settings:
    """The converter drops the positions that RoBERTa skips. Only DistilBERT has no token types."""
    settings = header.encoder()
    return settings if settings["type_vocab_size"] else settings | {"model_type": "distilbert"}


GGUF_NAMES = {
    r"embeddings\.(word|tok)_embeddings": "token_embd",
    r"embeddings\.position_embeddings": "position_embd",
    r"embeddings\.token_type_embeddings": "token_types",
    r"embeddings\.(LayerNorm|norm)": "token_embd_norm",
    r"attention\.self\.([qkv])\w+": r"attn_\1",
    r"attention\.output\.dense": "attn_output",
    r"attention\.output\.LayerNorm|post_attention_layernorm": "attn_output_norm",
    r"intermediate\.dense": "ffn_up",
    r"output\.dense": "ffn_down",
    r"output\.LayerNorm|post_mlp_layernorm": "layer_output_norm",
    r"attn\.Wqkv": "attn_qkv",
    r"(pooler|head)\.dense|pre_classifier": "cls",
    "classifier": "cls.output",
}
GGUF = Architecture("bert", _gguf_settings, names=GGUF_NAMES)
