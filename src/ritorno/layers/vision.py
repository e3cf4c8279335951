"""A vision transformer: patches in, and an embedding for each square of patches out."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Annotated, Protocol

from msgspec import Meta

from ritorno.checkpoint.model_config import Config, ModelConfig, Positive
from ritorno.checkpoint.specs import MatrixSpec
from ritorno.checkpoint.tensors import Tensor, evens_first
from ritorno.checkpoint.weights import Weights
from ritorno.core.errors import CheckpointError
from ritorno.ir.buffers import Buffer, Matrix
from ritorno.ir.launch import Activation
from ritorno.ir.ops import Ops
from ritorno.ir.ops.rope import MAX_HEAD_SIZE
from ritorno.layers.class_tokens import ClassTokens
from ritorno.layers.linear import Layer as Layer
from ritorno.layers.linear import Linear
from ritorno.layers.row_maps import RowMap

PatchSide = Annotated[int, Meta(ge=1, le=64)]
Colour = tuple[float, float, float]

HALF = (0.5, 0.5, 0.5)
CLIP_MEAN, CLIP_DEVIATION = (
    (0.48145466, 0.4578275, 0.40821073),
    (0.26862954, 0.26130258, 0.27577711),
)


class LearnedPositions(Enum):
    """How a patch finds its rows of a table of positions."""

    IN_ORDER = auto()
    BY_AXIS = auto()
    """The sum of its column's and its row's. The table has `table_side` of each, in that order."""
    NEAREST = auto()
    """The table is a square of `table_side`, and a patch has the row that its corner falls in."""
    RESIZED = auto()
    """The table is a square of `table_side`, which is resized to the image, corner to corner."""
    BICUBIC = auto()
    """This and the rest resize it edge to edge."""
    SMOOTHED = auto()
    """Bilinear, over a wider reach where the table shrinks."""
    BILINEAR = auto()
    CROPPED = auto()
    """Bilinear, to a square that holds the image in its corner."""
    ACROSS = auto()
    """Bilinear with zeros outside, as if the patches filled a grid with the sides exchanged."""

    @property
    def is_resized(self) -> bool:
        return self.name not in ("IN_ORDER", "BY_AXIS", "NEAREST")

    @property
    def is_blended(self) -> bool:
        """Whether the table is a vector of weights, and not a matrix."""
        return self.is_resized and self.name != "RESIZED"


@dataclass(frozen=True)
class EncoderShape:
    patch_values: int
    merge: int
    """A token is a square of patches, with so many on a side."""
    window_side: int | None = None
    """In tokens."""
    tile_tokens: int | None = None
    """Set if every item is a square of this many."""
    token_pixels: int = 1
    max_pixels: int = 0
    """Where items are whole images, the checkpoint's default for the area of one."""
    most_tokens: int | None = None
    """In an item, if the family has a limit of its own."""
    positions: LearnedPositions = LearnedPositions.IN_ORDER
    table_side: int = 0
    is_seen_whole: bool = False
    """Whether an item's tokens see each other in the language model, and so must share a step."""
    maps: Mapping[str, RowMap] = field(default_factory=dict)

    @property
    def token_patches(self) -> int:
        return self.merge**2

    @property
    def table_rows(self) -> int:
        """Those that a patch reads."""
        counts = {"BY_AXIS": 2, "BICUBIC": 16, "SMOOTHED": self.table_side**2}
        return counts.get(self.positions.name, 4 if self.positions.is_resized else 1)


