"""Gemma 4's two ways with audio: a conformer, and the unified model's one projection."""

import math
from abc import ABC, abstractmethod
from typing import Annotated, Literal

from msgspec import Meta

from ritorno.checkpoint.model_config import Config, ModelConfig, Positive, Size
from ritorno.checkpoint.tensors import Tensor
from ritorno.checkpoint.weights import Weights
from ritorno.ir.buffers import Buffer
from ritorno.ir.launch import Activation
from ritorno.ir.ops import Ops
from ritorno.ir.ops.recent_attention import MAX_RECENT_ROWS
from ritorno.layers.audio import AudioEncoder, AudioInputs, AudioShape, Convolution, sinusoids
from ritorno.layers.audio_processor import (
    SAMPLE_RATE,
    AudioProcessor,
    MagnitudeMels,
    require_usual,
)
from ritorno.layers.configs import ACTIVATIONS, ActivationName, Layers, Taps
from ritorno.layers.linear import Layer, linear
from ritorno.layers.mlp import relu
from ritorno.layers.norms import LayerNorm, RmsNorm
from ritorno.layers.vision import require_heads
from ritorno.models.gemma.gemma4_vision import clipped_linear

PROJECTION = "model.embed_audio.embedding_projection"

_ITEM_TOKENS = 750  # Thirty seconds, which is the most that the models were trained on.
_USUAL_EPSILON = 1e-6  # Some of the conformer's norms take no notice of the config.


class Gemma4AudioConfig(Config, ABC):
    rms_norm_eps: Positive = 1e-6

    @abstractmethod
    def encoder(self, weights: Weights, outputs: int) -> AudioEncoder: ...

    @abstractmethod
    def processor(self, settings: ModelConfig, token: int, *fences: int) -> AudioProcessor: ...

    def projection(self, weights: Weights, inputs: int, outputs: int) -> Layer:
        norm = RmsNorm(weights, None, inputs, self.rms_norm_eps)
        project = linear(weights, {PROJECTION: outputs}, inputs)
        return lambda ops, rows: project(ops, norm(ops, rows))


class ConformerConfig(Gemma4AudioConfig):
    hidden_size: Size = 1024
    num_hidden_layers: Layers = 12
    num_attention_heads: Size = 8
    hidden_act: ActivationName = "silu"
    subsampling_conv_channels: tuple[Size, Size] = (128, 32)
    conv_kernel_size: Taps = 5
    residual_weight: float = 0.5
    attention_chunk_size: Size = 12
    attention_context_left: Annotated[int, Meta(ge=2, le=MAX_RECENT_ROWS)] = 13
    attention_context_right: Literal[0] = 0
    attention_logit_cap: Positive = 50
    use_clipped_linears: bool = True
    gradient_clipping: Annotated[float, Meta(ge=1e9)] = 1e10
    output_proj_dims: Size = 1536

    def check(self) -> None:
        require_heads(self, "num_attention_heads", self.hidden_size, multiple=2)
        is_even = self.attention_chunk_size == self.attention_context_left - 1
        self.require(is_even, "attention_chunk_size", "it must be attention_context_left less 1")
        is_whole = self.subsampling_conv_channels[0] % 4 == 0
        self.require(is_whole, "subsampling_conv_channels", "the first must be a multiple of 4")

    @property
    def shape(self) -> AudioShape:
        bins, taps = self.subsampling_conv_channels[0], self.conv_kernel_size
        return AudioShape(bins, 4 * _ITEM_TOKENS, (2, 2), is_planar=True, earlier_rows=taps)

    def encoder(self, weights: Weights, outputs: int) -> AudioEncoder:
        return _Conformer(self, weights, outputs)

    def processor(self, settings: ModelConfig, token: int, *fences: int) -> AudioProcessor:
        neutral = {"per_bin_mean": None, "per_bin_stddev": None, "input_scale_factor": 1}
        bins = self.shape.frame_values
        require_usual(settings, dither=0, preemphasis=0, feature_size=bins, **neutral)

        def samples(name: str, usual_ms: float) -> int:
            stated = round(settings.get(f"{name}_ms", Positive, usual_ms) * SAMPLE_RATE / 1000)
            return settings.size(name, stated)

        window = samples("frame_length", 20)
        mels = MagnitudeMels(
            window,
            samples("hop_length", 10),
            transform=1 << (window - 1).bit_length() + settings.flag("fft_overdrive"),
            hertz=(
                settings.get("min_frequency", float, 0.0),
                settings.get("max_frequency", Positive, 8000),
            ),
            floor=settings.get("mel_floor", Positive, 1e-3),
        )
        return AudioProcessor(self.shape, mels, token, fences)


class UnifiedAudioConfig(Gemma4AudioConfig):
    audio_embed_dim: Size = 640

    @property
    def shape(self) -> AudioShape:
        return AudioShape(self.audio_embed_dim, _ITEM_TOKENS)

    def encoder(self, weights: Weights, outputs: int) -> AudioEncoder:
        return _Embedder(self, weights, outputs)

    def processor(self, settings: ModelConfig, token: int, *fences: int) -> AudioProcessor:
        require_usual(settings, audio_samples_per_token=self.audio_embed_dim)
        return AudioProcessor(self.shape, None, token, fences, is_one_item=False)


