"""Names a checkpoint's tensors, or parts of them, and says what can be asked of their source."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ritorno.ir.buffers import NO_GROUPS, DType, Groups, WeightFormat
from ritorno.ir.coded import scalings_of
from ritorno.ir.host_arrays import HostArray

Shape = tuple[int, ...]
Spans = Sequence[range] | None
"""Some of a tensor's rows, in ascending order. None stands for all."""

_RUN_WEIGHTS = 1 << 20


@dataclass(frozen=True)
class Tensor:
    """A tensor as it is saved, read as rows of its last dimension unless `row_length` is given."""

    name: str
    shape: Shape
    row_length: int | None = None
    kept: range | None = None
    """The rows that are wanted of each `period` rows, if not all."""
    period: int = 1
    transposed_rows: int = 0
    """If set, each sheet of so many wanted rows is transposed."""
    order: tuple[int, ...] = ()
    """If set, each run of so many rows is then put in this order."""
    padding: tuple[int, int] = (0, 0)
    """The rows and the columns of zeros that are added after its own."""
    taps: int = 1
    """For a convolution's kernel, whose rows have so many values for each input. They are read tap
    by tap."""
    is_zeroed: bool = False
    """If so, it only lends its shape to a part of a vector that the checkpoint does not have."""

    @property
    def saved_columns(self) -> int:
        return self.row_length or self.shape[-1]

    @property
    def saved_rows(self) -> int:
        return math.prod(self.shape) // self.saved_columns

    @property
    def columns(self) -> int:
        return (self.transposed_rows or self.saved_columns) + self.padding[1]

    @property
    def rows(self) -> int:
        own = self.saved_rows // self.period * len(self.kept) if self.kept else self.saved_rows
        if self.transposed_rows:
            own = own // self.transposed_rows * self.saved_columns
        return own + self.padding[0]

    def transposed(self) -> "Tensor":
        """Swap its last two axes."""
        return replace(self, transposed_rows=self.shape[-2])

    def split(self, *lengths: int) -> list["Tensor"]:
        """Take the first axis as repeats of parts with these lengths, and return each part with its
        repeats joined. A query and a gate for each head are `split(head_size, head_size)`."""
        ends, columns = list(itertools.accumulate(lengths)), math.prod(self.shape[1:])
        return [
            replace(self, row_length=columns, kept=range(end - length, end), period=ends[-1])
            for length, end in zip(lengths, ends, strict=True)
        ]

    @property
    def sheet_rows(self) -> int:
        """Each run of so many of its rows is made from a run of the saved rows, and no others."""
        if self.saved_columns != self.shape[-1] or (self.kept and self.order):
            return self.rows - self.padding[0]
        kept = len(self.kept or [0])
        if not self.transposed_rows:
            return len(self.order) or kept
        sheets = math.lcm(kept, self.transposed_rows) // self.transposed_rows
        return math.lcm(sheets * self.saved_columns, len(self.order) or 1)

    def wanted(self, first_row: int, count: int) -> HostArray | slice:
        """Return an index that picks the wanted rows from a run of saved ones."""
        if not self.kept:
            return slice(None)
        places = np.arange(first_row, first_row + count) % self.period
        return (places >= self.kept.start) & (places < self.kept.stop)


def evens_first(count: int) -> tuple[int, ...]:
    """Return the order that turns pairs of neighbours into two halves."""
    return *range(0, count, 2), *range(1, count, 2)


