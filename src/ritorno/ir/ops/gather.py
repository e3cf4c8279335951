"""Takes rows by their indices."""

from dataclasses import dataclass

from ritorno.ir.buffers import Buffer, DType
from ritorno.ir.launch import Launch
from ritorno.ir.reference import Frame, Tensor, torch
from ritorno.ir.trace import Trace, expect


@dataclass(eq=False)
class Gather(Launch):
    source: Buffer
    indices: Buffer
    otherwise: Buffer | None = None

    def reference(self, frame: Frame) -> Tensor:
        rows = frame(self.source).index_select(0, frame.indices(self.indices, self.source.rows))
        if self.otherwise:
            return torch.where(frame(self.indices) < 0, frame(self.otherwise), rows)
        return rows


def gather(ops: Trace, source: Buffer, indices: Buffer, otherwise: Buffer | None = None) -> Buffer:
    """Take source[indices[i]] for each i, or otherwise[i] where the index is negative. That may be
    one row for all."""
    expect(source, source.rows, source.columns, ops.dtype)
    expect(indices, indices.rows, 1, DType.INT32)
    like = otherwise if otherwise and otherwise.live else indices
    if otherwise:
        expect(otherwise, indices.rows if otherwise.live else 1, source.columns, ops.dtype)
        otherwise = otherwise if otherwise.live else otherwise.repeated()
    out = ops.temporary(like, source.columns, ops.dtype)
    return ops.emit(Gather(out, source, indices, otherwise))
