"""Computes a scale that grows with a token's position."""

from dataclasses import dataclass

from ritorno.ir.buffers import Buffer, DType
from ritorno.ir.launch import Launch
from ritorno.ir.reference import Frame, Tensor
from ritorno.ir.trace import Trace, expect


@dataclass(eq=False)
class PositionScales(Launch):
    positions: Buffer
    period: int
    growth: float

    def reference(self, frame: Frame) -> Tensor:
        return 1 + self.growth * (frame(self.positions) // self.period).float().log1p()


def position_scales(ops: Trace, positions: Buffer, period: int, growth: float) -> Buffer:
    """Compute 1 + growth * ln(1 + position // period)."""
    expect(positions, positions.rows, 1, DType.INT32)
    out = ops.temporary(positions, 1, ops.dtype)
    return ops.emit(PositionScales(out, positions, period, growth))
