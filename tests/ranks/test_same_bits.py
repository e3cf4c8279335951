"""A model on several ranks gives the bits of one process. `make test-all` runs every family."""

import functools

import numpy as np
import pytest

from ritorno.core.errors import ConfigError
from ritorno.runner.inspection import verify_graphs
from tests.support import ALL_CASES, vision
from tests.support.adapters import save_adapter
from tests.support.checkpoints import random_prompt, save_tiny_checkpoint
from tests.support.encoders import TEXTS, save_tiny_embedder, vectors
from tests.support.models import DISTINCT_FAMILIES, NO_IMAGES, exact, fingerprints, small_llm
from tests.support.quantizers import SCHEMES, published, published_gpt_oss
from tests.support.ranks import LAYOUTS, on_ranks

SHARED = random_prompt(70)
PROMPTS = [random_prompt(1), SHARED + random_prompt(5), random_prompt(130), SHARED + [7] * 41]
PARAMS = [
    exact(150, temperature=0),
    exact(100, logit_bias=dict.fromkeys(range(40, 44), 12), repetition_penalty=1.1),
    exact(12, n=3, top_k=10**30),
    exact(20, prompt_logprobs=3, top_p=0.9),
]
TIGHT = {
    "num_gpu_blocks_override": 12,
    "max_model_len": 192,
    "block_size": 16,
    "max_num_batched_tokens": 23,
}
NGRAMS = {"method": "ngram", "prompt_lookup_min": 1, "adaptive": False}
KINDS = "llama", "qwen3_moe", "granitemoehybrid", "qwen3_5_moe", "deepseek_v3"
OTHERS = {"gemma4": "tp3", "gpt_oss": "tp2 ep", "qwen4_moe": "tp2", "zamba2": "pp2", "gpt2": "tp3"}
OTHERS |= {
    "deepseek_v4": "tp2 ep",
    "kimi_linear": "tp3",
    "minimax_m3_vl": "tp2",
    "glm_moe_dsa": "pp2",
}


def cases(names, usual, others=()):
    if ALL_CASES:
        return [(name, layout) for name in names for layout in LAYOUTS]
    return [*usual, *dict(others).items()]


@functools.cache
def in_one_process(folder, **flags):
    return fingerprints(small_llm(folder, **flags).generate(PROMPTS, PARAMS))


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return save_tiny_checkpoint(tmp_path_factory.mktemp("deep"), "qwen2", num_hidden_layers=5)


@pytest.mark.parametrize(
    ("family", "layout"),
    cases(
        DISTINCT_FAMILIES,
        [(family, layout) for family in KINDS for layout in ("tp3 ep", "tp2 pp2")]
        + [("llama", "tp4"), ("qwen3_5_moe", "tp4"), ("deepseek_v3", "tp4")],
        OTHERS,
    ),
)
def test_with_drafts_prefix_hits_and_preemption(tiny_family, family, layout):
    folder = tiny_family(family)
    llm = on_ranks(folder, layout, speculative_config=NGRAMS, **TIGHT, **NO_IMAGES)
    assert fingerprints(llm.generate(PROMPTS, PARAMS)) == in_one_process(folder)
    scheduler, steps = llm._engine.scheduler, llm.graph_report()["steps"]
    assert scheduler.hit_tokens and steps["replayed"]
    # LongRoPE's restarts free Phi's blocks first, and the tiny Mixtral's requests happen to fit.
    assert scheduler.preemptions or family in ("phi3", "mixtral")


@pytest.mark.parametrize(
    ("family", "layout"),
    cases(
        vision.VISION_FAMILIES,
        [("qwen2_5_vl", "tp2"), ("qwen3_vl", "tp3"), ("gemma4", "tp4"), ("idefics3", "tp2 pp2")],
    ),
)
def test_with_images(tiny_family, family, layout):
    chats = [vision.asking(vision.picture(*size)) for size in ((33, 16), (200, 150), (33, 16))]
    small_graphs = {"compilation_config": {"encoder_cudagraph_token_budgets": [8]}}
    ours = on_ranks(tiny_family(family), layout, **small_graphs).chat(chats, exact(4))
    assert fingerprints(ours) == fingerprints(small_llm(tiny_family(family)).chat(chats, exact(4)))


@pytest.mark.parametrize(
    ("scheme", "layout"),
    cases(
        SCHEMES,
        [("awq", "tp2"), ("awq", "tp3"), ("awq", "tp4")],
        {"gptq with desc_act": "tp3", "compressed nvfp4": "tp2"},
    ),
)
def test_a_quantized_checkpoint(tmp_path, scheme, layout):
    sizes = {"hidden_size": 128, "intermediate_size": 192, "head_dim": 32}
    source = save_tiny_checkpoint(tmp_path / "source", "qwen2", **sizes)
    folder, _ = published(source, tmp_path, scheme)
    assert fingerprints(on_ranks(folder, layout).generate(PROMPTS, PARAMS)) == in_one_process(
        folder
    )


