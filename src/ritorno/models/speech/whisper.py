"""Whisper: an encoder over a clip of fixed length, and a decoder that attends across to it."""

import functools
from collections.abc import Sequence

from ritorno.checkpoint.model_config import Count, ModelConfig, Size
from ritorno.checkpoint.tensors import Tensor
from ritorno.checkpoint.weights import Weights
from ritorno.core.errors import CheckpointError, ConfigError
from ritorno.ir.buffers import Buffer
from ritorno.ir.launch import Activation
from ritorno.ir.ops import Ops
from ritorno.layers.attention import AttentionHeads, AttentionSpec
from ritorno.layers.audio import (
    WHISPER_EPSILON,
    AudioInputs,
    AudioShape,
    Convolution,
    biased_projections,
    whisper_block,
)
from ritorno.layers.audio_processor import AudioProcessor, PowerMels
from ritorno.layers.blueprint import Blueprint
from ritorno.layers.configs import ACTIVATIONS, ActivationName, DecoderConfig, Layers
from ritorno.layers.language_model import LanguageModel
from ritorno.layers.linear import exact_linear, linear
from ritorno.layers.mlp import plain_mlp
from ritorno.layers.norms import LayerNorm
from ritorno.layers.step_inputs import StepInputs
from ritorno.layers.vision import require_heads
from ritorno.models.family import Family

Heads = Sequence[tuple[int, int]]
"""Each is a layer of the decoder, and one of its cross-attention's heads."""


class WhisperConfig(DecoderConfig):
    vocab_size: Size = 51_865
    hidden_size: Size = 384
    num_hidden_layers: Layers = 4
    max_position_embeddings: Size = 448
    tie_word_embeddings: bool = True
    activation_function: ActivationName = "gelu"
    decoder_attention_heads: Size = 6
    decoder_ffn_dim: Size = 1536
    encoder_attention_heads: Size = 6
    encoder_ffn_dim: Size = 1536
    encoder_layers: Layers = 4
    max_source_positions: Size = 1500
    num_mel_bins: Size = 80
    is_encoder_decoder: bool = True

    @classmethod
    def respell(cls, given: ModelConfig) -> ModelConfig:
        return given.replace(
            hidden_size=given.unchecked("d_model"),
            num_hidden_layers=given.unchecked("decoder_layers"),
            max_position_embeddings=given.unchecked("max_target_positions"),
        )

    def check(self) -> None:
        for key in ("encoder_attention_heads", "decoder_attention_heads"):
            require_heads(self, key, self.hidden_size)
        self.require(self.is_encoder_decoder, "is_encoder_decoder", "the decoder needs a clip")

    @property
    def shape(self) -> AudioShape:
        frames = 2 * self.max_source_positions
        return AudioShape(self.num_mel_bins, frames, strides=(1, 2), is_one_token=True)

    def norm(self, weights: Weights, name: str) -> LayerNorm:
        return LayerNorm(weights, name, self.hidden_size, WHISPER_EPSILON)