def row_runs(
    shape: Shape, spans: Spans = None, most_weights: int = _RUN_WEIGHTS
) -> Iterator[slice]:
    """Cut a tensor's rows into runs of about so many weights."""
    step = 32 * max(most_weights // (32 * shape[-1]), 1)
    for span in [range(math.prod(shape[:-1]))] if spans is None else spans:
        yield from (slice(first, min(first + step, span.stop)) for first in span[::step])


def within(spans: Spans, first_row: int, count: int) -> Iterable[slice]:
    """Pick the spans' rows from a run, for a source that can only make whole runs."""
    if spans is None:
        return [slice(None)]
    cut = (slice(max(one.start - first_row, 0), min(one.stop - first_row, count)) for one in spans)
    return (rows for rows in cut if rows.start < rows.stop)


@dataclass(frozen=True)
class Coding:
    """The format that holds a quantized tensor as it is."""

    format: WeightFormat
    groups: Groups = NO_GROUPS

    @classmethod
    def of(cls, format: WeightFormat, is_permuted: bool = False) -> "Coding":
        """For a format whose group is always the same."""
        return cls(format, Groups(format.group, is_permuted) if format.is_coded else NO_GROUPS)


@dataclass(frozen=True)
class QuantizedRows:
    """The form that every scheme decodes to. A weight is (table[code] - zero) * scale * factor."""

    codes: HostArray
    table: HostArray
    """In float16."""
    scales: HostArray
    """In float32, with a column for each group of a row."""
    group: int
    zeros: HostArray | int = 0
    """One for each scale, or one for all."""
    factors: HostArray | float = 1
    """A column with one for each row, or one for all."""
    order: HostArray | None = None
    """The input that each column of codes takes, if not its own."""
    scale_codes: HostArray | None = None
    """The scales as they were saved, if that is in 8 bits."""

    def scalings(self, format: WeightFormat) -> HostArray:
        fields = self.scale_codes
        if fields is None:
            zeros = np.broadcast_to(self.zeros, self.scales.shape).astype(np.uint32)
            fields = self.scales.astype(np.float32).view(np.uint32) | zeros
        return scalings_of(format, self.factors, fields)

    def dequantized(self) -> HostArray:
        groups = np.arange(self.codes.shape[1]) // self.group
        zeros = np.broadcast_to(np.float32(self.zeros), self.scales.shape)[:, groups]
        values: HostArray = self.table[self.codes] - zeros
        values *= (self.scales * np.float32(self.factors))[:, groups]
        return values if self.order is None else values[:, np.argsort(self.order)]


class TensorSource(ABC):
    @abstractmethod
    def has(self, name: str) -> bool: ...

    @abstractmethod
    def check(self, name: str, shape: Shape) -> None: ...

    @abstractmethod
    def read(
        self, name: str, shape: Shape, spans: Spans = None
    ) -> Iterator[tuple[HostArray, DType]]:
        """Yield runs of rows in order, as floats. Each is valid until the next is asked for."""

    @abstractmethod
    def mapped(self, name: str, shape: Shape) -> tuple[HostArray, DType]:
        """Return a tensor of floats whose values are read only when they are used."""

    @abstractmethod
    def integers(self, name: str, count: int) -> list[int]: ...

    def shape_of(self, name: str) -> Shape | None:
        return None

    def unread(self) -> list[str]:
        """List its tensors that have not been checked, under the names that its files give."""
        return []

    def is_zero(self, name: str) -> bool:
        """For a name that `unread` gave."""
        return False

    def value_count(self) -> int:
        """Count the values of all its tensors, or return 0 if that is not known."""
        return 0

    def coding(self, name: str, shape: Shape) -> Coding | None:
        """Return None unless the tensor is quantized, and a format holds it with no loss."""
        return None

    def input_order(self, name: str, shape: Shape) -> HostArray | None:
        """Return the order of a tensor whose coding is permuted."""
        return None

    def has_square_blocks(self, name: str) -> bool:
        """Whether a scale of FP8 spans as many rows as columns, so that it outlasts transposing."""
        return False

    def read_quantized(
        self, name: str, shape: Shape, spans: Spans = None
    ) -> Iterator[QuantizedRows]:
        """Yield the runs of a tensor that has a coding."""
        raise NotImplementedError

    def read_codes(
        self, name: str, shape: Shape, spans: Spans = None
    ) -> Iterator[tuple[HostArray, HostArray]]:
        """Yield the runs of a tensor in a coded format, as `Backend.fill_codes` takes them."""
        coding = self.coding(name, shape)
        assert coding
        for rows in self.read_quantized(name, shape, spans):
            yield rows.codes, rows.scalings(coding.format)

    def exact_dtype(self, name: str) -> DType | None:
        """For a file that mixes types on purpose: the one that holds the tensor's values."""
        return None
