"""Runs lists of launches by their references, as they are or compiled for each bucket."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch

from ritorno.devices.base.buckets import Buckets, holds
from ritorno.devices.base.tensors import ANY_EXTENT, reference_of, run_into, tensor_of
from ritorno.devices.torch.tracing import hoisted, signature, traced
from ritorno.ir.buffers import DType
from ritorno.ir.launch import Launch
from ritorno.ir.reference import Extent


class _Compiled(NamedTuple):
    main: Callable[..., Any]
    prologue: Callable[..., Any] | None = None
    """It runs once a step for all the launches that share `main`, which takes its results too."""
    views: Callable[..., Any] | None = None
    """It runs once for each launch, since buffers never move. `main` takes its results last."""


@dataclass
class Bound:
    launch: Launch
    tensors: list[torch.Tensor]
    compiled: dict[Extent, _Compiled] = field(default_factory=dict)
    """By bucket. It is empty in an eager step."""
    views: dict[_Compiled, Sequence[torch.Tensor]] = field(default_factory=dict)


Work = Callable[[], object]
Capturer = Callable[[Work], Work]
"""Records the kernels that some work queues, and returns what replays them."""


@dataclass
class Program:
    bounds: list[Bound]
    replays: dict[Extent, Work] = field(default_factory=dict)
    """By bucket, where the device has a graph class of its own."""


class Programs:
    """The executor of a device that has no kernels of its own."""

    def __init__(self, compiler: str | None, capturer: Capturer | None) -> None:
        """`compiler` is a back end of `torch.compile`. With none, a trace runs as it is."""
        self.compilations = 0
        self._capturer = capturer
        self._compiler = compiler
        self._buckets, self._extent = [ANY_EXTENT], ANY_EXTENT
        self._traces: dict[Hashable, Any] = {}
        self._parts: dict[Hashable, _Compiled] = {}

    def set_buckets(self, buckets: Buckets) -> None:
        self._buckets = buckets.all()

    def set_extent(self, extent: Extent) -> None:
        self._extent = extent

    def bind(self, launches: Sequence[Launch]) -> Program:
        return Program([Bound(launch, [*map(tensor_of, launch.buffers())]) for launch in launches])

    def compile(self, program: Program) -> None:
        alike: defaultdict[Hashable, list[Bound]] = defaultdict(list)
        for bound in program.bounds:
            if bound.launch.live_buffer.rows:
                alike[signature(bound.launch)].append(bound)
        for key, group in alike.items():
            shared = () if self._compiler else _shared_inputs(group)
            compiled = {one: self._compiled(key, group[0], one, shared) for one in self._buckets}
            for bound in group:
                bound.compiled = compiled
        if self._capturer:
            captured: dict[
                Hashable, Work
            ] = {}  # Buckets that are cut to the same shapes share one.
            for bucket in self._buckets:
                parts = tuple(group[0].compiled[bucket] for group in alike.values())
                if parts not in captured:
                    captured[parts] = self._capturer(partial(self._run, program.bounds, bucket))
                program.replays[bucket] = captured[parts]

    def run(self, program: Program) -> None:
        # An eager step takes a graph's bucket if there is one, so that both give the same bits.
        bucket = next((one for one in self._buckets if holds(one, self._extent)), self._extent)
        if replay := program.replays.get(bucket):
            replay()
        else:
            self._run(program.bounds, bucket)

    def _run(self, bounds: Sequence[Bound], bucket: Extent) -> None:
        early: dict[_Compiled, Sequence[torch.Tensor]] = {}
        with torch.no_grad():
            for bound in bounds:
                if not (compiled := bound.compiled.get(bucket)):
                    if bound.launch.live_buffer.rows:
                        run_into(reference_of(bound.launch, bucket), bound.tensors)
                    continue
                if compiled.prologue and compiled not in early:
                    early[compiled] = compiled.prologue(*bound.tensors)
                arguments = [*bound.tensors, *early.get(compiled, ())]
                if (views := bound.views.get(compiled)) is None:
                    views = bound.views[compiled] = (
                        compiled.views(*arguments) if compiled.views else ()
                    )
                run_into(compiled.main, [*arguments, *views])

    def _compiled(
        self, key: Hashable, bound: Bound, bucket: Extent, shared: tuple[int, ...]
    ) -> _Compiled:
        launch = bound.launch
        rows = launch.out.rows
        cut = bucket._replace(sequences=min(bucket.sequences, rows), query=min(bucket.query, rows))
        extent = Extent(**{name: getattr(cut, name) for name in launch.extent_fields})
        if (key, extent) not in self._traces:
            self._traces[key, extent] = traced(reference_of(launch, extent), bound.tensors)
            self.compilations += 1
        if (key, extent, shared) not in self._parts:
            trace = self._traces[key, extent]
            if self._compiler:
                main = torch.compile(trace, backend=self._compiler, fullgraph=True, dynamic=False)
                _warm_up(main, bound)
                compiled = _Compiled(main)
            else:
                prologue, rest = hoisted(trace, shared) if shared else (None, trace)
                views, rest = hoisted(rest, range(len(bound.tensors)), only_views=True)
                compiled = _Compiled(rest.forward, prologue and prologue.forward, views.forward)
                if self._capturer:  # Libraries set themselves up at their first call.
                    _warm_up(trace, bound)
            self._parts[key, extent, shared] = compiled
        return self._parts[key, extent, shared]


def _shared_inputs(group: Sequence[Bound]) -> tuple[int, ...]:
    """Find the step's own values that every launch of a group reads."""
    if len(group) == 1:
        return ()
    each = zip(*(bound.launch.buffers() for bound in group), strict=True)
    return tuple(
        at
        for at, (first, *others) in enumerate(each)
        if at
        and (first.live or first.dtype is DType.INT32)
        and all(
            one.storage is first.storage and one.start_bytes == first.start_bytes for one in others
        )
    )


def _warm_up(function: Callable[..., Any], bound: Bound) -> None:
    """With no live row, a launch changes no state."""
    buffers = bound.launch.buffers()
    counts = {id(buffer.live.total) for buffer in buffers if buffer.live}
    pairs = zip(buffers, bound.tensors, strict=True)
    with torch.no_grad():
        function(*(torch.zeros_like(one) if id(buffer) in counts else one for buffer, one in pairs))
