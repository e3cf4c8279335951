"""What a step may cost a GPU in launches and uploads, and that it needs nothing unplanned."""

import pytest

from tests.support.checkpoints import random_prompt
from tests.support.models import exact

pytest.importorskip("triton")

from ritorno.devices.cuda.calls import DenseProduct, KernelCall
from ritorno.devices.cuda.lowering import LOWERINGS
from ritorno.ir.ops.lookup import Lookup
from tests.cuda.shapes import SHAPES, calls_of, recorders_of, text

LLAMA_8B = text(4096, 32, 8, 14336, 128256, model_type="llama", num_hidden_layers=32)


def names(calls):
    return [call.kernel.__name__ if isinstance(call, KernelCall) else "mm" for call in calls]


@pytest.mark.parametrize(("tokens", "most"), [(1, 393), (256, 425), (8192, 434)])
def test_launches_of_an_8b_step(tokens, most):
    assert len(calls_of(recorders_of(LLAMA_8B)[0], tokens)) <= most


def test_all_sequences_are_sampled_at_once_and_experts_are_listed_once_a_layer():
    launched = names(calls_of(recorders_of(SHAPES["Qwen3-30B-A3B"])[0], 256))
    assert (launched.count("pick_tokens"), launched.count("list_pairs")) == (1, 2)


def test_every_dense_product_of_qwens_encoder_has_rows_of_whole_16_bytes():
    calls = calls_of(recorders_of(SHAPES["Qwen2.5-VL-3B"])[-1], 64)
    products = [call for call in calls if isinstance(call, DenseProduct)]
    widths = {buffer.columns for call in products for buffer in (call.source, call.out)}
    assert 3424 in widths
    assert all(width % 8 == 0 for width in widths)


@pytest.mark.parametrize("quantization", [None, "fp8"])
@pytest.mark.parametrize("name", SHAPES)
def test_no_step_needs_a_kernel_or_scratch_that_start_up_lacks(name, quantization):
    for recorder in recorders_of(SHAPES[name], quantization=quantization):

        def variants(sizes, recorder=recorder):
            calls = (call for tokens in sizes for call in calls_of(recorder, tokens))
            return {call.variant for call in calls if isinstance(call, KernelCall)}

        sizes = [3, 5, 9, 17, 24, 65, 100, 129, 257, 513, 1025, 1500]
        assert variants(sizes) <= variants(recorder.prepared_sizes)
        for tokens in [1, 16, 64, 256, *sizes]:
            needed = recorder.backend.scratch_bytes(recorder.eager(tokens).launches)
            assert needed <= recorder.arena.scratch.rows


def test_eager_steps_of_many_sizes_share_a_lowering(monkeypatch):
    recorder, lower, lowered = recorders_of(SHAPES["Mistral-7B"])[0], LOWERINGS[Lookup], []
    monkeypatch.setitem(
        LOWERINGS, Lookup, lambda op, device: lowered.append(op.out.rows) or lower(op, device)
    )
    for tokens in [*range(513, 8193, 50), 600, 2, 2]:
        next(recorder.programs(recorder.eager(tokens))[0].launches())
    assert lowered == [*range(640, 8193, 128), 2]


def test_any_step_is_one_copy_each_way_and_the_next_is_queued_before_it_ends(cuda_llm, monkeypatch):
    """The first step admits two requests, and in the third one of them takes a new block."""
    llm, events = cuda_llm("llama", max_num_batched_tokens=17), []
    backend = llm._engine.runner.backend
    backend.run([])
    upload, download = backend._queue.upload, backend._queue.download

    def noted_upload(*given):
        events.append("upload")
        upload(*given)

    def noted_download(source):
        events.append("download")
        wait = download(source)
        return lambda: events.append("wait") or wait()

    monkeypatch.setattr(backend._queue, "upload", noted_upload)
    monkeypatch.setattr(backend._queue, "download", noted_download)
    llm.generate([random_prompt(2), random_prompt(15)], exact(3, logprobs=None))
    assert events == ["upload", "download"] + ["upload", "download", "wait"] * 2 + ["wait"]
