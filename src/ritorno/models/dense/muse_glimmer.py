"""Muse Glimmer: Gemma's layers with gated attention, and no rotation in every fourth."""

import math

from ritorno.checkpoint.gguf.architecture import Architecture
from ritorno.checkpoint.gguf.header import Header, Settings
from ritorno.checkpoint.model_config import ModelConfig, Positive, Size
from ritorno.ir.buffers import Buffer
from ritorno.ir.ops import Ops
from ritorno.layers.attention import AttentionSpec, GatedAttention
from ritorno.layers.blueprint import Blueprint
from ritorno.layers.configs import (
    ACTIVATIONS,
    ActivationName,
    AttentionConfig,
    Layers,
    text_settings,
)
from ritorno.layers.language_model import LanguageModel
from ritorno.layers.mlp import gated_mlp
from ritorno.layers.norms import RmsNorm
from ritorno.layers.rope import Rope
from ritorno.layers.step_inputs import StepInputs
from ritorno.models.dense.muse_vision import MuseWrapper, NearestShapes
from ritorno.models.family import Family
from ritorno.models.gemma.gemma3 import KINDS, SandwichLayer


class MuseConfig(AttentionConfig):
    vocab_size: Size = 202_048
    hidden_size: Size = 6656
    intermediate_size: Size = 19_968
    num_hidden_layers: Layers = 52
    num_attention_heads: Size = 32
    num_key_value_heads: Size = 2
    head_dim: Size = 128
    max_position_embeddings: Size = 131_072
    hidden_activation: ActivationName = "silu"
    rms_norm_eps: Positive = 1e-5
    post_norm_eps: Positive = 1e-8
    attention_bias: bool = False
    sliding_window: Size | None = 2048
    layer_types: tuple[str, ...] | None = None
    layer_rope_theta: tuple[float, ...] | None = None
    qk_scale_factor: Positive = 3.87
    output_multiplier: Positive = 26**-0.5
    final_logit_softcapping: Positive = 20
    wrapper: MuseWrapper

    @classmethod
    def respell(cls, given: ModelConfig) -> ModelConfig:
        return super().respell(text_settings(given).replace(wrapper=given))

    def slides(self, layer: int) -> bool:
        if self.layer_types is not None:
            return self.layer_kinds("layer_types", KINDS)[layer] == "sliding_attention"
        return (self.num_hidden_layers - 1 - layer) % 4 > 0

    def turns(self, layer: int) -> bool:
        if (thetas := self.layer_rope_theta) is None:
            return (self.num_hidden_layers - 1 - layer) % 4 > 0
        theta = self.rope.rope_theta or self.rope_theta
        is_sound = layer < len(thetas) and thetas[layer] in (0, theta)
        self.require(is_sound, "layer_rope_theta", f"each layer's must be 0 or {theta:g}")
        return bool(thetas[layer])


def _layer(config: MuseConfig, blueprint: Blueprint, layer: int) -> SandwichLayer:
    weights, name, hidden = blueprint.weights, f"model.layers.{layer}", config.hidden_size
    spec = AttentionSpec(
        *config.heads,
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
        window=config.sliding_window if config.slides(layer) else None,
        head_norm_epsilon=config.rms_norm_eps,
        norms="weightless",
        scale=config.qk_scale_factor / math.sqrt(config.head_dim),
    )
    attention = GatedAttention(blueprint, f"{name}.self_attn", hidden, spec, gates=spec.widths[0])
    activation = ACTIVATIONS[config.hidden_activation]
    mlp = gated_mlp(weights, f"{name}.mlp", hidden, config.intermediate_size, activation)
    return SandwichLayer(weights, name, config, attention, mlp, config.post_norm_eps)


class Muse(LanguageModel):
    def __init__(self, config: MuseConfig, blueprint: Blueprint) -> None:
        super().__init__(config, blueprint, "model.embed_tokens", Rope(blueprint, config))
        self._config = config
        self._layers = [
            (_layer(config, blueprint, layer), config.turns(layer))
            for layer in range(config.num_hidden_layers)
        ]
        self._embedding_norm, self._norm = (
            RmsNorm(blueprint.weights, name, self.hidden_size, config.rms_norm_eps)
            for name in (None, "model.norm")
        )
        if config.wrapper.has_encoder and (settings := blueprint.image_settings):
            with blueprint.weights.at_least_8_bits():
                self.encoder = config.wrapper.encoder(blueprint.weights, settings, self.hidden_size)

    def forward(self, ops: Ops, step: StepInputs) -> Buffer:
        angles, hidden = self.angles(ops, step), self._embedding_norm(ops, self.embed(ops, step))
        for layer, turns in self._layers:
            hidden = step.tap(layer(ops, hidden, step, angles if turns else None))
        return self._norm(ops, hidden)

    def logits(self, ops: Ops, hidden: Buffer) -> Buffer:
        logits = ops.scale(super().logits(ops, hidden), self._config.output_multiplier)
        return ops.soft_cap(logits, self._config.final_logit_softcapping)


def _images(config: MuseConfig, settings: ModelConfig) -> NearestShapes | None:
    return config.wrapper.images(settings) if config.wrapper.has_encoder else None


FAMILY = Family(MuseConfig, Muse, images=_images, renames=[("model.", "model.language_model.")])


def _gguf_settings(header: Header) -> Settings:
    kinds, theta = header.kinds(), header.get("rope.freq_base", float)
    return header.take(output_multiplier="logit_scale") | {
        "layer_types": kinds,
        "layer_rope_theta": [theta * (kind == "sliding_attention") for kind in kinds],
        "qk_scale_factor": header.floats("blk.0.attn_q_norm")[0],
    }


GGUF = Architecture("muse_glimmer", _gguf_settings, True, centered_norms=r"layernorm\.weight$")
