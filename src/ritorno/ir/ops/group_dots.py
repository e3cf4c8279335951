"""Takes a dot product for each group of columns."""

from dataclasses import dataclass

from ritorno.ir.buffers import Buffer
from ritorno.ir.launch import RowWise
from ritorno.ir.reference import Frame, Tensor
from ritorno.ir.trace import Trace, expect, expect_groups


@dataclass(eq=False)
class GroupDots(RowWise):
    other: Buffer

    def reference(self, frame: Frame) -> Tensor:
        products = frame.floats(self.source) * frame.floats(self.other)
        return products.unflatten(1, (self.out.columns, -1)).sum(2)


def group_dots(ops: Trace, source: Buffer, other: Buffer, groups: int) -> Buffer:
    """Take the dot product of each group of columns with the other's."""
    expect_groups(source, groups)
    expect(other, source.rows, source.columns, ops.dtype)
    return ops.emit(GroupDots(ops.like(source, groups), source, other))
