"""What audio encoders share: frames in, convolutions that thin them out, and rows out."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from ritorno.checkpoint.tensors import Tensor
from ritorno.checkpoint.weights import Weights
from ritorno.ir.buffers import Buffer, KVCache
from ritorno.ir.launch import Activation
from ritorno.ir.ops import Ops
from ritorno.layers.caches import CrossSpec
from ritorno.layers.linear import Linear, linear, linear_of
from ritorno.layers.mlp import plain_mlp
from ritorno.layers.norms import LayerNorm
from ritorno.layers.vision import EncoderBlock

TAPS = 3
"""Along each axis of each convolution. One lies outside at either end, where there are zeros."""
WHISPER_EPSILON = 1e-5


@dataclass(frozen=True)
class AudioShape:
    frame_values: int
    item_frames: int
    """The most in one item."""
    strides: tuple[int, ...] = ()
    """Those of the convolutions, in order."""
    is_planar: bool = False
    """Whether they also move across a frame's values, which otherwise are their channels."""
    is_time_last: bool = False
    """Whether time is then the last axis of their kernels."""
    piece_frames: int | None = None
    """If set, each run of so many frames is convolved alone, the last filled up with zeros."""
    earlier_rows: int = 0
    """How many rows `AudioInputs.earlier` lists for each."""
    is_one_token: bool = False
    """Whether every item is a clip of `item_frames`, which takes no place in the prompt."""

    def rows(self, frames: int) -> int:
        """Count the encoder's rows for an item of so many frames."""
        stride = math.prod(self.strides)
        pieces, rest = divmod(frames, piece := self.piece_frames or self.item_frames)
        return pieces * -(-piece // stride) + -(-rest // stride)

    def tokens(self, frames: int) -> int:
        return self.rows(frames) // self.token_rows

    @property
    def token_rows(self) -> int:
        return self.rows(self.item_frames) if self.is_one_token else 1

    @property
    def widths(self) -> list[int]:
        """How many cells a frame has, before the convolutions and after each."""
        widths = [self.frame_values if self.is_planar else 1]
        for stride in self.strides:
            widths.append(-(-widths[-1] // stride))
        return widths

    @property
    def taps(self) -> int:
        return TAPS * TAPS if self.is_planar else TAPS


@dataclass(frozen=True)
class Taps:
    """What one convolution reads."""

    sources: Buffer
    """For each output cell, the input cell under each tap, or -1."""
    outputs: Buffer
    """Has a row for each output cell."""


@dataclass(frozen=True)
class AudioInputs:
    cells: Buffer
    """The frames' values, with a row for each cell."""
    taps: Sequence[Taps]
    places: Buffer
    """Each row's number within its piece, or else within its item."""
    earlier: Buffer
    """For each row, a list of the rows up to itself. Those before its item are -1."""
    item_offsets: Buffer
    cross_caches: Mapping[CrossSpec, KVCache]
    cross_slots: Buffer
    """Each row's in those."""

    def by_row(self, cells: Buffer) -> Buffer:
        """View the last convolution's cells of each frame as one row."""
        return cells.joined(cells.rows // self.places.rows, self.places.live)


class AudioEncoder(Protocol):
    @property
    def shape(self) -> AudioShape: ...

    @property
    def outputs(self) -> int: ...

    def forward(self, ops: Ops, inputs: AudioInputs) -> Buffer:
        """Return what the media cache keeps of each row."""


class Convolution:
    def __init__(
        self, weights: Weights, name: str, inputs: int, outputs: int, shape: AudioShape, bias: bool
    ) -> None:
        size = outputs, inputs, *[TAPS] * (1 + shape.is_planar)
        kernel = Tensor(f"{name}.weight", size, inputs * shape.taps, taps=shape.taps)
        with weights.exactly():
            self._product = linear_of(
                weights, [kernel], [Tensor(f"{name}.bias", (outputs,))] * bias
            )
        self._zeros = weights.activations([0] * inputs)

    def __call__(self, ops: Ops, cells: Buffer, taps: Taps) -> Buffer:
        under = ops.gather(cells, taps.sources, otherwise=self._zeros)
        return self._product(ops, under.joined(under.rows // taps.outputs.rows, taps.outputs.live))


def sinusoids(weights: Weights, count: int, width: int) -> Buffer:
    """Make a row for each position: its sines, and then its cosines."""
    rates = [10_000 ** (-at / max(width // 2 - 1, 1)) for at in range(width // 2)]
    waves = math.sin, math.cos
    return weights.activations(
        *([wave(place * rate) for wave in waves for rate in rates] for place in range(count))
    )


def biased_projections(
    weights: Weights, name: str, parts: str, hidden: int, has_key_bias: bool = False
) -> Linear:
    """Join some of an attention layer's q, k and v."""
    names = [f"{name}.{part}_proj" for part in parts]
    biases = [Tensor(f"{one}.bias", (hidden,)) for one in names]
    if not has_key_bias:
        zeros = Tensor(f"{name}.v_proj.bias", (hidden,), is_zeroed=True)
        biases = [zeros if part == "k" else one for part, one in zip(parts, biases, strict=True)]
    return linear_of(weights, [Tensor(f"{one}.weight", (hidden, hidden)) for one in names], biases)


def whisper_block(
    weights: Weights,
    name: str,
    hidden: int,
    inner: int,
    heads: int,
    activation: Activation,
    has_key_bias: bool = False,
) -> EncoderBlock:
    """Qwen's audio encoders have these too."""
    return EncoderBlock(
        LayerNorm(weights, f"{name}.self_attn_layer_norm", hidden, WHISPER_EPSILON),
        biased_projections(weights, f"{name}.self_attn", "qkv", hidden, has_key_bias),
        heads,
        linear(weights, {f"{name}.self_attn.out_proj": hidden}, hidden, bias=True),
        LayerNorm(weights, f"{name}.final_layer_norm", hidden, WHISPER_EPSILON),
        plain_mlp(weights, f"{name}.fc1", f"{name}.fc2", hidden, inner, activation, True),
    )
