"""Gemma 4's two ways with images: a transformer, and the unified model's one projection."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal

from ritorno.checkpoint.gguf.architecture import Projector
from ritorno.checkpoint.gguf.header import Settings, VisionHeader
from ritorno.checkpoint.model_config import Config, Count, ModelConfig, Positive, Size
from ritorno.checkpoint.tensors import Tensor
from ritorno.checkpoint.weights import Weights
from ritorno.core.errors import RequestError
from ritorno.core.request_limits import MAX_SAMPLED_FRAMES
from ritorno.ir.buffers import Buffer, DType
from ritorno.ir.ops import Ops
from ritorno.ir.ops.rope import MAX_HEAD_SIZE
from ritorno.layers.configs import ACTIVATIONS, ActivationName, Layers, RopeConfig, rope_settings
from ritorno.layers.image_processor import (
    BICUBIC,
    ImageProcessor,
    ImageTokens,
    Layout,
    Sides,
    resampling,
)
from ritorno.layers.linear import exact_linear, linear, linear_of
from ritorno.layers.norms import LayerNorm, RmsNorm
from ritorno.layers.rope import patch_frequencies
from ritorno.layers.video_processor import (
    Footage,
    FrameCount,
    VideoLayout,
    VideoProcessor,
    clock_time,
)
from ritorno.layers.vision import (
    EncoderInputs,
    EncoderShape,
    Layer,
    LearnedPositions,
    PatchSide,
    PixelScaling,
    VisionEncoder,
)

SoftTokens = Literal[70, 140, 280, 560, 1120]

_MOST_SOFT_TOKENS = 1120
_DEFAULT_BUDGET = 280
_DEFAULT_FRAMES = 32
_UNIFIED_EPSILON = 1e-5


@dataclass(frozen=True)
class FilledBudgets(ImageProcessor):
    """An image keeps its aspect, and is resized to the most whole tokens that a budget holds."""

    option_types: ClassVar[Mapping[str, Any]] = {"max_soft_tokens": SoftTokens}
    is_colour_last = True

    budget_tokens: int

    def layout(self, size: Sides, options: Mapping[str, Any], most_tokens: int) -> Layout:
        budget, side = options.get("max_soft_tokens", self.budget_tokens), self.token_side
        if budget > most_tokens:
            raise RequestError(
                f"max_soft_tokens is {budget:,}; this server's memory and --max-num-batched-tokens "
                f"allow {most_tokens:,}"
            )
        factor = math.sqrt(budget * side**2 / math.prod(size))
        grid = [math.floor(factor * length / side) for length in size]
        if not all(grid):
            longer = min(max(size) // min(size), budget)
            grid = [longer, 1] if size[0] > size[1] else [1, longer]
        return self.as_one_item(*grid)


class TimedFrames(VideoProcessor):
    """Each frame is a small image, after a text with its time."""

    option_types: ClassVar[Mapping[str, Any]] = {
        **VideoProcessor.option_types,
        **FilledBudgets.option_types,
    }
    marker = "<|video|>"

    def layout(
        self, footage: Footage, options: Mapping[str, Any], images: ImageProcessor
    ) -> VideoLayout:
        usual = self.settings.get("num_frames", FrameCount, _DEFAULT_FRAMES)
        most = MAX_SAMPLED_FRAMES if "fps" in options else usual
        frames = footage.runs(int(self.frame_count(footage, options, 0, 1, most)))
        budget = {"max_soft_tokens": self.settings.get("max_soft_tokens", SoftTokens, 70)}
        size = images.layout(footage.size, {**budget, **options}, _MOST_SOFT_TOKENS).resized
        times = [clock_time(frame / footage.rate) for frame in frames]
        return VideoLayout(frames, [size], lambda item: " ".join(f"{at} {item}" for at in times))


class Gemma4VisionConfig(Config, ABC):
    patch_size: PatchSide = 16
    pooling_kernel_size: PatchSide = 3
    rms_norm_eps: Positive = 1e-6

    @property
    @abstractmethod
    def merge(self) -> int:
        """How many of the encoder's patches make a token's side."""

    @property
    @abstractmethod
    def table_side(self) -> int: ...

    @abstractmethod
    def encoder(
        self, weights: Weights, settings: ModelConfig, shape: EncoderShape, outputs: int
    ) -> VisionEncoder: ...

    def images(self, settings: ModelConfig, tokens: ImageTokens) -> FilledBudgets:
        patch = self.patch_size * self.pooling_kernel_size // self.merge
        return FilledBudgets(
            tokens, patch, self.merge, resampling(settings, BICUBIC), _budget(settings)
        )

    def shape(self, settings: ModelConfig, is_seen_whole: bool) -> EncoderShape:
        token_pixels = (self.patch_size * self.pooling_kernel_size) ** 2
        return EncoderShape(
            3 * token_pixels // self.merge**2,
            self.merge,
            token_pixels=token_pixels,
            max_pixels=_budget(settings) * token_pixels,
            most_tokens=min(_MOST_SOFT_TOKENS, self.table_side // self.merge),
            positions=LearnedPositions.BY_AXIS,
            table_side=self.table_side,
            is_seen_whole=is_seen_whole,
        )

    def projection(self, weights: Weights, inputs: int, outputs: int) -> Layer:
        norm = RmsNorm(weights, None, inputs, self.rms_norm_eps)
        project = linear(weights, {"model.embed_vision.embedding_projection": outputs}, inputs)
        return lambda ops, rows: project(ops, norm(ops, rows))


def _budget(settings: ModelConfig) -> int:
    return int(settings.get("max_soft_tokens", SoftTokens, _DEFAULT_BUDGET))


class TransformerConfig(Gemma4VisionConfig):
    hidden_size: Size = 768
    intermediate_size: Size = 3072
    num_hidden_layers: Layers = 16
    num_attention_heads: Size = 12
    num_key_value_heads: Size = 12
    head_dim: Size = 64
    hidden_activation: ActivationName = "gelu_pytorch_tanh"
    position_embedding_size: Size = 10_240
    use_clipped_linears: bool = False
    standardize: bool = False
    rope: RopeConfig

    @classmethod
    def respell(cls, given: ModelConfig) -> ModelConfig:
        return given.replace(rope=rope_settings(given).replace(rope_type=None))

    @property
    def merge(self) -> int:
        return self.pooling_kernel_size

    @property
    def table_side(self) -> int:
        return self.position_embedding_size

    def check(self) -> None:
        heads = self.num_attention_heads
        self.require(
            self.num_key_value_heads == heads, "num_key_value_heads", f"it must be {heads}"
        )
        is_sound = self.head_dim % 4 == 0 and self.head_dim <= MAX_HEAD_SIZE
        self.require(is_sound, "head_dim", f"it must be a multiple of 4, up to {MAX_HEAD_SIZE}")
        self.require(self.table_side >= self.merge, "position_embedding_size", "no token fits")

    def encoder(
        self, weights: Weights, settings: ModelConfig, shape: EncoderShape, outputs: int
    ) -> VisionEncoder:
        return _Transformer(self, weights, settings, shape, outputs)


class UnifiedConfig(Gemma4VisionConfig):
    mm_embed_dim: Size = 3840
    mm_posemb_size: Size = 1120

    @property
    def merge(self) -> int:
        return 1

    @property
    def table_side(self) -> int:
        return self.mm_posemb_size

    def encoder(
        self, weights: Weights, settings: ModelConfig, shape: EncoderShape, outputs: int
    ) -> VisionEncoder:
        return _Embedder(self, weights, settings, shape, outputs)


def clipped_linear(
    weights: Weights, name: str, outputs: int, inputs: int, clips: bool, order: tuple[int, ...] = ()
) -> Layer:
    project = linear_of(weights, [Tensor(f"{name}.linear.weight", (outputs, inputs), order=order)])
    if not clips:
        return project
    before, after = (
        weights.vector(*(Tensor(f"{name}.{side}_{end}", (), 1) for end in ("min", "max")))
        for side in ("input", "output")
    )
    return lambda ops, rows: ops.clamp(project(ops, ops.clamp(rows, before)), after)


class _Block:
    def __init__(self, config: TransformerConfig, weights: Weights, name: str) -> None:
        self._config, hidden, size = config, config.hidden_size, config.head_dim
        width, inner = config.num_attention_heads * size, config.intermediate_size
        # Each half of a head turns by an axis of its own. With the middle quarters swapped, each
        # dimension's partner is half a head away, as elsewhere.
        order = tuple(part * size // 4 + at for part in (0, 2, 1, 3) for at in range(size // 4))

        def clipped(part: str, outputs: int, inputs: int, order: tuple[int, ...] = ()) -> Layer:
            own = f"{name}.{part}_proj"
            return clipped_linear(weights, own, outputs, inputs, config.use_clipped_linears, order)

        def head_norm(part: str) -> Buffer:
            return weights.vector(
                Tensor(f"{name}.self_attn.{part}_norm.weight", (size,), 1, order=order)
            )

        self._parts = [
            (clipped("self_attn.q", width, hidden, order), head_norm("q")),
            (clipped("self_attn.k", width, hidden, order), head_norm("k")),
            (clipped("self_attn.v", width, hidden), weights.constant([1] * size)),
        ]
        self._output = clipped("self_attn.o", hidden, width)
        self._gate, self._up = (clipped(f"mlp.{part}", inner, hidden) for part in ("gate", "up"))
        self._down = clipped("mlp.down", hidden, inner)
        self._before_attention, self._after_attention, self._before_mlp, self._after_mlp = (
            RmsNorm(weights, f"{name}.{part}_layernorm", hidden, config.rms_norm_eps)
            for part in ("input", "post_attention", "pre_feedforward", "post_feedforward")
        )

    def __call__(
        self, ops: Ops, hidden: Buffer, offsets: Buffer, angles: Buffer, precision: DType
    ) -> Buffer:
        config, normed = self._config, self._before_attention(ops, hidden)
        heads = config.num_attention_heads
        queries, keys, values = (
            ops.rms_norm(project(ops, normed), weight, config.rms_norm_eps, heads)
            for project, weight in self._parts
        )
        queries = ops.scale(queries, math.sqrt(config.head_dim))  # Its scores are not scaled down.
        projected = ops.concatenate(ops.concatenate(queries, keys), values)
        attended = ops.segment_attention(projected, angles, offsets, heads, precision)
        hidden = ops.add(hidden, self._after_attention(ops, self._output(ops, attended)))
        normed = self._before_mlp(ops, hidden)
        gate = ops.activate(self._gate(ops, normed), ACTIVATIONS[config.hidden_activation])
        fed = self._down(ops, ops.multiply(gate, self._up(ops, normed)))
        return ops.add(hidden, self._after_mlp(ops, fed))


class _Transformer:
    def __init__(
        self,
        config: TransformerConfig,
        weights: Weights,
        settings: ModelConfig,
        shape: EncoderShape,
        outputs: int,
    ) -> None:
        self.shape, self.outputs = shape, outputs
        name, hidden, values = "model.vision_tower", config.hidden_size, shape.patch_values
        usual = PixelScaling.read(settings, None, (1, 1, 1))
        centered = PixelScaling(
            [2 * one for one in usual.scales], [2 * one - 1 for one in usual.offsets]
        )
        self._scale = centered.layer(weights, [0, 1, 2] * (values // 3))
        patches = Tensor(f"{name}.patch_embedder.input_proj.weight", (hidden, values))
        table = f"{name}.patch_embedder.position_embedding_table"
        self._patches = exact_linear(weights, patches)
        self._positions = exact_linear(weights, Tensor(table, (2, shape.table_side, hidden))).weight
        theta = config.rope.rope_theta or 100.0
        self._frequencies = patch_frequencies(weights, config.head_dim, theta, axes=(1, 0))
        self._blocks = [
            _Block(config, weights, f"{name}.encoder.layers.{layer}")
            for layer in range(config.num_hidden_layers)
        ]
        self._standard = [
            weights.vector(Tensor(f"{name}.std_{part}", (hidden,)))
            for part in (("bias", "scale") if config.standardize else ())
        ]
        self._project = config.projection(weights, hidden, outputs)

    def forward(self, ops: Ops, inputs: EncoderInputs) -> Buffer:
        angles = ops.rope_angles(inputs.patch_positions, self._frequencies, 1)
        hidden = self._patches(ops, self._scale(ops, inputs.pixels))
        hidden = ops.add(hidden, inputs.positions(ops, self._positions))
        for block in self._blocks:
            hidden = block(ops, hidden, inputs.item_offsets, angles, self._positions.dtype)
        count = self.shape.token_patches
        sums = ops.sum_groups(inputs.by_token(hidden), count)
        pooled = ops.scale(sums, math.sqrt(hidden.columns) / count)
        if self._standard:
            bias, scale = self._standard
            pooled = ops.multiply(ops.scale(ops.add(ops.scale(pooled, -1), bias), -1), scale)
        return self._project(ops, pooled)


class _Embedder:
    def __init__(
        self,
        config: UnifiedConfig,
        weights: Weights,
        settings: ModelConfig,
        shape: EncoderShape,
        outputs: int,
    ) -> None:
        self.shape, self.outputs = shape, outputs
        name, hidden, values = "model.vision_embedder", config.mm_embed_dim, shape.patch_values
        scaling = PixelScaling.read(settings, None, (1, 1, 1))
        self._scale = scaling.layer(weights, [0, 1, 2] * (values // 3))
        self._patch_norm = LayerNorm(weights, f"{name}.patch_ln1", values, _UNIFIED_EPSILON)
        self._patches = linear(weights, {f"{name}.patch_dense": hidden}, values, bias=True)
        self._hidden_norm = LayerNorm(weights, f"{name}.patch_ln2", hidden, _UNIFIED_EPSILON)
        table = Tensor(f"{name}.pos_embedding", (shape.table_side, 2, hidden), period=2)
        by_axis = (replace(table, kept=range(axis, axis + 1)) for axis in range(2))
        self._positions = exact_linear(weights, *by_axis).weight
        self._final_norm = LayerNorm(weights, f"{name}.pos_norm", hidden, _UNIFIED_EPSILON)
        self._project = config.projection(weights, hidden, outputs)

    def forward(self, ops: Ops, inputs: EncoderInputs) -> Buffer:
        patches = self._patch_norm(ops, self._scale(ops, inputs.pixels))
        hidden = self._hidden_norm(ops, self._patches(ops, patches))
        hidden = self._final_norm(ops, ops.add(hidden, inputs.positions(ops, self._positions)))
        return self._project(ops, inputs.by_token(hidden))


def _gguf_vision(vision: VisionHeader) -> Settings:
    keys, file = vision.keys, vision.file
    side = file.tensor("v.position_embd.weight").rows // 2
    if not keys.get("block_count", Count, 0):
        token_side = math.isqrt(file.tensor("v.patch_embd.weight").columns // 3)
        own = {"mm_embed_dim": keys.size("embedding_length"), "mm_posemb_size": side}
        return {"vision_config": own | {"patch_size": token_side, "pooling_kernel_size": 1}}
    own = vision.encoder() | {
        "num_key_value_heads": keys.size("attention.head_count"),
        "head_dim": file.tensor("v.blk.0.attn_q_norm.weight").rows,
        "pooling_kernel_size": keys.size("projector.scale_factor", 3),
        "position_embedding_size": side,
        "use_clipped_linears": file.has(r"^v\..*input_min"),
        "standardize": file.has(r"^v\.std_bias"),
    }
    return {"vision_config": own}


def _gguf_audio(header: VisionHeader) -> Settings:
    keys, file = header.audio_keys, header.file
    if not keys.get("block_count", Count, 0):
        return {"audio_embed_dim": keys.size("embedding_length")}
    return {
        "hidden_size": keys.size("embedding_length"),
        "num_hidden_layers": keys.size("block_count"),
        "num_attention_heads": keys.size("attention.head_count"),
        "subsampling_conv_channels": [header.rows(f"a.conv1d.{at}.norm") for at in (0, 1)],
        "conv_kernel_size": file.tensor("a.blk.0.conv_dw.weight").columns,
        "output_proj_dims": header.rows("a.pre_encode.out"),
        "use_clipped_linears": file.has(r"^a\..*input_min"),
    }


def _gguf_encoders(header: VisionHeader, text: Settings) -> Settings:
    has_audio = header.file.has(r"^mm\.a\.input_projection")
    return _gguf_vision(header) | {"audio_config": _gguf_audio(header) if has_audio else None}


_GGUF_TOKENS = {
    "audio_token_id": "<|audio|>",
    "boa_token_id": "<|audio>",
    "eoa_token_index": "<audio|>",
    "boi_token_id": "<|image>",
    "eoi_token_id": "<image|>",
    "image_token_id": "<|image|>",
}
GGUF = Projector("gemma4", _gguf_encoders, _GGUF_TOKENS, is_colour_last=True)
GGUF_UNIFIED = Projector("gemma4_unified", _gguf_encoders, _GGUF_TOKENS, is_colour_last=True)
