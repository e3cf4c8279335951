"""One attention kernel, and one captured launch of it, serves every length up to 2^20."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from ritorno.ir.buffers import DType
from ritorno.ir.ops.paged_attention import Visibility
from tests.support import reference
from tests.support.device import GPU, Device, PagedCache

LONGEST = 2**20
HEAD_SIZE = 16
SCALE = HEAD_SIZE**-0.5
LENGTHS = sorted(
    {*range(1, 131), 200_000, 500_000, LONGEST - 1, LONGEST}
    | {2**power + offset for power in range(8, 20) for offset in (-1, 0, 1)}
)


@pytest.fixture(params=[pytest.param(None, id="cpu"), GPU])
def device(request):
    return Device(request.param)


@pytest.fixture(scope="module")
def context():
    rng = np.random.default_rng(0)
    keys, values = rng.standard_normal((2, LONGEST, 1, HEAD_SIZE), np.float32)
    # Values drift with position, so that a stretch of missed keys shows in the average.
    values += np.linspace(-4, 4, LONGEST, dtype=np.float32)[:, None, None]
    return reference.rounded(keys, DType.BFLOAT16), reference.rounded(values, DType.BFLOAT16)


@pytest.mark.parametrize("window", [None, 4096])
def test_a_decode_graph_captured_on_an_empty_cache_is_right_at_every_length(
    device, context, window
):
    keys, values = context
    lengths = [1, 65, 4097] if device.is_interpreted else LENGTHS
    paged = PagedCache(device, lengths[-1:], 1, HEAD_SIZE, DType.BFLOAT16, block_size=32)
    sequences, query = paged.sequences([0], [1], [1]), device.live(np.zeros((1, 2 * HEAD_SIZE)))
    replay = device.capture(
        lambda ops: ops.paged_attention(query, sequences, paged.cache, SCALE, Visibility(window))
    )

    for stored, length in zip([0, *lengths], lengths, strict=False):
        paged.store(0, keys[stored:length], values[stored:length], first=stored)
        # One head seeks the newest key, and the other spreads over them all.
        heads = np.stack([8 * keys[length - 1, 0], keys[0, 0]])
        device.write(query, heads)
        device.backend.write(sequences.context_lengths, np.array([length]))
        expected = reference.attend(heads, keys, values, length - 1, SCALE, window)
        tolerance = max(device.tolerance(DType.BFLOAT16), 2e-4)
        assert_allclose(replay()[0], expected, atol=tolerance, rtol=tolerance, err_msg=f"{length}")


@pytest.mark.parametrize("length", [200_000, 500_000, LONGEST])
def test_1024_queries_against_a_very_long_context(device, context, length):
    if device.is_interpreted:
        pytest.skip("the interpreter would take hours")
    keys, values = context
    paged = PagedCache(device, [length], 1, HEAD_SIZE, DType.BFLOAT16, block_size=32)
    paged.store(0, keys[:length], values[:length])
    queries = 4 * keys[length - 1024 : length]

    out = paged.attend(queries, paged.sequences([0], [1024], [length]))

    tolerance = max(device.tolerance(DType.BFLOAT16), 2e-4)
    for row in (0, 47, 48, 511, 1023):
        expected = reference.attend(queries[row], keys, values, length - 1024 + row, SCALE)
        assert_allclose(out[row], expected, atol=tolerance, rtol=tolerance)


def test_a_block_that_lies_past_two_to_the_31_elements_is_addressed_rightly(device, normal):
    if device.is_interpreted:
        pytest.skip("the interpreter would fill 4 GB")
    paged = PagedCache(device, [40], 4, 64, DType.BFLOAT16, block_size=64)
    last_block = 2**31 // paged.cache.blocks.columns + 1
    # On a CPU only the pages that are used take memory.
    paged.cache = device.backend.allocate_cache(
        paged.cache.shape, last_block + 1, 64, DType.BFLOAT16
    )
    paged.table[:] = last_block
    device.backend.write(paged.table_buffer, paged.table)
    keys, values = reference.rounded(normal(2, 40, 4, 64), DType.BFLOAT16)
    paged.store(0, keys, values)

    out = paged.attend(keys[-1:], paged.sequences([0], [1], [40]))

    expected = reference.attend(keys[-1], keys, values, 39, 64**-0.5)
    assert_allclose(out[0], expected, atol=device.tolerance(DType.BFLOAT16))
    assert device.backend.read(paged.cache.blocks.slice(last_block, last_block + 1))().any()
