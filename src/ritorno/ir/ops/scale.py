"""Multiplies by a constant."""

from dataclasses import dataclass

from ritorno.ir.buffers import Buffer
from ritorno.ir.launch import RowWise
from ritorno.ir.reference import Frame, Tensor
from ritorno.ir.trace import Trace


@dataclass(eq=False)
class Scale(RowWise):
    scale: float

    def reference(self, frame: Frame) -> Tensor:
        return frame.floats(self.source) * self.scale


def scale(ops: Trace, source: Buffer, scale: float) -> Buffer:
    if scale == 1:
        return source
    return ops.emit(Scale(ops.like(source), source, scale))
