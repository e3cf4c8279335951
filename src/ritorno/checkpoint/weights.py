"""A model's weights: declared and checked first, so that a bad checkpoint fails at once, and then
loaded in one go."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Protocol

import numpy as np

from ritorno.backends.buffers import Buffer, DType, Matrix
from ritorno.backends.interface import Backend, HostArray
from ritorno.core.errors import CheckpointError

Parts = Mapping[str, int]
"""Tensors to be joined along their first axis, with the length of each."""

Shape = tuple[int, ...]
_Tensors = tuple[tuple[str, Shape], ...]


class TensorSource(Protocol):
    def has(self, name: str) -> bool: ...

    def check(self, name: str, shape: Shape) -> None: ...

    def read(self, name: str, shape: Shape) -> Iterator[tuple[HostArray, DType]]:
        """Runs of rows, in order. Each is valid until the next is asked for."""


class Weights:
    """Asking twice for the same tensors gives the same copy, which is how weights are shared."""

    def __init__(self, backend: Backend, source: TensorSource, dtype: DType) -> None:
        self.nbytes = 0
        self._backend = backend
        self._source = source
        self._dtype = dtype
        self._available_bytes = backend.available_bytes()
        self._matrices: dict[_Tensors, Matrix] = {}
        self._vectors: dict[_Tensors, Buffer] = {}
        self._taps: dict[_Tensors, Buffer] = {}

    def has(self, name: str) -> bool:
        return self._source.has(name)

    def matrix(self, parts: Parts, inputs: int, gated: bool = False) -> Matrix:
        return self._matrix(
            {name: (rows, inputs) for name, rows in parts.items()}, inputs, gated, 1
        )

    def exact_matrix(self, name: str, outputs: int, inputs: int) -> Matrix:
        """Kept in float32, whatever the others are."""
        return self._matrix({name: (outputs, inputs)}, inputs, False, 1, DType.FLOAT32)

    def kernel(self, name: str, shape: Shape) -> Matrix:
        """A convolution whose stride is its size, as a matrix over flattened patches."""
        return self._matrix({name: shape}, math.prod(shape[1:]), gated=False, experts=1)

    def experts(self, shapes: Mapping[str, Shape], count: int, gated: bool = False) -> Matrix:
        """The tensors' rows, taken in order, are each expert's matrix in turn."""
        return self._matrix(shapes, next(iter(shapes.values()))[-1], gated, count)

    def vector(self, parts: Parts) -> Buffer:
        """Kept in float32, whatever the matrices are."""
        return self._vector(tuple((name, (length,)) for name, length in parts.items()))

    def row(self, name: str, length: int) -> Buffer:
        """A vector that is saved as a matrix of one row."""
        return self._vector(((name, (1, length)),))

    def taps(self, name: str, channels: int, taps: int) -> Buffer:
        """A depthwise convolution's weights, in float32 with a row for each tap."""
        tensors = ((name, (channels, 1, taps)),)
        self._declare(tensors, DType.FLOAT32)
        return self._taps.setdefault(tensors, self._backend.allocate(taps, channels, DType.FLOAT32))

    def constant(self, *rows: Sequence[float]) -> Buffer:
        buffer = self._backend.allocate(len(rows), len(rows[0]), DType.FLOAT32)
        self._backend.write(buffer, np.array(rows, np.float32))
        return buffer

    def load(self) -> None:
        for tensors, matrix in self._matrices.items():
            self._fill(matrix, tensors)
        for tensors, buffer in self._vectors.items():
            self._backend.write(buffer, self._read_float32(tensors))
        for tensors, buffer in self._taps.items():
            self._backend.write(buffer, self._read_float32(tensors).reshape(-1, buffer.rows).T)

    def _matrix(
        self,
        shapes: Mapping[str, Shape],
        inputs: int,
        gated: bool,
        experts: int,
        dtype: DType | None = None,
    ) -> Matrix:
        tensors = tuple(shapes.items())
        dtype = dtype or self._dtype
        if tensors not in self._matrices:
            outputs = self._declare(tensors, dtype) // (inputs * experts * (1 + gated))
            self._matrices[tensors] = self._backend.allocate_matrix(
                outputs, inputs, dtype, gated, experts
            )
        return self._matrices[tensors]

    def _vector(self, tensors: _Tensors) -> Buffer:
        if tensors not in self._vectors:
            length = self._declare(tensors, DType.FLOAT32)
            self._vectors[tensors] = self._backend.allocate(1, length, DType.FLOAT32)
        return self._vectors[tensors]

    def _fill(self, matrix: Matrix, tensors: _Tensors) -> None:
        filled = 0
        for name, shape in tensors:
            flat = math.prod(shape) // matrix.inputs, matrix.inputs
            for values, dtype in self._source.read(name, flat):
                while len(values):
                    expert, row = divmod(filled, matrix.stored_rows)
                    own, values = np.split(values, [matrix.stored_rows - row])
                    self._backend.fill_matrix(matrix.expert(expert), row, own, dtype)
                    filled += len(own)

    def _read_float32(self, tensors: _Tensors) -> HostArray:
        runs = (run for tensor in tensors for run in self._source.read(*tensor))
        return np.concatenate([_as_float32(values, dtype).ravel() for values, dtype in runs])

    def _declare(self, tensors: _Tensors, dtype: DType) -> int:
        """Check the tensors and make room for them. Returns how many values they have."""
        for name, shape in tensors:
            self._source.check(name, shape)
        values = sum(math.prod(shape) for _, shape in tensors)
        self.nbytes += values * dtype.itemsize
        if self.nbytes > self._available_bytes:
            raise CheckpointError(
                f"the model is too large: in {self._dtype.label} its weights need more than the "
                f"{self._available_bytes / 2**30:,.1f} GiB of memory available"
            )
        return values


def _as_float32(values: HostArray, dtype: DType) -> HostArray:
    if dtype is DType.BFLOAT16:
        return (values.astype(np.uint32) << 16).view(np.float32)
    return values.astype(np.float32)
