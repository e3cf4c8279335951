"""Puts the logits of a part of the vocabulary in their places among all of it."""

import math
from dataclasses import dataclass

from ritorno.ir.buffers import Buffer, DType
from ritorno.ir.launch import RowWise
from ritorno.ir.reference import Frame, Tensor, torch
from ritorno.ir.trace import Trace, expect


@dataclass(eq=False)
class Spread(RowWise):
    places: Buffer
    routing: Buffer | None

    def reference(self, frame: Frame) -> Tensor:
        source, places = frame.floats(self.source), frame(self.places).long()
        if self.routing:
            groups = frame(self.routing)[:, : self.routing.columns // 2].long()
            places = places[groups.clamp(0, self.places.rows - 1)].flatten(1)
        nothing = torch.full_like(source[:, :1], -math.inf).expand(-1, self.out.columns)
        return nothing.scatter(1, places.expand_as(source), source)


def spread(
    ops: Trace, source: Buffer, places: Buffer, columns: int, routing: Buffer | None = None
) -> Buffer:
    """Move each column to its place, and give all other places minus infinity. `places` has one
    row, or else one for each expert that `routing` may choose. No place may come twice."""
    groups = routing.columns // 2 if routing else 1
    expect(places, places.rows if routing else 1, source.columns // groups, DType.INT32)
    expect(source, source.rows, groups * places.columns, ops.dtype)
    return ops.emit(Spread(ops.like(source, columns), source, places, routing))
