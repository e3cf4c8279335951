"""Rotary positions, and the write to the KV cache, whose layout is in attention.py."""

import triton
import triton.language as tl

from ritorno.backends.cuda.kernels.shared import kernel, live_count, load_floats


@kernel
def angles(
    total: tl.tensor,
    skipped: tl.tensor,
    capacity: tl.tensor,
    out: tl.tensor,
    positions: tl.tensor,
    frequencies: tl.tensor,
    SCALE: tl.constexpr,
    AXES: tl.constexpr,
    COUNT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    if row >= live_count(total, skipped, capacity):
        return
    indices = tl.arange(0, BLOCK)
    inside = indices < COUNT
    turned = tl.zeros([BLOCK], tl.float32)
    for axis in tl.static_range(AXES):
        position = tl.load(positions + row * AXES + axis).to(tl.float32)
        turned += position * load_floats(frequencies + axis * COUNT + indices, inside)
    tl.store(out + row * 2 * COUNT + indices, tl.cos(turned) * SCALE, mask=inside)
    tl.store(out + row * 2 * COUNT + COUNT + indices, tl.sin(turned) * SCALE, mask=inside)


@triton.jit
def _rotate_heads(
    target: tl.tensor,
    source: tl.tensor,
    row_angles: tl.tensor,
    norm: tl.tensor,
    row: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    TARGET_STRIDE: tl.constexpr,
    EPSILON: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
) -> None:
    """Interleaved pairs come out as two halves, which leaves products of heads as they were."""
    heads = tl.arange(0, BLOCK_HEADS)[:, None]
    pairs = tl.arange(0, BLOCK_HALF)[None, :]
    in_head = pairs < SIZE // 2
    inside = (heads < HEADS) & in_head
    lows = pairs
    highs = pairs + SIZE // 2
    if INTERLEAVED:
        lows = 2 * pairs
        highs = lows + 1
    low = load_floats(source + heads * SIZE + lows, inside)
    high = load_floats(source + heads * SIZE + highs, inside)
    if norm is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1) / SIZE + EPSILON)[:, None]
        low *= scale * load_floats(norm + lows, in_head)
        high *= scale * load_floats(norm + highs, in_head)
    if row_angles is not None:
        cosine = load_floats(row_angles + row * SIZE + pairs, in_head)
        sine = load_floats(row_angles + row * SIZE + SIZE // 2 + pairs, in_head)
        low, high = low * cosine - high * sine, high * cosine + low * sine
    tl.store(target + heads * TARGET_STRIDE + pairs, low, mask=inside)
    tl.store(target + heads * TARGET_STRIDE + SIZE // 2 + pairs, high, mask=inside)


@kernel
def rope_and_cache(
    total: tl.tensor,
    skipped: tl.tensor,
    capacity: tl.tensor,
    out: tl.tensor,
    projected: tl.tensor,
    row_angles: tl.tensor,
    slots: tl.tensor,
    cache: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    QUERY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    STRIDE: tl.constexpr,
    EPSILON: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    BLOCK_QUERY_HEADS: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
) -> None:
    """With no cache, it only rotates the first QUERY_HEADS heads."""
    row = tl.program_id(0).to(tl.int64)
    if row >= live_count(total, skipped, capacity):
        return
    source = projected + row * STRIDE
    _rotate_heads(
        out + row * QUERY_HEADS * SIZE,
        source,
        row_angles,
        query_norm,
        row,
        QUERY_HEADS,
        SIZE,
        SIZE,
        EPSILON,
        INTERLEAVED,
        BLOCK_QUERY_HEADS,
        BLOCK_HALF,
    )
    if cache is not None:
        slot = tl.load(slots + row).to(tl.int64)
        if slot >= 0:
            HEAD_STRIDE: tl.constexpr = BLOCK_SIZE * SIZE
            keys = cache + slot // BLOCK_SIZE * 2 * HEADS * HEAD_STRIDE + slot % BLOCK_SIZE * SIZE
            _rotate_heads(
                keys,
                source + QUERY_HEADS * SIZE,
                row_angles,
                key_norm,
                row,
                HEADS,
                SIZE,
                HEAD_STRIDE,
                EPSILON,
                INTERLEAVED,
                BLOCK_HEADS,
                BLOCK_HALF,
            )
            _rotate_heads(
                keys + HEADS * HEAD_STRIDE,
                source + (QUERY_HEADS + HEADS) * SIZE,
                None,
                None,
                row,
                HEADS,
                SIZE,
                HEAD_STRIDE,
                EPSILON,
                False,
                BLOCK_HEADS,
                BLOCK_HALF,
            )
