"""What the ops' references compute with.

A reference is an op in plain torch. It has static shapes and never reads a value on the host, so
any device that torch reaches can compile or capture it. It computes padded rows too, from whatever
they hold, but never lets them change a live row or any state.
"""

from collections.abc import Mapping
from importlib import import_module
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from ritorno.ir.buffers import Buffer, Matrix


class _LazyTorch:
    """Stands for torch, which the default install lacks, until a reference runs."""

    def __getattr__(self, name: str) -> Any:
        value = self.__dict__[name] = getattr(import_module("torch"), name)
        return value


if TYPE_CHECKING:
    import torch as torch

    Tensor: TypeAlias = torch.Tensor
else:
    torch, Tensor = _LazyTorch(), Any


class Extent(NamedTuple):
    """Bounds on a step that its number of tokens does not give."""

    sequences: int = 0
    query: int = 0
    """The most tokens that one sequence has in the step."""
    context: int = 0
    """The most tokens that one sequence has in all."""
    samples_plainly: bool = False
    """Whether no request has a filter, a bias or a penalty, or asks for log probabilities."""


class Frame:
    """Gives a reference the tensors of its launch's buffers."""

    def __init__(self, tensors: Mapping[int, Tensor], extent: Extent) -> None:
        """`tensors` are by the `id` of their buffers."""
        self._tensors, self.extent = tensors, extent
        self._device = next(iter(tensors.values())).device

    def __call__(self, buffer: Buffer) -> Tensor:
        return self._tensors[id(buffer)]

    def floats(self, buffer: Buffer) -> Tensor:
        return self(buffer).float()

    def integers(self, buffer: Buffer) -> Tensor:
        """Return a buffer of one column as a vector."""
        return self(buffer)[:, 0].long()

    def indices(self, buffer: Buffer, count: int) -> Tensor:
        """Return such a vector, with even its padding valid as an index into so many things."""
        return self.integers(buffer).clamp(0, count - 1)

    def weights(self, matrix: Matrix) -> Tensor:
        """Return a plain matrix as [expert, output, input]."""
        return self(matrix.data).view(-1, matrix.stored_rows, matrix.inputs)

    def is_live(self, buffer: Buffer) -> Tensor:
        assert buffer.live
        return self.range(buffer.rows) < self(buffer.live.total)[0] - buffer.live.skipped

    def range(self, count: int) -> Tensor:
        return torch.arange(count, device=self._device)

    def put(self, target: Tensor, rows: Tensor, values: Tensor, is_wanted: Tensor) -> None:
        """Write `values[i]` to the rows of `target` that `rows[i]` lists, where it is wanted. Any
        other write repeats a wanted one, or if there is none, puts back what was there."""
        has_any = is_wanted.any()
        chosen = torch.where(is_wanted, self.range(len(rows)), is_wanted.int().argmax())
        places = (rows.index_select(0, chosen) * has_any).flatten()
        new = values.index_select(0, chosen).reshape(len(places), -1).to(target.dtype)
        target.index_copy_(0, places, torch.where(has_any, new, target.index_select(0, places)))


class PaddedSequences:
    """Lays a step's rows out as [sequence, token], to the frame's extent, and back."""

    def __init__(self, frame: Frame, offsets: Buffer, sequences: Buffer, rows: int) -> None:
        """`sequences` is any buffer with a row for each, and `rows` the step's capacity."""
        self.count = count = min(frame.extent.sequences, sequences.rows)
        self.width = width = min(frame.extent.query, rows)
        self.is_live = frame.is_live(sequences)[:count]
        bounds = frame.integers(offsets)
        starts, ends = bounds[:count] * self.is_live, bounds[1 : count + 1] * self.is_live
        self.lengths = ends - starts
        # A place past a sequence's end repeats its last token, which keeps it finite.
        self.places = torch.minimum(frame.range(width), self.lengths[:, None] - 1).clamp(min=0)
        self._rows = (starts[:, None] + self.places).clamp(max=rows - 1).flatten()
        row = frame.range(rows)
        owner = ((row[:, None] >= ends) & self.is_live).sum(1).clamp(max=count - 1)
        self._cells = owner * width + (row - starts[owner]).clamp(0, width - 1)

    def padded(self, rows: Tensor) -> Tensor:
        return rows.index_select(0, self._rows).unflatten(0, (self.count, self.width))

    def flat(self, padded: Tensor) -> Tensor:
        return padded.reshape(self.count * self.width, -1).index_select(0, self._cells)
