"""A model's weights: declared and checked first, so that a bad checkpoint fails at once, and then
loaded in one go."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Protocol

import numpy as np

from ritorno.backends.buffers import Buffer, DType, Matrix
from ritorno.backends.interface import Backend, HostArray
from ritorno.core.errors import CheckpointError

Parts = Mapping[str, int]
"""Tensors to be joined along their first axis, with the length of each."""


class TensorSource(Protocol):
    def check(self, name: str, shape: tuple[int, ...]) -> None: ...

    def read(self, name: str, shape: tuple[int, ...]) -> Iterator[tuple[HostArray, DType]]:
        """Runs of rows, in order. Each is valid until the next is asked for."""


class Weights:
    def __init__(self, backend: Backend, source: TensorSource, dtype: DType) -> None:
        self.nbytes = 0
        self._backend = backend
        self._source = source
        self._dtype = dtype
        self._available_bytes = backend.available_bytes()
        self._matrices: list[tuple[Matrix, Parts]] = []
        self._vectors: list[tuple[Buffer, Parts]] = []

    def matrix(self, parts: Parts, inputs: int, gated: bool = False) -> Matrix:
        for name, rows in parts.items():
            self._source.check(name, (rows, inputs))
        rows = sum(parts.values())
        self._count(rows * inputs * self._dtype.itemsize)
        outputs = rows // 2 if gated else rows
        matrix = self._backend.allocate_matrix(outputs, inputs, self._dtype, gated)
        self._matrices.append((matrix, parts))
        return matrix

    def vector(self, parts: Parts) -> Buffer:
        """Kept in float32, whatever the matrices are."""
        for name, length in parts.items():
            self._source.check(name, (length,))
        self._count(sum(parts.values()) * DType.FLOAT32.itemsize)
        buffer = self._backend.allocate(1, sum(parts.values()), DType.FLOAT32)
        self._vectors.append((buffer, parts))
        return buffer

    def constant(self, values: Sequence[float]) -> Buffer:
        buffer = self._backend.allocate(1, len(values), DType.FLOAT32)
        self._backend.write(buffer, np.array(values, np.float32))
        return buffer

    def load(self) -> None:
        for matrix, parts in self._matrices:
            row = 0
            for name, rows in parts.items():
                for values, dtype in self._source.read(name, (rows, matrix.inputs)):
                    self._backend.fill_matrix(matrix, row, values, dtype)
                    row += len(values)
        for buffer, parts in self._vectors:
            pieces = [
                _as_float32(values, dtype)
                for name, length in parts.items()
                for values, dtype in self._source.read(name, (length,))
            ]
            self._backend.write(buffer, np.concatenate(pieces, axis=1))

    def _count(self, nbytes: int) -> None:
        self.nbytes += nbytes
        if self.nbytes > self._available_bytes:
            raise CheckpointError(
                f"the model is too large: in {self._dtype.label} its weights need more than the "
                f"{self._available_bytes / 2**30:,.1f} GiB of memory available"
            )


def _as_float32(values: HostArray, dtype: DType) -> HostArray:
    if dtype is DType.BFLOAT16:
        return (values.astype(np.uint32) << 16).view(np.float32)
    return values.astype(np.float32)
