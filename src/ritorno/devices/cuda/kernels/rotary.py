"""Rotary positions, and the write to the KV cache, whose layout is in attention.py."""

import triton
import triton.language as tl

from ritorno.devices.cuda.kernels.shared import clamped, kernel, live_count, load_floats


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
    TURNED: tl.constexpr,
    EPSILON: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    scales: tl.tensor = None,
) -> None:
    """Each of the first TURNED dimensions is made of itself and its partner. Interleaved pairs come
    out as two halves, which leaves products of heads as they were. With `scales`, the target is a
    cache of int8."""
    heads = tl.arange(0, triton.next_power_of_2(HEADS))[:, None]
    dimensions = tl.arange(0, triton.next_power_of_2(SIZE))[None, :]
    in_head = dimensions < SIZE
    turns = dimensions < TURNED
    is_high = dimensions >= TURNED // 2
    pairs = dimensions - tl.where(is_high, TURNED // 2, 0)
    own = dimensions
    partners = pairs + tl.where(is_high, 0, TURNED // 2)
    if INTERLEAVED:
        own = tl.where(turns, 2 * pairs + tl.where(is_high, 1, 0), dimensions)
        partners = own ^ 1
    values = load_floats(source + heads * SIZE + own, (heads < HEADS) & in_head)
    scale = 1.0
    if norm is not None:
        scale = tl.rsqrt(tl.sum(values * values, 1) / SIZE + EPSILON)[:, None]
        values *= scale * load_floats(norm + own, in_head)
    if row_angles is not None:
        others = load_floats(source + heads * SIZE + partners, (heads < HEADS) & turns) * scale
        if norm is not None:
            others *= load_floats(norm + partners, turns)
        cosine = tl.where(turns, load_floats(row_angles + row * TURNED + pairs, turns), 1.0)
        sine = load_floats(row_angles + row * TURNED + TURNED // 2 + pairs, turns)
        values = values * cosine + others * tl.where(is_high, sine, -sine)
    if scales is not None:
        # The sum makes it NaN if any value is not finite. It is raised, as it may round down.
        step = (tl.max(tl.abs(values), 1) + tl.sum(values * 0, 1))[:, None] * (1.008 / 127)
        step = step.to(tl.bfloat16)
        tl.store(scales + heads * (2 * TARGET_STRIDE // SIZE), step, mask=heads < HEADS)
        step = step.to(tl.float32)
        values = tl.floor(tl.where(step > 1e-30, values / tl.maximum(step, 1e-30), 0.0) + 0.5)
    elif target.dtype.element_ty.is_fp8():
        values = clamped(values, -448.0, 448.0)
    tl.store(target + heads * TARGET_STRIDE + dimensions, values, mask=(heads < HEADS) & in_head)


@kernel
def rope_and_cache(
    total: tl.tensor,
    skipped: tl.tensor,
    capacity: tl.tensor,
    out: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    row_angles: tl.tensor,
    slots: tl.tensor,
    cache: tl.tensor,
    cache_scales: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    QUERY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    TURNED: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    CACHE_STRIDE: tl.constexpr,
    QUERY_STRIDE: tl.constexpr,
    KEY_STRIDE: tl.constexpr,
    VALUE_STRIDE: tl.constexpr,
    EPSILON: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> None:
    """The queries, the cache, the angles and the norms are each optional."""
    row = tl.program_id(0).to(tl.int64)
    if row >= live_count(total, skipped, capacity):
        return
    if queries is not None:
        _rotate_heads(
            out + row * QUERY_HEADS * SIZE,
            queries + row * QUERY_STRIDE,
            row_angles,
            query_norm,
            row,
            QUERY_HEADS,
            SIZE,
            SIZE,
            TURNED,
            EPSILON,
            INTERLEAVED,
        )
    if cache is not None:
        slot = tl.load(slots + row).to(tl.int64)
        if slot >= 0:
            block = cache + slot // BLOCK_SIZE * CACHE_STRIDE
            key_scales = None
            value_scales = None
            if cache_scales is not None:
                key_scales = cache_scales + slot // BLOCK_SIZE * (CACHE_STRIDE // 2)
                key_scales += slot % BLOCK_SIZE * 2
                value_scales = key_scales + 1
            _rotate_heads(
                block + slot % BLOCK_SIZE * SIZE,
                keys + row * KEY_STRIDE,
                row_angles,
                key_norm,
                row,
                HEADS,
                SIZE,
                BLOCK_SIZE * SIZE,
                TURNED,
                EPSILON,
                INTERLEAVED,
                key_scales,
            )
            if values is not None:
                _rotate_heads(
                    block + HEADS * BLOCK_SIZE * SIZE + slot % BLOCK_SIZE * VALUE_SIZE,
                    values + row * VALUE_STRIDE,
                    None,
                    None,
                    row,
                    HEADS,
                    VALUE_SIZE,
                    BLOCK_SIZE * VALUE_SIZE,
                    0,
                    EPSILON,
                    False,
                    value_scales,
                )
