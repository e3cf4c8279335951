"""Picks the groups of keys that each token attends to. A program takes tokens in turn, and keeps
a token's scores in its own row of scratch. None is negative, so their bits sort as integers."""

import triton
import triton.language as tl

from ritorno.devices.cuda.kernels.shared import kernel, live_count, multiply

_RANKED = tl.constexpr(1024)  # The scores that one round of the ranking takes.


@triton.jit
def _last_kept(
    scores: tl.tensor, groups: tl.tensor, MOST: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Find the bits of the worst score that is kept, a byte at a time, and how many have it."""
    found = groups * 0
    rank = found + MOST
    for place in range(4):
        counts = tl.zeros([256], tl.int32)
        for first in range(0, groups, _RANKED):
            numbers = first + tl.arange(0, _RANKED)
            bits = tl.load(scores + numbers, mask=numbers < groups, other=-1) >> 24 - 8 * place
            counts += tl.histogram(255 - (bits & 255), 256, mask=bits >> 8 == found)
        is_better = tl.cumsum(counts, 0) < rank
        rank -= tl.sum(tl.where(is_better, counts, 0))
        found = found * 256 + 255 - tl.sum(is_better.to(tl.int32))
    return found, rank


@kernel
def select_keys(
    total: tl.tensor,
    skipped: tl.tensor,
    capacity: tl.tensor,
    out: tl.tensor,
    all_scores: tl.tensor,
    source: tl.tensor,
    head_weights: tl.tensor,
    pooled: tl.tensor,
    block_table: tl.tensor,
    table_rows: tl.tensor,
    positions: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    GROUP_KEYS: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
    MOST: tl.constexpr,
    SKIPPED: tl.constexpr,
    WEIGHT_STRIDE: tl.constexpr,
    WORDS: tl.constexpr,
    STRIDE: tl.constexpr,
    TABLE_STRIDE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> None:
    scores = all_scores + tl.program_id(0).to(tl.int64) * WORDS * 32
    heads = tl.arange(0, BLOCK_HEADS)[None, :]
    dimensions = tl.arange(0, max(triton.next_power_of_2(SIZE), 16))
    for row in range(tl.program_id(0), live_count(total, skipped, capacity), tl.num_programs(0)):
        keys = tl.load(positions + row) + 1
        groups = keys // GROUP_KEYS
        ranked = tl.where(groups > MOST, groups, 0)
        cells = source + (row + keys * 0).to(tl.int64) * STRIDE + heads * SIZE + dimensions[:, None]
        queries = tl.load(cells, mask=(heads < HEADS) & (dimensions < SIZE)[:, None], other=0)
        blocks = block_table + tl.load(table_rows + row).to(tl.int64) * TABLE_STRIDE
        for first in range(0, ranked, BLOCK_KEYS):
            numbers = first + tl.arange(0, BLOCK_KEYS)
            block = tl.load(blocks + numbers // BLOCK_GROUPS, mask=numbers < groups, other=0)
            places = block.to(tl.int64) * BLOCK_GROUPS + numbers % BLOCK_GROUPS
            key_cells = pooled + places[:, None] * SIZE + dimensions[None, :]
            pooled_keys = tl.load(key_cells, mask=(dimensions < SIZE)[None, :], other=0)
            products = multiply(pooled_keys, queries, None)
            products = tl.where(products > 0, products, 0.0)
            if head_weights is None:
                ranks = tl.sum(products, 1).to(tl.int32, bitcast=True)
            else:
                weights = head_weights + row * WEIGHT_STRIDE + heads
                products *= tl.load(weights, mask=heads < HEADS, other=0).to(tl.float32)
                ranks = tl.sum(products, 1).to(tl.int32, bitcast=True)
                # A rank is never negative, so the sign takes the place of the last bit.
                ranks = (tl.where(ranks < 0, -(ranks & 0x7FFFFFFF), ranks) >> 1) + 0x40000000
            tl.store(scores + numbers, tl.where(numbers < SKIPPED, 0, ranks), mask=numbers < groups)
        tl.debug_barrier()

        last, ties = _last_kept(scores, ranked, MOST)
        for first_word in range(0, WORDS, _RANKED // 32):
            own = first_word * 32 + tl.arange(0, _RANKED)
            bits = tl.load(scores + own, mask=own < ranked, other=-1)
            is_tied = (bits == last).to(tl.int32)
            is_best = (bits > last) | ((bits == last) & (tl.cumsum(is_tied, 0) <= ties))
            ties -= tl.sum(is_tied)
            is_seen = tl.where(own < ranked, is_best, own * GROUP_KEYS < keys) & (own >= SKIPPED)
            flags = tl.reshape(is_seen.to(tl.int32) << own % 32, [_RANKED // 32, 32])
            words = first_word + tl.arange(0, _RANKED // 32)
            tl.store(out + row * WORDS + words, tl.sum(flags, 1), mask=words < WORDS)
        tl.debug_barrier()
