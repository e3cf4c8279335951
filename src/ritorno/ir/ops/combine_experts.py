"""Sums the groups of a row's columns, each times its expert's weight."""

from dataclasses import dataclass

from ritorno.ir.buffers import Buffer, DType
from ritorno.ir.launch import RowWise
from ritorno.ir.reference import Frame, Tensor, torch
from ritorno.ir.trace import Trace, expect, expect_groups


@dataclass(eq=False)
class CombineExperts(RowWise):
    """With no `routing`, every weight is 1. The fields after it are fused."""

    routing: Buffer | None
    scale: float = 1
    residual: Buffer | None = None

    def reference(self, frame: Frame) -> Tensor:
        values = frame.floats(self.source).unflatten(1, (-1, self.out.columns))
        if self.routing:
            weights = frame(self.routing)[:, values.shape[1] :].contiguous().view(torch.float32)
            values = values * weights[..., None]
        sums = values.sum(1) * self.scale
        return sums + frame.floats(self.residual) if self.residual else sums


def combine_experts(ops: Trace, source: Buffer, routing: Buffer) -> Buffer:
    """Sum the results that `grouped_linear` concatenated, each times its expert's weight."""
    top_k = routing.columns // 2
    expect_groups(source, top_k)
    expect(routing, source.rows, 2 * top_k, DType.INT32)
    out = ops.like(source, source.columns // top_k)
    return ops.emit(CombineExperts(out, source, routing))


def sum_groups(ops: Trace, source: Buffer, groups: int) -> Buffer:
    """Add a row's groups of columns to one another."""
    expect_groups(source, groups)
    out = ops.like(source, source.columns // groups)
    return ops.emit(CombineExperts(out, source, None))
