"""Adds two buffers."""

from dataclasses import dataclass

from ritorno.ir.buffers import Buffer
from ritorno.ir.launch import RowWise
from ritorno.ir.reference import Frame, Tensor
from ritorno.ir.trace import Trace


@dataclass(eq=False)
class Add(RowWise):
    addend: Buffer

    def reference(self, frame: Frame) -> Tensor:
        return frame.floats(self.source) + frame.floats(self.addend)


def add(ops: Trace, source: Buffer, addend: Buffer) -> Buffer:
    """`addend` is of the same shape, or is a vector of weights."""
    addend = ops.per_row(addend, source, source.columns)
    return ops.emit(Add(ops.like(source), source, addend))
