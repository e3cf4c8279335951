import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from ritorno.ir.buffers import CacheShape, DType, PooledKeys
from ritorno.ir.ops.paged_attention import Visibility
from ritorno.ir.ops.select_keys import Selection
from tests.support import reference
from tests.support.device import Device, PagedCache


@pytest.mark.parametrize("window", [None, 1, 19, 130])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_size", "block_size"),
    [(6, 2, 24, 16), (5, 1, 80, 48), (2, 2, 64, 128)],
)
def test_a_mixed_batch_matches_the_reference_among_nan(
    device, dtype, normal, heads, kv_heads, head_size, block_size, window
):
    contexts, counts = [1, 77, 1201, 64, 33], [1, 77, 1, 3, 17]
    paged = PagedCache(device, contexts, kv_heads, head_size, dtype, block_size)
    queries, expected = [], []
    for row, (context, count) in enumerate(zip(contexts, counts, strict=True)):
        keys, values = reference.rounded(normal(2, context, kv_heads, head_size), dtype)
        paged.store(row, keys, values)
        for position in range(context - count, context):
            queries.append(normal(heads, head_size))
            scale = head_size**-0.5
            expected.append(reference.attend(queries[-1], keys, values, position, scale, window))

    out = paged.attend(np.array(queries), paged.sequences(range(5), counts, contexts), window)

    assert_allclose(out, expected, atol=device.tolerance(dtype))


@pytest.mark.parametrize("window", [None, 1500])
@pytest.mark.parametrize("counts", [(1, 1, 2), (9, 1, 1)], ids=["decoding", "prefilling"])
def test_a_long_context_is_split_whatever_else_the_step_has(device, normal, counts, window):
    contexts, (keys, values) = [2300, 40, 700], normal(2, 2300, 1, 16)
    # Values drift with position, so that a stretch of missed keys shows in the average.
    values = device.rounded(values + np.linspace(-4, 4, 2300)[:, None, None])
    paged, queries, expected = PagedCache(device, contexts, 1, 16, device.dtype), [], []
    for row, (context, count) in enumerate(zip(contexts, counts, strict=True)):
        paged.store(row, keys[:context], values[:context])
        for position in range(context - count, context):
            queries.append(normal(2, 16))
            expected.append(reference.attend(queries[-1], keys, values, position, 0.25, window))

    out = paged.attend(np.array(queries), paged.sequences(range(3), counts, contexts), window)

    assert_allclose(out, expected, atol=device.tolerance(device.dtype))


def test_more_prefills_than_the_grid_has_room_for_take_turns(device, normal):
    keys, values = normal(2, 30, 3, 1, 16)
    paged, queries = PagedCache(device, [3] * 30, 1, 16, device.dtype), normal(30, 3, 6, 16)
    for row in range(30):
        paged.store(row, keys[row], values[row])

    out = paged.attend(queries.reshape(90, 6, 16), paged.sequences(range(30), [3] * 30, [3] * 30))

    rows = np.ndindex(30, 3)
    expected = [reference.attend(queries[n, at], keys[n], values[n], at, 0.25) for n, at in rows]
    assert_allclose(out, expected, atol=device.tolerance(device.dtype))


@pytest.mark.parametrize("window", [None, 19, 600])
def test_a_token_has_the_same_bits_in_any_chunk_and_on_any_threads(
    instruction_set, dtype, normal, window
):
    length = 1100
    queries, (keys, values) = 3 * normal(length, 6, 24), normal(2, length, 2, 24)

    def attend(start, end, threads, block_size):
        paged = PagedCache(Device(instruction_set, threads), [end], 2, 24, dtype, block_size)
        paged.store(0, keys[:end], values[:end])
        return paged.attend(queries[start:end], paged.sequences([0], [end - start], [end]), window)

    whole = attend(0, length, 2, 32)
    for start, end in [
        (0, 1),
        (62, 67),
        (64, 65),
        (500, 530),
        (700, 701),
        (1023, 1026),
        (1099, 1100),
    ]:
        assert_array_equal(attend(start, end, 1, 16), whole[start:end])
        assert_array_equal(attend(start, end, 4, 80), whole[start:end])


@pytest.mark.parametrize(("window", "skipped"), [(None, 0), (100, 0), (None, 1)])
def test_one_captured_launch_serves_a_context_as_it_grows(device, normal, window, skipped):
    keys, values = normal(2, 4200, 1, 16)
    paged = PagedCache(device, [4200], 1, 16, device.dtype)
    paged.store(0, keys[skipped:], values[skipped:], first=skipped)
    sequences, query = (
        paged.sequences([0], [1], [2]),
        device.live(keys[:2].reshape(1, -1), padding=0),
    )
    visible = Visibility(window, skipped_keys=skipped)
    replay = device.capture(
        lambda ops: ops.paged_attention(query, sequences, paged.cache, 0.25, visible)
    )
    for length in (2, 65, 4097):
        device.backend.write(sequences.context_lengths, np.array([length]))
        seen = keys[skipped:], values[skipped:], length - 1 - skipped
        device.assert_close(replay()[0], reference.attend(keys[:2, 0], *seen, 0.25, window), 3e-5)


