"""Handles to device memory. They give no access to values, so model code cannot read one."""

from dataclasses import dataclass
from enum import Enum
from typing import Any


class DType(Enum):
    FLOAT32 = ("float32", 4)
    FLOAT16 = ("float16", 2)
    BFLOAT16 = ("bfloat16", 2)
    INT32 = ("int32", 4)
    BYTE = ("byte", 1)

    def __init__(self, label: str, itemsize: int) -> None:
        self.label = label
        self.itemsize = itemsize


@dataclass(slots=True, eq=False)
class Storage:
    """A run of bytes. A temporary has no owner until it is placed in the arena."""

    nbytes: int
    owner: Any = None
    """The back end's own object for the allocation that holds these bytes."""
    address: int = 0


@dataclass(slots=True, eq=False)
class LiveRows:
    """Where a kernel reads how many rows are real: the value in `total`, less `skipped`."""

    total: "Buffer"
    skipped: int = 0


@dataclass(slots=True, eq=False)
class Buffer:
    """Rows of contiguous columns. If `live` is set, `rows` is only a capacity."""

    storage: Storage
    rows: int
    columns: int
    dtype: DType
    live: LiveRows | None = None
    offset_bytes: int = 0

    @property
    def address(self) -> int:
        return self.storage.address + self.offset_bytes

    @property
    def row_bytes(self) -> int:
        return self.columns * self.dtype.itemsize

    def slice(self, start: int, stop: int) -> "Buffer":
        if not 0 <= start <= stop <= self.rows:
            raise ValueError(f"rows {start} to {stop} are outside a buffer of {self.rows}")
        live = self.live and LiveRows(self.live.total, self.live.skipped + start)
        offset = self.offset_bytes + start * self.row_bytes
        return Buffer(self.storage, stop - start, self.columns, self.dtype, live, offset)

    def counted_by(self, total: "Buffer") -> "Buffer":
        live = LiveRows(total)
        return Buffer(self.storage, self.rows, self.columns, self.dtype, live, self.offset_bytes)


@dataclass(frozen=True, slots=True)
class Matrix:
    """A weight in the back end's own layout. A gated one holds `outputs` gate rows, then as many
    up rows."""

    data: Buffer
    outputs: int
    inputs: int
    dtype: DType
    gated: bool = False

    @property
    def stored_rows(self) -> int:
        return self.outputs * (2 if self.gated else 1)


@dataclass(frozen=True, slots=True)
class CacheShape:
    """What one attention layer keeps for each token."""

    heads: int
    head_size: int


@dataclass(frozen=True, slots=True)
class KVCache:
    """One layer's keys and values. A row of `blocks` is a block, in the back end's own layout."""

    blocks: Buffer
    shape: CacheShape
    block_size: int


@dataclass(frozen=True, slots=True)
class Sequences:
    """How a step's rows divide into sequences, and where their cached tokens are."""

    table_rows: Buffer
    query_offsets: Buffer
    context_lengths: Buffer
    """Including the step's own tokens."""
    block_table: Buffer
