"""Random tensors of any name and shape, for `--load-format dummy`."""

import math
import re
import zlib
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from ritorno.checkpoint.tensors import Coding, Spans, TensorSource, row_runs, within
from ritorno.ir.buffers import DType
from ritorno.ir.coded import FORMS, Fields, scalings_of
from ritorno.ir.host_arrays import HostArray

_POOL_VALUES = 1 << 22
# Fields for a scale of 1, or in the kinds that are not listed for a small one.
_FIELDS = defaultdict(
    lambda: [0x0404],
    {Fields.ZERO_POINT: [8, 0x3F80], Fields.EXPONENTS: [0x7F7F], Fields.FLOAT8: [0x3838]},
)


class RandomSource(TensorSource):
    """Cuts every tensor from one pool of values, since drawing billions would take minutes."""

    def __init__(self, coding: Coding | None = None, coded_names: str = "") -> None:
        """The matrices whose names match the pattern are of the coding."""
        self._coding, self._coded_names = coding, re.compile(coded_names)
        values = np.random.default_rng(0).standard_normal(_POOL_VALUES, np.float32) * 0.02
        self._pool = (values.view(np.uint32) >> 16).astype(np.uint16)

    def has(self, name: str) -> bool:
        """Only asked of a tensor that is optional, or is another's second name."""
        return False

    def check(self, name: str, shape: tuple[int, ...]) -> None:
        """Any tensor can be made."""

    def read(
        self, name: str, shape: tuple[int, ...], spans: Spans = None
    ) -> Iterator[tuple[HostArray, DType]]:
        rows, columns = math.prod(shape[:-1]), shape[-1]
        if len(shape) == 1 and name.endswith("weight"):
            yield np.ones((1, columns), np.float32), DType.FLOAT32  # A norm.
            return
        rows_per_read = _POOL_VALUES // 2 // columns
        for first in range(0, rows, rows_per_read):
            start = zlib.crc32(f"{name} {first}".encode()) % (_POOL_VALUES // 2)
            count = min(rows_per_read, rows - first) * columns
            values = self._pool[start : start + count].reshape(-1, columns)
            yield from ((values[own], DType.BFLOAT16) for own in within(spans, first, len(values)))

    def coding(self, name: str, shape: tuple[int, ...]) -> Coding | None:
        return self._coding if self._coded_names.search(name) else None

    def read_codes(
        self, name: str, shape: tuple[int, ...], spans: Spans = None
    ) -> Iterator[tuple[HostArray, HostArray]]:
        assert self._coding
        format, groups = self._coding.format, -(-shape[-1] // self._coding.groups.size)
        form = FORMS[format]
        for rows in row_runs(shape):
            count = rows.stop - rows.start
            codes = np.resize(self._pool, (count, shape[-1])).astype(np.uint8)
            fields = np.resize(_FIELDS[form.fields], (count, groups * form.field_count))
            scalings = scalings_of(format, 1 / (16 << form.code_bits), fields.astype(np.uint16))
            for own in within(spans, rows.start, count):
                yield codes[own] >> 8 - form.code_bits, scalings[own]

    def mapped(self, name: str, shape: tuple[int, ...]) -> tuple[HostArray, DType]:
        """Zeros, which take no memory."""
        return np.zeros(shape, np.uint16), DType.BFLOAT16

    def integers(self, name: str, count: int) -> list[int]:
        return [zlib.crc32(f"{name} {number}".encode()) for number in range(count)]
