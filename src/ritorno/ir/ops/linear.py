"""A product with a matrix of weights."""

import math
from dataclasses import dataclass

from ritorno.ir.buffers import Buffer, Matrix
from ritorno.ir.launch import Activation, RowWise
from ritorno.ir.ops.activate import activated
from ritorno.ir.ops.glu import gated
from ritorno.ir.reference import Frame, Tensor, torch
from ritorno.ir.trace import Trace, expect

_FEW_ROWS = 16


@dataclass(eq=False)
class Linear(RowWise):
    """The fields after `bias` are fused, and apply in their order."""

    weight: Matrix
    bias: Buffer | None
    activation: Activation = Activation.NONE
    glu: bool = False
    scale: float = 1
    residual: Buffer | None = None

    def reference(self, frame: Frame) -> Tensor:
        weight = frame.weights(self.weight)[0]
        sums = _product(frame(self.source).to(weight.dtype), weight).float()
        if self.bias:
            sums = sums + frame.floats(self.bias)
        values = gated(sums, self.activation, 1) if self.glu else activated(sums, self.activation)
        if self.scale != 1:
            values = values * self.scale
        return values + frame.floats(self.residual) if self.residual else values


def _product(source: Tensor, weight: Tensor) -> Tensor:
    if not (weight.is_cpu and weight.dtype is torch.float32 and len(source) <= _FEW_ROWS):
        return source @ weight.T
    # A BLAS may leave so few rows to one thread, and torch shares a batch of products among all.
    parts = math.gcd(len(weight), torch.get_num_threads())
    sums = torch.bmm(weight.view(parts, -1, weight.shape[1]), source.T.expand(parts, -1, -1))
    return sums.view(len(weight), -1).T


def linear(ops: Trace, source: Buffer, weight: Matrix, bias: Buffer | None = None) -> Buffer:
    expect(source, source.rows, weight.inputs, ops.dtype)
    bias = bias and ops.per_row(bias, source, weight.stored_rows)
    out = ops.like(source, weight.stored_rows)
    return ops.emit(Linear(out, source, weight, bias))
