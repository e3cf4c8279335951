"""Takes a weighted sum of a table's rows, as resizing a table of positions does."""

from dataclasses import dataclass

from ritorno.ir.buffers import Buffer, DType
from ritorno.ir.launch import RowWise
from ritorno.ir.reference import Frame, Tensor, torch
from ritorno.ir.trace import Trace, expect, expect_groups


@dataclass(eq=False)
class BlendRows(RowWise):
    table: Buffer

    def reference(self, frame: Frame) -> Tensor:
        table = frame(self.table).view(-1, self.out.columns)
        rows, weights = frame(self.source).chunk(2, 1)
        return torch.nn.functional.embedding_bag(
            rows.long().clamp(0, len(table) - 1),
            table,
            per_sample_weights=weights.contiguous().view(torch.float32),
            mode="sum",
        )


def blend_rows(ops: Trace, shares: Buffer, table: Buffer, columns: int) -> Buffer:
    """A row of `shares` is numbers of rows and then their weights, as a routing to experts is.
    `table` is a vector of weights, with rows of so many columns one after another."""
    expect(shares, shares.rows, shares.columns // 2 * 2, DType.INT32)
    expect(table, 1, table.columns, DType.FLOAT32)
    expect_groups(table, columns)
    return ops.emit(BlendRows(ops.temporary(shares, columns, ops.dtype), shares, table))
