"""How values travel between the host and a device."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ritorno.ir.buffers import DType

HostArray = NDArray[Any]

# numpy has neither bfloat16 nor FP8, so on the host their bits travel as unsigned integers.
HOST_DTYPES: dict[DType, type[np.generic]] = {
    DType.FLOAT32: np.float32,
    DType.FLOAT16: np.float16,
    DType.BFLOAT16: np.uint16,
    DType.FLOAT8: np.uint8,
    DType.INT32: np.int32,
    DType.INT8: np.int8,
    DType.BYTE: np.uint8,
}


def as_float32(values: HostArray, dtype: DType) -> HostArray:
    if dtype is DType.BFLOAT16:
        return (values.astype(np.uint32) << 16).view(np.float32)
    return values.astype(np.float32)


def from_float32(values: HostArray, dtype: DType) -> HostArray:
    """Round finite values to the nearest, and ties to even."""
    if dtype is DType.BFLOAT16:
        bits = values.view(np.uint32)
        return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)
    return values.astype(HOST_DTYPES[dtype], copy=False)
