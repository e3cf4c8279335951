"""Layer normalization."""

from dataclasses import dataclass

from ritorno.ir.buffers import Buffer, DType
from ritorno.ir.launch import RowWise
from ritorno.ir.reference import Frame, Tensor, torch
from ritorno.ir.trace import Trace, expect


@dataclass(eq=False)
class LayerNorm(RowWise):
    weight: Buffer
    bias: Buffer
    epsilon: float

    def reference(self, frame: Frame) -> Tensor:
        weight, bias = frame(self.weight)[0], frame(self.bias)[0]
        return torch.layer_norm(frame.floats(self.source), weight.shape, weight, bias, self.epsilon)


def layer_norm(ops: Trace, source: Buffer, weight: Buffer, bias: Buffer, epsilon: float) -> Buffer:
    expect(weight, 1, source.columns, DType.FLOAT32)
    expect(bias, 1, source.columns, DType.FLOAT32)
    return ops.emit(LayerNorm(ops.like(source), source, weight, bias, epsilon))
