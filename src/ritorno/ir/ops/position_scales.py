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
    offset: int

    def reference(self, frame: Frame) -> Tensor:
        periods = (frame(self.positions) + self.offset) // self.period
        return 1 + self.growth * periods.float().log1p()


def position_scales(
    ops: Trace, positions: Buffer, period: int, growth: float, offset: int = 0
) -> Buffer:
    """Compute 1 + growth * ln(1 + (position + offset) // period)."""
    expect(positions, positions.rows, 1, DType.INT32)
    out = ops.temporary(positions, 1, ops.dtype)
    return ops.emit(PositionScales(out, positions, period, growth, offset))
