"""Takes single cells of a table of integers."""

from dataclasses import dataclass

from ritorno.ir.buffers import Buffer, DType
from ritorno.ir.launch import Launch
from ritorno.ir.reference import Frame, Tensor, torch
from ritorno.ir.trace import Trace, expect


@dataclass(eq=False)
class Lookup(Launch):
    table: Buffer
    rows: Buffer
    columns: Buffer
    unless: Buffer | None = None
    otherwise: int = 0

    def reference(self, frame: Frame) -> Tensor:
        rows = frame.indices(self.rows, self.table.rows)
        values = frame(self.table)[rows, frame.indices(self.columns, self.table.columns)][:, None]
        return (
            torch.where(frame(self.unless) >= 0, self.otherwise, values) if self.unless else values
        )


def lookup(
    ops: Trace,
    table: Buffer,
    rows: Buffer,
    columns: Buffer,
    unless: Buffer | None = None,
    otherwise: int = 0,
) -> Buffer:
    """Take table[rows[i], columns[i]] for each i, or `otherwise` where unless[i] >= 0."""
    expect(table, table.rows, table.columns, DType.INT32)
    for indices in filter(None, (rows, columns, unless)):
        expect(indices, rows.rows, 1, DType.INT32)
    out = ops.temporary(rows, 1, DType.INT32)
    return ops.emit(Lookup(out, table, rows, columns, unless, otherwise))
