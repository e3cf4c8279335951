"""Handles to device memory. They give no access to values, so model code cannot read one."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any

from ritorno.ir.splits import Split


class DType(Enum):
    FLOAT32 = ("float32", 4)
    FLOAT16 = ("float16", 2)
    BFLOAT16 = ("bfloat16", 2)
    FLOAT8 = ("float8", 1)
    """E4M3. Only a KV cache on a GPU has it."""
    INT32 = ("int32", 4)
    INT8 = ("int8", 1)
    BYTE = ("byte", 1)

    def __init__(self, label: str, itemsize: int) -> None:
        self.label = label
        self.itemsize = itemsize


@dataclass(slots=True, eq=False)
class Storage:
    """A run of bytes. A temporary or a matrix has no owner until it is placed."""

    nbytes: int
    owner: Any = None
    """The back end's own object for the allocation that holds these bytes."""
    offset_bytes: int = 0
    """Where they start in it. Only a back end turns that into an address or a view."""

    def place(self, within: "Storage", offset_bytes: int = 0) -> None:
        self.owner, self.offset_bytes = within.owner, within.offset_bytes + offset_bytes


@dataclass(slots=True, eq=False)
class LiveRows:
    """Where a kernel reads how many rows are real: the value in `total`, less `skipped`."""

    total: "Buffer"
    skipped: int = 0
    capacity: Callable[[int], int] | None = None
    """The most that `total` can be in a step of so many tokens. None if it is the same in all."""


@dataclass(slots=True, eq=False)
class Buffer:
    """Rows of contiguous columns. If `live` is set, `rows` is only a capacity."""

    storage: Storage
    rows: int
    columns: int
    dtype: DType
    live: LiveRows | None = None
    offset_bytes: int = 0
    gap_columns: int = 0
    """Between one row's end and the next one's start, in a part of a wider buffer."""

    @property
    def start_bytes(self) -> int:
        """Where it starts in the allocation that owns it."""
        return self.storage.offset_bytes + self.offset_bytes

    @property
    def stride(self) -> int:
        """The columns from one row's start to the next one's."""
        return self.columns + self.gap_columns

    @property
    def row_bytes(self) -> int:
        return self.columns * self.dtype.itemsize

    def slice(self, start: int, stop: int) -> "Buffer":
        if not 0 <= start <= stop <= self.rows:
            raise ValueError(f"rows {start} to {stop} are outside a buffer of {self.rows}")
        live = self.live and replace(self.live, skipped=self.live.skipped + start)
        gap = self.gap_columns
        offset = self.offset_bytes + start * self.stride * self.dtype.itemsize
        return Buffer(self.storage, stop - start, self.columns, self.dtype, live, offset, gap)

    def split_columns(self, *widths: int) -> list["Buffer"]:
        """Split it into views of these widths. Ops can read such a view, but the host cannot."""
        if sum(widths) != self.columns:
            raise ValueError(f"parts of {widths} columns do not make up {self.columns}")
        parts, offset = [], self.offset_bytes
        for width in widths:
            gap = self.stride - width
            parts.append(Buffer(self.storage, self.rows, width, self.dtype, self.live, offset, gap))
            offset += width * self.dtype.itemsize
        return parts

    def joined(self, times: int, live: LiveRows | None) -> "Buffer":
        """View each run of so many rows as one row."""
        if self.gap_columns or self.rows % times:
            raise ValueError(f"{self.rows} rows cannot be joined {times} at a time")
        rows, columns = self.rows // times, self.columns * times
        return Buffer(self.storage, rows, columns, self.dtype, live, self.offset_bytes)

    def counted_by(self, total: "Buffer") -> "Buffer":
        return replace(self, live=LiveRows(total))

    def repeated(self) -> "Buffer":
        """View a single row with a stride of 0, so that a kernel finds it at every row number."""
        return replace(self, gap_columns=-self.columns)

    def resized(self, tokens: int) -> "Buffer":
        """Return the rows that a step of so many tokens has room for."""
        live = self.live
        if not live or not live.capacity:
            return self
        rows = min(max(live.capacity(tokens) - live.skipped, 0), self.rows)
        offset, gap = self.offset_bytes, self.gap_columns
        return Buffer(self.storage, rows, self.columns, self.dtype, live, offset, gap)


