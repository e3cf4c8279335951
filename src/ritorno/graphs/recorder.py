"""Records a step as a list of launches, and freezes that list into something to run."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass

from ritorno.devices.base.interface import Backend, Program
from ritorno.graphs.arena import Arena
from ritorno.graphs.resizing import Resizer
from ritorno.ir.buffers import Buffer
from ritorno.ir.host_arrays import HostArray
from ritorno.ir.launch import Launch, Support
from ritorno.ir.ops import Ops
from ritorno.ir.passes import run_passes
from ritorno.ir.split_ops import SplitOps
from ritorno.ir.splits import WHOLE, Place

Trace = Callable[[Ops], None]
"""Calls the ops of the largest step."""

_KEPT_SIZES = 16  # Of the sizes that were last run, whose launches a back end may keep lowered.


@dataclass(frozen=True)
class Piece:
    launches: list[Launch]
    program: Program | None
    """None for launches that are lowered when they run."""


@dataclass(frozen=True)
class Recording:
    """A full graph is one captured piece, an eager step one piece that is not, and a piecewise
    graph alternates between the two."""

    pieces: list[Piece]

    @property
    def launches(self) -> list[Launch]:
        return [launch for piece in self.pieces for launch in piece.launches]


class Recorder:
    def __init__(
        self,
        backend: Backend,
        trace: Trace,
        max_tokens: int,
        passes: bool = True,
        place: Place = WHOLE,
    ) -> None:
        """Traces the largest step. Nothing can run until its arena has been given memory."""
        self.backend = backend
        self.max_tokens = max_tokens
        self._cuts: list[tuple[Buffer, HostArray, Buffer]] = []
        dtype, cut = backend.activation_dtype, self._cut_weights
        ops = SplitOps(dtype, place.group, cut) if place.group.size > 1 else Ops(dtype)
        trace(ops)
        self.largest = run_passes(ops.launches) if passes else ops.launches
        self.arena = Arena(backend, self.largest)
        self.weakest_op = min(
            ((self.support_of(launch), launch.name) for launch in self.largest),
            default=(Support.ALWAYS, ""),
        )
        """The least support among its launches, and the name of an op that has it."""
        self._resizer = resizer = Resizer(self.largest)
        multiples = max_tokens // backend.eager_multiple if backend.eager_multiple > 1 else 0
        keep = functools.lru_cache(_KEPT_SIZES + multiples)
        self._record = keep(lambda size: resizer.launches(size, size))

    @property
    def prepared_sizes(self) -> list[int]:
        """A back end chooses its kernels by classes of size, and each class has a power of two."""
        return [*(2**power for power in range(self.max_tokens.bit_length())), self.max_tokens]

    def support_of(self, launch: Launch) -> Support:
        return min(launch.support, self.backend.weaker_support.get(type(launch), Support.ALWAYS))

    def prepare(self) -> None:
        steps = [self._record(size) for size in self.prepared_sizes]
        self.backend.prepare(steps, self.arena.scratch)

    def eager(self, tokens: int) -> Recording:
        if tokens > (multiple := self.backend.eager_multiple):
            tokens = min(tokens + -tokens % multiple, self.max_tokens)
        return Recording([Piece(self._record(tokens), None)])

    def reference(self, tokens: int, size: int) -> Recording:
        """Make an eager step that reuses nothing from earlier ones, and has a launch for each of
        those in the graph of this size."""
        return Recording([Piece(self._resizer.launches(tokens, size), None)])

    def full(self, size: int) -> Recording:
        return Recording([self._capture(self._record(size))])

    def piecewise(self, size: int, support_needed: Support) -> Recording:
        runs = itertools.groupby(
            self._record(size), lambda op: op.cuts_pieces or self.support_of(op) < support_needed
        )
        return Recording(
            [Piece(list(run), None) if eager else self._capture(list(run)) for eager, run in runs]
        )

    def programs(self, recording: Recording) -> list[Program]:
        """What to run for this step. Pieces that were not captured see its values now."""
        return [
            self.backend.compile(piece.launches, self.arena.scratch)
            if piece.program is None
            else piece.program
            for piece in recording.pieces
        ]

    def run(self, recording: Recording) -> None:
        self.backend.run(self.programs(recording))

    def run_eagerly(self, tokens: int) -> None:
        self.run(self.eager(tokens))

    def _capture(self, launches: list[Launch]) -> Piece:
        return Piece(launches, self.backend.capture(launches, self.arena.scratch))

    def cut_weights_again(self) -> None:
        """A rank has its own copy of some columns of a vector, which must follow an update."""
        for whole, is_own, own in self._cuts:
            self.backend.write(own, self.backend.read(whole)()[:, is_own])

    def _cut_weights(self, whole: Buffer, is_own: HostArray) -> Buffer:
        own = self.backend.allocate(whole.rows, int(is_own.sum()), whole.dtype)
        self.backend.write(own, self.backend.read(whole)()[:, is_own])
        self._cuts.append((whole, is_own, own))
        return own
