"""One class for each op. An instance is a launch: the op with its buffers and scalars.

Models record only plain launches. The fields that are marked as fused, and the launches at the end
of this file, come from the passes in graphs/passes.
"""

from dataclasses import dataclass

from ritorno.ir.buffers import (
    Buffer,
    DeltaShape,
    DType,
    KVCache,
    Matrix,
    PooledKeys,
    Recurrence,
    RowTable,
    ScanShape,
    Sequences,
)
from ritorno.ir.launch import Activation, Launch


@dataclass(eq=False)
class RowWise(Launch):
    is_row_wise = True

    source: Buffer


@dataclass(eq=False)
class Add(RowWise):
    addend: Buffer


@dataclass(eq=False)
class Multiply(RowWise):
    """`factor` may have fewer columns, each of which then multiplies a whole group."""

    factor: Buffer


@dataclass(eq=False)
class Scale(RowWise):
    scale: float


@dataclass(eq=False)
class Activate(RowWise):
    activation: Activation


@dataclass(eq=False)
class Glu(RowWise):
    activation: Activation
    groups: int


@dataclass(eq=False)
class ClampedGlu(RowWise):
    limit: float
    alpha: float
    groups: int


@dataclass(eq=False)
class Clamp(RowWise):
    bounds: Buffer


@dataclass(eq=False)
class Repeat(RowWise):
    pass


@dataclass(eq=False)
class GroupDots(RowWise):
    other: Buffer


@dataclass(eq=False)
class Concatenate(RowWise):
    right: Buffer
    groups: int


@dataclass(eq=False)
class ScaleBytes(RowWise):
    scales: Buffer
    offsets: Buffer


@dataclass(eq=False)
class LayerNorm(RowWise):
    weight: Buffer
    bias: Buffer
    epsilon: float


@dataclass(eq=False)
class RmsNorm(RowWise):
    weight: Buffer
    epsilon: float
    groups: int
    gate: Buffer | None = None
    """Fused: the source is first multiplied by silu(gate)."""


@dataclass(eq=False)
class Linear(RowWise):
    """The fields after `bias` are fused, and apply in their order."""

    weight: Matrix
    bias: Buffer | None
    activation: Activation = Activation.NONE
    glu: bool = False
    scale: float = 1
    residual: Buffer | None = None


@dataclass(frozen=True)
class RouterSpec:
    """Experts are weighed by a softmax over all of them, or else by a sigmoid each."""

    top_k: int
    renormalize: bool = True
    """Whether the chosen experts' weights are divided by their sum."""
    min_weight_sum: float = 0
    sum_epsilon: float = 0
    is_sigmoid: bool = False
    groups: int = 1
    top_groups: int = 1
    """A group of experts scores the sum of its best two, and only so many groups compete."""


@dataclass(eq=False)
class Route(RowWise):
    """A row of `out` is the chosen experts' numbers, best first, then their float32 weights."""

    spec: RouterSpec
    bias: Buffer | None
    scales: Buffer | None


@dataclass(eq=False)
class GroupedLinear(RowWise):
    """With no `routing`, a row takes every expert in order. The fields after `bias` are fused."""

    routing: Buffer | None
    weight: Matrix
    bias: Buffer | None
    activation: Activation = Activation.NONE
    glu: bool = False

    @property
    def top_k(self) -> int:
        return self.routing.columns // 2 if self.routing else self.weight.data.rows


@dataclass(eq=False)
class CombineExperts(RowWise):
    """With no `routing`, every weight is 1. The fields after it are fused."""

    routing: Buffer | None
    scale: float = 1
    residual: Buffer | None = None


@dataclass(eq=False)
class Lookup(Launch):
    table: Buffer
    rows: Buffer
    columns: Buffer
    unless: Buffer | None = None
    otherwise: int = 0


@dataclass(frozen=True)
class NgramHashing:
    constants: Buffer
    """In 64 bits: a multiplier for each place, then each head's first row and number of rows."""
    longest: int
    heads_per_length: int
    separator: int


@dataclass(eq=False)
class HashNgrams(Launch):
    history: Buffer
    rows: Buffer
    positions: Buffer
    hashing: NgramHashing


@dataclass(eq=False)
class TableRows(Launch):
    indices: Buffer
    table: RowTable


@dataclass(eq=False)
class PositionScales(Launch):
    positions: Buffer
    period: int
    growth: float


@dataclass(eq=False)
class Embed(Launch):
    tokens: Buffer
    table: Matrix


@dataclass(eq=False)
class Gather(Launch):
    source: Buffer
    indices: Buffer
    otherwise: Buffer | None = None


@dataclass(eq=False)
class Scatter(Launch):
    """`out` lives outside the arena, and `indices` says which of its rows are written."""

    writes_state = True

    source: Buffer
    indices: Buffer

    @property
    def live_buffer(self) -> Buffer:
        return self.indices


