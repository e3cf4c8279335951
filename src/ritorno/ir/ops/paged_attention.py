"""Attention over a paged cache."""

import math
from dataclasses import dataclass

from ritorno.ir.buffers import Buffer, DType, KVCache, PooledKeys, Sequences
from ritorno.ir.launch import Launch
from ritorno.ir.ops.select_keys import Selection, pooled_rows
from ritorno.ir.ops.store_kv import cache_cells
from ritorno.ir.reference import Frame, PaddedSequences, Tensor, torch
from ritorno.ir.trace import Trace, expect, expect_groups


@dataclass(frozen=True)
class Visibility:
    """Which keys a token sees. By default they are its own and all earlier ones."""

    window: int | None = None
    """It counts the token itself."""
    is_chunked: bool = False
    """Whether the window starts at a multiple of its length, and does not slide."""
    skipped_keys: int = 0
    """No token sees the first so many positions."""
    later_keys: Buffer | None = None
    """For each token, how many after itself it sees too. They must be in the same step."""
    selected: Selection | None = None
    """Of the pooled keys if there are any, and otherwise of the cache's."""
    pooled: PooledKeys | None = None
    """Beside its window, a token sees those of its whole groups, which are values too."""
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
    cap: float = 0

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
            before = own - own % seen.window - 1 if seen.is_chunked else own - seen.window
            is_seen = is_seen & (positions[:, None] > before)
        is_seen = is_seen[:, None]
        if seen.selected and not seen.pooled:
            groups = positions // seen.selected.group_keys
            is_seen = is_seen & _is_selected(frame, layout, seen.selected, groups)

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
        if pooled := seen.pooled:
            groups = frame.range(min(frame.extent.context, pooled.most_tokens) // pooled.group_keys)
            more = pooled_rows(frame, pooled, sequences.table_rows, len(groups))[: layout.count]
            is_written = (groups < lengths // pooled.group_keys)[..., None]
            keys = torch.cat([keys, torch.where(is_written, more, 0)[:, None]], 2)
            is_whole = (groups < (own + 1) // pooled.group_keys)[:, None]
            if seen.selected:
                is_whole = is_whole & _is_selected(frame, layout, seen.selected, groups[None])
            is_seen = torch.cat([is_seen, is_whole], 3)
        values = keys[..., : cache.shape.value_size] if cache.shape.is_latent else cached(True)
        # The query heads of one KV head count as more tokens.
        queries = layout.padded(frame.floats(self.queries))
        queries = queries.view(layout.count, layout.width, cache.shape.heads, -1, keys.shape[3])
        group, queries = queries.shape[3], queries.transpose(1, 2).flatten(2, 3)
        mask = torch.where(is_seen, 0.0, -math.inf).repeat_interleave(group, 2)
        if self.sinks or self.cap:
            scores = queries @ keys.mT * self.scale
            scores = (self.cap * (scores / self.cap).tanh() if self.cap else scores) + mask
            if self.sinks:
                sinks = frame(self.sinks).view(-1, group, 1)
                scores = torch.cat([scores, sinks.repeat(layout.count, 1, layout.width, 1)], 3)
            means = scores.softmax(3)[..., : keys.shape[2]] @ values
        else:
            attend = torch.nn.functional.scaled_dot_product_attention
            means = attend(queries, keys, values, mask, scale=self.scale)
        return layout.flat(means.unflatten(2, (layout.width, group)).transpose(1, 2))


def _is_selected(
    frame: Frame, layout: PaddedSequences, selected: Selection, groups: Tensor
) -> Tensor:
    """From groups as [sequence, key], return [sequence, KV head or 1, token, key]."""
    words = layout.padded(frame(selected.bits)).unflatten(2, (selected.sets, -1)).transpose(1, 2)
    groups = groups[:, None, None].clamp(0, 32 * words.shape[3] - 1)
    return (words.take_along_dim(groups // 32, 3) >> groups % 32 & 1).bool()


def paged_attention(
    ops: Trace,
    queries: Buffer,
    sequences: Sequences,
    cache: KVCache,
    scale: float,
    visible: Visibility = CAUSAL,
    sinks: Buffer | None = None,
    cap: float = 0,
) -> Buffer:
    """A sink is one more score in its head's softmax. It is not scaled, and has no value. With
    a `cap`, a score s becomes cap * tanh(s / cap)."""
    capacity, shape = sequences.table_rows.rows, cache.shape
    expect_groups(queries, shape.heads * shape.key_size)
    expect(sequences.query_offsets, capacity + 1, 1, DType.INT32)
    expect(sequences.context_lengths, capacity, 1, DType.INT32)
    heads = queries.columns // shape.key_size
    if sinks:
        expect(sinks, 1, heads, DType.FLOAT32)
    if visible.selected and visible.selected.sets not in (1, shape.heads):
        raise ValueError(f"{shape.heads} KV heads cannot have {visible.selected.sets} selections")
    if pooled := visible.pooled:
        if not (shape.is_latent and visible.window):
            raise ValueError("pooled keys go with a window on a latent cache")
        expect(pooled.rows, pooled.rows.rows, shape.key_size, ops.dtype)
    out = ops.like(queries, heads * shape.value_size)
    return ops.emit(PagedAttention(out, queries, sequences, cache, scale, visible, sinks, cap))
