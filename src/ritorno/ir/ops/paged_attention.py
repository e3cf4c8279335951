"""Attention over a paged cache."""

import math
from dataclasses import dataclass

from ritorno.ir.buffers import Buffer, DType, KVCache, Sequences
from ritorno.ir.launch import Launch
from ritorno.ir.ops.store_kv import cache_cells
from ritorno.ir.reference import Frame, PaddedSequences, Tensor, torch
from ritorno.ir.trace import Trace, expect, expect_groups

KEY_GROUP_SIZES = (2, 4, 8, 16)  # Each divides any block size.


@dataclass(frozen=True)
class Visibility:
    """Which keys a token sees. By default they are its own and all earlier ones."""

    window: int | None = None
    """It counts the token itself."""
    skipped_keys: int = 0
    """No token sees the first so many positions."""
    later_keys: Buffer | None = None
    """For each token, how many after itself it sees too. They must be in the same step."""
    selected: Buffer | None = None
    """For each token, a bit for each group of keys."""
    group_keys: int = 0
    is_cross: bool = False
    """Whether the keys are an encoder's, so that the step's extent does not bound them."""


CAUSAL = Visibility()


@dataclass(eq=False)
class PagedAttention(Launch):
    cuts_pieces = True
    extent_fields = ("sequences", "query", "context")

    queries: Buffer
    sequences: Sequences
    cache: KVCache
    scale: float
    visible: Visibility
    sinks: Buffer | None

    def reference(self, frame: Frame) -> Tensor:
        sequences, cache, seen = self.sequences, self.cache, self.visible
        layout = PaddedSequences(
            frame, sequences.query_offsets, sequences.table_rows, self.out.rows
        )
        lengths = frame.integers(sequences.context_lengths)[: layout.count, None]
        starts = lengths - layout.lengths[:, None]
        own = (starts + layout.places)[..., None]
        count = sequences.block_table.columns * cache.block_size
        count = count if seen.is_cross else min(count, frame.extent.context)
        first = torch.full_like(starts, seen.skipped_keys)
        if seen.window:
            count = min(count, seen.window + layout.width - 1)
            first = torch.maximum(first, starts + 1 - seen.window)
        positions = first + frame.range(count)

        last = own + layout.padded(frame(seen.later_keys)) if seen.later_keys else own
        is_seen = positions[:, None] <= last
        if seen.window:
            is_seen = is_seen & (positions[:, None] > own - seen.window)
        if seen.selected:
            groups = (positions // seen.group_keys)[:, None].clamp(
                0, 32 * seen.selected.columns - 1
            )
            words = layout.padded(frame(seen.selected)).take_along_dim(groups // 32, 2)
            is_seen = is_seen & (words >> groups % 32 & 1).bool()

        # Only slots that the sequence has written are read, since any other may hold NaN.
        written = torch.minimum(positions, lengths - 1).clamp(min=0)
        rows = frame.indices(sequences.table_rows, sequences.block_table.rows)[: layout.count, None]
        column = (written // cache.block_size).clamp(max=sequences.block_table.columns - 1)
        blocks = frame(sequences.block_table)[rows, column].long().clamp(0, cache.blocks.rows - 1)
        slots = blocks * cache.block_size + written % cache.block_size

        def cached(of_values: bool) -> Tensor:
            """Return [sequence, KV head, key, dimension]."""
            view, cells = cache_cells(frame, cache, slots, of_values)
            found = view.index_select(0, cells.transpose(1, 2).flatten())
            return found.view(layout.count, cache.shape.heads, count, -1).float()

        keys = cached(False)
        values = keys[..., : cache.shape.value_size] if cache.shape.is_latent else cached(True)
        # The query heads of one KV head count as more tokens.
        queries = layout.padded(frame.floats(self.queries))
        queries = queries.view(layout.count, layout.width, cache.shape.heads, -1, keys.shape[3])
        group, queries = queries.shape[3], queries.transpose(1, 2).flatten(2, 3)
        mask = torch.where(is_seen, 0.0, -math.inf).repeat_interleave(group, 1)[:, None]
        if self.sinks:
            sinks = frame(self.sinks).view(-1, group, 1).repeat(layout.count, 1, layout.width, 1)
            scores = torch.cat([queries @ keys.mT * self.scale + mask, sinks], 3)
            means = scores.softmax(3)[..., :-1] @ values
        else:
            attend = torch.nn.functional.scaled_dot_product_attention
            means = attend(queries, keys, values, mask, scale=self.scale)
        return layout.flat(means.unflatten(2, (layout.width, group)).transpose(1, 2))


def paged_attention(
    ops: Trace,
    queries: Buffer,
    sequences: Sequences,
    cache: KVCache,
    scale: float,
    visible: Visibility = CAUSAL,
    sinks: Buffer | None = None,
) -> Buffer:
    """A sink is one more score in its head's softmax. It is not scaled, and has no value."""
    capacity, shape = sequences.table_rows.rows, cache.shape
    expect_groups(queries, shape.heads * shape.key_size)
    expect(sequences.query_offsets, capacity + 1, 1, DType.INT32)
    expect(sequences.context_lengths, capacity, 1, DType.INT32)
    heads = queries.columns // shape.key_size
    if sinks:
        expect(sinks, 1, heads, DType.FLOAT32)
    if visible.selected and visible.group_keys not in KEY_GROUP_SIZES:
        raise ValueError(f"keys cannot be selected in groups of {visible.group_keys}")
    out = ops.like(queries, heads * shape.value_size)
    return ops.emit(PagedAttention(out, queries, sequences, cache, scale, visible, sinks))
