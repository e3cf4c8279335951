"""Where the back end's work goes: a stream of a GPU, or the host under Triton's interpreter."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch

from ritorno.backends import host

Work = Callable[[], object]


class GpuQueue:
    """Everything runs on one side stream, in order, from whichever thread. Nothing here waits for
    the GPU but the functions that `download` and `clock` return."""

    def __init__(self, memory_share: float) -> None:
        self.device = torch.device("cuda", torch.cuda.current_device())
        properties = torch.cuda.get_device_properties(self.device)
        self.name, self.multiprocessors = properties.name, properties.multi_processor_count
        self._memory_share = memory_share
        self._stream = torch.cuda.Stream(self.device)  # type: ignore[no-untyped-call]
        self._pool = torch.cuda.graph_pool_handle()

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
        done = self._mark(timed=False)

        def wait() -> torch.Tensor:
            done.synchronize()
            return copy

        return wait

    def capture(self, work: Work) -> Work:
        # cuBLAS has a handle for each thread, and could not make it during a capture.
        torch.cuda.current_blas_handle()  # type: ignore[no-untyped-call]
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(pool=self._pool, capture_error_mode="thread_local")
        try:
            work()
        finally:
            graph.capture_end()
        return graph.replay

    def clock(self, work: Work) -> Callable[[], float]:
        start = self._mark(timed=True)
        work()
        end = self._mark(timed=True)

        def seconds() -> float:
            end.synchronize()
            return float(start.elapsed_time(end)) / 1000

        return seconds

    def _mark(self, timed: bool) -> torch.cuda.Event:
        event = torch.cuda.Event(enable_timing=timed)  # type: ignore[no-untyped-call]
        event.record(self._stream)
        return event


class InterpretedQueue:
    """The same kernels on host tensors, far more slowly. A replay runs the recorded calls."""

    device = torch.device("cpu")
    name = "Triton's interpreter"
    multiprocessors = 3  # Enough for small steps to split their keys.

    def __init__(self, memory_share: float) -> None:
        self._memory_share = memory_share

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

    def capture(self, work: Work) -> Work:
        return work

    def clock(self, work: Work) -> Callable[[], float]:
        started = time.perf_counter()
        work()
        seconds = time.perf_counter() - started
        return lambda: seconds
