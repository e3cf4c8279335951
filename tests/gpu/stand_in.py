"""Stands in for the CUDA driver under torch and Triton, and keeps their rules for pools, streams
and capture. The back end's own GpuQueue runs on it unchanged, with tensors in the host's memory.

If it interprets, kernels give real values. If not, launches go through Triton's real dispatch to a
kernel that does nothing, which is fast enough for real models' shapes.
"""

import gc
import itertools
import sys
import threading
from collections import Counter
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import numpy as np
import torch
import triton
from torch.overrides import TorchFunctionMode
from triton.backends.compiler import GPUTarget

# A bare GPU host has none of these.
ABSENT = [
    "llguidance",
    "pydantic",
    "pydantic_core",
    "ritorno.devices.cpu._native",
    "starlette",
    "uvicorn",
]
MEMORY_BYTES = 2**32
_H100 = SimpleNamespace(
    name="stand-in",
    major=9,
    minor=0,
    multi_processor_count=132,
    shared_memory_per_multiprocessor=228 * 1024,
)
_VIEWS = {"__get__", "__getitem__", "__len__", "as_strided", "t", "view", "view_as"}
_FACTS = {"data_ptr", "numel"}
_WAITS = {"cpu", "item", "numpy", "tolist"}


class BrokenRule(RuntimeError):
    pass


def require(holds, rule):
    if not holds:
        raise BrokenRule(rule)


class Stream:
    def __init__(self, device=None, priority=0):
        self.downloads = []

    def synchronize(self):
        driver.wait()
        _deliver(self.downloads)


class Event:
    def record(self, stream):
        self._downloads, stream.downloads = stream.downloads, []

    def synchronize(self):
        require(not driver.capture, "the host waits during a capture")
        _deliver(self._downloads)


def _deliver(downloads):
    while downloads:
        target, values = downloads.pop()
        with torch._C.DisableTorchFunction():
            target.copy_(values)


class CUDAGraph:
    _pool = None

    def capture_begin(self, pool, capture_error_mode):
        require(driver.stream and not driver.capture, "a capture needs a side stream of its own")
        require(driver.pool_graphs.get(pool) != 0, "the pool has ended with its last graph")
        require(not gc.isenabled(), "a collection could free a graph during the capture")
        driver.pool_graphs[pool] += 1
        self._pool, self._stream, driver.capture = pool, driver.stream, self
        self.work, self.streams, self.workspaces = [], set(), set()

    def capture_end(self):
        require(driver.capture is self and driver.stream is self._stream, "it ends another capture")
        driver.capture = None
        require(not driver.freed_in_capture, "a graph was freed during a capture")

    def replay(self):
        require(not driver.capture, "a graph is replayed during a capture")
        require(self.streams <= {driver.stream}, "a graph races with the stream of its tensors")
        is_mapped = (one.is_held or driver.pool_graphs[one.pool] for one in self.workspaces)
        require(all(is_mapped), "a graph uses a cuBLAS workspace that was freed")
        driver.counts["replays"] += 1
        with torch._C.DisableTorchFunction():
            for work in self.work:
                work()

    def __del__(self):
        if self._pool:
            driver.freed_in_capture |= bool(driver.capture)
            driver.pool_graphs[self._pool] -= 1
            # torch 2.13 does this, whatever other graphs use them.
            for key in [key for key in driver.workspaces if key[1] is self._stream]:
                driver.workspaces.pop(key).is_held = False


class _Workspace:
    def __init__(self, pool):
        self.pool, self.is_held = pool, True


class Driver(TorchFunctionMode):
    """It sees torch's calls in `torch.cuda.stream`. A storage with a `stream` is the GPU's."""

    def __init__(self):
        super().__init__()
        self.stream = self.capture = self.profile = None
        self.interprets = self.freed_in_capture = self.forbids_waits = False
        self.counts, self.pool_graphs = Counter(), Counter()
        self.workspaces, self._threads_with_handles = {}, set()

    @contextmanager
    def on_stream(self, stream):
        outer, self.stream = self.stream, stream
        try:
            if outer:
                yield
            else:
                with self, np.errstate(all="ignore"):
                    yield
        finally:
            self.stream = outer

    def wait(self):
        require(not self.capture and not self.forbids_waits, "the host waits for the GPU")

    def blas_handle(self):
        thread = threading.get_ident()
        is_new = thread not in self._threads_with_handles
        require(not (is_new and self.capture), "cuBLAS cannot make a handle during a capture")
        self._threads_with_handles.add(thread)
        pool = self.capture and self.capture._pool
        workspace = self.workspaces.setdefault((thread, self.stream), _Workspace(pool))
        if self.capture:
            self.capture.workspaces.add(workspace)

    def launch(self, name, arguments, work, grid=(1,)):
        """`work` is None if nothing need be done."""
        require(min(grid) > 0 and max(grid[1:], default=1) < 2**16, f"{name} has a grid of {grid}")
        with torch._C.DisableTorchFunction():
            streams = {_stream_of(one) for one in arguments if torch.is_tensor(one)}
            require(self.stream and None not in streams, f"{name} is given a tensor of the host's")
            if self.capture:
                require(self.stream is self.capture._stream, f"{name} escapes the capture")
                self.capture.streams |= streams
                self.capture.work += [work] * bool(work)
                return
            require(streams <= {self.stream}, f"{name} races with the stream of its tensors")
            if self.profile is not None:
                self.profile.append(name)
            if work:
                work()

    def __torch_function__(self, function, types, arguments=(), named=None):
        named, name = dict(named or {}), function.__name__
        if name in _VIEWS or name in _FACTS:
            return function(*arguments, **named)
        if name == "pin_memory" or named.pop("pin_memory", False):
            pinned = arguments[0].clone() if name == "pin_memory" else function(*arguments, **named)
            pinned.untyped_storage().is_pinned_here = True
            return pinned
        tensors = [one for one in (*arguments, *named.values()) if torch.is_tensor(one)]
        if name in ("mm", "zero_") and (name == "zero_" or "out" in named):
            if name == "mm":
                self.blas_handle()
            work = partial(function, *arguments, **named) if self.interprets else None
            return self.launch(name, tensors, work)
        is_made_there = torch.device(named.get("device") or "cpu").type == "cuda"
        if not is_made_there and not any(map(_stream_of, tensors)):
            return function(*arguments, **named)
        require(not self.capture, f"{name} is called during a capture")
        require({*map(_stream_of, tensors)} <= {None, self.stream}, f"{name} races with a stream")
        if name == "copy_":
            return self._copy(*arguments, **named)
        require(all(map(_stream_of, tensors)), f"{name} mixes the host's tensors with the GPU's")
        if name in _WAITS:
            self.wait()
        result = function(*arguments, **named | {"device": "cpu"} if is_made_there else named)
        if torch.is_tensor(result) and name not in _WAITS and not _stream_of(result):
            self.counts["allocations"] += 1
            result.untyped_storage().stream = self.stream
        return result

    def _copy(self, target, source, non_blocking=False):
        if _stream_of(target) and _stream_of(source):
            return target.copy_(source)
        on_host = source if _stream_of(target) else target
        if not (non_blocking and hasattr(on_host.untyped_storage(), "is_pinned_here")):
            self.wait()
        elif on_host is target:  # Until the host has waited, it reads garbage.
            self.stream.downloads.append((target, source.clone()))
            return target.view(torch.uint8).fill_(0xFF)
        return target.copy_(source)