@dataclass(eq=False)
class RopeAngles(Launch):
    positions: Buffer
    frequencies: Buffer
    scale: float


@dataclass(frozen=True)
class Rotation:
    angles: Buffer
    """It has a column for each of a head's first dimensions, and the others do not turn."""
    interleaved: bool = False
    """Whether neighbours turn together, and not the two halves. They come out as halves."""


@dataclass(eq=False)
class Rope(RowWise):
    rotation: Rotation
    head_size: int


@dataclass(eq=False)
class StoreKv(Launch):
    """`out` is the cache's blocks."""

    writes_state = True

    keys: Buffer
    values: Buffer | None
    slots: Buffer
    cache: KVCache

    @property
    def live_buffer(self) -> Buffer:
        return self.keys


@dataclass(eq=False)
class SelectKeys(Launch):
    queries: Buffer
    pooled: PooledKeys
    rows: Buffer
    positions: Buffer
    most_groups: int


@dataclass(frozen=True)
class Visibility:
    """Which keys a token sees. By default they are its own and all earlier ones."""

    window: int | None = None
    """It counts the token itself."""
    skipped_keys: int = 0
    """No token sees the first so many positions."""
    later_keys: Buffer | None = None
    """For each token, how many after itself it sees too. They must be in the same step."""
    selected: Buffer | None = None
    """For each token, a bit for each group of keys."""
    group_keys: int = 0


@dataclass(eq=False)
class PagedAttention(Launch):
    cuts_pieces = True

    queries: Buffer
    sequences: Sequences
    cache: KVCache
    scale: float
    visible: Visibility
    sinks: Buffer | None


@dataclass(frozen=True)
class Distances:
    """What the distance from a query to a key does, within a segment."""

    reach: int = 0
    """A query sees only so many keys to each side. 0 is no limit."""
    biases: Buffer | None = None
    """For each bucket and head, what is added to the score."""
    buckets: Buffer | None = None
    """That of each distance, from the farthest behind to the farthest ahead."""


@dataclass(eq=False)
class PoolRows(Launch):
    source: Buffer
    spans: Buffer
    mode: str


@dataclass(frozen=True)
class AdapterSlots:
    """Of one linear layer, with a row for each slot. ir/adapter_layout.py gives the layout."""

    weights: Buffer
    parts: Buffer
    max_rank: int
    widest_part: int


@dataclass(eq=False)
class LowRank(RowWise):
    slots: Buffer
    adapters: AdapterSlots
    bias: Buffer | None


@dataclass(eq=False)
class SegmentAttention(Launch):
    cuts_pieces = True

    projected: Buffer
    angles: Buffer | None
    offsets: Buffer
    heads: int
    precision: DType
    distances: Distances


@dataclass(eq=False)
class Recurrent(Launch):
    """A row of `state` is a slot, which carries one sequence from step to step."""

    cuts_pieces = writes_state = True

    source: Buffer
    recurrence: Recurrence
    state: Buffer


@dataclass(eq=False)
class CausalConv(Recurrent):
    taps: Buffer
    bias: Buffer | None
    activation: Activation = Activation.NONE
    """Fused."""


@dataclass(frozen=True)
class ScanWeights:
    """Each buffer has a value for each head."""

    shape: ScanShape
    dt_bias: Buffer
    a_log: Buffer
    skip_weights: Buffer
    dt_limits: tuple[float, float]


@dataclass(eq=False)
class SelectiveScan(Recurrent):
    dt: Buffer
    weights: ScanWeights


@dataclass(frozen=True)
class DeltaWeights:
    """Each buffer has a value for each value head."""

    shape: DeltaShape
    dt_bias: Buffer
    a_log: Buffer


@dataclass(eq=False)
class DeltaRule(Recurrent):
    a: Buffer
    b: Buffer
    weights: DeltaWeights


@dataclass(eq=False)
class Sample(Launch):
    writes_state = True

    logits: Buffer
    table_rows: Buffer
    indices: Buffer
    settings: Buffer
    history: Buffer
    masks: Buffer | None
    mask_rows: Buffer | None


@dataclass(eq=False)
class ActivateAndMultiply(RowWise):
    activation: Activation
    factor: Buffer


@dataclass(frozen=True)
class HeadNorms:
    """An RMS norm over each query head and each key head."""

    query: Buffer
    key: Buffer
    epsilon: float


@dataclass(eq=False)
class RopeAndCache(Launch):
    """Normalises and rotates queries and keys, stores keys and values, and outputs the queries."""

    writes_state = True

    queries: Buffer
    store: StoreKv
    rotation: Rotation
    norms: HeadNorms | None
