"""Joins the columns of two buffers."""

from dataclasses import dataclass

from ritorno.ir.buffers import Buffer
from ritorno.ir.launch import RowWise
from ritorno.ir.reference import Frame, Tensor, torch
from ritorno.ir.trace import Trace, expect, expect_groups


@dataclass(eq=False)
class Concatenate(RowWise):
    right: Buffer
    groups: int

    def reference(self, frame: Frame) -> Tensor:
        parts = [frame(one).unflatten(1, (self.groups, -1)) for one in (self.source, self.right)]
        return torch.cat(parts, 2).flatten(1)


def concatenate(ops: Trace, left: Buffer, right: Buffer, groups: int = 1) -> Buffer:
    """Follow each group of the left's columns with that of the right's."""
    expect(right, left.rows, right.columns, ops.dtype)
    expect_groups(left, groups)
    expect_groups(right, groups)
    out = ops.like(left, left.columns + right.columns)
    return ops.emit(Concatenate(out, left, right, groups))
