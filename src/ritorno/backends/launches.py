"""One class for each op. An instance is a launch: the op with its buffers and scalars."""

from dataclasses import dataclass
from enum import IntEnum
from typing import ClassVar

from ritorno.backends.buffers import (
    Buffer,
    DType,
    KVCache,
    Matrix,
    Recurrence,
    ScanShape,
    Sequences,
)


class Support(IntEnum):
    """The steps in which a launch stays right when it is frozen into a graph."""

    NEVER = 0
    UNIFORM_SINGLE_TOKEN_DECODE = 1
    UNIFORM_BATCH = 2
    ALWAYS = 3


class Activation(IntEnum):
    NONE = 0
    SILU = 1
    GELU = 2
    GELU_TANH = 3


@dataclass(eq=False)
class Launch:
    """Computes the live rows of `out`. A temporary that it reads must be a field of its own."""

    support: ClassVar[Support] = Support.ALWAYS
    cuts_pieces: ClassVar[bool] = False
    """Whether it runs outside the pieces of a piecewise graph even when its support would do."""

    out: Buffer

    @property
    def name(self) -> str:
        return type(self).__name__

    def buffers(self) -> list[Buffer]:
        return [value for value in vars(self).values() if type(value) is Buffer]


@dataclass(eq=False)
class Lookup(Launch):
    table: Buffer
    rows: Buffer
    columns: Buffer


@dataclass(eq=False)
class Embed(Launch):
    tokens: Buffer
    table: Matrix
    scale: float
    overrides: Buffer | None
    override_rows: Buffer | None


@dataclass(eq=False)
class ScaleBytes(Launch):
    source: Buffer
    scales: Buffer
    offsets: Buffer


@dataclass(eq=False)
class Gather(Launch):
    source: Buffer
    indices: Buffer


@dataclass(eq=False)
class Scatter(Launch):
    """`out` lives outside the arena, and `indices` says which of its rows are written."""

    source: Buffer
    indices: Buffer


@dataclass(eq=False)
class LayerNorm(Launch):
    source: Buffer
    weight: Buffer
    bias: Buffer
    epsilon: float


@dataclass(eq=False)
class Concatenate(Launch):
    left: Buffer
    right: Buffer


@dataclass(eq=False)
class RmsNorm(Launch):
    source: Buffer
    weight: Buffer
    epsilon: float
    gate: Buffer | None
    groups: int


@dataclass(eq=False)
class Linear(Launch):
    source: Buffer
    weight: Matrix
    bias: Buffer | None
    residual: Buffer | None
    activation: Activation
    scale: float


@dataclass(eq=False)
class Route(Launch):
    """A row of `out` is the chosen experts' numbers, best first, then their float32 weights."""

    logits: Buffer
    renormalize: bool
    bias: Buffer | None
    least_share: float


@dataclass(eq=False)
class GroupedLinear(Launch):
    source: Buffer
    routing: Buffer
    weight: Matrix
    activation: Activation


@dataclass(eq=False)
class CombineExperts(Launch):
    source: Buffer
    routing: Buffer
    residual: Buffer
    scale: float


@dataclass(eq=False)
class RopeAngles(Launch):
    positions: Buffer
    frequencies: Buffer
    scale: float


@dataclass(frozen=True)
class HeadNorms:
    """An RMS norm over each query head and each key head."""

    query: Buffer
    key: Buffer
    epsilon: float


@dataclass(eq=False)
class RopeAndCache(Launch):
    projected: Buffer
    angles: Buffer | None
    slots: Buffer
    cache: KVCache
    norms: HeadNorms | None
    interleaved: bool


@dataclass(eq=False)
class PagedAttention(Launch):
    cuts_pieces = True

    queries: Buffer
    sequences: Sequences
    cache: KVCache
    scale: float
    window: int | None
    skipped_keys: int


@dataclass(eq=False)
class SegmentAttention(Launch):
    cuts_pieces = True

    projected: Buffer
    angles: Buffer | None
    offsets: Buffer
    heads: int
    precision: DType


@dataclass(eq=False)
class CausalConv(Launch):
    cuts_pieces = True

    source: Buffer
    recurrence: Recurrence
    state: Buffer
    taps: Buffer
    bias: Buffer | None


@dataclass(frozen=True)
class ScanWeights:
    """Each buffer has a value for each head."""

    shape: ScanShape
    step_bias: Buffer
    log_rates: Buffer
    skips: Buffer
    step_limits: tuple[float, float]


@dataclass(eq=False)
class SelectiveScan(Launch):
    cuts_pieces = True

    source: Buffer
    steps: Buffer
    recurrence: Recurrence
    state: Buffer
    weights: ScanWeights


@dataclass(eq=False)
class Sample(Launch):
    logits: Buffer
    table_rows: Buffer
    indices: Buffer
    settings: Buffer
    history: Buffer
    masks: Buffer | None
    mask_rows: Buffer | None
