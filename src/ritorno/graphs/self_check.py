"""Checks one replay against eager execution, and finds the launch at fault.

The step runs eagerly, is undone, and is replayed over an arena full of NaN. The two must agree bit
for bit on the results and on the state that the step owns, and the replay must leave all other
state alone. Whatever the verdict, the step ends with its eager outcome. It runs at its exact size
where the back end promises the same bits at any, and otherwise at the graph's.
"""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ritorno.core.team import Team
from ritorno.devices.base.interface import Backend
from ritorno.graphs.arena import Arena, lifetimes
from ritorno.graphs.plan import GraphKey
from ritorno.graphs.recorder import Recorder, Recording
from ritorno.ir.buffers import Buffer
from ritorno.ir.host_arrays import HostArray
from ritorno.ir.launch import Launch


@dataclass(frozen=True)
class State:
    """A buffer that outlives steps. The step under check may write only `owned_rows`."""

    row_name: str
    buffer: Buffer
    owned_rows: Sequence[int]


@dataclass(frozen=True)
class Footprint:
    """Everything outside the arena that a step's launches could change."""

    states: Sequence[State]
    results: Buffer | None = None
    """The live rows."""


@dataclass(frozen=True)
class Mismatch:
    graph: GraphKey
    tokens: int
    cause: str
    wrote_outside: bool = False
    """State that belongs to other steps is lost."""

    def __str__(self) -> str:
        return f"the {self.graph} is wrong at {self.tokens} live tokens: {self.cause}"


@dataclass(frozen=True)
class _Region:
    name: str
    buffer: Buffer


def check_replay(
    recorder: Recorder,
    key: GraphKey,
    graph: Recording,
    tokens: int,
    footprint: Footprint,
    team: Team,
) -> Mismatch | None:
    """Every rank checks its own part, and all return the same verdict."""
    each = team.share(_check(recorder, key, graph, tokens, footprint, team), Mismatch | None)
    found = [(rank, one) for rank, one in enumerate(each) if one]
    if len(each) == 1 or not found:
        return each[0]
    cause = "; ".join(f"on rank {rank}, {one.cause}" for rank, one in found)
    return Mismatch(key, tokens, cause, any(one.wrote_outside for _, one in found))


def _check(
    recorder: Recorder,
    key: GraphKey,
    graph: Recording,
    tokens: int,
    footprint: Footprint,
    team: Team,
) -> Mismatch | None:
    """A rank runs the step as often as any other needs to, since they share its collectives."""
    backend = recorder.backend
    eager = recorder.reference(tokens if backend.is_batch_invariant else key.size, key.size)
    owned = [_row(state, row) for state in footprint.states for row in state.owned_rows]
    if footprint.results:
        owned.append(_Region("the results", footprint.results))
        backend.fill_with_nan(footprint.results)
    before = _read(backend, owned)

    def rewind() -> None:
        _write(backend, owned, before)
        backend.fill_with_nan(recorder.arena.memory)

    checksums = [backend.checksum_rows(state.buffer) for state in footprint.states]
    recorder.run(eager)
    expected = _read(backend, owned)
    overlap = _find_overlap(graph.launches, recorder.arena)
    if any(team.share(bool(overlap), bool)):
        return Mismatch(key, tokens, overlap) if overlap else None

    rewind()
    recorder.run(graph)
    wrong = [
        region
        for region, ours, theirs in zip(owned, _read(backend, owned), expected, strict=True)
        if ours.tobytes() != theirs.tobytes()
    ]
    strays = _find_strays(backend, footprint.states, checksums)
    if not any(team.share(bool(wrong or strays), bool)):
        return None

    watched = (strays or wrong or owned)[0]

    def digest(recording: Recording) -> list[tuple[int, int]]:
        rewind()
        if strays:
            # It is lost already, and the same stray write would not show over its own result.
            backend.write(watched.buffer, np.zeros(watched.buffer.columns, np.uint8))
        return _digest_each_launch(recorder, recording, watched.buffer)

    cause = _first_difference(graph.launches, digest(eager), digest(graph), watched, bool(strays))
    _write(backend, owned, expected)
    return Mismatch(key, tokens, cause, bool(strays)) if wrong or strays else None


def _row(state: State, row: int) -> _Region:
    return _Region(f"{state.row_name} {row}", state.buffer.slice(row, row + 1))


def _read(backend: Backend, regions: Sequence[_Region]) -> list[HostArray]:
    return [backend.read(region.buffer)() for region in regions]


def _write(backend: Backend, regions: Sequence[_Region], contents: Sequence[HostArray]) -> None:
    for region, values in zip(regions, contents, strict=True):
        backend.write(region.buffer, values)


def _find_strays(
    backend: Backend, states: Sequence[State], checksums: Sequence[HostArray]
) -> list[_Region]:
    strays = []
    for state, before in zip(states, checksums, strict=True):
        changed = np.flatnonzero(backend.checksum_rows(state.buffer) != before).tolist()
        strays += [_row(state, row) for row in sorted(set(changed) - set(state.owned_rows))]
    return strays


def _find_overlap(launches: Sequence[Launch], arena: Arena) -> str | None:
    """Eager steps share the arena's plan, so comparing with one could not show a fault in it."""
    first_uses, last_uses = lifetimes(launches)
    alive: list[Buffer] = []
    for at, launch in enumerate(launches):
        new = launch.out.storage
        if first_uses[new] != at or arena.offset_of(launch.out) is None:
            continue
        alive = [buffer for buffer in alive if last_uses[buffer.storage] >= at]
        for old in (buffer.storage for buffer in alive):
            if -new.nbytes < new.offset_bytes - old.offset_bytes < old.nbytes:
                return (
                    f"the output of {_describe(launches, at)} overlaps in the arena with that of "
                    f"{_describe(launches, first_uses[old])}, which is still needed"
                )
        alive.append(launch.out)
    return None


def _digest_each_launch(
    recorder: Recorder, recording: Recording, watched: Buffer
) -> list[tuple[int, int]]:
    """Run launch by launch, and digest each one's live output and `watched` as it leaves it."""
    backend = recorder.backend
    programs = [one for whole in recorder.programs(recording) for one in backend.split(whole)]
    digests = []
    for launch, program in zip(recording.launches, programs, strict=True):
        backend.run([program])
        out = launch.out
        if out.live:
            live = backend.read(out.live.total)().item() - out.live.skipped
            out = out.slice(0, min(max(live, 0), out.rows))
        contents = backend.read(out)().tobytes(), backend.read(watched)().tobytes()
        digests.append((zlib.crc32(contents[0]), zlib.crc32(contents[1])))
    return digests


def _first_difference(
    launches: Sequence[Launch],
    eager: list[tuple[int, int]],
    replayed: list[tuple[int, int]],
    watched: _Region,
    outside: bool,
) -> str:
    for at, (ours, theirs) in enumerate(zip(replayed, eager, strict=True)):
        if ours[0] != theirs[0]:
            return f"{_describe(launches, at)} is the first whose output differs from eager"
        if ours[1] != theirs[1]:
            how = ", which is outside the step" if outside else " differently from eager"
            return f"{_describe(launches, at)} writes {watched.name}{how}"
    return f"{watched.name} changed, but no launch differs from eager when they run one by one"


def _describe(launches: Sequence[Launch], at: int) -> str:
    return f"launch {at} ({launches[at].name})"