class _Layer:
    def __init__(self, config: WhisperConfig, blueprint: Blueprint, name: str) -> None:
        weights, hidden, heads = (
            blueprint.weights,
            config.hidden_size,
            config.decoder_attention_heads,
        )
        self._self_norm, self._cross_norm, self._mlp_norm = (
            config.norm(weights, f"{name}.{part}_layer_norm")
            for part in ("self_attn", "encoder_attn", "final")
        )
        self._qkv = biased_projections(weights, f"{name}.self_attn", "qkv", hidden)
        self._heads = AttentionHeads(blueprint, name, AttentionSpec(heads, heads, hidden // heads))
        self._self_output, self._queries, self._cross_output = (
            linear(weights, {f"{name}.{part}_proj": hidden}, hidden, bias=True)
            for part in ("self_attn.out", "encoder_attn.q", "encoder_attn.out")
        )
        self.cross_cache = blueprint.add_cross_cache(heads, hidden // heads)
        with weights.at_least_8_bits():
            self.keys_and_values = biased_projections(weights, f"{name}.encoder_attn", "kv", hidden)
        inner, activation = config.decoder_ffn_dim, ACTIVATIONS[config.activation_function]
        self._mlp = plain_mlp(
            weights, f"{name}.fc1", f"{name}.fc2", hidden, inner, activation, True
        )

    def __call__(self, ops: Ops, hidden: Buffer, step: StepInputs) -> tuple[Buffer, Buffer]:
        """Return its cross-attention's queries too."""
        assert step.clips
        attended = self._heads(ops, self._qkv(ops, self._self_norm(ops, hidden)), step, None)
        hidden = ops.add(hidden, self._self_output(ops, attended))
        queries = self._queries(ops, self._cross_norm(ops, hidden))
        heard = step.clips.attend(ops, self.cross_cache, queries)
        hidden = ops.add(hidden, self._cross_output(ops, heard))
        return ops.add(hidden, self._mlp(ops, self._mlp_norm(ops, hidden))), queries


class _Aligning:
    """Collects the alignment heads' columns of each layer's queries or keys."""

    def __init__(self, heads: Heads, head_size: int) -> None:
        self._heads, self._size = heads, head_size
        self.columns = len(heads) * head_size

    def taken(self, ops: Ops, earlier: Buffer | None, layer: int, rows: Buffer) -> Buffer | None:
        each = rows.split_columns(*[self._size] * (rows.columns // self._size))
        parts = [*filter(None, [earlier]), *(each[head] for at, head in self._heads if at == layer)]
        return functools.reduce(ops.concatenate, parts) if parts else None


class _Encoder:
    """It fills the decoder's cross-attention caches. Its outputs are the alignment heads' keys."""

    def __init__(
        self, config: WhisperConfig, weights: Weights, layers: Sequence[_Layer], aligning: _Aligning
    ) -> None:
        name, hidden = "model.encoder", config.hidden_size
        self.shape, self.outputs = config.shape, aligning.columns
        self._layers, self._aligning = layers, aligning
        self._convolutions = [
            Convolution(weights, f"{name}.conv{number}", inputs, hidden, self.shape, bias=True)
            for number, inputs in enumerate((config.num_mel_bins, hidden), 1)
        ]
        positions = Tensor(f"{name}.embed_positions.weight", (config.max_source_positions, hidden))
        self._positions = exact_linear(weights, positions).weight
        sizes = hidden, config.encoder_ffn_dim, config.encoder_attention_heads
        activation = ACTIVATIONS[config.activation_function]
        self._blocks = [
            whisper_block(weights, f"{name}.layers.{layer}", *sizes, activation)
            for layer in range(config.encoder_layers)
        ]
        self._norm = config.norm(weights, f"{name}.layer_norm")

    def forward(self, ops: Ops, inputs: AudioInputs) -> Buffer:
        hidden, aligned = inputs.cells, None
        for convolve, taps in zip(self._convolutions, inputs.taps, strict=True):
            hidden = ops.activate(convolve(ops, hidden, taps), Activation.GELU)
        hidden = ops.add(inputs.by_row(hidden), ops.embed(inputs.places, self._positions))
        for block in self._blocks:
            hidden = block(ops, hidden, inputs.item_offsets)
        hidden = self._norm(ops, hidden)
        for number, layer in enumerate(self._layers):
            keys, values = layer.keys_and_values(ops, hidden).split_columns(*[hidden.columns] * 2)
            ops.store_kv(keys, values, inputs.cross_slots, inputs.cross_caches[layer.cross_cache])
            aligned = self._aligning.taken(ops, aligned, number, keys)
        assert aligned
        return aligned


class Whisper(LanguageModel):
    has_position_table = True

    def __init__(self, config: WhisperConfig, blueprint: Blueprint) -> None:
        weights, name, hidden = blueprint.weights, "model.decoder", config.hidden_size
        if not blueprint.audio_settings:
            raise ConfigError(
                "Whisper needs audio, so it can neither draft nor pool, nor be denied "
                " audio by --limit-mm-per-prompt"
            )
        super().__init__(config, blueprint, f"{name}.embed_tokens", rope=None)
        positions = Tensor(f"{name}.embed_positions.weight", (self.max_positions, hidden))
        self._positions = exact_linear(weights, positions).weight
        self._layers = [
            _Layer(config, blueprint, f"{name}.layers.{layer}")
            for layer in range(config.num_hidden_layers)
        ]
        self._norm = config.norm(weights, f"{name}.layer_norm")
        self.first_timestamp = max(config.vocab_size - config.max_source_positions - 1, 0)
        # With no heads named, one is kept all the same, and no request asks for it.
        heads = alignment_heads(blueprint.generation_settings) or [(0, 0)]
        for layer, head in heads:
            if layer >= len(self._layers) or head >= config.decoder_attention_heads:
                raise CheckpointError(f"alignment_heads has [{layer}, {head}], which is no head")
        self._aligning = _Aligning(heads, hidden // config.decoder_attention_heads)
        with weights.at_least_8_bits():
            self.audio_encoder = _Encoder(config, weights, self._layers, self._aligning)

    def forward(self, ops: Ops, step: StepInputs) -> Buffer:
        hidden = ops.add(self.embed(ops, step), ops.embed(step.positions, self._positions))
        for number, layer in enumerate(self._layers):
            hidden, queries = layer(ops, hidden, step)
            step.alignment_queries = self._aligning.taken(
                ops, step.alignment_queries, number, queries
            )
            step.tap(hidden)
        return self._norm(ops, hidden)


def alignment_heads(generation_settings: ModelConfig) -> Heads:
    return [*generation_settings.get("alignment_heads", list[tuple[Count, Count]], [])]


def _audio(config: WhisperConfig, settings: ModelConfig) -> AudioProcessor:
    return AudioProcessor(config.shape, PowerMels.read(settings))


FAMILY = Family(
    WhisperConfig,
    Whisper,
    audio=_audio,
    renames=[("lm_head", "proj_out")],
    unstated_dtype="float32",
)
