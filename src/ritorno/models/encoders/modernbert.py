"""ModernBERT: norms first, rotary positions, a gated MLP, and a window on most layers."""

from ritorno.checkpoint.gguf.architecture import Architecture
from ritorno.checkpoint.gguf.header import Header, Settings
from ritorno.checkpoint.model_config import ModelConfig, Positive, Size
from ritorno.checkpoint.pooling import Dense
from ritorno.checkpoint.tensors import Tensor
from ritorno.checkpoint.weights import Weights
from ritorno.core.errors import CheckpointError
from ritorno.ir.buffers import Buffer
from ritorno.ir.ops import Ops
from ritorno.ir.ops.segment_attention import Distances
from ritorno.layers.blueprint import Blueprint
from ritorno.layers.configs import ACTIVATIONS, ActivationName
from ritorno.layers.linear import Layer, dense_layer, linear, linear_of
from ritorno.layers.mlp import Mlp
from ritorno.layers.norms import LayerNorm
from ritorno.layers.step_inputs import StepInputs
from ritorno.layers.text_encoder import EncoderConfig, TextEncoder
from ritorno.layers.vision import require_heads
from ritorno.models.encoders.bert import GGUF_NAMES
from ritorno.models.family import Family


class ModernBertConfig(EncoderConfig):
    intermediate_size: Size = 1152
    max_position_embeddings: Size = 8192
    hidden_activation: ActivationName = "gelu"
    norm_eps: Positive = 1e-5
    norm_bias: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    local_attention: Size = 128
    global_attn_every_n_layers: Size = 3
    layer_types: tuple[str, ...] = ()
    global_rope_theta: Positive = 160_000
    local_rope_theta: Positive = 10_000
    classifier_bias: bool = False
    classifier_activation: ActivationName = "gelu"

    @classmethod
    def respell(cls, given: ModelConfig) -> ModelConfig:
        for kind, key in (("full", "global_rope_theta"), ("sliding", "local_rope_theta")):
            rope = given.section("rope_parameters", True).section(f"{kind}_attention", True)
            if given.has("rope_scaling") or rope.get("rope_type", str, "default") != "default":
                raise CheckpointError("ModernBERT's rotary positions cannot be scaled")
            if rope.has("rope_theta"):
                given = given.replace(**{key: rope.values["rope_theta"]})
        return given

    def check(self) -> None:
        require_heads(self, "num_attention_heads", self.hidden_size, multiple=2)
        self.require(self.local_attention > 1, "local_attention", "a token must see others")
        is_whole = len(self.layer_types) in (0, self.num_hidden_layers)
        self.require(is_whole, "layer_types", "it needs one for each layer")

    def is_local(self, layer: int) -> bool:
        if self.layer_types:
            return self.layer_types[layer] == "sliding_attention"
        return layer % self.global_attn_every_n_layers > 0

    def norm(self, weights: Weights, name: str) -> LayerNorm:
        return LayerNorm(weights, name, self.hidden_size, self.norm_eps, self.norm_bias)


class ModernBertLayer:
    def __init__(self, config: ModernBertConfig, weights: Weights, layer: int) -> None:
        name, hidden, inner = f"layers.{layer}", config.hidden_size, config.intermediate_size
        self.is_local = config.is_local(layer)
        self.norm = config.norm(weights, f"{name}.attn_norm") if layer else None
        self.qkv = linear(weights, {f"{name}.attn.Wqkv": 3 * hidden}, hidden, config.attention_bias)
        self.output = linear(weights, {f"{name}.attn.Wo": hidden}, hidden, config.attention_bias)
        self.mlp_norm = config.norm(weights, f"{name}.mlp_norm")
        halves = Tensor(f"{name}.mlp.Wi.weight", (2 * inner, hidden)).split(inner, inner)
        biases = Tensor(f"{name}.mlp.Wi.bias", (2 * inner,)).split(inner, inner)
        self.mlp = Mlp(
            linear_of(weights, halves, biases if config.mlp_bias else (), gated=True),
            ACTIVATIONS[config.hidden_activation],
            linear(weights, {f"{name}.mlp.Wo": hidden}, inner, config.mlp_bias),
        )


class ModernBert(TextEncoder):
    def __init__(self, config: ModernBertConfig, blueprint: Blueprint) -> None:
        weights, self._config = blueprint.weights, config
        super().__init__(config, weights, "embeddings.tok_embeddings")
        size = config.hidden_size // config.num_attention_heads
        self._frequencies = [
            weights.constant([theta ** (-2 * index / size) for index in range(size // 2)])
            for theta in (config.global_rope_theta, config.local_rope_theta)
        ]
        self._first_norm = config.norm(weights, "embeddings.norm")
        self._layers = [
            ModernBertLayer(config, weights, n) for n in range(config.num_hidden_layers)
        ]
        self._last_norm = config.norm(weights, "final_norm")

    def forward(self, ops: Ops, step: StepInputs) -> Buffer:
        angles = [ops.rope_angles(step.positions, one, 1) for one in self._frequencies]
        hidden = self._first_norm(ops, ops.embed(step.tokens, self._embedding))
        for layer in self._layers:
            source = layer.norm(ops, hidden) if layer.norm else hidden
            distances = Distances(reach=self._config.local_attention // 2 * layer.is_local)
            attended = self.attend(ops, layer.qkv, source, step, distances, angles[layer.is_local])
            hidden = ops.add(hidden, layer.output(ops, attended))
            hidden = step.tap(ops.add(hidden, layer.mlp(ops, layer.mlp_norm(ops, hidden))))
        return self._last_norm(ops, hidden)

    def classifier(self, weights: Weights, labels: int, of_tokens: bool) -> list[Layer]:
        config, hidden = self._config, self.hidden_size
        activation = ACTIVATIONS[config.classifier_activation]
        first = Dense("head.dense", hidden, hidden, config.classifier_bias, activation)
        last = Dense("classifier", hidden, labels)
        norm = config.norm(weights, "head.norm")
        return [dense_layer(weights, first), norm, dense_layer(weights, last)]


FAMILY = Family(ModernBertConfig, ModernBert, renames=[("", "model.")], unstated_dtype="float32")


def _gguf_settings(header: Header) -> Settings:
    settings = header.encoder() | header.take(
        norm_eps="attention.layer_norm_epsilon",
        local_attention="attention.sliding_window",
        global_attn_every_n_layers="attention.sliding_window_pattern",
        global_rope_theta="rope.freq_base",
        local_rope_theta="rope.freq_base_swa",
        hidden_activation="hidden_activation",
        classifier_activation="classifier.activation",
    )
    biases = {"norm": "_norm", "attention": "attn_qkv", "mlp": "ffn_up", "classifier": "^cls"}
    settings |= {f"{key}_bias": header.file.has(rf"{own}\.bias") for key, own in biases.items()}
    # Older files do not say how a classifier pools, and llama.cpp then takes the mean.
    is_first = header.get("classifier.pooling_type", int, 0) == _GGUF_CLS_POOLING
    return settings | {"classifier_pooling": "cls" if is_first else "mean", "rope_parameters": None}


_GGUF_CLS_POOLING = 2
_GGUF_NAMES = {
    "attn_norm": "attn_norm",
    r"attn\.Wo": "attn_output",
    "mlp_norm": "ffn_norm",
    r"mlp\.Wi": "ffn_up",
    r"mlp\.Wo": "ffn_down",
    "final_norm": "output_norm",
    r"head\.norm": "cls.norm",
}
GGUF = Architecture("modernbert", _gguf_settings, names=GGUF_NAMES | _GGUF_NAMES)
