"""Weights in the coded formats, which kernels decode in registers.

An expert is codes, a row for each output; fields, [output][group][field]; a float32 factor for each
output; and the order of the inputs, if they have one. A row of codes is the low bits of them all,
and then the high bits, with earlier inputs lower in a byte. It is padded to whole tiles.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ritorno.devices.base.tensors import tensor_of
from ritorno.devices.cuda.calls import tiles
from ritorno.ir.buffers import Buffer, DType, Matrix
from ritorno.ir.coded import FORMS
from ritorno.ir.host_arrays import HostArray

TILE_INPUTS = 64  # Decoded, a deeper tile would not fit in registers.

_ALIGNMENT = 256


@dataclass(frozen=True)
class Parts:
    codes: Buffer
    fields: Buffer
    factors: Buffer
    order: Buffer
    nbytes: int


def _padded_inputs(matrix: Matrix) -> int:
    return tiles(matrix.inputs, TILE_INPUTS) * TILE_INPUTS


def parts_of(matrix: Matrix) -> Parts:
    """The first expert's."""
    rows, inputs, data, form = matrix.stored_rows, matrix.inputs, matrix.data, FORMS[matrix.format]
    shapes = [
        (rows, _padded_inputs(matrix) * form.code_bits // 8, DType.BYTE),
        (rows, tiles(inputs, matrix.groups.size) * form.field_count, DType.FLOAT16),
        (rows, 1, DType.FLOAT32),
        (1, inputs * matrix.groups.is_permuted, DType.INT32),
    ]
    parts, nbytes = [], 0
    for count, columns, dtype in shapes:
        offset = data.offset_bytes + nbytes
        parts.append(Buffer(data.storage, count, columns, dtype, offset_bytes=offset))
        nbytes += tiles(count * columns * dtype.itemsize, _ALIGNMENT) * _ALIGNMENT
    codes, fields, factors, order = parts
    return Parts(codes, fields, factors, order, nbytes)


def kernel_arguments(matrix: Matrix) -> dict[str, Any]:
    parts, form = parts_of(matrix), FORMS[matrix.format]
    constants = form.code_bits, form.values, form.zero, form.fields, form.field_count, form.span
    return {
        "weight": matrix.data,
        "scales": parts.fields,
        "factors": parts.factors,
        "order": parts.order if matrix.groups.is_permuted else None,
        "GROUP": matrix.groups.size,
        "FORM": tuple(map(int, constants)),
    }


def fill(
    matrix: Matrix, first_row: int, codes: HostArray, scalings: HostArray, order: HostArray | None
) -> None:
    parts, rows = parts_of(matrix), slice(first_row, first_row + len(codes))
    bits = FORMS[matrix.format].code_bits
    low_bits = 1 << bits.bit_length() - 1
    own = torch.from_numpy(np.pad(codes, [(0, 0), (0, _padded_inputs(matrix) - matrix.inputs)]))
    own = own.to(tensor_of(parts.codes).device)
    pieces = [(own & (1 << low_bits) - 1, low_bits)]
    if bits > low_bits:
        pieces.append((own >> low_bits, bits - low_bits))
    tensor_of(parts.codes)[rows].copy_(torch.cat([_packed(*piece) for piece in pieces], 1))
    for part, values in (
        (parts.fields, scalings[:, 2:].copy().view(np.float16)),
        (parts.factors, scalings[:, :2].copy().view(np.float32)),
    ):
        tensor_of(part)[rows].copy_(torch.from_numpy(values))
    if order is not None:
        tensor_of(parts.order)[0].copy_(torch.from_numpy(order.copy()))


def _packed(codes: torch.Tensor, bits: int) -> torch.Tensor:
    while bits < 8:
        codes, bits = codes[:, ::2] | codes[:, 1::2] << bits, 2 * bits
    return codes