class _Block:
    def __init__(self, config: ConformerConfig, weights: Weights, name: str) -> None:
        self._config, hidden = config, config.hidden_size
        self._activation = ACTIVATIONS[config.hidden_act]

        def clipped(part: str, outputs: int = hidden, inputs: int = hidden) -> Layer:
            own = f"{name}.{part}"
            return clipped_linear(weights, own, outputs, inputs, config.use_clipped_linears)

        def norm(part: str, epsilon: float = _USUAL_EPSILON) -> RmsNorm:
            return RmsNorm(weights, f"{name}.{part}", hidden, epsilon)

        def feed_forward(part: str) -> Layer:
            before, after = norm(f"{part}.pre_layer_norm"), norm(f"{part}.post_layer_norm")
            up = clipped(f"{part}.ffw_layer_1", outputs=4 * hidden)
            down = clipped(f"{part}.ffw_layer_2", inputs=4 * hidden)

            def feed(ops: Ops, rows: Buffer) -> Buffer:
                fed = down(ops, ops.activate(up(ops, before(ops, rows)), self._activation))
                return ops.add(rows, ops.scale(after(ops, fed), config.residual_weight))

            return feed

        self._first_feed, self._last_feed = map(feed_forward, ("feed_forward1", "feed_forward2"))
        self._before, self._after, self._last = (
            norm(f"norm_{part}") for part in ("pre_attn", "post_attn", "out")
        )
        self._projections = [clipped(f"self_attn.{part}_proj") for part in "qkv"]
        self._output = clipped("self_attn.post")
        self._distance_keys = linear(weights, {f"{name}.self_attn.relative_k_proj": hidden}, hidden)
        size = hidden // config.num_attention_heads
        self._gates = weights.vector(Tensor(f"{name}.self_attn.per_dim_scale", (size,)))
        self._before_convolution, self._after_convolution = (
            norm(f"lconv1d.{part}", config.rms_norm_eps) for part in ("pre_layer_norm", "conv_norm")
        )
        self._open = clipped("lconv1d.linear_start", outputs=2 * hidden)
        self._close = clipped("lconv1d.linear_end")
        taps = config.conv_kernel_size
        kernel = weights.taps(Tensor(f"{name}.lconv1d.depthwise_conv1d.weight", (hidden, 1, taps)))
        self._kernel, self._zeros = kernel.joined(taps, None), weights.activations([0] * hidden)

    def __call__(self, ops: Ops, hidden: Buffer, inputs: AudioInputs, distances: Buffer) -> Buffer:
        hidden = self._first_feed(ops, hidden)
        hidden = ops.add(hidden, self._attend(ops, hidden, inputs, distances))
        hidden = ops.add(hidden, self._convolve(ops, hidden, inputs))
        return self._last(ops, self._last_feed(ops, hidden))

    def _attend(self, ops: Ops, hidden: Buffer, inputs: AudioInputs, distances: Buffer) -> Buffer:
        normed = self._before(ops, hidden)
        queries, keys, values = (project(ops, normed) for project in self._projections)
        attended = ops.recent_attention(
            ops.scale(queries, self._gates.columns**-0.5 / math.log(2)),
            ops.scale(keys, math.log2(1 + math.e)),
            values,
            inputs.places,
            self._distance_keys(ops, distances),
            self._gates,
            self._config.attention_logit_cap,
        )
        return self._after(ops, self._output(ops, attended))

    def _convolve(self, ops: Ops, hidden: Buffer, inputs: AudioInputs) -> Buffer:
        opened = self._open(ops, self._before_convolution(ops, hidden))
        values, gates = opened.split_columns(hidden.columns, hidden.columns)
        gated = ops.multiply(values, ops.activate(gates, Activation.SIGMOID))
        under = inputs.by_row(ops.gather(gated, inputs.earlier, otherwise=self._zeros))
        sums = ops.sum_groups(ops.multiply(under, self._kernel), self._config.conv_kernel_size)
        return self._close(ops, ops.activate(self._after_convolution(ops, sums), self._activation))


class _Conformer:
    def __init__(self, config: ConformerConfig, weights: Weights, outputs: int) -> None:
        self.shape, self.outputs = config.shape, outputs
        name, hidden = "model.audio_tower", config.hidden_size
        front, channels = f"{name}.subsample_conv_projection", config.subsampling_conv_channels
        self._convolutions = [
            (
                Convolution(weights, f"{front}.layer{at}.conv", inputs, width, self.shape, False),
                LayerNorm(weights, f"{front}.layer{at}.norm", width, config.rms_norm_eps, False),
            )
            for at, (inputs, width) in enumerate([(1, channels[0]), channels])
        ]
        self._relu, cells = relu(weights), self.shape.widths[-1] * channels[1]
        self._flatten = linear(weights, {f"{front}.input_proj_linear": hidden}, cells)
        reach = config.attention_context_left - 1
        self._distances = sinusoids(weights, reach, hidden).counted_by(weights.indices([reach]))
        self._blocks = [
            _Block(config, weights, f"{name}.layers.{layer}")
            for layer in range(config.num_hidden_layers)
        ]
        width = config.output_proj_dims
        self._output = linear(weights, {f"{name}.output_proj": width}, hidden, bias=True)
        self._project = config.projection(weights, width, outputs)

    def forward(self, ops: Ops, inputs: AudioInputs) -> Buffer:
        hidden = inputs.cells
        for (convolve, norm), taps in zip(self._convolutions, inputs.taps, strict=True):
            hidden = self._relu(ops, norm(ops, convolve(ops, hidden, taps)))
        hidden = self._flatten(ops, inputs.by_row(hidden))
        for block in self._blocks:
            hidden = block(ops, hidden, inputs, self._distances)
        return self._project(ops, self._output(ops, hidden))


class _Embedder:
    def __init__(self, config: UnifiedAudioConfig, weights: Weights, outputs: int) -> None:
        self.shape, self.outputs = config.shape, outputs
        self._project = config.projection(weights, config.audio_embed_dim, outputs)

    def forward(self, ops: Ops, inputs: AudioInputs) -> Buffer:
        return self._project(ops, inputs.by_row(inputs.cells))
