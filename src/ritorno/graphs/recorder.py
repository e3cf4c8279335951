"""Records a step as a list of launches, and freezes that list into something to run."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

from ritorno.backends.interface import Backend, Program
from ritorno.backends.launches import Launch, Support
from ritorno.backends.ops import Ops
from ritorno.graphs.arena import Arena

Trace = Callable[[Ops, int], None]
"""Calls the ops of one step that has room for so many tokens."""


@dataclass(frozen=True)
class Piece:
    launches: list[Launch]
    program: Program | None
    """None for launches that are made afresh at each run."""


@dataclass(frozen=True)
class Recording:
    """A full graph is one captured piece, an eager step one piece that is not, and a piecewise
    graph alternates between the two."""

    pieces: list[Piece]

    @property
    def launches(self) -> list[Launch]:
        return [launch for piece in self.pieces for launch in piece.launches]


class Recorder:
    def __init__(self, backend: Backend, trace: Trace, max_tokens: int) -> None:
        """Nothing can be recorded until its arena has been given memory."""
        self.backend = backend
        self.max_tokens = max_tokens
        self._trace = trace
        largest = self._trace_step(max_tokens)
        self.arena = Arena(backend, largest)
        self.weakest_op = type(min(largest.launches, key=lambda launch: launch.support))

    def eager(self, tokens: int) -> Recording:
        return Recording([Piece(self._record(tokens), None)])

    def full(self, size: int) -> Recording:
        return Recording([self._capture(self._record(size))])

    def piecewise(self, size: int, support_needed: Support) -> Recording:
        runs = itertools.groupby(
            self._record(size), lambda op: op.cuts_pieces or op.support < support_needed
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

    def _trace_step(self, tokens: int) -> Ops:
        ops = Ops(self.backend.activation_dtype)
        self._trace(ops, tokens)
        return ops

    def _record(self, tokens: int) -> list[Launch]:
        ops = self._trace_step(tokens)
        self.arena.place(ops)
        return ops.launches

    def _capture(self, launches: list[Launch]) -> Piece:
        return Piece(launches, self.backend.capture(launches, self.arena.scratch))
