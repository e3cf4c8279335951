"""Takes tokens' rows of a matrix."""

from dataclasses import dataclass

from ritorno.ir.buffers import Buffer, DType, Matrix
from ritorno.ir.launch import Launch
from ritorno.ir.reference import Frame, Tensor
from ritorno.ir.trace import Trace, expect


@dataclass(eq=False)
class Embed(Launch):
    tokens: Buffer
    table: Matrix

    def reference(self, frame: Frame) -> Tensor:
        rows = frame(self.tokens).long().clamp(0, self.table.stored_rows - 1)
        return frame.weights(self.table)[0][rows].flatten(1)


def embed(ops: Trace, tokens: Buffer, table: Matrix) -> Buffer:
    expect(tokens, tokens.rows, 1, DType.INT32)
    out = ops.temporary(tokens, table.inputs, ops.dtype)
    return ops.emit(Embed(out, tokens, table))
