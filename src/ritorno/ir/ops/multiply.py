"""Multiplies by a factor for each column, or for each group of columns."""

from dataclasses import dataclass

from ritorno.ir.buffers import Buffer
from ritorno.ir.launch import RowWise
from ritorno.ir.reference import Frame, Tensor
from ritorno.ir.trace import Trace, expect_groups


@dataclass(eq=False)
class Multiply(RowWise):
    """`factor` may have fewer columns, each of which then multiplies a whole group."""

    factor: Buffer

    def reference(self, frame: Frame) -> Tensor:
        return by_groups(frame.floats(self.source), frame.floats(self.factor))


def by_groups(values: Tensor, factors: Tensor) -> Tensor:
    return (values.unflatten(1, (factors.shape[1], -1)) * factors[..., None]).flatten(1)


def multiply(ops: Trace, source: Buffer, factor: Buffer) -> Buffer:
    """`factor` has a value for each column, or for each group of columns. It may be a vector of
    weights."""
    expect_groups(source, factor.columns)
    factor = ops.per_row(factor, source, factor.columns)
    return ops.emit(Multiply(ops.like(source), source, factor))
