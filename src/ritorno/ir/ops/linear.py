"""A product with a matrix of weights."""

from dataclasses import dataclass

from ritorno.ir.buffers import Buffer, Matrix
from ritorno.ir.launch import Activation, RowWise
from ritorno.ir.ops.activate import activated
from ritorno.ir.ops.glu import gated
from ritorno.ir.reference import Frame, Tensor
from ritorno.ir.trace import Trace, expect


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
        sums = (frame(self.source).to(weight.dtype) @ weight.T).float()
        if self.bias:
            sums = sums + frame.floats(self.bias)
        values = gated(sums, self.activation, 1) if self.glu else activated(sums, self.activation)
        if self.scale != 1:
            values = values * self.scale
        return values + frame.floats(self.residual) if self.residual else values


def linear(ops: Trace, source: Buffer, weight: Matrix, bias: Buffer | None = None) -> Buffer:
    expect(source, source.rows, weight.inputs, ops.dtype)
    bias = bias and ops.per_row(bias, source, weight.stored_rows)
    out = ops.like(source, weight.stored_rows)
    return ops.emit(Linear(out, source, weight, bias))
