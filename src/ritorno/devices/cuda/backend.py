"""The Backend interface on torch and Triton. Calls queue their work and return at once."""

import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import torch

from ritorno.core.errors import ConfigError, GraphError
from ritorno.devices.base.collectives import Connection, Meeting
from ritorno.devices.base.interface import Defaults
from ritorno.devices.base.process_groups import GlooConnection, NcclConnection
from ritorno.devices.base.tensors import (
    ALIGNMENT_BYTES,
    HOST_BITS,
    from_host,
    tensor_of,
)
from ritorno.devices.cuda import coded, flashinfer_attention, float8
from ritorno.devices.cuda.calls import Call, KernelCall, ReferenceCall, Resources, weight_of
from ritorno.devices.cuda.kernels.upkeep import OPTIONS, checksum
from ritorno.devices.cuda.lowering import LOWERINGS, has_kernel
from ritorno.devices.cuda.overrides import Override, notes_on
from ritorno.devices.cuda.queues import GpuQueue, Queue, Work
from ritorno.devices.cuda.writes import UPLOAD_WORDS, HeldWrites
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
from ritorno.ir.nested_buffers import parts_of
from ritorno.ir.ops.paged_attention import PagedAttention
from ritorno.ir.ops.segment_attention import SegmentAttention
from ritorno.ir.splits import Channel

_COPIED_VALUES = 2**25  # Of a mapped table at a time.


@dataclass(frozen=True)
class Program:
    launches: Callable[[], Iterable[list[Work]]]
    """Gives the calls of each."""
    run: Work
    is_captured: bool = False