@pytest.mark.parametrize("layout", ["tp3", "tp2 ep"])
def test_experts_in_mxfp4(tmp_path, layout):
    source = save_tiny_checkpoint(tmp_path / "source", "gpt_oss", intermediate_size=64)
    folder, _ = published_gpt_oss(source, tmp_path)
    assert fingerprints(on_ranks(folder, layout).generate(PROMPTS, PARAMS)) == in_one_process(
        folder
    )


@pytest.mark.parametrize(
    "flags",
    [
        {"quantization": "q4_mix", "kv_cache_dtype": "int8"},
        {"quantization": "fp8"},
        {"dtype": "bfloat16", "pack_weights": True},
        {"load_format": "dummy"},
    ],
    ids=str,
)
def test_weights_that_are_made_as_they_load(deep, flags):
    ours = on_ranks(deep, "tp3", **flags).generate(PROMPTS, PARAMS)
    assert fingerprints(ours) == in_one_process(deep, **flags)


@pytest.mark.parametrize(
    ("family", "method", "layout"),
    [("ernie4_5_moe", "mtp", "tp2 pp2"), ("qwen3_5_text", "self", "tp2 pp2"), (None, None, "pp3")],
)
def test_with_a_drafter_and_a_grammar(tiny_family, deep, family, method, layout):
    folder = tiny_family(family) if family else deep
    drafter = {"method": method} if method else {"model": str(tiny_family("llama"))}
    drafter |= {"num_speculative_tokens": 3, "adaptive": False}
    params = [*PARAMS[:3], exact(9, structured_outputs={"regex": "[a-z ]+"})]
    results = on_ranks(folder, layout, speculative_config=drafter).generate(PROMPTS, params)
    assert fingerprints(results) == fingerprints(small_llm(folder).generate(PROMPTS, params))
    assert results[0].outputs[0].num_draft_tokens


def test_with_adapters_that_take_turns_in_a_slot(deep, tmp_path):
    modules = [f"{name}={save_adapter(deep, tmp_path / name, ord(name))}" for name in "abc"]
    flags = {"enable_lora": True, "lora_modules": modules, "max_loras": 2}
    both = on_ranks(deep, "tp2 pp2", **flags), small_llm(deep, **flags)
    for names in (["a", None, "b", "c"], ["c", "a", "a", None]):
        ours, expected = (llm.generate(PROMPTS, PARAMS, lora_request=names) for llm in both)
        assert fingerprints(ours) == fingerprints(expected)


@pytest.mark.parametrize("family", ["mpnet", "modernbert"])
def test_an_embedder(tmp_path, family):
    folder = save_tiny_embedder(tmp_path, family)
    ours, expected = (
        vectors(llm, TEXTS) for llm in (on_ranks(folder, "tp2 pp2"), small_llm(folder))
    )
    np.testing.assert_array_equal(ours, expected)


def test_graphs_are_checked_and_recaptured_on_every_rank(tiny_family):
    folder, sizes = tiny_family("granitemoehybrid"), {"cudagraph_capture_sizes": [2, 24]}
    llm = on_ranks(folder, "tp2 pp2", verify_graphs_every=7, compilation_config=sizes)
    llm._engine.recapture((3, 16))
    assert [mismatch for _, mismatch in verify_graphs(llm._engine.runner)] == [None] * 4
    assert fingerprints(llm.generate(PROMPTS, PARAMS)) == in_one_process(folder)
    assert not any(graph["retired"] for graph in llm.graph_report()["graphs"])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"tensor_parallel_size": 7}, "can be 1 to 6, since a layer has 6 heads"),
        ({"pipeline_parallel_size": 900}, "can be 1 to 5: a stage has whole layers"),
        ({"tensor_parallel_size": 4, "nnodes": 3}, "it can be 1, 2, 4"),
        ({"tensor_parallel_size": 2, "nnodes": 2, "node_rank": 2}, "must be below --nnodes"),
        ({"tensor_parallel_size": 2, "nnodes": 2, "node_rank": 1}, "only host 0 takes requests"),
        ({"tensor_parallel_size": 2, "device": "torch:cpu", "threads": None}, "can only be 1"),
    ],
)
def test_a_size_that_cannot_work_is_refused_before_any_process_starts(
    deep, monkeypatch, flags, message
):
    monkeypatch.delattr("ritorno.ranks.processes.Children.start")
    with pytest.raises(ConfigError, match=message):
        small_llm(deep, **flags)
