"""FlashInfer's attention: the real one on a GPU, and its reference under the interpreter."""

from dataclasses import replace
from importlib.util import find_spec

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from ritorno.ir.buffers import CacheShape, DType
from ritorno.ir.ops import Ops
from ritorno.ir.ops.paged_attention import Visibility
from tests.support import HAS_GPU, flashinfer_reference, reference
from tests.support.device import GPU, ON_INTERPRETER, Device, PagedCache

pytest.importorskip("triton")

from ritorno.devices.cuda import flashinfer_attention

FLAGS = {"attention_backend": "FLASHINFER", "mm_encoder_attn_backend": "FLASHINFER"}


@pytest.fixture(params=[*(pytest.param(one, marks=ON_INTERPRETER) for one in (90, 100)), GPU])
def device(request, monkeypatch):
    if request.param == "gpu":
        if not (HAS_GPU and find_spec("flashinfer")):
            pytest.skip("it needs FlashInfer and a real GPU")
        return Device("gpu", **FLAGS)
    if not flashinfer_reference.WHEEL:
        pytest.skip("`make test` fetches FlashInfer's wheel")
    monkeypatch.setattr(flashinfer_attention, "_is_installed", lambda: True)
    monkeypatch.setattr(flashinfer_attention, "_function", flashinfer_reference.function)
    device = Device("interpreter", dtype=DType.BFLOAT16, **FLAGS)
    queue = device.backend._queue
    queue.gpu = replace(queue.gpu, capability=request.param)
    return device


def notes_on(device, call):
    call(ops := Ops(device.dtype))
    return device.backend.kernel_notes(ops.launches)


@pytest.mark.parametrize(
    ("window", "has_sinks", "dtype"),
    [(None, False, DType.BFLOAT16), (70, True, DType.BFLOAT16), (None, False, DType.FLOAT8)],
    ids=["full", "window and sinks", "fp8"],
)
def test_a_mixed_batch_matches_the_reference_among_nan(device, normal, window, has_sinks, dtype):
    contexts, counts = [1, 45, 701, 64, 133, 300], [1, 19, 1, 3, 1, 2]
    paged, sinks = PagedCache(device, contexts, 2, 128, dtype, 32), normal(1, 8) + 3
    queries, expected, scale = [], [], 128**-0.5
    for row, (context, count) in enumerate(zip(contexts, counts, strict=True)):
        keys, values = reference.rounded(normal(2, context, 2, 128), dtype)
        first = max(context - count + 1 - (window or context), 0)  # Earlier blocks stay NaN.
        first -= first % 32
        paged.store(row, keys[first:], values[first:], first)
        for position in range(context - count, context):
            queries.append(normal(8, 128))
            own = queries[-1], keys, values, position, scale, window
            expected.append(reference.attend(*own, sinks[0] if has_sinks else None))
    buffer = device.live(np.reshape(queries, (len(queries), -1)))
    arguments = buffer, paged.sequences(range(6), counts, contexts), paged.cache, scale
    arguments += Visibility(window), device.upload(sinks) if has_sinks else None

    def call(ops):
        return ops.paged_attention(*arguments)

    assert notes_on(device, call)[0].startswith("PagedAttention x 1: FlashInfer")
    # With an FP8 cache, Hopper's kernel rounds the queries and the softmax to FP8 too.
    assert_allclose(device.run(call), expected, atol=0.1 if dtype is DType.FLOAT8 else 3e-2)


def test_one_captured_launch_serves_every_length(device, normal):
    longest = 2**20 if HAS_GPU and not device.is_interpreted else 700
    keys, values = normal(2, longest, 1, 128)
    values = device.rounded(values + np.linspace(-4, 4, longest, dtype=np.float32)[:, None, None])
    paged, query = PagedCache(device, [longest], 1, 128, device.dtype, 32), normal(4, 128)
    paged.store(0, keys, values)
    rows, offsets, lengths = (device.live(one, DType.INT32, 0) for one in ([0], [0, 1], [1]))
    sequences = replace(
        paged.sequences([0], [1], [1]),
        table_rows=rows,
        query_offsets=offsets,
        context_lengths=lengths,
    )
    buffer = device.live(query.reshape(1, -1), padding=0)
    replay = device.capture(lambda ops: ops.paged_attention(buffer, sequences, paged.cache, 0.1))
    for length in (1, longest // 8, longest // 8 + 1, longest, 33):
        device.backend.write(lengths, np.array([length]))
        assert_allclose(
            replay()[0], reference.attend(query, keys, values, length - 1, 0.1), atol=0.04
        )


def test_layouts_of_one_total_share_an_encoders_graph(device, normal):
    heads = normal(180, 3, 2, 80)
    angles = np.float32(reference.rope_angles(range(180), normal(40), 1))
    buffers = device.live(heads.reshape(180, -1)), device.live(angles, DType.FLOAT32)
    offsets = device.live([0, 40, 100, 180], DType.INT32)

    def call(ops):
        return ops.segment_attention(*buffers, offsets, 2, device.dtype)

    assert notes_on(device, call) == ["SegmentAttention x 1: FlashInfer, with cuDNN's kernel"]
    replay = device.capture(call)
    for part in (0, 1):
        heads[:, part] = reference.rotate(heads[:, part], angles)
    for ends in ([0, 40, 100, 180], [0, 50, 100, 180], [0, 180], [0, 1, 2, 64, 179, 180]):
        device.backend.write(offsets, np.array(ends))
        device.backend.write(offsets.live.total, np.array([len(ends)]))
        expected = [
            reference.attend(query, segment[:, 1], segment[:, 2], len(segment) - 1, 80**-0.5)
            for segment in np.split(heads, ends[1:-1])
            for query in segment[:, 0]
        ]
        assert_allclose(replay(), expected, atol=3e-2)


@pytest.mark.parametrize(
    ("shape", "block_size", "dtype", "reason"),
    [
        (CacheShape(1, 80, 80), 32, DType.BFLOAT16, "a head has 80 dimensions"),
        (CacheShape(1, 128, 64, is_latent=True), 32, DType.BFLOAT16, "the cache is latent"),
        (CacheShape(1, 64, 64), 48, DType.BFLOAT16, "--block-size is 48"),
        (CacheShape(1, 64, 64), 32, DType.INT8, "the cache is int8"),
    ],
)
def test_a_layer_that_it_cannot_take_says_why(device, normal, shape, block_size, dtype, reason):
    paged = PagedCache(device, [1], 1, 0, dtype, block_size, shape)
    arguments = device.live(normal(1, shape.key_size)), paged.sequences([0], [1], [1]), paged.cache
    (note,) = notes_on(device, lambda ops: ops.paged_attention(*arguments, 1))
    assert note.startswith(f"PagedAttention x 1: Triton, and not FlashInfer, since {reason}")


def test_an_fp8_cache_saturates_and_keeps_nan(device):
    paged = PagedCache(device, [1], 1, 64, DType.FLOAT8)
    row = np.resize([1e4, -1e4, 0.3, np.nan], (1, 1, 64))
    paged.store(0, row, row)
    block = device.backend.read(paged.cache.blocks)()[paged.table[0, 0], :4]
    stored = torch.from_numpy(block.copy()).view(torch.float8_e4m3fn).float()
    assert_allclose(stored, [448, -448, 0.3125, np.nan])