def _stream_of(tensor):
    return getattr(tensor.untyped_storage(), "stream", None)


driver = Driver()


@contextmanager
def _profile(activities):
    names = driver.profile = []

    def event(start, name):
        times = SimpleNamespace(start=start, end=start + 1)
        return SimpleNamespace(
            name=name, device_type=torch.autograd.DeviceType.CUDA, time_range=times
        )

    try:
        yield SimpleNamespace(events=lambda: list(itertools.starmap(event, enumerate(names))))
    finally:
        driver.profile = None


class _IdleKernel:
    function = packed_metadata = None

    def __init__(self, source=None, **_):
        driver.counts["compilations"] += source is not None
        self._name = source and source.name

    def __getitem__(self, grid):
        return None

    def launch_metadata(self, *_):
        return None

    def run(self, x, y, z, *rest):
        tensors = [one for one in rest if torch.is_tensor(one)]
        # The engine must be told of a token with finite logits. The live count comes first.
        work = partial(tensors[1].fill_, 1) if self._name == "pick_tokens" else None
        driver.launch(self._name, tensors, work, (x, y, z))


def _interpret_on_the_stream():
    from triton.runtime.interpreter import InterpretedFunction

    from ritorno.devices.cuda.interpreter import mend_interpreter

    mend_interpreter()
    interpret = InterpretedFunction.run

    def run(kernel, *arguments, grid, warmup, **named):
        if not warmup:
            work = partial(interpret, kernel, *arguments, grid=grid, warmup=False, **named)
            driver.launch(kernel.__name__, [*arguments, *named.values()], work, grid)
        return _IdleKernel()

    InterpretedFunction.run = run


def _launch_references_whole():
    """A GPU would capture each of their torch calls, which cannot be put off one by one here."""
    from ritorno.devices.cuda import calls

    bind = calls.bound_reference

    def bound(launch):
        run = bind(launch)
        return partial(driver.launch, launch.name, run.args[1], run if driver.interprets else None)

    calls.bound_reference = bound


def install(interprets):
    sys.modules.update(dict.fromkeys(ABSENT))
    driver.interprets, pools = interprets, itertools.count(1)
    # Under the interpreter a program takes milliseconds, so few had better fill the GPU.
    facts = SimpleNamespace(**vars(_H100) | ({"multi_processor_count": 3} if interprets else {}))
    vars(torch.cuda).update(
        CUDAGraph=CUDAGraph,
        Event=Event,
        Stream=Stream,
        current_blas_handle=driver.blas_handle,
        current_device=lambda: 0,
        get_device_properties=lambda device: facts,
        graph_pool_handle=lambda: (0, next(pools)),
        mem_get_info=lambda device: (MEMORY_BYTES, MEMORY_BYTES),
        memory_reserved=lambda device: 0,
        memory_stats=lambda: {"allocation.all.allocated": driver.counts["allocations"]},
        set_device=lambda device: None,
        set_sync_debug_mode=lambda mode: setattr(driver, "forbids_waits", mode == "error"),
        stream=driver.on_stream,
    )
    torch.profiler.profile = _profile
    if interprets:
        _interpret_on_the_stream()
    else:
        triton.compiler.compile = _IdleKernel
        triton.runtime.driver.set_active(
            SimpleNamespace(
                get_current_device=lambda: 0,
                get_current_stream=lambda device: 0,
                get_current_target=lambda: GPUTarget("cuda", 90, 32),
            )
        )

    from ritorno.devices.cuda import device as devices
    from ritorno.devices.cuda import toolchain

    _launch_references_whole()
    toolchain.driver_cuda_release = lambda: 13
    devices._missing_gpu, devices._interprets = lambda: None, lambda: False
