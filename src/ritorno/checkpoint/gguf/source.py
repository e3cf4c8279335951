"""Serves the tensors that a family asks for from those that a GGUF file has."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ritorno.checkpoint.gguf.blocks import FLOATS, FORMATS, as_floats, codes_and_fields
from ritorno.checkpoint.gguf.file import GgufFile, Stored
from ritorno.checkpoint.tensors import Coding, Shape, Spans, TensorSource, row_runs, within
from ritorno.core.errors import CheckpointError
from ritorno.ir.buffers import DType
from ritorno.ir.coded import scalings_of
from ritorno.ir.host_arrays import HOST_DTYPES, HostArray


@dataclass(frozen=True, eq=False)
class View:
    """What the converter made of one tensor."""

    parts: Sequence[Stored]
    """Their rows follow each other."""
    rows: range | HostArray | None = None
    """Which of those are the tensor's, in its own order."""
    inputs: HostArray | None = None
    """The tensor's column for each stored one."""
    undo: Callable[..., HostArray] | None = None
    """For a small tensor: it makes the values from those of the parts."""

    @property
    def row_count(self) -> int:
        return sum(part.rows for part in self.parts) if self.rows is None else len(self.rows)

    @property
    def is_uniform(self) -> bool:
        return not self.undo and len({part.type for part in self.parts}) == 1

    def gather(self, run: slice, read: Callable[[Stored, HostArray], HostArray]) -> HostArray:
        """Join what `read` gives for each part's share of a run of rows."""
        chosen = (range(self.row_count) if self.rows is None else self.rows)[run]
        rows = np.arange(chosen.start, chosen.stop) if isinstance(chosen, range) else chosen
        if len(self.parts) == 1:
            return read(self.parts[0], rows)
        places, pieces, first = [], [], 0
        for part in self.parts:
            (own,) = np.nonzero((rows >= first) & (rows < first + part.rows))
            if len(own):
                places.append(own)
                pieces.append(read(part, rows[own] - first))
            first += part.rows
        gathered: HostArray = np.concatenate(pieces)[np.argsort(np.concatenate(places))]
        return gathered


class GgufSource(TensorSource):
    def __init__(
        self,
        files: Sequence[GgufFile],
        find: Callable[[str], View | None],
        factors: Mapping[str, Stored],
        multipliers: Sequence[int] = (),
    ) -> None:
        """`factors` has, by a matrix's name, the tensor with its factor or each of its experts'.
        `multipliers` are integers that the metadata holds."""
        self._files, self._find = files, find
        self._factors, self._multipliers = factors, multipliers
        self._stored = {name: one for file in files for name, one in file.tensors.items()}
        self._checked: set[str] = set()

    def has(self, name: str) -> bool:
        return self._find(name) is not None

    def unread(self) -> list[str]:
        scales = {self._factors[name].name for name in self._checked & self._factors.keys()}
        return [name for name in self._stored if name not in self._checked and name not in scales]

    def is_zero(self, name: str) -> bool:
        return not self._stored[name].read().any()

    def value_count(self) -> int:
        return sum(math.prod(one.shape) for file in self._files for one in file.tensors.values())

    def check(self, name: str, shape: Shape) -> None:
        view, count = self._view(name), math.prod(shape)
        first, stored_rows = view.parts[0], sum(part.rows for part in view.parts)
        fits = all(part.columns == first.columns for part in view.parts)
        fits &= not view.undo or all(part.shape == first.shape for part in view.parts)
        fits &= view.row_count * first.columns == count
        if view.rows is not None and fits:
            last = view.rows[-1] if isinstance(view.rows, range) else view.rows.max()
            fits = last < stored_rows
        if len(shape) == len(first.shape) == 2 and not view.undo:
            fits &= first.columns == shape[-1]
        if not fits:
            raise CheckpointError(
                f"the tensor {first.name} has the shape {list(first.shape)}; the file's metadata "
                f"implies {list(shape)} for {name}"
            )
        self._checked.update(part.name for part in view.parts)

    def read(
        self, name: str, shape: Shape, spans: Spans = None
    ) -> Iterator[tuple[HostArray, DType]]:
        view = self._view(name)
        if view.undo or view.parts[0].columns != shape[-1]:
            whole = self._whole(view).reshape(-1, shape[-1])
            yield from ((whole[rows], DType.FLOAT32) for rows in within(spans, 0, len(whole)))
            return
        dtype = self._saved_dtype(view)
        for run in row_runs(shape, spans):
            if dtype:
                values = view.gather(run, Stored.read).view(HOST_DTYPES[dtype])
            else:
                values = view.gather(run, self._floats)
            if view.inputs is not None:
                values = values[:, np.argsort(view.inputs)]
            yield values, dtype or DType.FLOAT32

    def mapped(self, name: str, shape: Shape) -> tuple[HostArray, DType]:
        self.check(name, shape)
        if not (dtype := self._saved_dtype(view := self._view(name))):
            raise CheckpointError(f"the table {view.parts[0].name} cannot have a scale")
        return view.parts[0].mapped().view(HOST_DTYPES[dtype]).reshape(shape), dtype

    def integers(self, name: str, count: int) -> list[int]:
        if (view := self._find(name)) and view.parts[0].type.name == "I32":
            self.check(name, (count,))
            values: list[int] = view.parts[0].read().view(np.int32).tolist()
            return values
        if len(self._multipliers) != count:
            raise CheckpointError(f"{self._files[0].name} must have {count} integers for {name}")
        return list(self._multipliers)

    def exact_dtype(self, name: str) -> DType:
        return self._saved_dtype(self._view(name)) or DType.FLOAT32

    def coding(self, name: str, shape: Shape) -> Coding | None:
        view = self._view(name)
        first = view.parts[0]
        if not (view.is_uniform and first.type in FORMATS and first.columns == shape[-1]):
            return None
        return Coding.of(FORMATS[first.type], is_permuted=view.inputs is not None)

    def input_order(self, name: str, shape: Shape) -> HostArray | None:
        return self._view(name).inputs

    def read_codes(
        self, name: str, shape: Shape, spans: Spans = None
    ) -> Iterator[tuple[HostArray, HostArray]]:
        view = self._view(name)
        type = view.parts[0].type
        for run in row_runs(shape, spans):
            codes, fields = codes_and_fields(view.gather(run, Stored.read), type)
            yield codes, scalings_of(FORMATS[type], view.gather(run, self._row_factors), fields)

    def _view(self, name: str) -> View:
        if not (view := self._find(name)):
            raise CheckpointError(f"{self._files[0].name} has no tensor for {name}")
        return view

    def _saved_dtype(self, view: View) -> DType | None:
        """Return None unless its bytes can be used as they are."""
        has_factors = any(part.name in self._factors for part in view.parts)
        return FLOATS.get(view.parts[0].type) if view.is_uniform and not has_factors else None

    def _whole(self, view: View) -> HostArray:
        if not view.undo:
            return view.gather(slice(None), self._floats)
        return np.ascontiguousarray(view.undo(*map(Stored.values, view.parts)), np.float32)

    def _floats(self, tensor: Stored, rows: HostArray) -> HostArray:
        if len(tensor.shape) == 1:
            return tensor.values()[rows, None]
        values: HostArray = as_floats(tensor.read(rows), tensor.type)
        return values * self._row_factors(tensor, rows)

    def _row_factors(self, tensor: Stored, rows: HostArray) -> HostArray:
        stored = self._factors.get(tensor.name)
        factors = stored.values().ravel() if stored else np.ones(1, np.float32)
        chosen: HostArray = factors[rows * len(factors) // tensor.rows, None]
        return chosen
