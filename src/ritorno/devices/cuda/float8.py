"""FP8 weights. An expert is E4M3 codes, [output][input], then float32 scales, [output][group]."""

import torch

from ritorno.devices.base.tensors import tensor_of
from ritorno.devices.cuda.calls import tiles
from ritorno.ir.buffers import Buffer, DType, Matrix, WeightFormat

_LARGEST_CODE = 448
_GROUP = WeightFormat.FP8.group


def expert_bytes(rows: int, inputs: int) -> int:
    return _aligned(rows * inputs) + _aligned(4 * rows * tiles(inputs, _GROUP))


def scales_of(matrix: Matrix) -> Buffer:
    """The first expert's."""
    data, rows = matrix.data, matrix.stored_rows
    offset = data.offset_bytes + _aligned(rows * matrix.inputs)
    groups = tiles(matrix.inputs, _GROUP)
    return Buffer(data.storage, rows, groups, DType.FLOAT32, offset_bytes=offset)


def encode(matrix: Matrix, plain: torch.Tensor, given_scales: torch.Tensor | None) -> None:
    codes = tensor_of(matrix.data)[0, : plain.numel()].view_as(plain)
    scales = tensor_of(scales_of(matrix))
    if given_scales is not None:
        scales.copy_(given_scales)
    for group, first in enumerate(range(0, matrix.inputs, _GROUP)):
        values = plain[:, first : first + _GROUP].float()
        if given_scales is None:
            scales[:, group] = values.abs().amax(1) / _LARGEST_CODE
            values = values / scales[:, group, None].clamp(min=1e-30)
        narrow = values.clamp(-_LARGEST_CODE, _LARGEST_CODE).to(torch.float8_e4m3fn)
        codes[:, first : first + _GROUP] = narrow.view(torch.uint8)


def _aligned(nbytes: int) -> int:
    return nbytes + -nbytes % 256
