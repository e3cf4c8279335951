"""Computes the angles of rotary positions."""

from dataclasses import dataclass

from ritorno.ir.buffers import Buffer, DType
from ritorno.ir.launch import Launch
from ritorno.ir.reference import Frame, Tensor, torch
from ritorno.ir.trace import Trace, expect


@dataclass(eq=False)
class RopeAngles(Launch):
    positions: Buffer
    frequencies: Buffer
    scale: float

    def reference(self, frame: Frame) -> Tensor:
        angles = (frame.floats(self.positions)[..., None] * frame(self.frequencies)).sum(1)
        return torch.cat([angles.cos(), angles.sin()], 1) * self.scale


def rope_angles(ops: Trace, positions: Buffer, frequencies: Buffer, scale: float) -> Buffer:
    """The cosines, then the sines, of positions x frequencies, times `scale`. A position has a
    column, and the frequencies a row, for each axis."""
    expect(positions, positions.rows, frequencies.rows, DType.INT32)
    expect(frequencies, frequencies.rows, frequencies.columns, DType.FLOAT32)
    out = ops.temporary(positions, 2 * frequencies.columns, DType.FLOAT32)
    return ops.emit(RopeAngles(out, positions, frequencies, scale))
