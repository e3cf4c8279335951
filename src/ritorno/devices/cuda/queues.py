"""Where the back end's work goes: a stream of a GPU, or the host under Triton's interpreter."""

import contextvars
import operator
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import torch
import triton

from ritorno.core.errors import GraphError
from ritorno.devices.base import host
from ritorno.devices.cuda.calls import Gpu, KernelCall
from ritorno.devices.cuda.interpreter import mend_interpreter
from ritorno.devices.cuda.kernels.upkeep import OPTIONS, end_of_launch
from ritorno.devices.cuda.toolchain import require_toolchain

Work = Callable[[], object]

_RESERVED_SHARED_BYTES = 1024  # CUDA keeps these of each program's.


def _describe(device: torch.device) -> Gpu:
    facts = torch.cuda.get_device_properties(device)
    name, multiprocessors = facts.name, facts.multi_processor_count
    if torch.version.hip:  # Features follow the name, as in gfx942:sramecc+:xnack-.
        architecture = facts.gcnArchName.partition(":")[0]
        return Gpu(name, multiprocessors, facts.shared_memory_per_block, 0, architecture)
    shared_bytes = facts.shared_memory_per_multiprocessor - _RESERVED_SHARED_BYTES
    return Gpu(name, multiprocessors, shared_bytes, 10 * facts.major + facts.minor)


class GpuQueue:
    """Everything runs on one side stream, in order, from whichever thread. Nothing here waits for
    the GPU but `time`, and the function that `download` returns."""

    def __init__(self, memory_share: float) -> None:
        self.device = torch.device("cuda", torch.cuda.current_device())
        self.gpu = _describe(self.device)
        require_toolchain(self.gpu)
        self._memory_share = memory_share
        self._stream = torch.cuda.Stream(self.device)  # type: ignore[no-untyped-call]
        # Freeing a graph frees the cuBLAS workspace of the stream that it was captured on, which
        # the other graphs still use. On a stream that only captures, that workspace is in the pool
        # and stays there. torch hands its streams out again, but never across priorities.
        self._capture_stream = torch.cuda.Stream(self.device, -1)  # type: ignore[no-untyped-call]
        self._pool = torch.cuda.graph_pool_handle()
        with self.active():
            self._flag = torch.zeros(1, dtype=torch.int32, device=self.device)
            # A pool ends with its last graph, and torch then fails any capture into it.
            self._pool_keeper = self.capture(self._flag.zero_)

    @contextmanager
    def active(self) -> Iterator[None]:
        with torch.cuda.stream(self._stream):
            yield

    def available_bytes(self) -> int:
        free, total = torch.cuda.mem_get_info(self.device)
        return max(
            0, min(free, int(self._memory_share * total) - torch.cuda.memory_reserved(self.device))
        )

    def upload(self, target: torch.Tensor, values: torch.Tensor) -> None:
        # torch keeps pinned blocks for reuse, and hands one out again only once its copy is done.
        target.copy_(values.pin_memory(), non_blocking=True)

    def download(self, source: torch.Tensor) -> Callable[[], torch.Tensor]:
        copy = torch.empty(source.shape, dtype=source.dtype, pin_memory=True)
        copy.copy_(source, non_blocking=True)
        done = torch.cuda.Event()  # type: ignore[no-untyped-call]
        done.record(self._stream)

        def wait() -> torch.Tensor:
            done.synchronize()
            return copy

        return wait

    def compile(self, calls: Collection[KernelCall]) -> None:
        """Compile their kernels and launchers on every core, and load them."""

        def compile_all() -> None:
            with triton.AsyncCompileMode(pool):
                for call in calls:
                    call.compile()

        cores = host.usable_cores()
        with ThreadPoolExecutor(cores, "", torch.cuda.set_device, (self.device,)) as pool:
            # After an error, Triton 3.6 leaves its mode on in the context, and refuses another.
            contextvars.copy_context().run(compile_all)
            # Asking for a kernel's launcher builds that, and loads the kernel.
            kernels = {call.compile(): call.grid for call in calls}
            list(pool.map(operator.getitem, kernels, kernels.values()))

    def capture(self, work: Work) -> Work:
        # cuBLAS has a handle for each thread, and could not make it during a capture.
        torch.cuda.current_blas_handle()  # type: ignore[no-untyped-call]
        graph = torch.cuda.CUDAGraph()
        # A collection could free another graph, which CUDA forbids during a capture.
        with host.collector_paused(), torch.cuda.stream(self._capture_stream):
            graph.capture_begin(pool=self._pool, capture_error_mode="thread_local")
            try:
                work()
            finally:
                graph.capture_end()
        return graph.replay

    def time(self, launches: Sequence[Work]) -> list[float]:
        """Add up each one's kernels in a profile, since a clock would mostly time the host."""
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            for launch in (lambda: None, *launches):
                launch()
                end_of_launch[(1,)](self._flag, **OPTIONS)
            self._stream.synchronize()
        on_gpu = torch.autograd.DeviceType.CUDA  # type: ignore[attr-defined]
        events = [event for event in profile.events() or () if event.device_type == on_gpu]
        seconds, counted_until = [0.0], 0.0
        for event in sorted(events, key=lambda event: event.time_range.start):
            if event.name == end_of_launch.__name__:
                seconds.append(0.0)
            else:  # A kernel that starts early overlaps the one before it.
                start, end = event.time_range.start, max(event.time_range.end, counted_until)
                seconds[-1] += (end - max(start, counted_until)) / 1e6
                counted_until = end
        if len(seconds) != len(launches) + 2:
            raise GraphError("torch's profiler missed some kernels; is another profiler running?")
        return seconds[1:-1]  # The first is work that was queued before.


class InterpretedQueue:
    """The same kernels on host tensors, far more slowly. A replay runs the recorded calls."""

    device = torch.device("cpu")
    # It has just enough multiprocessors for small steps to split their work.
    gpu = Gpu("Triton's interpreter", multiprocessors=3, shared_bytes=2**18, capability=90)

    def __init__(self, memory_share: float) -> None:
        self._memory_share = memory_share
        mend_interpreter()

    @contextmanager
    def active(self) -> Iterator[None]:
        with np.errstate(all="ignore"):  # Kernels use infinities on purpose.
            yield

    def available_bytes(self) -> int:
        # Tensors are zeroed when they are made, so the host's memory is shared sparingly.
        return int(self._memory_share * min(host.available_memory_bytes(), 1 << 30))

    def upload(self, target: torch.Tensor, values: torch.Tensor) -> None:
        target.copy_(values)

    def download(self, source: torch.Tensor) -> Callable[[], torch.Tensor]:
        copy = source.clone()
        return lambda: copy

    def compile(self, calls: Collection[KernelCall]) -> None:
        """The interpreter runs a kernel's source."""

    def capture(self, work: Work) -> Work:
        return work

    def time(self, launches: Sequence[Work]) -> list[float]:
        seconds = []
        for launch in launches:
            started = time.perf_counter()
            launch()
            seconds.append(time.perf_counter() - started)
        return seconds


Queue = GpuQueue | InterpretedQueue
