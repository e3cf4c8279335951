"""Attention that reads only the keys that a token has chosen.

Tokens choose differently, so a tile's rows are the query heads of one token and one KV head.
`list_groups` first turns a token's bits into the numbers of its groups. A token's entries are the
keys of those groups, or the pooled key of each. In a small step they are split among programs, and
`merge_splits` joins the parts.
"""

import triton
import triton.language as tl

from ritorno.devices.cuda.kernels.attention import add_cached_keys, add_sinks
from ritorno.devices.cuda.kernels.shared import find_owner, kernel, live_count, token_counts
from ritorno.devices.cuda.kernels.softmax import add_keys, load_heads, no_keys, store_means

_WORDS = tl.constexpr(32)  # Those that one round of the listing takes.


@triton.jit
def _locate(
    token: tl.tensor,
    offsets: tl.tensor,
    lengths: tl.tensor,
    sequences: tl.tensor,
    BLOCK_SEQUENCES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return the token's sequence, and how many keys there are up to its own."""
    sequence, _ = find_owner(token_counts(offsets, sequences, BLOCK_SEQUENCES), token)
    return sequence, tl.load(lengths + sequence) - tl.load(offsets + sequence + 1) + token + 1


@kernel
def list_groups(
    total: tl.tensor,
    skipped: tl.tensor,
    capacity: tl.tensor,
    lists: tl.tensor,
    selected: tl.tensor,
    offsets: tl.tensor,
    lengths: tl.tensor,
    GROUP_KEYS: tl.constexpr,
    SETS: tl.constexpr,
    WORDS: tl.constexpr,
    STRIDE: tl.constexpr,
    LIST_SIZE: tl.constexpr,
    BLOCK_SEQUENCES: tl.constexpr,
) -> None:
    """A list starts with its length."""
    sequences = live_count(total, skipped, capacity)
    tokens = tl.load(offsets + sequences, mask=sequences > 0, other=0)
    for token in range(tl.program_id(1), tokens, tl.num_programs(1)):
        _, keys = _locate(token, offsets, lengths, sequences, BLOCK_SEQUENCES)
        row, groups = (token + keys * 0).to(tl.int64), tl.cdiv(keys, GROUP_KEYS)
        words = selected + row * STRIDE + tl.program_id(0) * WORDS
        own = lists + (row * SETS + tl.program_id(0)) * LIST_SIZE
        count = keys * 0
        for first in range(0, groups, _WORDS * 32):
            numbers = first + tl.arange(0, _WORDS * 32)
            bits = (
                tl.load(words + numbers // 32, mask=numbers < groups, other=0) >> numbers % 32 & 1
            )
            places = count + tl.cumsum(bits, 0)
            tl.store(own + places, numbers, mask=(bits != 0) & (places < LIST_SIZE))
            count += tl.sum(bits)
        tl.store(own, tl.minimum(count, LIST_SIZE - 1))


@triton.jit
def _own_share(count: tl.tensor, BLOCK_KEYS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    share = tl.cdiv(tl.cdiv(count, BLOCK_KEYS), tl.num_programs(1)) * BLOCK_KEYS
    return tl.program_id(1) * share, tl.minimum((tl.program_id(1) + 1) * share, count)


@kernel
def sparse_attention(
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
    lists: tl.tensor,
    pooled: tl.tensor,
    pooled_table: tl.tensor,
    GROUP_KEYS: tl.constexpr,
    SETS: tl.constexpr,
    LIST_SIZE: tl.constexpr,
    POOLED_BLOCK_SIZE: tl.constexpr,
    POOLED_TABLE_STRIDE: tl.constexpr,
    SCALE: tl.constexpr,
    CAP: tl.constexpr,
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
    BLOCK_SEQUENCES: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> None:
    """The grid is tiles of heads, splits and tokens. With `pooled` keys and no `lists`, a token
    has all of its whole groups."""
    head, split, splits = tl.program_id(0) % HEADS, tl.program_id(1), tl.num_programs(1)
    rows = tl.program_id(0) // HEADS * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    live, query_heads = rows < GROUP, head * GROUP + rows
    sequences = live_count(total, skipped, capacity)
    tokens = tl.load(offsets + sequences, mask=sequences > 0, other=0)
    for number in range(tl.program_id(2), tokens, tl.num_programs(2)):
        sequence, keys = _locate(number, offsets, lengths, sequences, BLOCK_SEQUENCES)
        token, table_row = (number + keys * 0).to(tl.int64), tl.load(table_rows + sequence)
        first_key = tl.maximum(keys - WINDOW if WINDOW else keys * 0, SKIPPED_KEYS)
        queries = load_heads(
            source + token * SOURCE_STRIDE + query_heads * KEY_SIZE, live, KEY_SIZE
        )
        state = no_keys(BLOCK_ROWS, SIZE)
        if sinks is not None:
            state = add_sinks(state, tl.load(sinks + query_heads, mask=live, other=0), split)
        if lists is None:
            groups = keys // GROUP_KEYS
        else:
            own_list = lists + (token * SETS + head % SETS) * LIST_SIZE + 1
            groups = tl.load(own_list - 1)

        blocks = block_table + table_row.to(tl.int64) * TABLE_STRIDE
        count = groups * GROUP_KEYS if pooled is None else keys - first_key
        begin, end = _own_share(count, BLOCK_KEYS)
        for first in range(begin, end, BLOCK_KEYS):
            entries = first + tl.arange(0, BLOCK_KEYS)
            if pooled is None:
                group = tl.load(own_list + entries // GROUP_KEYS, mask=entries < end, other=0)
                positions = group * GROUP_KEYS + entries % GROUP_KEYS
            else:
                positions = first_key + entries
            exists = (entries < end) & (positions >= first_key) & (positions < keys)
            block = tl.load(blocks + positions // BLOCK_SIZE, mask=exists, other=0)
            state = add_cached_keys(
                state,
                queries,
                cache,
                cache_scales,
                block,
                head * BLOCK_SIZE + positions % BLOCK_SIZE,
                exists,
                exists[None, :],
                SCALE,
                CAP,
                HEADS * BLOCK_SIZE,
                KEY_SIZE,
                SIZE,
                IS_LATENT,
                CACHE_STRIDE,
            )

        if pooled is not None:
            blocks = pooled_table + table_row.to(tl.int64) * POOLED_TABLE_STRIDE
            begin, end = _own_share(groups, BLOCK_KEYS)
            for first in range(begin, end, BLOCK_KEYS):
                entries = first + tl.arange(0, BLOCK_KEYS)
                group = entries
                if lists is not None:
                    group = tl.load(own_list + entries, mask=entries < end, other=0)
                last = (group + 1) * GROUP_KEYS - 1
                exists = (entries < end) & (last < keys)
                block = tl.load(blocks + last // POOLED_BLOCK_SIZE, mask=exists, other=0)
                block_rows = (POOLED_BLOCK_SIZE + GROUP_KEYS - 1) // GROUP_KEYS
                places = block.to(tl.int64) * block_rows + last % POOLED_BLOCK_SIZE // GROUP_KEYS
                found = load_heads(pooled + places * KEY_SIZE, exists, KEY_SIZE)
                if KEY_SIZE == SIZE:
                    values = found
                else:
                    values = load_heads(pooled + places * KEY_SIZE, exists, SIZE)
                state = add_keys(
                    state, queries, found, values, exists[None, :], SCALE, KEY_SIZE, SIZE, CAP=CAP
                )

        first_part = token * GROUP * splits
        if splits == 1:
            store_means(out + (token * HEADS * GROUP + query_heads) * SIZE, state, live, SIZE)
        else:
            cells = (first_part + rows * splits + split) * HEADS + head
            store_means(partial_means + cells * SIZE, state, live, SIZE)
            tl.store(
                partial_logs + cells, state[0] + tl.log2(tl.maximum(state[1], 1e-30)), mask=live
            )
            if (tl.program_id(0) == 0) & (split == 0):
                tl.store(token_parts + 2 * token, first_part.to(tl.int32))
                tl.store(token_parts + 2 * token + 1, splits)