class CudaBackend:
    steps_in_flight = 2
    has_own_memory = True
    weaker_support: Mapping[type[Launch], Support] = {}
    is_batch_invariant = maps_tables = packs_by_default = False
    multiplies_per_byte = 50.0  # Of an A100. Later GPUs get more.
    eager_multiple = 128  # A dense product's tile has about as many rows.
    width_multiple = 16  # Tensor cores need rows that start at multiples of 16 bytes.
    logit_group_rows = 256, 512

    quantizations: tuple[str, ...] = ("fp8",)

    def __init__(
        self, queue: Queue, dtype: DType, flashinfer_ops: Collection[type[Launch]] = ()
    ) -> None:
        self._queue = queue
        self.compiles_on_first_use = compiles = isinstance(queue, GpuQueue)
        self.defaults = Defaults(
            sequences=256,
            batched_tokens=8192,
            warmups=int(compiles),
            cache_share=1,
            cache_share_beside_states=0.5,
            scored_tokens=768,
        )
        self.activation_dtype = dtype
        self.kernels = self.description = f"cuda ({queue.gpu.name})"
        # Lowering takes far longer than launching, so an eager step reuses that of an earlier one.
        self._bound: weakref.WeakKeyDictionary[Launch, list[Work]] = weakref.WeakKeyDictionary()
        self._writes = HeldWrites(queue, self.allocate(UPLOAD_WORDS, 1, DType.INT32))
        self._overrides: dict[type[Launch], Override] = {}
        self.has_fp8_cache = False
        if PagedAttention in flashinfer_ops:
            workspace = self.allocate(flashinfer_attention.WORKSPACE_BYTES, 1, DType.BYTE)
            self._overrides[PagedAttention] = flashinfer_attention.PagedOverride(workspace)
            self.has_fp8_cache = not flashinfer_attention.card_obstacle(queue.gpu, dtype)
        if SegmentAttention in flashinfer_ops:
            self._overrides[SegmentAttention] = flashinfer_attention.SegmentOverride()

    def available_bytes(self) -> int:
        return self._queue.available_bytes()

    def allocate(self, rows: int, columns: int, dtype: DType) -> Buffer:
        nbytes = rows * columns * dtype.itemsize
        try:
            with self._queue.active():
                aligned = max(nbytes + -nbytes % ALIGNMENT_BYTES, ALIGNMENT_BYTES)
                owner = torch.zeros(aligned, dtype=torch.uint8, device=self._queue.device)
        except torch.OutOfMemoryError:
            raise ConfigError(
                f"the GPU has no room for {nbytes:,} more bytes; lower --gpu-memory-utilization"
            ) from None
        return Buffer(Storage(nbytes, owner), rows, columns, dtype)

    def format_for(self, wanted: WeightFormat, is_table: bool) -> WeightFormat:
        is_kept = wanted.is_coded or (wanted is WeightFormat.FP8 and not is_table)
        return wanted if is_kept else WeightFormat.PLAIN

    def lay_out(self, matrix: Matrix) -> Buffer:
        experts, rows, inputs = matrix.data.rows, matrix.stored_rows, matrix.inputs
        if matrix.format.is_coded:
            return unplaced(experts, coded.parts_of(matrix).nbytes, DType.BYTE)
        if matrix.format is WeightFormat.FP8:
            return unplaced(experts, float8.expert_bytes(rows, inputs), DType.BYTE)
        return unplaced(experts, rows * inputs, matrix.dtype)

    def place_matrix(self, matrix: Matrix) -> None:
        storage = matrix.data.storage
        storage.place(self.allocate(storage.nbytes, 1, DType.BYTE).storage)

    def fill_matrix(self, matrix: Matrix, first_row: int, values: HostArray, dtype: DType) -> None:
        matrix.require_room(first_row, *values.shape)
        with self._queue.active():
            # Not through pinned memory, of which a whole model's worth could pile up.
            weight_of(matrix)[first_row : first_row + len(values)].copy_(from_host(values, dtype))

    def fill_codes(
        self,
        matrix: Matrix,
        first_row: int,
        codes: HostArray,
        scalings: HostArray,
        order: HostArray | None = None,
    ) -> None:
        matrix.require_room(first_row, *codes.shape)
        with self._queue.active():
            coded.fill(matrix, first_row, codes, scalings, order)

    def encode_matrix(self, matrix: Matrix, plain: Matrix, scales: HostArray | None = None) -> bool:
        with self._queue.active():
            float8.encode(
                matrix,
                weight_of(plain),
                None if scales is None else from_host(scales, DType.FLOAT32),
            )
        return True

    def open_table(self, parts: Sequence[HostArray], dtype: DType) -> RowTable:
        part_rows, columns = parts[0].shape
        data = self.allocate(sum(map(len, parts)), columns, dtype)
        run_rows = max(_COPIED_VALUES // columns, 1)
        with self._queue.active():
            for number, part in enumerate(parts):
                for first in range(0, len(part), run_rows):
                    values = from_host(part[first : first + run_rows], dtype)
                    tensor_of(data)[number * part_rows + first :][: len(values)].copy_(values)
        return RowTable(data, data.rows, part_rows, columns, dtype)

    def cache_block_bytes(self, shape: CacheShape, block_size: int, dtype: DType) -> int:
        token_size = shape.key_size + (0 if shape.is_latent else shape.value_size)
        token_size += 4 if dtype is DType.INT8 else 0  # Two scales.
        return shape.heads * block_size * token_size * dtype.itemsize

    def allocate_cache(
        self, shape: CacheShape, blocks: int, block_size: int, dtype: DType
    ) -> KVCache:
        elements = self.cache_block_bytes(shape, block_size, dtype) // dtype.itemsize
        return KVCache(self.allocate(blocks, elements, dtype), shape, block_size)

    def write(self, buffer: Buffer, values: HostArray, row: int = 0, column: int = 0) -> None:
        start = row * buffer.columns + column
        if self._writes.hold(buffer, start, values):
            return
        with self._after_writes():
            target = tensor_of(buffer).view(-1)[start : start + values.size]
            self._queue.upload(target, from_host(values, buffer.dtype).view(-1))

    def fill_with_nan(self, buffer: Buffer) -> None:
        with self._after_writes():
            tensor_of(buffer).view(-1).view(torch.uint8).fill_(0xFF)

    def read(self, buffer: Buffer) -> Callable[[], HostArray]:
        source = tensor_of(buffer)
        with self._after_writes():
            wait = self._queue.download(source.view(HOST_BITS.get(buffer.dtype, source.dtype)))
        return lambda: wait().numpy().view(HOST_DTYPES[buffer.dtype])

    def checksum_rows(self, buffer: Buffer) -> HostArray:
        if buffer.row_bytes % 4:
            raise ValueError("only rows of whole 32-bit words have a checksum")
        words = tensor_of(buffer).view(-1).view(torch.int32)
        with self._after_writes():
            sums = torch.empty(buffer.rows, dtype=torch.int64, device=self._queue.device)
            checksum[(buffer.rows,)](
                sums, words, WIDTH=buffer.row_bytes // 4, BLOCK=4096, **OPTIONS
            )
            return self._queue.download(sums)().numpy()

    def connect(self, channel: Channel, meeting: Meeting) -> Connection:
        if not isinstance(self._queue, GpuQueue):
            return GlooConnection(channel, meeting)
        with self._queue.active():
            return NcclConnection(channel, meeting, self._queue.device)

    def lower(self, launches: Sequence[Launch], scratch: Buffer) -> list[list[Call]]:
        """Return the calls of each."""
        return [self._lower(*pair, scratch)[0] for pair in _with_previous(launches)]

    def scratch_bytes(self, launches: Sequence[Launch]) -> int:
        return max((self._lower(None, launch, None)[1] for launch in launches), default=0)

    def kernel_notes(self, launches: Sequence[Launch]) -> list[str]:
        plain = Counter(launch.name for launch in launches if not has_kernel(launch))
        return notes_on(self._overrides, launches, self._queue.gpu) + [
            f"{name} x {count}: its reference in plain torch, since it has no kernel here"
            for name, count in plain.items()
        ]

    def prepare(self, steps: Sequence[Sequence[Launch]], scratch: Buffer) -> None:
        calls = (call for step in steps for own in self.lower(step, scratch) for call in own)
        variants = {call.variant: call for call in calls if isinstance(call, KernelCall)}
        with self._queue.active():
            self._queue.compile([self._writes.call, *variants.values()])

    def compile(self, launches: Sequence[Launch], scratch: Buffer) -> Program:
        def bound() -> Iterator[list[Work]]:
            # One at a time, so that the GPU works on the first while the others are lowered.
            for previous, launch in _with_previous(launches):
                yield self._bound.get(launch) or self._bind(previous, launch, scratch)

        return Program(bound, lambda: _run_each(bound()))

    def capture(self, launches: Sequence[Launch], scratch: Buffer) -> Program:
        bound = list(self.compile(launches, scratch).launches())
        with self._queue.active():
            return Program(lambda: bound, self._queue.capture(partial(_run_each, bound)), True)

    def split(self, program: Program) -> list[Program]:
        each = ([calls] for calls in program.launches())
        return [Program(own.copy, partial(_run_each, own)) for own in each]

    def run(self, programs: Sequence[Program]) -> None:
        with self._after_writes(bool(programs) and programs[0].is_captured):
            for program in programs:
                program.run()

    def set_profiling(self, on: bool) -> None:
        if isinstance(self._queue, GpuQueue):
            switch: Work = torch.cuda.profiler.start if on else torch.cuda.profiler.stop
            switch()

    def time(self, programs: Sequence[Program]) -> list[float]:
        with self._after_writes():
            return self._queue.time([one.run for whole in programs for one in self.split(whole)])

    @contextmanager
    def _after_writes(self, precedes_graph: bool = False) -> Iterator[None]:
        with self._queue.active():
            self._writes.send(precedes_graph)
            yield

    def _lower(
        self, previous: Launch | None, launch: Launch, scratch: Buffer | None
    ) -> tuple[list[Call], int]:
        """Return its calls, and the bytes of scratch that they use."""
        device = Resources(self._queue.gpu, scratch, previous)
        lower, override = (
            LOWERINGS[type(launch)] if has_kernel(launch) else _by_reference,
            self._overrides.get(type(launch)),
        )
        if override and not override.obstacle(launch, device.gpu):
            lower = override.lower
        # A launch with no rows would have an empty grid, which CUDA refuses.
        calls = lower(launch, device) if launch.live_buffer.rows else []
        calls = [one.for_gpu(device.gpu) if isinstance(one, KernelCall) else one for one in calls]
        return calls, device.used_bytes

    def _bind(self, previous: Launch | None, launch: Launch, scratch: Buffer) -> list[Work]:
        calls, needed = self._lower(previous, launch, scratch)
        if needed > scratch.rows * scratch.row_bytes:
            raise GraphError(f"a launch needs {needed:,} bytes of scratch, more than was planned")
        bound = [call.bind() for call in calls]
        if launch.support is Support.ALWAYS:  # Any other may have frozen one of the step's values.
            self._bound[launch] = bound
        return bound


def _by_reference(op: Launch, device: Resources) -> list[Call]:
    parts = [*parts_of(op).values()]
    parts += [inner for part in parts for inner in parts_of(part).values()]
    for part in parts:
        is_narrow = isinstance(part, KVCache) and part.blocks.dtype.itemsize == 1
        if is_narrow or (isinstance(part, Matrix) and part.format is not WeightFormat.PLAIN):
            raise GraphError(f"{op.name} has no kernel, and its reference takes nothing quantized")
    return [ReferenceCall(op)]


def _with_previous(launches: Sequence[Launch]) -> Iterator[tuple[Launch | None, Launch]]:
    return zip([None, *launches], launches, strict=False)


def _run_each(launches: Iterable[list[Work]]) -> None:
    for calls in launches:
        for call in calls:
            call()
