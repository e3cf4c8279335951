"""Takes several rows of an embedding for each token."""

from dataclasses import dataclass

from ritorno.ir.buffers import Buffer, DType, Matrix, RowTable
from ritorno.ir.launch import Launch
from ritorno.ir.ops.embed import Embed
from ritorno.ir.reference import Frame, Tensor
from ritorno.ir.trace import Trace, expect


@dataclass(eq=False)
class TableRows(Launch):
    indices: Buffer
    table: RowTable

    def reference(self, frame: Frame) -> Tensor:
        rows = frame(self.indices).long().clamp(0, self.table.rows - 1)
        return frame(self.table.data)[rows].flatten(1)


def table_rows(ops: Trace, indices: Buffer, table: RowTable | Matrix) -> Buffer:
    """Put side by side the rows that each row of `indices` names. An index past the table's end
    takes its last row."""
    expect(indices, indices.rows, indices.columns, DType.INT32)
    if isinstance(table, Matrix):
        out = ops.temporary(indices, indices.columns * table.inputs, ops.dtype)
        return ops.emit(Embed(out, indices, table))
    out = ops.temporary(indices, indices.columns * table.columns, ops.dtype)
    return ops.emit(TableRows(out, indices, table))
