"""Qwen3-ASR: Qwen3, and an encoder that hears each few seconds of audio alone."""

from ritorno.checkpoint.gguf.architecture import Projector
from ritorno.checkpoint.gguf.header import Settings, VisionHeader
from ritorno.checkpoint.model_config import Config, Count, ModelConfig, Size
from ritorno.checkpoint.tensors import Tensor
from ritorno.checkpoint.weights import Weights
from ritorno.core.errors import CheckpointError
from ritorno.ir.buffers import Buffer
from ritorno.ir.launch import Activation
from ritorno.ir.ops import Ops
from ritorno.layers.audio import (
    WHISPER_EPSILON,
    AudioInputs,
    AudioShape,
    Convolution,
    sinusoids,
    whisper_block,
)
from ritorno.layers.audio_processor import AudioProcessor, PowerMels
from ritorno.layers.blueprint import Blueprint
from ritorno.layers.configs import ACTIVATIONS, ActivationName, Layers, text_settings
from ritorno.layers.linear import linear, linear_of
from ritorno.layers.mlp import Mlp
from ritorno.layers.norms import LayerNorm
from ritorno.layers.vision import require_heads
from ritorno.models.dense.llama import Llama
from ritorno.models.family import Family
from ritorno.models.qwen.qwen3 import Qwen3Config


class _AudioConfig(Config):
    num_mel_bins: Size = 128
    d_model: Size = 1024
    encoder_layers: Layers = 24
    encoder_attention_heads: Size = 16
    encoder_ffn_dim: Size = 4096
    activation_function: ActivationName = "gelu"
    downsample_hidden_size: Size = 480
    n_window: Size = 50
    n_window_infer: Size = 800

    def check(self) -> None:
        require_heads(self, "encoder_attention_heads", self.d_model, multiple=2)
        self.require(self.n_window == 50, "n_window", "transformers counts tokens only for 50")
        self.require(self.n_window_infer >= 100, "n_window_infer", "it must hold 100 frames")

    @property
    def shape(self) -> AudioShape:
        piece = 2 * self.n_window
        frames = self.n_window_infer // piece * piece
        return AudioShape(
            self.num_mel_bins,
            frames,
            (2, 2, 2),
            is_planar=True,
            is_time_last=True,
            piece_frames=piece,
        )


class Qwen3AsrConfig(Config):
    text_config: Qwen3Config
    audio_config: _AudioConfig
    audio_token_id: Count = 151_676

    @classmethod
    def respell(cls, given: ModelConfig) -> ModelConfig:
        if given.has("thinker_config"):
            raise CheckpointError(
                "this Qwen3-ASR is laid out for Qwen's own package; use the checkpoint for "
                "transformers, whose name ends in -hf"
            )
        return given.replace(text_config=text_settings(given, is_tied=True))


class _Encoder:
    def __init__(self, config: _AudioConfig, weights: Weights, outputs: int) -> None:
        self.shape, self.outputs = (shape := config.shape), outputs
        name, hidden, channels = "model.audio_tower", config.d_model, config.downsample_hidden_size
        self._convolutions = [
            Convolution(weights, f"{name}.conv2d{number}", inputs, channels, shape, bias=True)
            for number, inputs in enumerate((1, channels, channels), 1)
        ]
        cells = shape.widths[-1]
        flattening = Tensor(f"{name}.conv_out.weight", (hidden, channels * cells), taps=cells)
        self._flatten = linear_of(weights, [flattening])
        self._positions = sinusoids(weights, shape.rows(2 * config.n_window), hidden)
        sizes = hidden, config.encoder_ffn_dim, config.encoder_attention_heads
        activation = ACTIVATIONS[config.activation_function]
        self._blocks = [
            whisper_block(weights, f"{name}.layers.{layer}", *sizes, activation, has_key_bias=True)
            for layer in range(config.encoder_layers)
        ]
        self._norm = LayerNorm(weights, f"{name}.ln_post", hidden, WHISPER_EPSILON)
        up, down = (
            linear(weights, {f"model.multi_modal_projector.linear_{number}": width}, hidden, True)
            for number, width in enumerate((hidden, outputs), 1)
        )
        self._project = Mlp(up, activation, down)

    def forward(self, ops: Ops, inputs: AudioInputs) -> Buffer:
        hidden = inputs.cells
        for convolve, taps in zip(self._convolutions, inputs.taps, strict=True):
            hidden = ops.activate(convolve(ops, hidden, taps), Activation.GELU)
        positions = ops.gather(self._positions, inputs.places)
        hidden = ops.add(self._flatten(ops, inputs.by_row(hidden)), positions)
        for block in self._blocks:
            hidden = block(ops, hidden, inputs.item_offsets)
        return self._project(ops, self._norm(ops, hidden))


def _model(config: Qwen3AsrConfig, blueprint: Blueprint) -> Llama:
    model = Llama(config.text_config, blueprint, "model.language_model")
    if blueprint.audio_settings:
        with blueprint.weights.at_least_8_bits():
            model.audio_encoder = _Encoder(
                config.audio_config, blueprint.weights, model.hidden_size
            )
    return model


def _audio(config: Qwen3AsrConfig, settings: ModelConfig) -> AudioProcessor:
    mels = PowerMels.read(settings, settings.get("min_length", Count, 8000))
    return AudioProcessor(config.audio_config.shape, mels, config.audio_token_id, is_one_item=False)


FAMILY = Family(Qwen3AsrConfig, _model, audio=_audio)


def _gguf_audio(header: VisionHeader, text: Settings) -> Settings:
    size = header.audio_keys.size
    own = {
        "num_mel_bins": size("num_mel_bins"),
        "d_model": size("embedding_length"),
        "encoder_layers": size("block_count"),
        "encoder_attention_heads": size("attention.head_count"),
        "encoder_ffn_dim": size("feed_forward_length"),
        "downsample_hidden_size": header.file.tensor("a.conv2d.1.weight").shape[0],
    }
    return {"audio_config": own, "text_config": text | {"rope_parameters": _plain_rope(text)}}


def _plain_rope(text: Settings) -> Settings:
    """The file has Qwen3-VL's three axes, on all of which audio and text have the same position."""
    return {"rope_theta": text["rope_parameters"].get("rope_theta")}


GGUF = Projector(
    "qwen3_asr",
    _gguf_audio,
    {"audio_token_id": "<|audio_pad|>"},
    names={r".*\.linear_(\d)": r"mm.a.mlp.\1"},
)