def unplaced(rows: int, columns: int, dtype: DType, live: LiveRows | None = None) -> Buffer:
    """Make a buffer that has no memory yet."""
    return Buffer(Storage(rows * columns * dtype.itemsize), rows, columns, dtype, live)


class WeightFormat(Enum):
    """Each has a name, its bits for a weight with the scales counted, and the weights in a group
    that shares scales."""

    PLAIN = ("plain", None, None)
    PACKED = ("packed", 12, None)
    """Bfloat16 in 12 bits, with no loss."""
    FP8 = ("fp8", 8.25, 128)
    INT8 = ("int8", 8.5, 32)
    INT8_WIDE = ("int8_wide", 8.125, 128)
    INT4 = ("int4", 4.5, 32)
    # The rest hold a file's own codes and scales. ir/coded.py says how.
    UINT8 = ("uint8", 8.25, None)
    UINT4 = ("uint4", 4.25, None)
    """With a zero point. The matrix gives the group, and the bits are for one of 128."""
    MXFP4 = ("mxfp4", 4.25, 64)
    NVFP4 = ("nvfp4", 4.5, 32)
    Q4_0 = ("q4_0", 4.5, 32)
    Q5_0 = ("q5_0", 5.5, 32)
    Q8_0 = ("q8_0", 8.5, 32)
    Q4_1 = ("q4_1", 5, 32)
    Q5_1 = ("q5_1", 6, 32)
    Q2_K = ("q2_k", 2.625, 256)
    Q3_K = ("q3_k", 3.5625, 256)
    Q4_K = ("q4_k", 4.625, 256)
    Q5_K = ("q5_k", 5.625, 256)
    Q6_K = ("q6_k", 6.5625, 256)
    Q6_1 = ("q6_1", 6.625, 256)
    """Q5_K with one more bit. No file has it."""
    IQ1_S = ("iq1_s", 2.625, 256)
    IQ1_M = ("iq1_m", 3.5625, 256)
    IQ2 = ("iq2", 3.5625, 256)
    """It holds all three of GGUF's IQ2 types."""
    IQ3_XXS = ("iq3_xxs", 4.3125, 256)
    IQ3_S = ("iq3_s", 4.3125, 256)
    IQ4_NL = ("iq4_nl", 4.5, 32)
    IQ4_XS = ("iq4_xs", 4.3125, 256)

    def __init__(self, label: str, bits: float | None, group: int | None) -> None:
        self.label = label
        self.bits = bits
        self.group = group or 0

    @property
    def is_coded(self) -> bool:
        return self.label not in ("plain", "packed", "fp8", "int8", "int8_wide", "int4")

    def bytes_for(self, values: int, dtype: DType) -> int:
        """Count the scales too, but not a layout's padding."""
        return int(values * (self.bits or 8 * dtype.itemsize) / 8)


@dataclass(frozen=True, slots=True)
class Groups:
    """How the inputs of a matrix in a coded format share their scales."""

    size: int = 0
    is_permuted: bool = False
    """Whether each expert stores its inputs in an order of its own, to bring groups together."""


NO_GROUPS = Groups()


@dataclass(slots=True, eq=False)
class Matrix:
    """A weight in the back end's own layout. A gated one holds `outputs` gate rows, then as many
    up rows. Loading makes a packed one plain if its values turn out not to pack."""

    data: Buffer
    """One row, or a row for each expert."""
    outputs: int
    inputs: int
    dtype: DType
    gated: bool = False
    format: WeightFormat = WeightFormat.PLAIN
    groups: Groups = NO_GROUPS
    allows_fp8_inputs: bool = False
    """Whether its inputs may be rounded to FP8 too, where that makes a product faster."""
    output_split: Split | None = None
    expert_split: Split | None = None
    """With one of these, it is a rank's part of a larger matrix's stored rows or experts."""

    @property
    def stored_rows(self) -> int:
        return self.outputs * (2 if self.gated else 1)

    @property
    def whole_rows(self) -> int:
        return self.output_split.width if self.output_split else self.stored_rows

    @property
    def whole_experts(self) -> int:
        return self.expert_split.width if self.expert_split else self.data.rows

    @property
    def whole_values(self) -> int:
        return self.whole_experts * self.whole_rows * self.inputs

    @property
    def format_label(self) -> str:
        return self.dtype.label if self.format is WeightFormat.PLAIN else self.format.label

    def require_room(self, first_row: int, rows: int, inputs: int) -> None:
        if inputs != self.inputs or not 0 <= first_row <= self.stored_rows - rows:
            raise ValueError(
                f"{rows} x {inputs} values do not fit at row {first_row} of "
                f"{self.stored_rows} x {self.inputs}"
            )

    def expert(self, number: int) -> "Matrix":
        return replace(self, data=self.data.slice(number, number + 1))


