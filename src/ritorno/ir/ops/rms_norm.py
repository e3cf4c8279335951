"""RMS normalization."""

from dataclasses import dataclass

from ritorno.ir.buffers import Buffer, DType
from ritorno.ir.launch import RowWise
from ritorno.ir.reference import Frame, Tensor, torch
from ritorno.ir.trace import Trace, expect, expect_groups


@dataclass(eq=False)
class RmsNorm(RowWise):
    weight: Buffer
    epsilon: float
    groups: int
    gate: Buffer | None = None
    """Fused: the source is first multiplied by silu(gate)."""

    def reference(self, frame: Frame) -> Tensor:
        values = frame.floats(self.source)
        if self.gate:
            values = values * torch.nn.functional.silu(frame.floats(self.gate))
        if self.groups == 1:
            return normalized(values, frame(self.weight), self.epsilon)
        values = values.unflatten(1, (self.groups, -1))
        weight = frame(self.weight).view(-1, values.shape[2])
        return normalized(values, weight, self.epsilon).flatten(1)


def normalized(values: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return values * ((values * values).mean(-1, keepdim=True) + epsilon).rsqrt() * weight


def rms_norm(ops: Trace, source: Buffer, weight: Buffer, epsilon: float, groups: int = 1) -> Buffer:
    """Normalise each group of columns on its own. The groups may share one group's weights."""
    expect_groups(source, groups)
    if weight.columns != source.columns:
        expect(weight, 1, source.columns // groups, DType.FLOAT32)
    expect(weight, 1, weight.columns, DType.FLOAT32)
    return ops.emit(RmsNorm(ops.like(source), source, weight, epsilon, groups))
