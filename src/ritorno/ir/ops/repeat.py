"""Repeats each row side by side."""

from dataclasses import dataclass

from ritorno.ir.buffers import Buffer
from ritorno.ir.launch import RowWise
from ritorno.ir.reference import Frame, Tensor
from ritorno.ir.trace import Trace


@dataclass(eq=False)
class Repeat(RowWise):
    def reference(self, frame: Frame) -> Tensor:
        return frame(self.source).repeat(1, self.out.columns // self.source.columns)


def repeat(ops: Trace, source: Buffer, times: int) -> Buffer:
    """Put copies of each row side by side."""
    return ops.emit(Repeat(ops.like(source, source.columns * times), source))
