"""The KV cache in 8 bits."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from ritorno.ir.buffers import CacheShape, DType
from tests.support import reference
from tests.support.device import Device, PagedCache

SHAPES = {"plain": CacheShape(2, 24, 24), "latent": CacheShape(1, 45, 35, is_latent=True)}


def store(paged, row, keys, values):
    """In pieces that are short enough to go through the op everywhere."""
    piece = 20 if paged.device.is_interpreted else len(keys)
    for first in range(0, len(keys), piece):
        paged.store(row, keys[first : first + piece], values[first : first + piece], first)


@pytest.mark.parametrize("window", [None, 19])
@pytest.mark.parametrize("kind", SHAPES)
def test_a_mixed_batch_is_near_the_reference_among_nan(device, normal, kind, window):
    shape, counts = SHAPES[kind], [1, 18, 2]
    contexts = [1, 18, 35 if device.is_interpreted else 1201]
    paged = PagedCache(device, contexts, 0, 0, DType.INT8, shape=shape)
    queries, expected = [], []
    for row, (context, count) in enumerate(zip(contexts, counts, strict=True)):
        # Each token and head has a size of its own, so that a wrong scale shows.
        sizes = np.exp(normal(2, context, shape.heads, 1) / 2)
        keys, values = normal(2, context, shape.heads, shape.key_size) * sizes / 2
        values = keys[..., : shape.value_size] if shape.is_latent else values
        store(paged, row, keys, values)
        for position in range(context - count, context):
            queries.append(normal(4, shape.key_size))
            scale = shape.key_size**-0.5
            expected.append(reference.attend(queries[-1], keys, values, position, scale, window))

    out = paged.attend(np.array(queries), paged.sequences(range(3), counts, contexts), window)

    assert_allclose(out, expected, atol=0.05)
    assert np.abs(out - expected).mean() < 0.004


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("part", [0, 1], ids=["key", "value"])
def test_a_value_that_is_not_finite_is_not_hidden(device, normal, part, bad):
    parts = normal(2, 3, 1, 16)
    parts[part, 1, 0, 5] = bad
    paged = PagedCache(device, [3], 1, 16, DType.INT8)
    paged.store(0, *parts)
    assert np.isnan(paged.attend(normal(1, 1, 16), paged.sequences([0], [1], [3]))).all()


@pytest.mark.parametrize("window", [None, 19])
def test_a_token_has_the_same_bits_in_any_chunk(instruction_set, normal, window):
    queries, (keys, values) = 3 * normal(1100, 6, 24), normal(2, 1100, 2, 24)

    def attend(start, end, threads, block_size):
        paged = PagedCache(Device(instruction_set, threads), [end], 2, 24, DType.INT8, block_size)
        paged.store(0, keys[:end], values[:end])
        return paged.attend(queries[start:end], paged.sequences([0], [end - start], [end]), window)

    whole = attend(0, 1100, 2, 32)
    for start, end in [(0, 1), (62, 67), (500, 530), (1099, 1100)]:
        assert_array_equal(attend(start, end, 4, 16), whole[start:end])


def test_it_takes_half_the_bytes_and_two_scales(device):
    shape = CacheShape(8, 128, 128)
    narrow, wide = (
        device.backend.cache_block_bytes(shape, 32, one) for one in (DType.INT8, DType.BFLOAT16)
    )
    assert narrow == wide // 2 + 8 * 32 * 4