@dataclass(frozen=True, slots=True)
class RowTable:
    """An embedding that stays as it was saved, in parts of which only the last may be shorter."""

    data: Buffer
    """In the back end's own form."""
    rows: int
    part_rows: int
    columns: int
    dtype: DType


@dataclass(frozen=True, slots=True)
class CacheShape:
    """What one attention layer keeps for each token."""

    heads: int
    key_size: int
    value_size: int
    is_latent: bool = False
    """Whether each value is the start of its key, and so is not stored a second time."""


@dataclass(frozen=True, slots=True)
class KVCache:
    """One layer's keys and values. A row of `blocks` is a block, in the back end's own layout."""

    blocks: Buffer
    shape: CacheShape
    block_size: int
    head_split: Split | None = None
    """If set, `shape` has only one rank's heads."""


@dataclass(frozen=True, slots=True)
class Sequences:
    """How a step's rows divide into sequences, and where their cached tokens are."""

    table_rows: Buffer
    query_offsets: Buffer
    context_lengths: Buffer
    """Including the step's own tokens."""
    block_table: Buffer
    of_outputs: "Sequences | None" = None
    """The same for a step that had only the tokens whose logits are wanted."""


@dataclass(frozen=True, slots=True)
class PooledKeys:
    """One key for each group of tokens, kept beside the block that holds the group's last."""

    rows: Buffer
    group_keys: int
    block_size: int
    block_table: Buffer

    @property
    def block_rows(self) -> int:
        return -(-self.block_size // self.group_keys)

    @property
    def most_tokens(self) -> int:
        """Of one sequence."""
        return self.block_table.columns * self.block_size


@dataclass(frozen=True, slots=True)
class ScanShape:
    heads: int
    head_size: int
    groups: int
    """Heads share B and C in this many groups."""
    state_size: int
    drafts: int = 0
    """The most that a sequence has in a step."""

    @property
    def input_columns(self) -> int:
        """x, B and C."""
        return self.heads * self.head_size + 2 * self.groups * self.state_size

    @property
    def head_floats(self) -> int:
        """A head's state and the inputs of its drafts, with room to pad them to whole vectors."""
        inputs = self.head_size + self.state_size + 1
        return _padded(self.head_size) * self.state_size + self.drafts * _padded(inputs)


DELTA_STRIP = 32
"""The delta rule's kernels take a head's value dimensions this many at a time."""


@dataclass(frozen=True, slots=True)
class DeltaShape:
    key_heads: int
    value_heads: int
    """Each key head serves an equal run of them."""
    key_size: int
    value_size: int
    drafts: int = 0
    """The most that a sequence has in a step."""
    decays_by_channel: bool = False
    """Whether each dimension of a head's keys decays at its own rate."""

    @property
    def head_decays(self) -> int:
        return self.key_size if self.decays_by_channel else 1

    @property
    def input_widths(self) -> tuple[int, int, int]:
        """The columns of q, k and v."""
        keys = self.key_heads * self.key_size
        return keys, keys, self.value_heads * self.value_size

    @property
    def strips(self) -> int:
        return -(-self.value_size // DELTA_STRIP)

    @property
    def head_floats(self) -> int:
        """For each strip of a value head, its state and each draft's k, v and gates."""
        stash = _padded(self.drafts * (self.key_size + DELTA_STRIP + self.head_decays + 1))
        return self.strips * (self.key_size * DELTA_STRIP + stash)


def _padded(floats: int) -> int:
    return floats + -floats % 16


MOVE_WORDS = 6


@dataclass(frozen=True, slots=True)
class Recurrence:
    """How a step's rows divide into sequences, and where their recurrent states are."""

    moves: Buffer
    """For each sequence, the MOVE_WORDS fields of a StateMove."""
    query_offsets: Buffer
