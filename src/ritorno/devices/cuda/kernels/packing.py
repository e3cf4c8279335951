"""Lays a step out as FlashInfer's kernels take it, on the GPU, so that a replay needs no planning.

FlashInfer has one kernel for sequences of one token, and another for longer ones. Each is given its
own sequences packed together, with a row of pages for each.
"""

import triton
import triton.language as tl

from ritorno.devices.cuda.kernels.shared import (
    element,
    find_owner,
    kernel,
    live_count,
    token_counts,
)


@triton.jit
def _taken(counts: tl.tensor, SINGLE: tl.constexpr) -> tl.tensor:
    """Keep the token counts of the sequences that have one token, or else of the longer ones."""
    return tl.where(counts == 1 if SINGLE else counts > 1, counts, 0)


@triton.jit
def _sum_before(values: tl.tensor, index: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(tl.arange(0, values.shape[0]) < index, values, 0))


@kernel
def pack_sequences(
    total: tl.tensor,
    skipped: tl.tensor,
    capacity: tl.tensor,
    pages: tl.tensor,
    page_lengths: tl.tensor,
    query_ends: tl.tensor,
    key_ends: tl.tensor,
    lengths_left: tl.tensor,
    offsets: tl.tensor,
    lengths: tl.tensor,
    table_rows: tl.tensor,
    block_table: tl.tensor,
    SINGLE: tl.constexpr,
    WINDOW: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    TABLE_STRIDE: tl.constexpr,
    BLOCK_SEQUENCES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Fill one place of the packed batch. Blocks behind the window may be another request's by now,
    so they are left out. A spare place attends to one key of the first block.

    `query_ends` and `key_ends` are cumulative, and start with 0. `lengths_left` is for a kernel
    that computes the other sequences, and gives it only one key of each of these."""
    place = tl.program_id(0)
    sequences = live_count(total, skipped, capacity)
    numbers = tl.arange(0, BLOCK_SEQUENCES)
    counts = _taken(token_counts(offsets, sequences, BLOCK_SEQUENCES), SINGLE)
    all_lengths = tl.load(lengths + numbers, mask=numbers < sequences, other=0)
    if lengths_left is not None:
        tl.store(lengths_left + place, element(tl.where(counts > 0, 1, all_lengths), place))
    first_blocks = tl.zeros_like(counts)
    if WINDOW:
        first_blocks = tl.maximum(all_lengths - counts + 1 - WINDOW, 0) // BLOCK_SIZE
    kept = tl.where(counts > 0, all_lengths - first_blocks * BLOCK_SIZE, 0)
    sequence, _ = find_owner((counts > 0).to(tl.int32), place)
    length = element(kept, sequence)
    tl.store(page_lengths + place, tl.maximum(length, 1))
    if query_ends is not None:
        tl.store(query_ends + place + 1, _sum_before(counts, sequence + 1))
        tl.store(key_ends + place + 1, _sum_before(kept, sequence + 1))
        if place == 0:
            tl.store(query_ends, 0)
            tl.store(key_ends, 0)

    row = tl.load(table_rows + sequence, mask=length > 0, other=0).to(tl.int64)
    blocks = block_table + row * TABLE_STRIDE + element(first_blocks, sequence)
    last = tl.maximum(tl.cdiv(length, BLOCK_SIZE) - 1, 0)
    # A kernel loads whole tiles of pages, so the last is repeated to the end of any such tile.
    for first in range(0, last + 1, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        own = tl.where(length > 0, tl.load(blocks + tl.minimum(columns, last)), 0)
        tl.store(pages + place.to(tl.int64) * TABLE_STRIDE + columns, own, columns < TABLE_STRIDE)


@kernel
def move_rows(
    total: tl.tensor,
    skipped: tl.tensor,
    capacity: tl.tensor,
    rows: tl.tensor,
    packed: tl.tensor,
    offsets: tl.tensor,
    SINGLE: tl.constexpr,
    PACKS: tl.constexpr,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    BLOCK_SEQUENCES: tl.constexpr,
) -> None:
    """Copy one token's row into the packed batch, or back out of it."""
    token = tl.program_id(0)
    all_counts = token_counts(offsets, live_count(total, skipped, capacity), BLOCK_SEQUENCES)
    counts = _taken(all_counts, SINGLE)
    sequence, own = find_owner(all_counts, token)
    if element(counts, sequence) == 0:
        return
    columns = tl.arange(0, triton.next_power_of_2(WIDTH))
    in_step = rows + token.to(tl.int64) * STRIDE + columns
    in_batch = packed + (_sum_before(counts, sequence) + own).to(tl.int64) * WIDTH + columns
    if PACKS:
        tl.store(in_batch, tl.load(in_step, mask=columns < WIDTH), mask=columns < WIDTH)
    else:
        tl.store(in_step, tl.load(in_batch, mask=columns < WIDTH), mask=columns < WIDTH)


@kernel
def scale_offsets(
    total: tl.tensor,
    skipped: tl.tensor,
    capacity: tl.tensor,
    query_starts: tl.tensor,
    value_starts: tl.tensor,
    out_starts: tl.tensor,
    lengths: tl.tensor,
    offsets: tl.tensor,
    QUERY_STRIDE: tl.constexpr,
    VALUE_STRIDE: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Turn segments' offsets in rows into cuDNN's, which count each tensor's own elements. Each is
    padded with its own last offset, so that the tail is empty segments."""
    last = tl.maximum(live_count(total, skipped, capacity) - 1, 0)
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    starts = tl.load(offsets + tl.minimum(places, last))
    ends = tl.load(offsets + tl.minimum(places + 1, last))
    tl.store(query_starts + places, starts * QUERY_STRIDE, mask=places < capacity)
    tl.store(value_starts + places, starts * VALUE_STRIDE, mask=places < capacity)
    tl.store(out_starts + places, starts * OUT_STRIDE, mask=places < capacity)
    tl.store(lengths + places, ends - starts, mask=places < capacity - 1)
