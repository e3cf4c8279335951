"""Attention over the paged cache.

Layout: a block of the cache is [keys, values][head][token][dimension]; a latent cache has no
values, and reads the start of its keys instead. In 8 bits a block ends with bfloat16 scales,
[head][token][key, value]. A sequence's rows are (token, query head of one KV head), so a KV head is
read once for all its query heads.

The kernel runs twice: with a small tile for sequences of few rows, and with a large one for the
rest. An item of work is a tile of rows and a split of its keys. The grid is fixed, and the programs
work out the items from the step's lengths, so a long context is split however busy the step is.
A split's result is a part, [part][head], and `merge_splits` joins the parts of a row. `token_parts`
has each token's first part and its number of splits.

Keys outside a tile's range are never loaded, so NaN there does no harm.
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
from ritorno.devices.cuda.kernels.softmax import (
    add_keys,
    load_heads,
    load_scales,
    no_keys,
    store_means,
)


@triton.jit
def _share_out(
    offsets: tl.tensor,
    lengths: tl.tensor,
    sequences: tl.tensor,
    WINDOW: tl.constexpr,
    GROUP: tl.constexpr,
    SHORT_ROWS: tl.constexpr,
    TAKES_SHORT: tl.constexpr,
    SHARES: tl.constexpr,
    LEAST_SHARE: tl.constexpr,
    BLOCK_SEQUENCES: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return each sequence's rows, splits and items. The keys of all the tiles are cut into about
    SHARES equal shares, so the sequences that are split have at most SHARES items between them."""
    rows = token_counts(offsets, sequences, BLOCK_SEQUENCES) * GROUP
    rows = tl.where(rows <= SHORT_ROWS if TAKES_SHORT else rows > SHORT_ROWS, rows, 0)
    tiles = (rows + BLOCK_ROWS - 1) // BLOCK_ROWS
    numbers = tl.arange(0, BLOCK_SEQUENCES)
    keys = tl.load(lengths + numbers, mask=numbers < sequences, other=0)
    if WINDOW:
        keys = tl.minimum(keys, WINDOW + BLOCK_ROWS // GROUP)
    share = (tl.sum(tiles.to(tl.int64) * keys) + SHARES - 1) // SHARES
    splits = tl.maximum(keys // tl.minimum(tl.maximum(share, LEAST_SHARE), 2**30).to(tl.int32), 1)
    return rows, splits, tiles * splits


@triton.jit
def add_sinks(state: tl.tuple, scores: tl.tensor, split: tl.tensor) -> tuple[tl.tensor, ...]:
    """The first split starts with a key that has the sink's score and no value."""
    peaks = tl.where(split == 0, scores * 1.4426950408889634, state[0])
    return peaks, state[1] + tl.where(split == 0, 1.0, 0.0), state[2], state[3]


@triton.jit
def add_cached_keys(
    state: tl.tuple,
    queries: tl.tuple,
    cache: tl.tensor,
    cache_scales: tl.tensor,
    block: tl.tensor,
    places: tl.tensor,
    exists: tl.tensor,
    visible: tl.tensor,
    SCALE: tl.constexpr,
    CAP: tl.constexpr,
    PLACES: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    SIZE: tl.constexpr,
    IS_LATENT: tl.constexpr,
    CACHE_STRIDE: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Each key has a block, and a place among that block's heads and tokens."""
    starts = cache + block.to(tl.int64) * CACHE_STRIDE
    keys = load_heads(starts + places * KEY_SIZE, exists, KEY_SIZE)
    if not IS_LATENT:
        values = load_heads(starts + PLACES * KEY_SIZE + places * SIZE, exists, SIZE)
    elif keys[0].shape[1] == SIZE:
        values = keys
    else:
        values = load_heads(starts + places * KEY_SIZE, exists, SIZE)
    scales = None
    if cache_scales is not None:
        own = cache_scales + block.to(tl.int64) * (CACHE_STRIDE // 2) + 2 * places
        scales = load_scales(own, exists, IS_LATENT)
    return add_keys(state, queries, keys, values, visible, SCALE, KEY_SIZE, SIZE, scales, None, CAP)


@kernel
def paged_attention(
    total: tl.tensor,
    skipped: tl.tensor,
    capacity: tl.tensor,
    out: tl.tensor,
    partial_means: tl.tensor,
    partial_logs: tl.tensor,
    token_parts: tl.tensor,
    source: tl.tensor,
    cache: tl.tensor,
    cache_scales: tl.tensor,
    offsets: tl.tensor,
    lengths: tl.tensor,
    table_rows: tl.tensor,
    block_table: tl.tensor,
    sinks: tl.tensor,
    later_keys: tl.tensor,
    SCALE: tl.constexpr,
    CAP: tl.constexpr,
    IS_CHUNKED: tl.constexpr,
    WINDOW: tl.constexpr,
    SKIPPED_KEYS: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    SIZE: tl.constexpr,
    IS_LATENT: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    CACHE_STRIDE: tl.constexpr,
    SOURCE_STRIDE: tl.constexpr,
    TABLE_STRIDE: tl.constexpr,
    SHORT_ROWS: tl.constexpr,
    TAKES_SHORT: tl.constexpr,
    SHARES: tl.constexpr,
    LEAST_SHARE: tl.constexpr,
    FIRST_PART: tl.constexpr,
    BLOCK_SEQUENCES: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> None:
    head = tl.program_id(0)
    item = tl.program_id(1)
    sequences = live_count(total, skipped, capacity)
    MASKS_ALL: tl.constexpr = TAKES_SHORT or IS_CHUNKED
    items = item + 1
    while item < items:
        # Working it out again for each item is cheaper than holding it in registers.
        all_rows, all_splits, all_items = _share_out(
            offsets,
            lengths,
            sequences,
            WINDOW,
            GROUP,
            SHORT_ROWS,
            TAKES_SHORT,
            SHARES,
            LEAST_SHARE,
            BLOCK_SEQUENCES,
            BLOCK_ROWS,
        )
        items = tl.sum(all_items)
        if item < items:
            sequence, own_item = find_owner(all_items, item)
            splits = element(all_splits, sequence)
            has_earlier_parts = (all_splits > 1) & (tl.arange(0, BLOCK_SEQUENCES) < sequence)
            first_part = FIRST_PART + tl.sum(tl.where(has_earlier_parts, all_rows * all_splits, 0))
            first_token = tl.load(offsets + sequence)
            row_count = (tl.load(offsets + sequence + 1) - first_token) * GROUP
            # The last tile has the most keys, so it goes first.
            first_row = ((row_count - 1) // BLOCK_ROWS - own_item // splits) * BLOCK_ROWS
            split = own_item % splits
            rows = first_row + tl.arange(0, BLOCK_ROWS)
            live = rows < row_count
            tokens = (first_token + rows // GROUP).to(tl.int64)
            query_heads = head * GROUP + rows % GROUP

            earlier = tl.load(lengths + sequence) - row_count // GROUP
            first_end = earlier + first_row // GROUP + 1
            last_end = earlier + (tl.minimum(first_row + BLOCK_ROWS, row_count) - 1) // GROUP + 1
            begin = tl.maximum(first_end - WINDOW if WINDOW else first_end * 0, SKIPPED_KEYS)
            causal_ends = (earlier + rows // GROUP + 1)[:, None]
            own_ends = causal_ends
            all_end = last_end
            if later_keys is not None:
                own_ends += tl.load(later_keys + tokens, mask=live, other=0)[:, None]
                all_end = tl.max(tl.where(live[:, None], own_ends, 0))
            share = tl.cdiv(tl.cdiv(all_end - begin, BLOCK_KEYS), splits) * BLOCK_KEYS
            begin += split * share
            end = tl.minimum(all_end, begin + share)
            # Every row sees all the keys from `clear` to `diagonal`, so those need no mask.
            clear = begin
            if WINDOW:
                clear += tl.cdiv(tl.maximum(last_end - WINDOW - begin, 0), BLOCK_KEYS) * BLOCK_KEYS
            unmasked = tl.maximum(tl.minimum(end, first_end) - clear, 0)
            diagonal = begin if MASKS_ALL else clear + unmasked // BLOCK_KEYS * BLOCK_KEYS
            edges = begin, tl.minimum(clear, end), tl.minimum(diagonal, end), end

            query_cells = source + tokens * SOURCE_STRIDE + query_heads * KEY_SIZE
            queries = load_heads(query_cells, live, KEY_SIZE)
            blocks = block_table + tl.load(table_rows + sequence).to(tl.int64) * TABLE_STRIDE
            state = no_keys(BLOCK_ROWS, SIZE)
            if sinks is not None:
                state = add_sinks(state, tl.load(sinks + query_heads), split)
            for stretch in tl.static_range(2 if MASKS_ALL else 0 if WINDOW else 1, 3):
                for first_key in range(edges[stretch], edges[stretch + 1], BLOCK_KEYS):
                    positions = first_key + tl.arange(0, BLOCK_KEYS)
                    if stretch == 1:
                        exists = None
                        visible = None
                        block = tl.load(blocks + positions // BLOCK_SIZE)
                    else:
                        exists = positions < end
                        visible = exists[None, :] & (positions[None, :] < own_ends)
                        if IS_CHUNKED:
                            visible &= positions[None, :] >= (causal_ends - 1) // WINDOW * WINDOW
                        elif WINDOW:
                            visible &= positions[None, :] >= causal_ends - WINDOW
                        block = tl.load(blocks + positions // BLOCK_SIZE, mask=exists, other=0)
                    state = add_cached_keys(
                        state,
                        queries,
                        cache,
                        cache_scales,
                        block,
                        head * BLOCK_SIZE + positions % BLOCK_SIZE,
                        exists,
                        visible,
                        SCALE,
                        CAP,
                        HEADS * BLOCK_SIZE,
                        KEY_SIZE,
                        SIZE,
                        IS_LATENT,
                        CACHE_STRIDE,
                    )

            parts = first_part + rows * splits
            if splits == 1:
                store_means(out + (tokens * HEADS * GROUP + query_heads) * SIZE, state, live, SIZE)
            else:
                cells = (parts + split) * HEADS + head
                store_means(partial_means + cells * SIZE, state, live, SIZE)
                logs = state[0] + tl.log2(tl.maximum(state[1], 1e-30))
                tl.store(partial_logs + cells, logs, mask=live)
            if (head == 0) & (split == 0):
                tl.store(token_parts + 2 * tokens, parts, mask=live & (rows % GROUP == 0))
                tl.store(token_parts + 2 * tokens + 1, splits, mask=live & (rows % GROUP == 0))
        item += tl.num_programs(1)


@kernel
def merge_splits(
    total: tl.tensor,
    skipped: tl.tensor,
    capacity: tl.tensor,
    out: tl.tensor,
    partial_means: tl.tensor,
    partial_logs: tl.tensor,
    token_parts: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
) -> None:
    query_head = tl.program_id(0)
    dimensions = tl.arange(0, triton.next_power_of_2(SIZE))
    for token in range(tl.program_id(1), live_count(total, skipped, capacity), tl.num_programs(1)):
        splits = tl.load(token_parts + 2 * token + 1)
        if splits > 1:
            first_part = tl.load(token_parts + 2 * token) + query_head % GROUP * splits
            peak = tl.full([], -1e30, tl.float32)
            weight = tl.zeros([], tl.float32)
            sums = tl.zeros(dimensions.shape, tl.float32)
            for first in range(0, splits, BLOCK_SPLITS):
                numbers = first + tl.arange(0, BLOCK_SPLITS)
                cells = (first_part + numbers) * HEADS + query_head // GROUP
                logs = tl.load(partial_logs + cells, mask=numbers < splits, other=float("-inf"))
                means = tl.load(
                    partial_means + cells[:, None] * SIZE + dimensions[None, :],
                    mask=(numbers < splits)[:, None] & (dimensions < SIZE)[None, :],
                    other=0,
                )
                new_peak = tl.maximum(peak, tl.max(logs))
                weights = tl.exp2(logs - new_peak)
                weight = weight * tl.exp2(peak - new_peak) + tl.sum(weights)
                sums = sums * tl.exp2(peak - new_peak) + tl.sum(means * weights[:, None], 0)
                peak = new_peak
            own = out + (token * HEADS * GROUP + query_head).to(tl.int64) * SIZE
            tl.store(own + dimensions, sums / weight, mask=dimensions < SIZE)
