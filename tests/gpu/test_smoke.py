"""A whole model in bfloat16 under graphs, as a server would run it."""

import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton

from ritorno.graphs.plan import GraphKey, Kind
from ritorno.runner.inspection import time_launches
from tests.support import HAS_GPU, INTERPRETS
from tests.support.checkpoints import random_prompt
from tests.support.models import exact, fingerprints, small_llm

pytestmark = pytest.mark.gpu


def reply(llm):
    return fingerprints(llm.generate(random_prompt(4), exact(2 if INTERPRETS else 20)))


def test_a_replayed_reply_is_the_eager_one_to_the_bit(cuda_llm):
    llm = cuda_llm("llama", {"cudagraph_capture_sizes": [1, 4]}, dtype="bfloat16")
    assert reply(llm) == reply(cuda_llm("llama", None, dtype="bfloat16", enforce_eager=True))
    assert llm.graph_report()["steps"]["eager"] == {}


def test_graphs_outlive_others_of_their_pool_and_are_captured_from_any_thread(cuda_llm):
    llm = cuda_llm("llama", {"cudagraph_capture_sizes": [4]}, dtype="bfloat16")
    before = reply(llm)
    with ThreadPoolExecutor(1) as other_thread:
        other_thread.submit(llm._engine.recapture, (4,)).result()
    gc.collect()
    torch.cuda.empty_cache()
    assert reply(llm) == before
    llm._engine.runner.executor.graphs.clear()
    llm._engine.recapture((4,))
    assert reply(llm) == before


def test_each_launch_of_a_graph_is_timed(cuda_llm):
    runner, key = cuda_llm("llama", dtype="bfloat16")._engine.runner, GraphKey(Kind.DECODE, 3)
    seconds = time_launches(runner, key, repeats=1)
    assert len(seconds) == len(runner.executor.graphs[key].launches)
    assert min(seconds) > 0


def test_nothing_compiles_allocates_or_syncs_after_start_up(cuda_llm, monkeypatch):
    tokens, lengths = (14, (1, 15)) if INTERPRETS else (2048, (1, 70, 700))
    flags = {"max_num_batched_tokens": tokens, "num_gpu_blocks_override": 64}
    llm = cuda_llm("granitemoehybrid", dtype="bfloat16", **flags)
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **_: pytest.fail("compiled"))
    allocations = torch.cuda.memory_stats()["allocation.all.allocated"]
    torch.cuda.set_sync_debug_mode("error")
    try:
        llm.generate([random_prompt(length) for length in lengths], exact(2, prompt_logprobs=1))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == allocations


@pytest.mark.skipif(not HAS_GPU, reason="the stand-in is for the CUDA back end alone")
def test_the_torch_device_replays_the_gpus_own_graphs(tiny):
    graphs = {"cudagraph_capture_sizes": [1, 4]}
    flags = {"device": "torch:cuda", "threads": None, "max_model_len": 128, "max_num_seqs": 4}
    llm = small_llm(tiny, compilation_config=graphs, **flags)
    assert reply(llm) == reply(small_llm(tiny, enforce_eager=True, **flags))
    assert llm.graph_report()["steps"]["eager"] == {}
