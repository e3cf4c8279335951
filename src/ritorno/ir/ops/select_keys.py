"""Picks the groups of keys that each token of a sparse layer attends to."""

from dataclasses import dataclass

from ritorno.ir.buffers import Buffer, DType, PooledKeys
from ritorno.ir.launch import Launch
from ritorno.ir.ops.route import best_first
from ritorno.ir.reference import Frame, Tensor, torch
from ritorno.ir.trace import Trace, expect, expect_groups


@dataclass(eq=False)
class SelectKeys(Launch):
    extent_fields = ("context",)

    queries: Buffer
    pooled: PooledKeys
    rows: Buffer
    positions: Buffer
    most_groups: int

    def reference(self, frame: Frame) -> Tensor:
        pooled, size = self.pooled, self.pooled.rows.columns
        per_block = pooled.block_size // pooled.group_keys
        count = min(-(-frame.extent.context // pooled.group_keys), 32 * self.out.columns)
        group, keys = frame.range(count), frame.integers(self.positions)[:, None] + 1
        is_whole = group < keys // pooled.group_keys
        tables = frame(pooled.block_table)[frame.indices(self.rows, pooled.block_table.rows)]
        blocks = tables[:, (group // per_block).clamp(max=tables.shape[1] - 1)].long()
        cells = (blocks * per_block + group % per_block).clamp(0, pooled.rows.rows - 1)
        queries = frame.floats(self.queries).unflatten(1, (-1, size))
        scores = (frame(pooled.rows)[cells].float() @ queries.mT).relu().sum(2)
        is_best = best_first(torch.where(is_whole, scores, -1)).argsort(1) < self.most_groups
        is_seen = torch.where(is_whole, is_best, group * pooled.group_keys < keys)
        bits = torch.nn.functional.pad(is_seen.int(), (0, 32 * self.out.columns - count))
        return (bits.unflatten(1, (-1, 32)) << frame.range(32)).sum(2).int()


def select_keys(
    ops: Trace,
    queries: Buffer,
    pooled: PooledKeys,
    rows: Buffer,
    positions: Buffer,
    most_groups: int,
    max_positions: int,
) -> Buffer:
    """Give each token a bit for each group of keys that it is to see: its best whole groups,
    the earliest winning a tie, and its own unfinished one. A group scores the sum over the
    query heads of relu(query x its pooled key)."""
    expect_groups(queries, pooled.rows.columns)
    expect(rows, queries.rows, 1, DType.INT32)
    expect(positions, queries.rows, 1, DType.INT32)
    out = ops.temporary(queries, -(-max_positions // (32 * pooled.group_keys)), DType.INT32)
    return ops.emit(SelectKeys(out, queries, pooled, rows, positions, most_groups))
