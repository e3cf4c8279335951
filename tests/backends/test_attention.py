import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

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
