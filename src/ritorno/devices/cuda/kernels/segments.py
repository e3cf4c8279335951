"""An encoder's attention, in which each row sees its own segment, and its pooling."""

import triton.language as tl

from ritorno.devices.cuda.kernels.shared import kernel, live_count, load_floats, locate_tile
from ritorno.devices.cuda.kernels.softmax import add_keys, load_heads, no_keys, store_means


@kernel
def segment_attention(
    total: tl.tensor,
    skipped: tl.tensor,
    capacity: tl.tensor,
    out: tl.tensor,
    rotated: tl.tensor,
    projected: tl.tensor,
    offsets: tl.tensor,
    biases: tl.tensor,
    buckets: tl.tensor,
    REACH: tl.constexpr,
    FARTHEST: tl.constexpr,
    SCALE: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    ROTATED_STRIDE: tl.constexpr,
    STRIDE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> None:
    """Queries and keys are those of `rotated`, and values those of `projected`. The live count is
    of the offsets."""
    segments = live_count(total, skipped, capacity) - 1
    segment, first_row = locate_tile(offsets, segments, tl.program_id(0), BLOCK_ROWS)
    begin = tl.load(offsets + segment)
    end = tl.load(offsets + segment + 1)
    if (segments <= 0) | (begin + first_row >= end):
        return
    rows = (begin + first_row + tl.arange(0, BLOCK_ROWS)).to(tl.int64)
    rotated += tl.program_id(1) * SIZE
    projected += tl.program_id(1) * SIZE
    queries = load_heads(rotated + rows * ROTATED_STRIDE, rows < end, SIZE)

    state = no_keys(BLOCK_ROWS, SIZE)
    if REACH > 0 or biases is not None:
        lowest, highest = begin, end
        if REACH > 0:
            lowest = tl.maximum(begin, begin + first_row - REACH)
            highest = tl.minimum(end, begin + first_row + BLOCK_ROWS + REACH)
        for first_near in range(lowest, highest, BLOCK_KEYS):
            near = (first_near + tl.arange(0, BLOCK_KEYS)).to(tl.int64)
            near_keys = load_heads(rotated + near * ROTATED_STRIDE + HEADS * SIZE, near < end, SIZE)
            near_values = load_heads(projected + near * STRIDE + 2 * HEADS * SIZE, near < end, SIZE)
            distances = near[None, :] - rows[:, None]
            seen = (near < end)[None, :] & ((REACH == 0) | (tl.abs(distances) <= REACH))
            added = None
            if biases is not None:
                places = FARTHEST + tl.minimum(tl.maximum(distances, -FARTHEST), FARTHEST)
                bucket = tl.load(buckets + places).to(tl.int32)
                added = tl.load(biases + bucket * HEADS + tl.program_id(1))
            state = add_keys(
                state, queries, near_keys, near_values, seen, SCALE, SIZE, SIZE, None, added
            )
        begin = end  # No keys are left for the plain loops below.
    whole_tiles_end = end - (end - begin) % BLOCK_KEYS
    for first_key in range(begin, whole_tiles_end, BLOCK_KEYS):
        others = (first_key + tl.arange(0, BLOCK_KEYS)).to(tl.int64)
        keys = load_heads(rotated + others * ROTATED_STRIDE + HEADS * SIZE, None, SIZE)
        values = load_heads(projected + others * STRIDE + 2 * HEADS * SIZE, None, SIZE)
        state = add_keys(state, queries, keys, values, None, SCALE, SIZE, SIZE)
    if whole_tiles_end < end:
        last = (whole_tiles_end + tl.arange(0, BLOCK_KEYS)).to(tl.int64)
        last_keys = load_heads(rotated + last * ROTATED_STRIDE + HEADS * SIZE, last < end, SIZE)
        last_values = load_heads(projected + last * STRIDE + 2 * HEADS * SIZE, last < end, SIZE)
        visible = (last < end)[None, :]
        state = add_keys(state, queries, last_keys, last_values, visible, SCALE, SIZE, SIZE)
    store_means(out + (rows * HEADS + tl.program_id(1)) * SIZE, state, rows < end, SIZE)


@kernel
def pool_rows(
    total: tl.tensor,
    skipped: tl.tensor,
    capacity: tl.tensor,
    out: tl.tensor,
    source: tl.tensor,
    spans: tl.tensor,
    MODE: tl.constexpr,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    if row >= live_count(total, skipped, capacity):
        return
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    begin, end = tl.load(spans + 3 * row), tl.load(spans + 3 * row + 1)
    first_position = tl.load(spans + 3 * row + 2)
    pooled = tl.full([BLOCK], float("-inf") if MODE == "max" else 0.0, tl.float32)
    weights = tl.zeros([BLOCK], tl.float32)
    for token in range(begin, end):
        values = load_floats(source + token * STRIDE + columns, columns < WIDTH)
        if MODE == "max":
            pooled = tl.maximum(pooled, values)
        elif MODE == "weightedmean":
            pooled += values * (token - begin + first_position + 1)
            weights += token - begin + first_position + 1
        else:
            pooled += values
            weights += 1
    if MODE == "mean_sqrt_len_tokens":
        pooled /= tl.sqrt(weights)
    elif MODE != "max":
        pooled /= weights
    tl.store(out + row * WIDTH + columns, pooled, mask=columns < WIDTH)
