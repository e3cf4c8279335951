"""A quick comparison of one instruction set's kernels with another's, for start-up."""

from collections.abc import Callable, Iterator
from typing import cast

import numpy as np

from ritorno.devices.base.interface import Backend, EncodedMatrices
from ritorno.devices.base.matrices import allocate_matrix
from ritorno.ir.buffers import Buffer, CacheShape, DType, Groups, Sequences, WeightFormat
from ritorno.ir.host_arrays import HostArray
from ritorno.ir.ops import Ops

# Odd sizes, with more than one tile of rows and more than one cut of the depth.
_ROWS, _DEPTH, _COLUMNS = 37, 1424, 41
_HEAD_SIZE, _BLOCK_SIZE = 64, 64
_FORMATS = ("PLAIN", "PACKED", "FP8", "INT8", "INT8_WIDE", "INT4", "Q5_K")
_TOLERANCE = 0.08  # Of a usual value. Sets differ in how they round a product's left-hand side.

Case = Callable[[int], HostArray]
"""Computes the last so many rows."""


def first_fault(backend: Backend, reference: Backend) -> str | None:
    """Say what is wrong, if a result is off or depends on its batch."""
    for (name, case), (_, right) in zip(_cases(backend), _cases(reference), strict=True):
        whole, expected = case(_ROWS), right(_ROWS)
        if not np.abs(whole - expected).max() <= _TOLERANCE * expected.std():
            return f"their {name} is wrong"
        if not all(np.array_equal(case(rows), whole[-rows:]) for rows in (1, 6)):
            return f"their {name} depends on the batch"
    return None


def _cases(backend: Backend) -> Iterator[tuple[str, Case]]:
    for name in _FORMATS:
        format = WeightFormat[name]
        yield f"product with {format.label} weights", _product(backend, format)
    yield "attention", _attention(backend)


def _product(backend: Backend, format: WeightFormat) -> Case:
    source, weight = np.split(_values(_ROWS + _COLUMNS, _DEPTH), [_ROWS])
    shape = _COLUMNS, _DEPTH, DType.BFLOAT16, False
    matrix = plain = allocate_matrix(backend, *shape)
    backend.fill_matrix(plain, 0, weight, DType.FLOAT32)
    if format is not WeightFormat.PLAIN:
        matrix = allocate_matrix(backend, *shape, 1, format, Groups(format.group * format.is_coded))
        cast(EncodedMatrices, backend).encode_matrix(matrix, plain)
    return lambda rows: _run(
        backend, lambda ops: ops.linear(_live(backend, source[-rows:]), matrix)
    )


def _attention(backend: Backend) -> Case:
    shape = CacheShape(1, _HEAD_SIZE, _HEAD_SIZE)
    cache = backend.allocate_cache(shape, 1, _BLOCK_SIZE, DType.BFLOAT16)
    queries, keys, values = np.split(_values(3 * _ROWS, _HEAD_SIZE), 3)

    def integers(*numbers: int) -> Buffer:
        return _live(backend, np.array(numbers, np.int32)[:, None], DType.INT32)

    def attend(ops: Ops, rows: int) -> Buffer:
        ops.store_kv(_live(backend, keys), _live(backend, values), integers(*range(_ROWS)), cache)
        sequences = Sequences(integers(0), integers(0, rows), integers(_ROWS), integers(0))
        return ops.paged_attention(_live(backend, queries[-rows:]), sequences, cache, 0.2)

    return lambda rows: _run(backend, lambda ops: attend(ops, rows))


def _values(rows: int, columns: int) -> HostArray:
    """They look random, and need no import of numpy's generators."""
    values = np.sin(np.arange(1, rows * columns + 1, dtype=np.float64) ** 1.5)
    return values.astype(np.float32).reshape(rows, columns)


def _live(backend: Backend, values: HostArray, dtype: DType = DType.FLOAT32) -> Buffer:
    buffer, count = (
        backend.allocate(len(values), values.shape[1], dtype),
        backend.allocate(1, 1, DType.INT32),
    )
    backend.write(buffer, values)
    backend.write(count, np.array([len(values)], np.int32))
    return buffer.counted_by(count)


def _run(backend: Backend, call: Callable[[Ops], Buffer]) -> HostArray:
    """The call's result must be its only temporary."""
    ops = Ops(DType.FLOAT32)
    out = call(ops)
    out.storage.place(backend.allocate(out.rows, out.columns, out.dtype).storage)
    scratch = backend.allocate(1, backend.scratch_bytes(ops.launches), DType.BYTE)
    backend.run([backend.compile(ops.launches, scratch)])
    return backend.read(out)()
