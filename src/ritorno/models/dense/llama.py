"""Llama 2 and 3, SmolLM2 and their kin. Its clones share this forward pass."""

from collections.abc import Callable, Sequence
from typing import Any

from ritorno.checkpoint.gguf.architecture import Architecture
from ritorno.checkpoint.gguf.header import Header, Settings
from ritorno.checkpoint.model_config import Count, ModelConfig, Size
from ritorno.checkpoint.weights import Weights
from ritorno.ir.buffers import Buffer
from ritorno.ir.ops import Ops
from ritorno.layers.attention import Attention, AttentionSpec
from ritorno.layers.blueprint import Blueprint
from ritorno.layers.configs import AttentionConfig
from ritorno.layers.language_model import DecoderLayer, LanguageModel
from ritorno.layers.mlp import gated_mlp
from ritorno.layers.norms import RmsNorm
from ritorno.layers.rope import Rope
from ritorno.layers.step_inputs import StepInputs
from ritorno.layers.vision import VisionEncoder
from ritorno.models.family import Family

FeedForward = Callable[[Ops, Buffer], Buffer]
Mixer = DecoderLayer
"""Attention, or whatever else mixes a sequence's tokens."""


class LlamaCloneConfig(AttentionConfig):
    """A clone's config says what each of its layers is made of."""

    intermediate_size: Size

    def attention(self, layer: int) -> AttentionSpec:
        return AttentionSpec(*self.heads)

    def mixer(self, blueprint: Blueprint, name: str, layer: int) -> Mixer:
        return Attention(blueprint, name, self.hidden_size, self.attention(layer))

    def rotary(self, blueprint: Blueprint) -> Rope:
        return Rope(blueprint, self)

    def rotaries(self, blueprint: Blueprint) -> Sequence[Rope | None]:
        """Each layer's, or None for one that does not turn."""
        return [self.rotary(blueprint)] * self.num_hidden_layers

    def norm(self, weights: Weights, name: str) -> RmsNorm:
        return RmsNorm(weights, name, self.hidden_size, self.rms_norm_eps)

    def layer(self, blueprint: Blueprint, name: str, layer: int) -> DecoderLayer:
        return LlamaLayer(self, blueprint, name, layer)

    def feed_forward(self, weights: Weights, name: str, layer: int) -> FeedForward:
        return gated_mlp(weights, name, self.hidden_size, self.intermediate_size, self.activation)


class LlamaConfig(LlamaCloneConfig):
    attention_bias: bool = False
    mlp_bias: bool = False

    def attention(self, layer: int) -> AttentionSpec:
        bias = self.attention_bias
        return AttentionSpec(*self.heads, qkv_bias=bias, output_bias=bias)

    def feed_forward(self, weights: Weights, name: str, layer: int) -> FeedForward:
        sizes = self.hidden_size, self.intermediate_size
        return gated_mlp(weights, name, *sizes, self.activation, self.mlp_bias)


class LlamaLayer:
    def __init__(
        self, config: LlamaCloneConfig, blueprint: Blueprint, name: str, layer: int
    ) -> None:
        weights = blueprint.weights
        self._attention_norm = config.norm(weights, f"{name}.input_layernorm")
        self.attention = config.mixer(blueprint, f"{name}.self_attn", layer)
        self._mlp_norm = config.norm(weights, f"{name}.post_attention_layernorm")
        self._mlp = config.feed_forward(weights, f"{name}.mlp", layer)

    def __call__(self, ops: Ops, hidden: Buffer, step: StepInputs, angles: Buffer | None) -> Buffer:
        attended = self.attention(ops, self._attention_norm(ops, hidden), step, angles)
        hidden = ops.add(hidden, attended)
        return ops.add(hidden, self._mlp(ops, self._mlp_norm(ops, hidden)))


class Llama(LanguageModel):
    def __init__(
        self, config: LlamaCloneConfig, blueprint: Blueprint, prefix: str = "model"
    ) -> None:
        self._ropes = config.rotaries(blueprint)
        ropes = filter(None, self._ropes)
        longest = max(ropes, key=lambda rope: rope.max_positions, default=None)
        super().__init__(config, blueprint, f"{prefix}.embed_tokens", longest)
        self._layers = [
            config.layer(blueprint, f"{prefix}.layers.{layer}", layer)
            for layer in range(config.num_hidden_layers)
        ]
        self._norm = config.norm(blueprint.weights, f"{prefix}.norm")

    def forward(self, ops: Ops, step: StepInputs) -> Buffer:
        angles = {
            rope: rope.angles(ops, step) if rope else None for rope in dict.fromkeys(self._ropes)
        }
        hidden = self.embed(ops, step)
        for layer, rope in zip(self._layers, self._ropes, strict=True):
            hidden = step.tap(layer(ops, hidden, step, angles[rope]))
        return self._norm(ops, hidden)


def llama_with(
    encoder: Callable[[Any, Weights, ModelConfig], VisionEncoder],
    language_model: Callable[[Any, Blueprint], LanguageModel] = Llama,
) -> Callable[[Any, Blueprint], LanguageModel]:
    """Make the model of a wrapper that takes images. By default its `text_config` is a clone's."""

    def build(config: Any, blueprint: Blueprint) -> LanguageModel:
        model = language_model(config.text_config, blueprint)
        if settings := blueprint.image_settings:
            with blueprint.weights.at_least_8_bits():
                model.encoder = encoder(config, blueprint.weights, settings)
        return model

    return build


FAMILY = Family(LlamaConfig, Llama)


def gguf_rope(header: Header) -> Settings:
    rope = header.partial_rope()
    if header.file.has("^rope_freqs"):  # Llama 3's scaling, worked out for each frequency.
        divisors = dict.fromkeys(("short_factor", "long_factor"), header.floats("rope_freqs"))
        rope |= divisors | {"rope_type": "longrope", "attention_factor": 1}
    return rope


def _gguf_settings(header: Header) -> Settings:
    settings = {"rope_parameters": gguf_rope(header)}
    if experts := header.get("expert_count", Count, 0):
        return settings | {"model_type": "mixtral", "num_local_experts": experts}
    return settings | {"mlp_bias": header.file.has(r"ffn_up\.bias")}


GGUF = Architecture("llama", _gguf_settings, pairs_neighbours=True)
