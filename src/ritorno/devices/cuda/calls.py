"""What a launch becomes: calls whose every argument is fixed."""

import sys
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from ritorno.devices.base.tensors import ALIGNMENT_BYTES, bound_reference, tensor_of
from ritorno.devices.cuda.kernels.shared import STEP_ARGUMENTS
from ritorno.ir.buffers import Buffer, DType, Matrix, Storage
from ritorno.ir.launch import Launch, Lowerings

_NARROW_SUMS = "allow_bf16_reduced_precision_reduction", "allow_fp16_reduced_precision_reduction"


def stride_of(buffer: Buffer | None) -> int:
    return buffer.stride if buffer else 0


def weight_of(matrix: Matrix) -> torch.Tensor:
    """Every expert's rows, one after another."""
    return tensor_of(matrix.data).view(-1, matrix.inputs)


@dataclass(frozen=True)
class KernelCall:
    kernel: Any
    grid: tuple[int, ...]
    arguments: Mapping[str, Any]
    """With the compiler's options, such as num_warps."""

    def bind(self) -> Callable[[], object]:
        """Once its buffers have their addresses."""
        return partial(self.kernel[self.grid], **self._with_tensors())

    def compile(self) -> Any:
        return self.kernel.warmup(grid=self.grid, **self._with_tensors())

    def for_gpu(self, gpu: "Gpu") -> "KernelCall":
        """Give it the compiler's options that this GPU has, and no others."""
        arguments = dict(self.arguments)
        if gpu.is_amd:
            arguments.pop("maxnreg", None)
            # A warp has 64 lanes there, and a fifth would halve the registers of the others.
            arguments["num_warps"] = min(arguments.get("num_warps", 4), 4)
        if gpu.starts_kernels_early:
            arguments["launch_pdl"] = True
        return KernelCall(self.kernel, self.grid, arguments)

    @property
    def variant(self) -> Hashable:
        """All that Triton compiles a kernel anew for."""
        return self.kernel, *(
            (value.dtype, value.start_bytes % 16 == 0) if isinstance(value, Buffer) else value
            for name, value in self.arguments.items()
            if name not in STEP_ARGUMENTS
        )

    def _with_tensors(self) -> dict[str, Any]:
        return {
            name: tensor_of(value) if isinstance(value, Buffer) else value
            for name, value in self.arguments.items()
        }


@dataclass(frozen=True)
class DenseProduct:
    out: Buffer
    source: Buffer
    weight: Matrix

    def bind(self) -> Callable[[], object]:
        weight = weight_of(self.weight).t()
        return partial(_multiply_in_float32, tensor_of(self.source), weight, tensor_of(self.out))


def _multiply_in_float32(left: torch.Tensor, right: torch.Tensor, out: torch.Tensor) -> None:
    """By default torch lets cuBLAS add up the parts of a split sum in 16 bits. The switches are the
    whole process's, so they are put back for a program that also trains."""
    switches = torch.backends.cuda.matmul
    usual = {name: getattr(switches, name) for name in _NARROW_SUMS}
    try:
        for name in usual:
            setattr(switches, name, False)
        torch.mm(left, right, out=out)
    finally:
        for name, value in usual.items():
            setattr(switches, name, value)


@dataclass(frozen=True)
class View:
    """A buffer as a tensor of another shape."""

    buffer: Buffer
    shape: tuple[int, ...] = (-1,)


@dataclass(frozen=True)
class LibraryCall:
    """A function of another library's, which queues its kernels on torch's current stream."""

    function: Callable[..., object]
    arguments: Mapping[str, Any]

    def bind(self) -> Callable[[], object]:
        arguments = {
            name: tensor_of(value.buffer).view(value.shape) if isinstance(value, View) else value
            for name, value in self.arguments.items()
        }
        return partial(self.function, **arguments)


@dataclass(frozen=True)
class ReferenceCall:
    """An op that has no kernel here, in plain torch."""

    launch: Launch

    def bind(self) -> Callable[[], object]:
        return bound_reference(self.launch)


Call = KernelCall | DenseProduct | LibraryCall | ReferenceCall

LOWERINGS: Lowerings[list[Call]] = Lowerings()
"""Each takes a launch and its Resources. The modules of lowering/ register them."""


def kernel_call(
    kernel: Any, grid: tuple[int, ...], rows: Buffer, /, **arguments: Any
) -> KernelCall:
    """`rows` is the buffer whose live count the kernel reads."""
    assert rows.live is not None
    live = {"total": rows.live.total, "skipped": rows.live.skipped, "capacity": rows.rows}
    return KernelCall(kernel, grid, arguments | live | {"enable_fp_fusion": True})


@dataclass(frozen=True)
class Gpu:
    name: str
    multiprocessors: int
    shared_bytes: int
    """The most that one program may have."""
    capability: int
    """As in sm_90, and 0 on AMD's cards."""
    amd_architecture: str = ""
    """As in gfx942."""

    @property
    def is_amd(self) -> bool:
        return bool(self.amd_architecture)

    @property
    def has_fp8(self) -> bool:
        """Whether it has the E4M3 of checkpoints. That of gfx942 has another exponent bias."""
        return self.capability >= 89 or self.amd_architecture == "gfx950"

    @property
    def starts_kernels_early(self) -> bool:
        return self.capability >= 90

    @property
    def is_hopper(self) -> bool:
        return self.capability == 90


class Resources:
    """What a launch may use. With no memory, it only counts the bytes of scratch."""

    def __init__(self, gpu: Gpu, memory: Buffer | None, previous: Launch | None) -> None:
        self.gpu = gpu
        self.previous = previous
        """The launch that runs just before, and whose scratch is still as it left it."""
        self._memory = memory
        self.used_bytes = 0

    def scratch(self, rows: int, columns: int, dtype: DType) -> Buffer:
        """The arena is planned for the largest step, so that must ask for the most."""
        start, nbytes = self.used_bytes, rows * columns * dtype.itemsize
        self.used_bytes += nbytes + -nbytes % ALIGNMENT_BYTES
        memory = self._memory or Buffer(Storage(nbytes), 0, 1, DType.BYTE)
        return Buffer(
            memory.storage, rows, columns, dtype, offset_bytes=memory.offset_bytes + start
        )


def tiles(count: int, size: int) -> int:
    return -(-count // size)


def power_of_two(count: int, least: int = 1) -> int:
    """The smallest that holds `count`."""
    return max(least, 1 << max(count - 1, 0).bit_length())


def sequence_lanes(sequences: Buffer) -> int:
    """Return the length of a vector that holds the sequences of a step of any size."""
    capacity = sequences.live and sequences.live.capacity
    return power_of_two(capacity(sys.maxsize) if capacity else sequences.rows)