@dataclass(frozen=True)
class EncoderInputs:
    """A token's patches are consecutive rows, and so are a window's tokens."""

    pixels: Buffer
    patch_numbers: Buffer
    """Each patch's rows of the table of positions, one after another."""
    patch_positions: Buffer
    """Row and column."""
    item_offsets: Buffer
    window_offsets: Buffer
    tokens: Buffer
    """Has a row for each token."""
    patch_weights: Buffer | None = None
    """Those of a resized table's rows, laid out as a routing to experts is."""
    maps: Mapping[str, Buffer] = field(default_factory=dict)
    """Those that the encoder's shape asks for."""

    def add_positions(self, ops: Ops, hidden: Buffer, table: Matrix | Buffer) -> Buffer:
        if isinstance(table, Matrix):
            return ops.add(hidden, self.positions(ops, table))
        assert self.patch_weights
        return ops.add(hidden, ops.blend_rows(self.patch_weights, table, hidden.columns))

    def positions(self, ops: Ops, table: Matrix) -> Buffer:
        """Return each patch's learned position."""
        rows, patches = ops.embed(self.patch_numbers, table), self.patch_positions
        if (count := rows.rows // patches.rows) == 1:
            return rows
        rows, weights = rows.joined(count, patches.live), self.patch_weights
        return ops.combine_experts(rows, weights) if weights else ops.sum_groups(rows, count)

    def by_token(self, patches: Buffer) -> Buffer:
        """View each token's patches as one row."""
        return patches.joined(patches.rows // self.tokens.rows, self.tokens.live)


class VisionEncoder(Protocol):
    @property
    def shape(self) -> EncoderShape: ...

    @property
    def outputs(self) -> int: ...

    def forward(self, ops: Ops, inputs: EncoderInputs) -> Buffer:
        """Return a row for each token."""


def require_heads(config: Config, key: str, hidden: int, multiple: int = 1) -> None:
    """Check the setting that gives the encoder's number of heads."""
    heads = getattr(config, key)
    config.require(
        hidden % (heads * multiple) == 0 and hidden // heads <= MAX_HEAD_SIZE,
        key,
        f"{hidden} channels must make heads of a multiple of {multiple}, up to {MAX_HEAD_SIZE}",
    )


@dataclass(frozen=True)
class PixelScaling:
    """What the image processor does to each colour's bytes: a product, and then a sum."""

    scales: Sequence[float]
    offsets: Sequence[float]

    @classmethod
    def read(cls, settings: ModelConfig, mean: Colour | None, deviation: Colour) -> "PixelScaling":
        """The last two are defaults. With no mean, the default is not to normalize."""
        factor = settings.get("rescale_factor", Positive, 1 / 255)
        factor = factor if settings.flag("do_rescale", True) else 1
        if not settings.flag("do_normalize", bool(mean)):
            return cls([factor] * 3, [0] * 3)
        means = settings.get("image_mean", Colour, mean or (0, 0, 0))
        deviation = settings.get("image_std", Colour, deviation)
        if not all(deviation):
            raise CheckpointError("image_std has a 0")
        pairs = list(zip(means, deviation, strict=True))
        return cls([factor / own for _, own in pairs], [-middle / own for middle, own in pairs])

    def layer(self, weights: Weights, colours: Sequence[int]) -> Layer:
        """`colours` has that of each of a patch's values."""
        scales = weights.constant([self.scales[colour] for colour in colours])
        offsets = weights.constant([self.offsets[colour] for colour in colours])
        return lambda ops, pixels: ops.scale_bytes(pixels, scales, offsets)


class PatchEmbedding:
    def __init__(
        self, weights: Weights, name: str, shape: tuple[int, ...], bias: bool, scaling: PixelScaling
    ) -> None:
        """`shape` is the convolution's: outputs, colours, and a patch's own dimensions. All but
        the first may be saved as one."""
        kernel = Tensor(f"{name}.weight", shape, row_length=math.prod(shape[1:]))
        self.weight = weights.matrix(MatrixSpec((kernel,), is_exact=True))
        self._bias = weights.vector(Tensor(f"{name}.bias", shape[:1])) if bias else None
        colours = [colour for colour in range(3) for _ in range(self.weight.inputs // 3)]
        self._scale = scaling.layer(weights, colours)

    def __call__(self, ops: Ops, pixels: Buffer) -> Buffer:
        return ops.linear(self._scale(ops, pixels), self.weight, self._bias)


def by_channel(name: str, outputs: int, hidden: int, merge: int) -> Tensor:
    """Name a matrix that takes a token channel by channel. Here it comes patch by patch."""
    return Tensor(f"{name}.weight", (outputs, hidden * merge**2), taps=merge**2)


def in_turn(*layers: Layer) -> Layer:
    return lambda ops, source: functools.reduce(lambda rows, one: one(ops, rows), layers, source)


def activating(activation: Activation) -> Layer:
    return lambda ops, source: ops.activate(source, activation)


def scaled(layer: Layer, factors: Buffer) -> Layer:
    """Follow a layer with a learned factor for each channel, which is known as LayerScale."""
    return lambda ops, source: ops.multiply(layer(ops, source), factors)


def turning_halves(qkv: Sequence[Tensor], head_size: int) -> list[Tensor]:
    """Reorder queries and keys whose neighbours turn together, since halves do so here."""
    order = evens_first(head_size)
    *turned, values = (one if one.kept else one.split(one.shape[0])[0] for one in qkv)
    return [*(replace(one, order=order) for one in turned), values]


@dataclass(frozen=True)
class EncoderBlock:
    attention_norm: Layer
    qkv: Linear
    heads: int
    output: Layer
    mlp_norm: Layer
    mlp: Layer
    windowed: bool = False
    qkv_norm: Layer | None = None

    def __call__(
        self, ops: Ops, hidden: Buffer, offsets: Buffer, angles: Buffer | None = None
    ) -> Buffer:
        projected = self.qkv(ops, self.attention_norm(ops, hidden))
        projected = self.qkv_norm(ops, projected) if self.qkv_norm else projected
        attended = ops.segment_attention(
            projected, angles, offsets, self.heads, self.qkv.weight.dtype
        )
        hidden = ops.add(hidden, self.output(ops, attended))
        return ops.add(hidden, self.mlp(ops, self.mlp_norm(ops, hidden)))


@dataclass(frozen=True)
class VisionTransformer:
    shape: EncoderShape
    patches: Layer
    blocks: Sequence[EncoderBlock]
    norm: Layer
    merger: Layer
    outputs: int
    position_table: Matrix | Buffer | None = None
    frequencies: Buffer | None = None
    """For rotating by row and by column."""
    side_mergers: Mapping[int, Layer] = field(default_factory=dict)
    """Each reads the block of its number, and its result follows the merger's in the output."""
    first_norm: Layer | None = None
    class_tokens: ClassTokens | None = None

    def forward(self, ops: Ops, inputs: EncoderInputs) -> Buffer:
        table, frequencies, classes = self.position_table, self.frequencies, self.class_tokens
        if classes:
            positions, offsets = classes.positions_and_offsets(inputs.maps)
        else:
            positions, offsets = inputs.patch_positions, inputs.item_offsets
        angles = ops.rope_angles(positions, frequencies, 1) if frequencies else None
        hidden, sides = self.patches(ops, inputs.pixels), []
        if table:
            hidden = inputs.add_positions(ops, hidden, table)
        if classes:
            hidden = classes.insert(ops, hidden, inputs.maps)
        if self.first_norm:
            hidden = self.first_norm(ops, hidden)
        for number, block in enumerate(self.blocks):
            hidden = block(
                ops, hidden, inputs.window_offsets if block.windowed else offsets, angles
            )
            if merger := self.side_mergers.get(number):
                sides.append(merger(ops, inputs.by_token(hidden)))
        if classes:
            hidden = classes.remove(ops, hidden, inputs.maps)
        merged = self.merger(ops, inputs.by_token(self.norm(ops, hidden)))
        return functools.reduce(ops.concatenate, sides, merged)