@pytest.mark.parametrize(
    "shape",
    [
        CacheShape(2, 40, 24),
        CacheShape(2, 24, 70),
        CacheShape(1, 54, 38, True),
        CacheShape(1, 576, 512, True),
    ],
    ids=str,
)
def test_values_may_differ_in_size_from_keys_or_be_their_start(device, dtype, normal, shape):
    keys, values = (
        reference.rounded(normal(150, shape.heads, size), dtype)
        for size in (shape.key_size, shape.value_size)
    )
    values = keys[..., : shape.value_size] if shape.is_latent else values
    paged = PagedCache(device, [150], None, None, dtype, shape=shape)
    paged.store(0, keys, values)
    queries, scale = normal(3, 6, shape.key_size), shape.key_size**-0.5

    out = paged.attend(queries, paged.sequences([0], [3], [150]), window=100)

    expected = [reference.attend(queries[n], keys, values, 147 + n, scale, 100) for n in range(3)]
    assert_allclose(out, expected, atol=device.tolerance(dtype))


def test_a_latent_cache_stores_no_values(device):
    latent, full = (
        device.backend.cache_block_bytes(CacheShape(1, 576, 512, is_latent), 16, DType.FLOAT16)
        for is_latent in (True, False)
    )
    assert (latent, full) == (16 * 576 * 2, 16 * (576 + 512) * 2)


def attend_to(query, keys, values, seen, sinks=-np.inf):
    """For heads that share one head of keys."""
    scores = np.where(seen, query @ keys[:, 0].T / query.shape[-1] ** 0.5, -np.inf)
    weights = np.exp(scores.astype(np.float64))
    return (weights @ values[:, 0] / (weights.sum(-1) + np.exp(sinks))[:, None]).ravel()


@pytest.mark.parametrize(("context", "count"), [(1, 1), (1300, 1), (150, 40)])
def test_a_sink_takes_its_share_once_however_the_keys_are_split(device, normal, context, count):
    (keys, values), queries = normal(2, context, 1, 16), normal(count, 3, 16)
    paged, sinks = PagedCache(device, [context], 1, 16, device.dtype), np.array([-3, 1, 7])
    paged.store(0, keys, values)

    out = paged.attend(
        queries, paged.sequences([0], [count], [context]), None, device.upload([sinks])
    )

    seen = np.tri(count, context, context - count, bool)
    expected = [
        attend_to(one, keys, values, own, sinks) for one, own in zip(queries, seen, strict=True)
    ]
    assert_allclose(out, expected, atol=device.tolerance(device.dtype))


@pytest.mark.parametrize("window", [None, 19])
def test_the_tokens_of_an_image_see_each_other(device, normal, window):
    (keys, values), queries = normal(2, 260, 1, 16), normal(200, 3, 16)
    paged = PagedCache(device, [260], 1, 16, device.dtype)
    paged.store(0, keys, values)
    later = np.array([0] * 3 + [*range(149, -1, -1)] + [0] * 40 + [*range(6, -1, -1)])

    sequences = paged.sequences([0], [200], [260])
    out = paged.attend(queries, sequences, window, later_keys=device.live(later, DType.INT32))

    ahead = np.arange(260) - np.arange(60, 260)[:, None]
    seen = (ahead <= later[:, None]) & (-ahead < (window or 260))
    expected = [attend_to(one, keys, values, own) for one, own in zip(queries, seen, strict=True)]
    assert_allclose(out, expected, atol=device.tolerance(device.dtype))


