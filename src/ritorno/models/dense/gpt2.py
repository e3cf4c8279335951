"""GPT-2: learned positions, layer norms, and matrices that are saved as [input, output]."""

from ritorno.checkpoint.gguf.architecture import Architecture
from ritorno.checkpoint.gguf.header import Header, Settings
from ritorno.checkpoint.model_config import ModelConfig, Positive, Size
from ritorno.checkpoint.tensors import Tensor
from ritorno.ir.buffers import Buffer
from ritorno.ir.ops import Ops
from ritorno.layers.attention import AttentionHeads, AttentionSpec
from ritorno.layers.blueprint import Blueprint
from ritorno.layers.configs import ACTIVATIONS, ActivationName, AttentionConfig, Layers, respelled
from ritorno.layers.language_model import LanguageModel
from ritorno.layers.linear import Linear, exact_linear, linear_of
from ritorno.layers.mlp import Mlp
from ritorno.layers.norms import LayerNorm
from ritorno.layers.step_inputs import StepInputs
from ritorno.models.family import Family


class Gpt2Config(AttentionConfig):
    vocab_size: Size = 50_257
    hidden_size: Size = 768
    num_hidden_layers: Layers = 12
    num_attention_heads: Size = 12
    max_position_embeddings: Size = 1024
    tie_word_embeddings: bool = True
    n_inner: Size | None = None
    activation_function: ActivationName = "gelu_new"
    layer_norm_epsilon: Positive = 1e-5
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False
    add_cross_attention: bool = False
    saves_outputs_first: bool = False
    """GGUF files do, as other families' checkpoints do."""

    @classmethod
    def respell(cls, given: ModelConfig) -> ModelConfig:
        return respelled(
            given.replace(num_key_value_heads=None, head_dim=None),
            hidden_size="n_embd",
            num_hidden_layers="n_layer",
            num_attention_heads="n_head",
            max_position_embeddings="n_positions",
        )

    def check(self) -> None:
        super().check()
        heads = self.num_attention_heads
        self.require(self.hidden_size % heads == 0, "hidden_size", f"there are {heads} heads")
        self.require(not self.add_cross_attention, "add_cross_attention", "there is no encoder")


class _Layer:
    def __init__(self, config: Gpt2Config, blueprint: Blueprint, layer: int) -> None:
        weights, name, hidden = blueprint.weights, f"transformer.h.{layer}", config.hidden_size

        def projection(part: str, inputs: int, outputs: int) -> Linear:
            weight = Tensor(f"{name}.{part}.weight", (inputs, outputs)).transposed()
            if config.saves_outputs_first:
                weight = Tensor(weight.name, (outputs, inputs))
            return linear_of(weights, [weight], [Tensor(f"{name}.{part}.bias", (outputs,))])

        scale = config.heads[2] ** -0.5 if config.scale_attn_weights else 1
        scale /= layer + 1 if config.scale_attn_by_inverse_layer_idx else 1
        self._attention_norm, self._mlp_norm = (
            LayerNorm(weights, f"{name}.ln_{number}", hidden, config.layer_norm_epsilon)
            for number in (1, 2)
        )
        self._qkv = projection("attn.c_attn", hidden, 3 * hidden)
        self._heads = AttentionHeads(blueprint, name, AttentionSpec(*config.heads, scale=scale))
        self._output = projection("attn.c_proj", hidden, hidden)
        inner, activation = config.n_inner or 4 * hidden, ACTIVATIONS[config.activation_function]
        up, down = projection("mlp.c_fc", hidden, inner), projection("mlp.c_proj", inner, hidden)
        self._mlp = Mlp(up, activation, down)

    def __call__(self, ops: Ops, hidden: Buffer, step: StepInputs) -> Buffer:
        projected = self._qkv(ops, self._attention_norm(ops, hidden))
        hidden = ops.add(hidden, self._output(ops, self._heads(ops, projected, step, angles=None)))
        return ops.add(hidden, self._mlp(ops, self._mlp_norm(ops, hidden)))


class Gpt2(LanguageModel):
    def __init__(self, config: Gpt2Config, blueprint: Blueprint) -> None:
        super().__init__(config, blueprint, "transformer.wte", rope=None)
        weights, hidden = blueprint.weights, self.hidden_size
        self.has_position_table = True
        positions = Tensor("transformer.wpe.weight", (self.max_positions, hidden))
        self._positions = exact_linear(weights, positions).weight
        self._layers = [
            _Layer(config, blueprint, layer) for layer in range(config.num_hidden_layers)
        ]
        self._norm = LayerNorm(weights, "transformer.ln_f", hidden, config.layer_norm_epsilon)

    def forward(self, ops: Ops, step: StepInputs) -> Buffer:
        hidden = ops.add(self.embed(ops, step), ops.embed(step.positions, self._positions))
        for layer in self._layers:
            hidden = step.tap(layer(ops, hidden, step))
        return self._norm(ops, hidden)


# Its logits are near -100, where bfloat16 would cost a whole nat.
FAMILY = Family(Gpt2Config, Gpt2, renames=[("transformer.", "")], unstated_dtype="float32")


def _gguf_settings(header: Header) -> Settings:
    keys = {"n_inner": "feed_forward_length", "layer_norm_epsilon": "attention.layer_norm_epsilon"}
    return header.take(**keys) | {"saves_outputs_first": True}


GGUF = Architecture("gpt2", _gguf_settings)
