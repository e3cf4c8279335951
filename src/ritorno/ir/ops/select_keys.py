"""Picks the keys that each token of a sparse layer attends to."""

import math
from dataclasses import dataclass

from ritorno.ir.buffers import Buffer, DType, PooledKeys
from ritorno.ir.launch import Launch
from ritorno.ir.ops.route import best_first
from ritorno.ir.reference import Frame, Tensor, torch
from ritorno.ir.trace import Trace, expect, expect_groups

MAX_INDEX_HEADS = 128


@dataclass(frozen=True)
class Selection:
    """For each token, a bit for each group of keys. A token with at most `most` groups has all."""

    bits: Buffer
    group_keys: int
    most: int
    """The most whole groups that a token has."""
    sets: int = 1
    """Each KV head has bits of its own, unless this is 1."""


@dataclass(eq=False)
class _Select(Launch):
    extent_fields = ("context",)

    queries: Buffer
    pooled: PooledKeys
    rows: Buffer
    positions: Buffer
    most: int

    def products(self, frame: Frame, count: int) -> Tensor:
        """Return [token, pooled key, head]."""
        keys = pooled_rows(frame, self.pooled, self.rows, count)
        return keys @ frame.floats(self.queries).unflatten(1, (-1, keys.shape[2])).mT

    def is_best(self, scores: Tensor, exists: Tensor) -> Tensor:
        ranked = torch.where(exists, scores.nan_to_num(0), -math.inf)
        return exists & (best_first(ranked).argsort(1) < self.most)

    def packed(self, frame: Frame, is_seen: Tensor, words: int) -> Tensor:
        bits = torch.nn.functional.pad(is_seen.int(), (0, 32 * words - is_seen.shape[1]))
        return (bits.unflatten(1, (-1, 32)) << frame.range(32)).sum(2).int()


@dataclass(eq=False)
class SelectKeys(_Select):
    head_weights: Buffer | None
    skipped: int

    def reference(self, frame: Frame) -> Tensor:
        size = self.pooled.group_keys
        count = min(-(-frame.extent.context // size), 32 * self.out.columns)
        group, keys = frame.range(count), frame.integers(self.positions)[:, None] + 1
        products, is_whole = self.products(frame, count).relu(), group < keys // size
        if self.head_weights:
            products = products * frame.floats(self.head_weights)[:, None]
        is_best = self.is_best(products.sum(2), is_whole & (group >= self.skipped))
        is_seen = torch.where(is_whole, is_best, group * size < keys)
        return self.packed(frame, is_seen, self.out.columns)


@dataclass(eq=False)
class SelectBlocks(_Select):
    block_keys: int
    local_blocks: int

    def reference(self, frame: Frame) -> Tensor:
        size, heads = self.block_keys, self.queries.columns // self.pooled.rows.columns
        count = min(-(-frame.extent.context // size), 32 * self.out.columns // heads)
        positions = frame.integers(self.positions)[:, None]
        is_earlier = (frame.range(count * size) <= positions)[..., None]
        products = torch.where(is_earlier, self.products(frame, count * size), -math.inf)
        scores = products.unflatten(1, (count, size)).amax(2).mT.flatten(0, 1)
        back = (positions // size - frame.range(count)).repeat_interleave(heads, 0)
        is_best = self.is_best(torch.where(back < self.local_blocks, math.inf, scores), back >= 0)
        return self.packed(frame, is_best, self.out.columns // heads).view(len(positions), -1)


def pooled_rows(frame: Frame, pooled: PooledKeys, table_rows: Buffer, count: int) -> Tensor:
    """Return the first so many pooled keys of each of these requests. Any may be unwritten."""
    tables = frame(pooled.block_table)[frame.indices(table_rows, pooled.block_table.rows)]
    last = (frame.range(count) + 1) * pooled.group_keys - 1
    blocks = tables[:, (last // pooled.block_size).clamp(max=tables.shape[1] - 1)].long()
    cells = blocks * pooled.block_rows + last % pooled.block_size // pooled.group_keys
    return frame(pooled.rows)[cells.clamp(0, pooled.rows.rows - 1)].float()


def _bits_for(
    ops: Trace, queries: Buffer, pooled: PooledKeys, rows: Buffer, positions: Buffer, keys: int
) -> int:
    """Check the inputs, and count the words with a bit for each group of so many keys."""
    expect_groups(queries, pooled.rows.columns)
    expect(rows, queries.rows, 1, DType.INT32)
    expect(positions, queries.rows, 1, DType.INT32)
    if queries.columns > MAX_INDEX_HEADS * pooled.rows.columns:
        raise ValueError(f"an index has at most {MAX_INDEX_HEADS} heads")
    return -(-pooled.most_tokens // (32 * keys))


def select_keys(
    ops: Trace,
    queries: Buffer,
    pooled: PooledKeys,
    rows: Buffer,
    positions: Buffer,
    most: int,
    head_weights: Buffer | None = None,
    skipped: int = 0,
) -> Selection:
    """Give each token its best whole groups after the `skipped` ones, the earliest winning a tie,
    and its own unfinished one. A group scores the weighted sum over the query heads of
    relu(query x its pooled key)."""
    words = _bits_for(ops, queries, pooled, rows, positions, pooled.group_keys)
    if head_weights:
        expect(head_weights, queries.rows, queries.columns // pooled.rows.columns, ops.dtype)
    out = ops.temporary(queries, words, DType.INT32)
    ops.emit(SelectKeys(out, queries, pooled, rows, positions, most, head_weights, skipped))
    return Selection(out, pooled.group_keys, most)


def select_blocks(
    ops: Trace,
    queries: Buffer,
    keys: PooledKeys,
    rows: Buffer,
    positions: Buffer,
    most: int,
    block_keys: int,
    local_blocks: int,
) -> Selection:
    """Give each head of each token its best blocks, of which the last `local_blocks` are some. A
    block scores its best product. There must be a key for every token."""
    if keys.group_keys != 1 or not 0 < local_blocks <= most:
        raise ValueError("blocks are picked from single keys, and a token's own is always one")
    words = _bits_for(ops, queries, keys, rows, positions, block_keys)
    heads = queries.columns // keys.rows.columns
    out = ops.temporary(queries, heads * words, DType.INT32)
    ops.emit(SelectBlocks(out, queries, keys, rows, positions, most, block_keys, local_blocks))
    return Selection(out, block_keys, most, heads)
