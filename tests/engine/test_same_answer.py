"""A request's log probabilities are the same bits, whatever happens around it."""

import pytest

from ritorno.devices.cpu.backend import CpuBackend, instruction_set_names
from tests.support.checkpoints import random_prompt
from tests.support.device import PRODUCT_SETS
from tests.support.models import exact, fingerprints, small_llm

SETS = instruction_set_names()
SHARED = random_prompt(70)
PROMPTS = [
    random_prompt(1),
    SHARED + random_prompt(5),
    random_prompt(600),
    SHARED + random_prompt(41),
    random_prompt(33),
]
PARAMS = [
    exact(70, temperature=0),
    exact(40, top_p=0.9, repetition_penalty=1.3, frequency_penalty=0.4),
    exact(30, n=2, top_k=20),
    exact(50, prompt_logprobs=3, min_p=0.05),
    exact(60, ignore_eos=False, min_tokens=9, stop_token_ids=list(range(100, 130))),
]


@pytest.fixture(
    scope="module",
    params=[
        *(
            (family, name, "bfloat16")
            for family in ("qwen3", "granitemoehybrid", "qwen3_5")
            for name in SETS
            if family == "qwen3" or name not in PRODUCT_SETS
        ),
        *(("qwen3", SETS[0], dtype) for dtype in ("float16", "float32")),
        *(
            (family, SETS[0], "float32")
            for family in ("qwen3_moe", "mamba2", "zamba2", "qwen3_next")
        ),
        *(("granitemoehybrid", SETS[0], "auto", name) for name in ("fp8", "int8_wide", "int4")),
    ],
    ids="-".join,
)
def check(request, tiny_windowed, tiny_family):
    """Runs all prompts together under some flags, and compares with each alone, run plainly."""
    family, instruction_set, dtype, quantization = (*request.param, None)[:4]
    folder = tiny_windowed if family == "qwen3" else tiny_family(family)

    def load(**flags):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("RITORNO_ISA", instruction_set)
            return small_llm(folder, dtype=dtype, quantization=quantization, **flags)

    plain = load(
        enforce_eager=True, enable_prefix_caching=False, threads=1, max_num_batched_tokens=1024
    )
    alone = [plain.generate(*pair)[0] for pair in zip(PROMPTS, PARAMS, strict=True)]

    def run(llm=None, **flags):
        llm = llm or load(**flags)
        results = llm.generate(PROMPTS, PARAMS)
        assert fingerprints(results) == fingerprints(alone)
        return llm, results

    return run


def test_in_a_batch_and_eager(check):
    llm, _ = check(enforce_eager=True)
    steps = llm.graph_report()["steps"]
    assert steps["eager"] == {"disabled": steps["total"]}


@pytest.mark.parametrize("mode", ["FULL", "PIECEWISE", "FULL_AND_PIECEWISE"])
def test_replayed(check, mode):
    llm, _ = check(compilation_config={"cudagraph_mode": mode, "cudagraph_prefill_limit": 9999})
    steps = llm.graph_report()["steps"]
    assert steps["replayed"] == steps["total"] > 0


@pytest.mark.parametrize(("chunk", "block_size"), [(1, 32), (7, 16), (64, 48), (333, 128)])
def test_in_any_chunks_and_blocks(check, chunk, block_size):
    check(max_num_batched_tokens=chunk, block_size=block_size)


@pytest.mark.parametrize("threads", [1, 3, 8])
def test_on_any_threads(check, threads):
    check(threads=threads)


def test_after_a_prefix_hit(check):
    llm, _ = check()
    _, results = check(llm)
    # The fourth needs every prompt logit, so it takes no hit.
    assert [result.num_cached_tokens for result in results] == [0, 64, 576, 0, 32]


@pytest.mark.parametrize("steps_in_flight", [1, 2])
@pytest.mark.parametrize("prefix_caching", [False, True])
def test_after_preemption(check, monkeypatch, prefix_caching, steps_in_flight):
    monkeypatch.setattr(CpuBackend, "steps_in_flight", steps_in_flight)
    llm, _ = check(num_gpu_blocks_override=45, block_size=16, enable_prefix_caching=prefix_caching)
    assert llm._engine.scheduler.preemptions > 0
    assert llm._engine.scheduler.kv.usage == 0


def test_with_two_steps_in_flight_and_few_rows(check, monkeypatch):
    monkeypatch.setattr(CpuBackend, "steps_in_flight", 2)
    check(max_num_seqs=2, max_num_batched_tokens=50)
