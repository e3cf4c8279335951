"""The Backend interface on any of torch's devices. Weights and caches are plain."""

import time
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch

from ritorno.core.errors import ConfigError
from ritorno.devices.base import host
from ritorno.devices.base.buckets import Buckets
from ritorno.devices.base.interface import Defaults
from ritorno.devices.base.tensors import ALIGNMENT_BYTES, HOST_BITS, from_host, tensor_of
from ritorno.devices.torch.programs import Capturer, Program, Programs
from ritorno.ir.buffers import (
    Buffer,
    CacheShape,
    DType,
    KVCache,
    Matrix,
    RowTable,
    Storage,
    WeightFormat,
    unplaced,
)
from ritorno.ir.host_arrays import HOST_DTYPES, HostArray
from ritorno.ir.launch import Launch, Support
from ritorno.ir.reference import Extent

_CHECKSUM_WORDS = 2**24  # At a time.


class TorchBackend:
    steps_in_flight = eager_multiple = width_multiple = 1
    is_batch_invariant = maps_tables = packs_by_default = False
    compiles_on_first_use = has_fp8_cache = False
    has_own_memory = False  # References allocate outside the arena, so room must be left.
    weaker_support: Mapping[type[Launch], Support] = {}
    multiplies_per_byte = 8.0
    logit_group_rows = 64, 64
    quantizations: tuple[str, ...] = ()
    # A reference pads each sequence to the longest, so steps are kept small.
    defaults = Defaults(
        sequences=16,
        batched_tokens=256,
        warmups=0,
        cache_share=0.25,
        cache_share_beside_states=0.25,
        capture_sizes=(1, 2, 4, 8, 16, 64, 256),
    )

    def __init__(
        self,
        device: str,
        dtype: DType,
        compiler: str | None = None,
        capturer: Capturer | None = None,
    ) -> None:
        """Its graphs are made by `compiler`, a back end of `torch.compile`, or captured in the
        device's own graph class, or else they are traces that run op by op."""
        self.activation_dtype = dtype
        self.kernels = self.description = f"torch ({device})"
        self.programs = Programs(compiler, capturer)
        self._device = torch.device(device)

    def available_bytes(self) -> int:
        if self._device.type == "cpu":
            return host.available_memory_bytes()
        if self._device.type == "mps":
            return torch.mps.recommended_max_memory() - torch.mps.driver_allocated_memory()
        free, _ = torch.get_device_module(self._device).mem_get_info()
        return int(free)

    def allocate(self, rows: int, columns: int, dtype: DType) -> Buffer:
        nbytes = rows * columns * dtype.itemsize
        aligned = max(nbytes + -nbytes % ALIGNMENT_BYTES, ALIGNMENT_BYTES)
        if self._device.type == "cpu":  # numpy's zeros take no memory until they are written.
            owner = torch.from_numpy(np.zeros(aligned, np.uint8))
        else:
            owner = torch.zeros(aligned, dtype=torch.uint8, device=self._device)
        return Buffer(Storage(nbytes, owner), rows, columns, dtype)

    def write(self, buffer: Buffer, values: HostArray, row: int = 0, column: int = 0) -> None:
        start = row * buffer.columns + column
        target = tensor_of(buffer).view(-1)[start : start + values.size]
        target.copy_(from_host(values, buffer.dtype).view(-1))

    def fill_with_nan(self, buffer: Buffer) -> None:
        tensor_of(buffer).view(-1).view(torch.uint8).fill_(0xFF)

    def read(self, buffer: Buffer) -> Callable[[], HostArray]:
        source = tensor_of(buffer)
        copy = source.view(HOST_BITS.get(buffer.dtype, source.dtype)).to("cpu", copy=True)
        return lambda: copy.numpy().view(HOST_DTYPES[buffer.dtype])

    def checksum_rows(self, buffer: Buffer) -> HostArray:
        words = tensor_of(buffer).view(torch.int32)
        weights = torch.arange(words.shape[1], device=self._device) * 0x4F1BBCDC + 1
        runs = words.split(max(_CHECKSUM_WORDS // words.shape[1], 1))
        return torch.cat([(run * weights).sum(1) for run in runs]).cpu().numpy()

    def cache_block_bytes(self, shape: CacheShape, block_size: int, dtype: DType) -> int:
        if dtype.itemsize == 1:
            raise ConfigError(f"on {self.description}, --kv-cache-dtype can only be auto")
        token_size = shape.key_size + (0 if shape.is_latent else shape.value_size)
        return shape.heads * block_size * token_size * dtype.itemsize

    def allocate_cache(
        self, shape: CacheShape, blocks: int, block_size: int, dtype: DType
    ) -> KVCache:
        elements = self.cache_block_bytes(shape, block_size, dtype) // dtype.itemsize
        return KVCache(self.allocate(blocks, elements, dtype), shape, block_size)

    def format_for(self, wanted: WeightFormat, is_table: bool) -> WeightFormat:
        return WeightFormat.PLAIN

    def lay_out(self, matrix: Matrix) -> Buffer:
        return unplaced(matrix.data.rows, matrix.stored_rows * matrix.inputs, matrix.dtype)

    def place_matrix(self, matrix: Matrix) -> None:
        storage = matrix.data.storage
        storage.place(self.allocate(storage.nbytes, 1, DType.BYTE).storage)

    def fill_matrix(self, matrix: Matrix, first_row: int, values: HostArray, dtype: DType) -> None:
        matrix.require_room(first_row, *values.shape)
        rows = tensor_of(matrix.data).view(-1, matrix.inputs)
        rows[first_row : first_row + len(values)].copy_(from_host(values, dtype))

    def open_table(self, parts: Sequence[HostArray], dtype: DType) -> RowTable:
        part_rows, columns = parts[0].shape
        data = self.allocate(sum(map(len, parts)), columns, dtype)
        for number, part in enumerate(parts):
            self.write(data, part, number * part_rows)
        return RowTable(data, data.rows, part_rows, columns, dtype)

    def set_buckets(self, buckets: Buckets) -> None:
        self.programs.set_buckets(buckets)

    def set_extent(self, extent: Extent) -> None:
        self.programs.set_extent(extent)

    def scratch_bytes(self, launches: Sequence[Launch]) -> int:
        return 0

    def kernel_notes(self, launches: Sequence[Launch]) -> list[str]:
        return []

    def prepare(self, steps: Sequence[Sequence[Launch]], scratch: Buffer) -> None:
        """An eager step compiles nothing."""

    def compile(self, launches: Sequence[Launch], scratch: Buffer) -> Program:
        return self.programs.bind(launches)

    def capture(self, launches: Sequence[Launch], scratch: Buffer) -> Program:
        self.programs.compile(program := self.programs.bind(launches))
        return program

    def split(self, program: Program) -> list[Program]:
        return [Program([bound]) for bound in program.bounds]

    def run(self, programs: Sequence[Program]) -> None:
        for program in programs:
            self.programs.run(program)

    def set_profiling(self, on: bool) -> None:
        """torch has no switch that all its devices share."""

    def time(self, programs: Sequence[Program]) -> list[float]:
        seconds = []
        for one in (one for whole in programs for one in self.split(whole)):
            started = time.perf_counter()
            self.programs.run(one)
            torch.get_device_module(self._device).synchronize()
            seconds.append(time.perf_counter() - started)
        return seconds
