"""Turns an image's bytes into an encoder's input."""

from dataclasses import dataclass

from ritorno.ir.buffers import Buffer, DType
from ritorno.ir.launch import RowWise
from ritorno.ir.reference import Frame, Tensor
from ritorno.ir.trace import Trace, expect


@dataclass(eq=False)
class ScaleBytes(RowWise):
    scales: Buffer
    offsets: Buffer

    def reference(self, frame: Frame) -> Tensor:
        return frame.floats(self.source) * frame(self.scales) + frame(self.offsets)


def scale_bytes(ops: Trace, source: Buffer, scales: Buffer, offsets: Buffer) -> Buffer:
    """source * scales + offsets, column by column."""
    expect(source, source.rows, source.columns, DType.BYTE)
    expect(scales, 1, source.columns, DType.FLOAT32)
    expect(offsets, 1, source.columns, DType.FLOAT32)
    out = ops.temporary(source, source.columns, ops.dtype)
    return ops.emit(ScaleBytes(out, source, scales, offsets))