@pytest.mark.parametrize(("context", "count"), [(30, 30), (1103, 1), (700, 9)])
def test_a_token_sees_its_best_groups_of_keys_and_its_own(device, normal, context, count):
    (keys, values), queries = normal(2, context, 1, 16), normal(count, 3, 16)
    paged = PagedCache(device, [context], 1, 16, device.dtype)
    paged.store(0, keys, values)
    # Small integers make exact scores, and many ties.
    index_queries, pooled = np.round(normal(count, 2, 18)), np.round(normal(context // 4, 18))
    stored = np.full((paged.cache.blocks.rows * 4, 18), np.nan, np.float32)
    stored[(paged.table[0][:, None] * 4 + range(4)).ravel()[: len(pooled)]] = pooled
    cache = PooledKeys(device.upload(stored, device.dtype), 4, 16, paged.table_buffer)
    positions = np.arange(context - count, context)
    places = [device.live(one, DType.INT32) for one in (0 * positions, positions)]
    asked, indexing = (device.live(one.reshape(count, -1)) for one in (queries, index_queries))
    sequences = paged.sequences([0], [count], [context])

    def call(ops):
        selected = ops.select_keys(indexing, cache, *places, 5)
        visible = Visibility(selected=selected)
        return ops.paged_attention(asked, sequences, paged.cache, 0.25, visible)

    expected, groups = [], np.arange(context) // 4
    for query, index_query, position in zip(queries, index_queries, positions, strict=True):
        whole = (position + 1) // 4
        scores = np.maximum(index_query @ pooled[:whole].T, 0).sum(0)
        chosen = [*np.argsort(-scores, kind="stable")[:5], whole]
        seen = np.isin(groups, chosen) & (np.arange(context) <= position)
        expected.append(attend_to(query, keys, values, seen))
    assert_allclose(device.run(call), expected, atol=device.tolerance(device.dtype))


def selection_of(device, chosen, most, group_keys):
    """From flags as [token, set, group]."""
    padded = np.pad(chosen, [(0, 0), (0, 0), (0, -chosen.shape[2] % 32)])
    words = np.packbits(padded, 2, "little").view(np.int32).reshape(len(chosen), -1)
    return Selection(device.live(words, DType.INT32), group_keys, most, chosen.shape[1])


def random_groups(count, whole, most, seed):
    flags = np.zeros(count, bool)
    flags[np.random.default_rng(seed).permutation(whole)[:most]] = True
    return flags


@pytest.mark.parametrize("counts", [(1, 1), (3, 9)], ids=["decoding", "prefilling"])
def test_each_kv_head_reads_only_the_groups_that_it_chose(device, normal, counts):
    contexts, (keys, values) = [1300, 37], normal(2, 1300, 2, 16)
    places = [(row, at) for row in (0, 1) for at in range(contexts[row])[-counts[row] :]]
    chosen = np.array(
        [[random_groups(168, at // 8, 40, at + head) for head in (0, 1)] for _, at in places]
    )
    for token, (_, at) in enumerate(places):
        chosen[token, :, at // 8] = True
    seen = chosen.repeat(8, 2)[..., :1300]
    paged, queries = (
        PagedCache(device, contexts, 2, 16, device.dtype),
        normal(len(places), 2, 18, 16),
    )
    # A kernel that read the others under a mask would give NaN. The reference does read them.
    is_read = seen[: counts[0]].any(0).T[..., None] | (not device.is_cuda)
    paged.store(0, keys, np.where(is_read, values, np.nan))
    paged.store(1, keys[:37], values[:37])

    selected = selection_of(device, chosen, 40, 8)
    out = paged.attend(queries, paged.sequences([0, 1], counts, contexts), selected=selected)

    for token, (_, at) in enumerate(places):
        expected = [
            attend_to(
                queries[token, head],
                keys[:, [head]],
                values[:, [head]],
                own & (np.arange(1300) <= at),
            )
            for head, own in enumerate(seen[token])
        ]
        assert_allclose(out[token], np.ravel(expected), atol=device.tolerance(device.dtype))


@pytest.mark.parametrize(("size", "most"), [(4, 260), (48, None)])
@pytest.mark.parametrize("count", [1, 6])
def test_a_token_sees_its_window_and_its_pooled_keys(device, normal, count, size, most):
    context, whole, sinks = 1203, 1203 // size, np.array([-3, 1, 2])
    keys, pooled, queries = normal(context, 1, 32), normal(whole, 1, 32), normal(count, 3, 32)
    shape = CacheShape(1, 32, 32, is_latent=True)
    paged = PagedCache(device, [context], 1, 32, device.dtype, shape=shape)
    paged.store(0, keys[-40:], None, first=context - 40)
    rows, (block, place) = -(-16 // size), np.divmod(np.arange(1, whole + 1) * size - 1, 16)
    stored = np.full((paged.cache.blocks.rows * rows, 32), np.nan, np.float32)
    stored[paged.table[0][block] * rows + place // size] = pooled[:, 0]
    cache = PooledKeys(device.upload(stored, device.dtype), size, 16, paged.table_buffer)
    positions = range(context - count, context)
    chosen = np.array([random_groups(whole + 1, (at + 1) // size, most, at) for at in positions])

    out = paged.attend(
        queries,
        paged.sequences([0], [count], [context]),
        19,
        device.upload(sinks[None], DType.FLOAT32),
        pooled=cache,
        selected=most and selection_of(device, chosen[:, None], most, size),
    )

    both = np.concatenate([keys, pooled])
    for query, at, own, row in zip(queries, positions, chosen, out, strict=True):
        seen = np.append(np.isin(range(context), range(at - 18, at + 1)), own[:whole])
        expected = attend_to(query, both, both, seen, sinks)
        assert_allclose(row, expected, atol=device.tolerance(device.dtype))
