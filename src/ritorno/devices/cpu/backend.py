"""The Backend interface on the native core. Its work is done when a call returns."""

import functools
import logging
import os
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from ritorno.core.errors import ConfigError, GraphError
from ritorno.devices.base import host
from ritorno.devices.base.collectives import Meeting
from ritorno.devices.base.interface import Defaults
from ritorno.devices.cpu import _native
from ritorno.devices.cpu.binding import packer
from ritorno.devices.cpu.calls import Call
from ritorno.devices.cpu.connection import NativeConnection
from ritorno.devices.cpu.kernel_check import first_fault
from ritorno.devices.cpu.lowering import LOWERINGS
from ritorno.devices.cpu.memory import Allocator, Region, address_of, bytes_of, release
from ritorno.ir.buffers import (
    Buffer,
    CacheShape,
    DType,
    KVCache,
    Matrix,
    RowTable,
    WeightFormat,
    unplaced,
)
from ritorno.ir.coded import scalings_width
from ritorno.ir.host_arrays import HOST_DTYPES, HostArray
from ritorno.ir.launch import Launch, Support
from ritorno.ir.splits import Channel

logger = logging.getLogger(__name__)

_CHECKSUM_ROW_BYTES = 256 << 10


def instruction_set_names() -> list[str]:
    """Those that were built and that this processor runs, fastest first."""
    return [candidate.name for candidate in _native.supported_instruction_sets()]


@functools.cache
def default_instruction_set() -> str:
    """One that has never run on a real processor must first agree with the portable kernels."""
    for candidate in _native.supported_instruction_sets():
        if candidate.is_proven:
            return candidate.name
        if not (fault := first_fault(CpuBackend(1, candidate.name), CpuBackend(1, "portable"))):
            return candidate.name
        logger.warning("the %s kernels are not used, since %s", candidate.name, fault)
    raise ConfigError("Ritorno was built for another processor; install it again on this one")


