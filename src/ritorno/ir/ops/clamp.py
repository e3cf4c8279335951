"""Holds values between two bounds."""

from dataclasses import dataclass

from ritorno.ir.buffers import Buffer, DType
from ritorno.ir.launch import RowWise
from ritorno.ir.reference import Frame, Tensor
from ritorno.ir.trace import Trace, expect


@dataclass(eq=False)
class Clamp(RowWise):
    bounds: Buffer

    def reference(self, frame: Frame) -> Tensor:
        return frame.floats(self.source).clamp(*frame(self.bounds)[0].unbind())


def clamp(ops: Trace, source: Buffer, bounds: Buffer) -> Buffer:
    """`bounds` is a vector of two weights, the lower first."""
    expect(bounds, 1, 2, DType.FLOAT32)
    return ops.emit(Clamp(ops.like(source), source, bounds))
