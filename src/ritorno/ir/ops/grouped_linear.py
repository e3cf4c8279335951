"""Products with the matrices of each row's experts."""

from dataclasses import dataclass

from ritorno.ir.buffers import Buffer, DType, Matrix
from ritorno.ir.launch import Activation, RowWise
from ritorno.ir.ops.activate import activated
from ritorno.ir.ops.glu import gated
from ritorno.ir.reference import Frame, Tensor, torch
from ritorno.ir.trace import Trace, expect


@dataclass(eq=False)
class GroupedLinear(RowWise):
    """With no `routing`, a row takes every expert in order. The fields after `bias` are fused."""

    routing: Buffer | None
    weight: Matrix
    bias: Buffer | None
    activation: Activation = Activation.NONE
    glu: bool = False

    @property
    def top_k(self) -> int:
        return self.routing.columns // 2 if self.routing else self.weight.data.rows

    def reference(self, frame: Frame) -> Tensor:
        weights, rows, top_k = frame.weights(self.weight), self.out.rows, self.top_k
        count = len(weights)
        source = frame(self.source).to(weights.dtype).unflatten(1, (-1, self.weight.inputs))
        source = source.expand(-1, top_k, -1)
        if not self.routing:
            experts = frame.range(count).expand(rows, -1)
            sums = torch.einsum("tei,eoi->teo", source, weights)
        elif rows * top_k <= count:  # Few enough to fetch each one's matrix.
            experts = frame(self.routing)[:, :top_k].long().clamp(0, count - 1)
            sums = (weights[experts] @ source[..., None])[..., 0]
        else:
            experts = frame(self.routing)[:, :top_k].long().clamp(0, count - 1)
            choice = (experts[:, None] == frame.range(count)[:, None]).int().argmax(2)
            sums = torch.einsum(
                "tei,eoi->teo", source.take_along_dim(choice[..., None], 1), weights
            )
            sums = sums.take_along_dim(experts[..., None], 1)
        values = sums.float()
        if self.bias:
            values = values + frame(self.bias).view(count, -1)[experts]
        if self.glu:
            return gated(values.flatten(1), self.activation, top_k)
        return activated(values.flatten(1), self.activation)


def grouped_linear(
    ops: Trace, source: Buffer, routing: Buffer | None, weight: Matrix, bias: Buffer | None = None
) -> Buffer:
    """Multiply by each chosen expert's weight, or with no `routing` by every one, and
    concatenate the results. A row of `source` is one input for all its experts, or an input for
    each. `bias` has the experts' side by side."""
    top_k = routing.columns // 2 if routing else weight.data.rows
    inputs = weight.inputs * (1 if source.columns == weight.inputs else top_k)
    expect(source, source.rows, inputs, ops.dtype)
    if routing:
        expect(routing, source.rows, 2 * top_k, DType.INT32)
    if bias:
        expect(bias, 1, weight.data.rows * weight.stored_rows, DType.FLOAT32)
    out = ops.like(source, top_k * weight.stored_rows)
    return ops.emit(GroupedLinear(out, source, routing, weight, bias))
