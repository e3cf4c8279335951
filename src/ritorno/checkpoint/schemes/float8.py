"""Weights in FP8.

A weight is E4M3 codes times scales: one for the tensor, one for each row, or one for each block.
Saved scales of activations are not read, since a GPU that rounds them finds each row's own.
"""

import math
from collections.abc import Iterator

import numpy as np

from ritorno.checkpoint.model_config import Size
from ritorno.checkpoint.safetensors import SafetensorsSource
from ritorno.checkpoint.schemes.scheme import Scheme, part_name, read_rows
from ritorno.checkpoint.tensors import Coding, QuantizedRows, Shape, Spans, row_runs
from ritorno.core.errors import CheckpointError
from ritorno.ir.buffers import WeightFormat
from ritorno.ir.host_arrays import HostArray

Block = tuple[Size, Size]

_SAVED_DTYPE = "F8_E4M3"
_GROUP = WeightFormat.FP8.group


def _code_values() -> HostArray:
    codes = np.arange(256, dtype=np.uint16)
    values = ((codes & 0x80) << 8 | (codes & 0x7F) << 7).view(np.float16) * np.float16(256)
    return np.where(codes & 0x7F == 0x7F, np.float16("nan"), values)


CODE_VALUES = _code_values()
EXPONENT_VALUES = np.array([*2.0 ** np.arange(-127, 128), math.nan], np.float32)
EXPONENT_DTYPES = "U8", "F8_E8M0"


class Float8(Scheme):
    def __init__(self, blocks: list[Block]) -> None:
        """`blocks` are the sizes of block that the checkpoint's settings name."""
        self._blocks = blocks

    def covers(self, files: SafetensorsSource, name: str) -> bool:
        return files.has(name) and files.entry(name).dtype == _SAVED_DTYPE

    def check(self, files: SafetensorsSource, name: str, shape: Shape) -> None:
        files.check_as(name, shape, [_SAVED_DTYPE])
        self._scaling(files, name)

    def coding(self, files: SafetensorsSource, name: str, shape: Shape) -> Coding | None:
        return Coding(WeightFormat.FP8) if self._group(files, name) == _GROUP else None

    def read(
        self, files: SafetensorsSource, name: str, shape: Shape, spans: Spans
    ) -> Iterator[QuantizedRows]:
        shape, group = files.entry(name).shape, self._group(files, name)
        scale_name, block = self._scaling(files, name)
        outputs, inputs = (1, *shape)[-2:]
        scales = files.values(scale_name).reshape(-1, -(-inputs // block[1]))
        scales = EXPONENT_VALUES[scales] if scales.dtype == np.uint8 else scales
        scales = scales[:, np.arange(0, inputs, group) // block[1]]
        for rows in row_runs(shape, spans):
            expert, row = np.divmod(np.arange(rows.start, rows.stop), outputs)
            own = scales[(expert * -(-outputs // block[0]) + row // block[0]) % len(scales)]
            yield QuantizedRows(read_rows(files, name, rows, inputs), CODE_VALUES, own, group)

    def has_square_blocks(self, files: SafetensorsSource, name: str) -> bool:
        _, (rows, _) = self._scaling(files, name)
        return rows % _GROUP == 0 or rows >= (1, *files.entry(name).shape)[-2]

    def _group(self, files: SafetensorsSource, name: str) -> int:
        _, (_, columns) = self._scaling(files, name)
        spans_groups = columns % _GROUP == 0 or columns >= files.entry(name).shape[-1]
        return _GROUP if spans_groups else columns

    def _scaling(self, files: SafetensorsSource, name: str) -> tuple[str, Block]:
        """Return the tensor that has the scales, and the block that each is for."""
        names = [part_name(name, suffix) for suffix in ("_scale_inv", ".scale", "_scale")]
        scale_name = next(filter(files.has, names), names[-1])
        shape, found = files.entry(name).shape, files.entry(scale_name).shape
        files.check_as(scale_name, found, ("BF16", "F16", "F32", *EXPONENT_DTYPES))
        experts, (outputs, inputs) = shape[:-2], (1, *shape)[-2:]
        if math.prod(found) == 1:
            return scale_name, (outputs, inputs)
        for rows, columns in [(1, inputs), (outputs, inputs), *self._blocks]:
            if (*found, 1, 1)[: len(shape)] == (
                *experts,
                -(-outputs // rows),
                -(-inputs // columns),
            ):
                return scale_name, (rows, columns)
        raise CheckpointError(
            f"the tensor {scale_name} has shape {list(found)}, which does not fit {list(shape)}"
        )