class CpuBackend:
    activation_dtype = DType.FLOAT32
    steps_in_flight = 1
    is_batch_invariant = maps_tables = True
    has_fp8_cache = has_own_memory = False
    weaker_support: Mapping[type[Launch], Support] = {}
    compiles_on_first_use = False
    eager_multiple = width_multiple = 1
    quantizations: tuple[str, ...] = ("fp8", "int8", "int8_wide", "int4", "q4_mix")
    logit_group_rows = 64, 64  # A row can be over half a megabyte.
    defaults = Defaults(
        sequences=64,
        batched_tokens=512,
        warmups=0,
        cache_share=0.25,
        cache_share_beside_states=0.25,
    )

    def __init__(
        self,
        threads: int | None = None,
        instruction_set: str | None = None,
        beside: "CpuBackend | None" = None,
        share: host.Share = host.EVERYTHING,
    ) -> None:
        """With a back end `beside` it, it uses that one's threads."""
        self._share = share
        names = instruction_set_names()
        name = instruction_set or os.environ.get("RITORNO_ISA") or default_instruction_set()
        if name not in names:
            raise ConfigError(
                f"RITORNO_ISA is {name!r}; with this build, this processor runs {', '.join(names)}"
            )
        self._kernels = _native.supported_instruction_sets()[names.index(name)]
        nodes = share.nodes(host.numa_nodes())
        try:
            self._pool: _native.ThreadPool = (
                beside._pool if beside else _native.ThreadPool(threads or share.cores(), nodes)
            )
        except RuntimeError as problem:
            raise ConfigError(f"cannot start the compute threads: {problem}") from None
        self._spans_nodes = len(nodes) > 1 and self._pool.threads > 1
        self._allocator = Allocator()
        # A huge page is larger than one node's share of most matrices.
        self._matrix_allocator = Allocator(huge_pages=not self._spans_nodes)
        self.layout_name, self.layout_file = self._kernels.base, Path(_native.__file__)
        self.multiplies_per_byte = self._kernels.multiplies_per_byte
        self.packs_by_default = self._kernels.packs_by_default
        # Measured: AVX2 unpacks for one token in the time that it saves, and for four it does not.
        self.defaults = replace(self.defaults, packs_beside_drafts=self._kernels.base != "avx2")
        types = self._kernels.argument_types()
        self._packers = {kernel: packer(kernel, fields) for kernel, fields in types.items()}
        spread = f" on {len(nodes)} NUMA nodes" if self._spans_nodes else ""
        self.kernels = name
        self.description = f"cpu ({name}, {self._pool.threads} threads{spread})"

    def available_bytes(self) -> int:
        return host.available_memory_bytes() // self._share.ranks

    def allocate(self, rows: int, columns: int, dtype: DType) -> Buffer:
        storage = self._allocator.allocate(rows * columns * dtype.itemsize)
        return Buffer(storage, rows, columns, dtype)

    def release(self, buffers: Iterable[Buffer]) -> None:
        release(buffers)

    def format_for(self, wanted: WeightFormat, is_table: bool) -> WeightFormat:
        return wanted

    def lay_out(self, matrix: Matrix) -> Buffer:
        return unplaced(matrix.data.rows, self._size_in_bytes("matrix", matrix), DType.BYTE)

    def place_matrix(self, matrix: Matrix) -> None:
        storage = matrix.data.storage
        storage.place(self._matrix_allocator.allocate(storage.nbytes))
        for expert in range(matrix.data.rows if self._spans_nodes else 0):
            self.run_kernel("place", matrix=matrix.expert(expert))

    def place_in(self, matrix: Matrix, data: HostArray) -> None:
        matrix.data.storage.place(Region(data).whole())

    def bytes_of(self, matrix: Matrix) -> HostArray:
        return bytes_of(matrix.data)

    def checksum_bytes(self, data: HostArray) -> int:
        rows = len(data) // _CHECKSUM_ROW_BYTES
        sums = self.checksum_rows(
            Buffer(Region(data).whole(), rows, _CHECKSUM_ROW_BYTES, DType.BYTE)
        )
        return zlib.crc32(sums.data, zlib.crc32(data[rows * _CHECKSUM_ROW_BYTES :].data))

    def adopt(self, matrix: Matrix, data: HostArray) -> None:
        matrix.data = self.lay_out(matrix)
        if not self._spans_nodes:
            self.place_in(matrix, data)
            return
        # A file's pages are on whichever node read them first, so they are copied.
        self.place_matrix(matrix)
        bytes_of(matrix.data)[:] = data

    def fill_matrix(self, matrix: Matrix, first_row: int, values: HostArray, dtype: DType) -> None:
        values = np.ascontiguousarray(values, HOST_DTYPES[dtype])
        matrix.require_room(first_row, *values.shape)
        source = {"source": values.ctypes.data, "source_format": dtype.label, "rows": len(values)}
        self.run_kernel("pack", **source, first_column=first_row, matrix=matrix)

    def fill_codes(
        self,
        matrix: Matrix,
        first_row: int,
        codes: HostArray,
        scalings: HostArray,
        order: HostArray | None = None,
    ) -> None:
        matrix.require_room(first_row, *codes.shape)
        codes = np.ascontiguousarray(codes, np.uint8)
        shape = len(codes), scalings_width(matrix.format, -(-matrix.inputs // matrix.groups.size))
        scalings = np.ascontiguousarray(scalings, np.uint16).reshape(shape)
        order = np.ascontiguousarray(range(0) if order is None else order, np.int32)
        order = order.reshape(matrix.inputs * matrix.groups.is_permuted)
        self.run_kernel(
            "pack_codes",
            codes=codes.ctypes.data,
            scalings=scalings.ctypes.data,
            order=order.ctypes.data,
            rows=len(codes),
            first_column=first_row,
            matrix=matrix,
        )

    def encode_matrix(self, matrix: Matrix, plain: Matrix, scales: HostArray | None = None) -> bool:
        if matrix.format is WeightFormat.PACKED:
            counts = np.zeros(2, np.int64)  # The misses, and the panels with no room for theirs.
            self.run_kernel("pack12", source=plain, target=matrix, counts=counts.ctypes.data)
            return not counts[1]
        given = None
        if scales is not None:
            shape = matrix.stored_rows, -(-matrix.inputs // matrix.format.group)
            scales = np.ascontiguousarray(scales, np.float32).reshape(shape)
            given = Buffer(Region(scales).whole(), *shape, DType.FLOAT32)
        self.run_kernel("quantize", source=plain, target=matrix, scales=given)
        return True

    def open_table(self, parts: Sequence[HostArray], dtype: DType) -> RowTable:
        addresses = np.array([part.ctypes.data for part in parts], np.int64)
        data = Buffer(Region(addresses, parts).whole(), len(parts), addresses.itemsize, DType.BYTE)
        return RowTable(data, sum(map(len, parts)), len(parts[0]), parts[0].shape[1], dtype)

    def cache_block_bytes(self, shape: CacheShape, block_size: int, dtype: DType) -> int:
        return self._size_in_bytes("cache_block", KVCache(unplaced(0, 0, dtype), shape, block_size))

    def allocate_cache(
        self, shape: CacheShape, blocks: int, block_size: int, dtype: DType
    ) -> KVCache:
        elements = self.cache_block_bytes(shape, block_size, dtype) // dtype.itemsize
        return KVCache(self.allocate(blocks, elements, dtype), shape, block_size)

    def write(self, buffer: Buffer, values: HostArray, row: int = 0, column: int = 0) -> None:
        start = row * buffer.columns + column
        _elements_of(buffer)[start : start + values.size] = values.reshape(-1)

    def fill_with_nan(self, buffer: Buffer) -> None:
        bytes_of(buffer).fill(0xFF)

    def read(self, buffer: Buffer) -> Callable[[], HostArray]:
        values = _elements_of(buffer).reshape(buffer.rows, buffer.columns).copy()
        return lambda: values

    def checksum_rows(self, buffer: Buffer) -> HostArray:
        if buffer.row_bytes % 4:
            raise ValueError("only rows of whole 32-bit words have a checksum")
        sums = np.empty(buffer.rows, np.uint64)
        shape = {"row_count": buffer.rows, "row_words": buffer.row_bytes // 4}
        self.run_kernel("checksum", **shape, rows=buffer, checksums=sums.ctypes.data)
        return sums

    def connect(self, channel: Channel, meeting: Meeting) -> NativeConnection:
        return NativeConnection(channel, meeting)

    def scratch_bytes(self, launches: Sequence[Launch]) -> int:
        return self._lower(launches, 0).scratch_bytes(self._pool.threads)

    def kernel_notes(self, launches: Sequence[Launch]) -> list[str]:
        return []

    def prepare(self, steps: Sequence[Sequence[Launch]], scratch: Buffer) -> None:
        """Its kernels were compiled with the package."""

    def compile(self, launches: Sequence[Launch], scratch: Buffer) -> _native.Program:
        program = self._lower(launches, address_of(scratch))
        needed = program.scratch_bytes(self._pool.threads)
        if needed > scratch.rows * scratch.row_bytes:
            raise GraphError(f"a launch needs {needed:,} bytes of scratch, more than was planned")
        return program

    def capture(self, launches: Sequence[Launch], scratch: Buffer) -> _native.Program:
        return self.compile(launches, scratch)  # A native launch list can be run again as it is.

    def split(self, program: _native.Program) -> list[_native.Program]:
        return program.split()

    def run(self, programs: Sequence[_native.Program]) -> None:
        self._pool.run(programs)

    def set_profiling(self, on: bool) -> None:
        """A CPU has no profiler of its own."""

    def time(self, programs: Sequence[_native.Program]) -> list[float]:
        return self._pool.time(programs)

    def time_tiles(self, programs: Sequence[_native.Program]) -> list[_native.StageTimes]:
        """Run on one thread, and time each of the tiles that all the threads would have shared."""
        return self._pool.time_tiles(programs)

    def run_kernel(self, kernel: str, /, **fields: object) -> None:
        """Run a kernel that is no part of a step."""
        self._pool.run([self._compile([(kernel, fields)])])

    def _size_in_bytes(self, name: str, described: object) -> int:
        return self._kernels.size_in_bytes(name, self._packers[name](described))

    def _lower(self, launches: Sequence[Launch], scratch: int) -> _native.Program:
        return self._compile([LOWERINGS[type(op)](op, scratch) for op in launches])

    def _compile(self, calls: Sequence[Call]) -> _native.Program:
        packers = self._packers
        return self._kernels.compile([(name, packers[name](fields)) for name, fields in calls])


def _elements_of(buffer: Buffer) -> HostArray:
    return bytes_of(buffer).view(HOST_DTYPES[buffer.dtype])
