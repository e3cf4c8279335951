"""Buffers as torch's tensors, for the devices whose memory torch owns."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch

from ritorno.ir.buffers import Buffer, DType
from ritorno.ir.host_arrays import HOST_DTYPES, HostArray
from ritorno.ir.launch import Launch
from ritorno.ir.reference import Extent, Frame

TORCH_DTYPES = {
    DType.FLOAT32: torch.float32,
    DType.FLOAT16: torch.float16,
    DType.BFLOAT16: torch.bfloat16,
    DType.FLOAT8: torch.float8_e4m3fn,
    DType.INT32: torch.int32,
    DType.INT8: torch.int8,
    DType.BYTE: torch.uint8,
}
HOST_BITS = {DType.BFLOAT16: torch.int16, DType.FLOAT8: torch.uint8}  # numpy has neither.
ALIGNMENT_BYTES = 256
ANY_EXTENT = Extent(2**31, 2**31, 2**31)
"""A reference cuts each bound to what its buffers can hold."""


def tensor_of(buffer: Buffer) -> torch.Tensor:
    """View a buffer whose storage's owner is a tensor of bytes, of an aligned length."""
    owner: torch.Tensor = buffer.storage.owner
    first = buffer.start_bytes // buffer.dtype.itemsize
    values = owner.view(TORCH_DTYPES[buffer.dtype])
    return values.as_strided((buffer.rows, buffer.columns), (buffer.stride, 1), first)


def from_host(values: HostArray, dtype: DType) -> torch.Tensor:
    array = np.require(values, HOST_DTYPES[dtype], ["C", "W"])
    bits = torch.from_numpy(array.view(np.int16) if dtype is DType.BFLOAT16 else array)
    return bits.view(TORCH_DTYPES[dtype])


def reference_of(launch: Launch, extent: Extent) -> Callable[..., torch.Tensor | None]:
    """Return the launch's reference as a function of a tensor for each of its `buffers()`."""
    ids = [*map(id, launch.buffers())]
    return lambda *tensors: launch.reference(Frame(dict(zip(ids, tensors, strict=True)), extent))


def run_into(function: Callable[..., torch.Tensor | None], tensors: Sequence[torch.Tensor]) -> None:
    """Run a reference, whose first tensor is its output."""
    if (values := function(*tensors)) is not None:
        tensors[0].copy_(values)


def bound_reference(launch: Launch) -> Callable[[], None]:
    return partial(run_into, reference_of(launch, ANY_EXTENT), [*map(tensor_of, launch.buffers())])
