"""Whole models on the CUDA back end, against transformers."""

import os

import numpy as np
import pytest
import torch

from tests.support import INTERPRETS
from tests.support.checkpoints import oracle_logprobs, random_prompt
from tests.support.models import NO_IMAGES, exact, logprob_errors

pytestmark = pytest.mark.gpu

FAMILIES = [
    "llama",
    "mistral",
    "qwen2",
    "qwen3",
    "qwen3_moe",
    "ernie4_5_moe",
    "mamba2",
    "granitemoehybrid",
    "zamba2",
    "qwen3_5_moe_text",
]
# The interpreter takes minutes over these, so only `make check-gpu-families` gives them to it.
MORE = ["gemma4", "gemma4_text", "gpt_oss", "deepseek_v3", "nemotron_h", "lfm3", "qwen4_moe"]
MORE += ["ministral3", "minimax_m2", "gpt2", "deepseek_v32", "deepseek_v4", "minimax_m3_vl"]
MORE_WITH_IMAGES = ["qwen3_vl", "gemma3", "gemma4", "gemma4_unified"]
if INTERPRETS and not os.environ.get("RITORNO_ALL_FAMILIES"):
    MORE = MORE_WITH_IMAGES = []


def oracle(folder, results, dtype=torch.float32):
    sequences = [result.prompt_token_ids + result.outputs[0].token_ids for result in results]
    return oracle_logprobs(folder, sequences, dtype, groups_mamba_norms=True)


def replies(llm):
    """To uneven prompts in one padded batch, prefilled in chunks and then decoded."""
    lengths, tokens = ((1, 16), 2) if INTERPRETS else ((1, 23, 400), 64)
    params = exact(tokens, prompt_logprobs=1 if INTERPRETS else 5, logprobs=5)
    results = llm.generate([random_prompt(length) for length in lengths], params)
    assert llm.graph_report()["steps"]["replayed"] >= 2
    return results


def errors(results, expected):
    return [
        error for pair in zip(results, expected, strict=True) for error in logprob_errors(*pair)
    ]


def roomy(**flags):
    """On a GPU the long prompt's chunks are long enough for the scan to run spans in parallel."""
    flags |= NO_IMAGES
    return flags if INTERPRETS else {"max_num_batched_tokens": 300, **flags}


@pytest.mark.parametrize(
    ("family", "dtype"),
    [
        *((family, "bfloat16") for family in FAMILIES + MORE[:4]),
        ("qwen3", "float16"),
        ("zamba2", "float16"),
    ],
)
def test_16_bits_cost_about_what_they_cost_transformers(cuda_llm, tiny_family, family, dtype):
    results = replies(cuda_llm(family, **roomy(dtype=dtype)))
    exact_rows = oracle(tiny_family(family), results)
    narrow_rows = oracle(tiny_family(family), results, getattr(torch, dtype))
    theirs = np.concatenate(
        [abs(one - other).ravel() for one, other in zip(exact_rows, narrow_rows, strict=True)]
    )
    ours = errors(results, exact_rows)
    # Means and maxima follow the few tokens at which a rounding changes the choice of an expert.
    assert np.median(ours) < 1.5 * np.median(theirs)
    assert np.quantile(ours, 0.9) < 2 * np.quantile(theirs, 0.99)


@pytest.mark.parametrize(
    ("family", "graphs"),
    [
        ("mistral", {}),
        ("qwen3", {"passes": False}),
        ("granitemoehybrid", {}),
        ("zamba2", {}),
        *((family, {}) for family in ["qwen3_5_moe_text", *MORE]),
    ],
    ids=str,
)
def test_float32_is_within_1e_3_of_transformers(cuda_llm, tiny_family, family, graphs):
    results = replies(cuda_llm(family, graphs, **roomy()))
    assert max(errors(results, oracle(tiny_family(family), results))) < 1e-3


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("idefics3", {"do_image_splitting": False}),
        *((one, {}) for one in ["qwen2_5_vl", *MORE_WITH_IMAGES]),
    ],
)
def test_images_are_within_1e_3_of_transformers(cuda_llm, tiny_family, family, options):
    vision = pytest.importorskip("tests.support.vision")
    is_gemma, image = family.startswith("gemma"), vision.picture(33, 16)
    flags = {"max_num_batched_tokens": 80} if is_gemma else {}
    graphs = {"encoder_cudagraph_token_budgets": [70 if is_gemma else 16]}
    llm = cuda_llm(family, graphs, max_model_len=96 if is_gemma else 64, **flags)
    params = exact(2, prompt_logprobs=1, logit_bias={vision.IMAGE_TOKEN: -100})
    prompt = {
        "prompt": "a<fake_token_around_image>b" if family == "gemma3" else "a<image>b",
        "multi_modal_data": {"image": image},
        "mm_processor_kwargs": options,
    }
    (result,) = llm.generate(prompt, params)
    tokens = result.prompt_token_ids + result.outputs[0].token_ids
    expected = vision.vision_logprobs(tiny_family(family), tokens, [image], **options)
    assert max(logprob_errors(result, expected)) < 1e-3
    assert llm.graph_report()["encoder_steps"] == {"total": 1, "replayed": 1, "eager": {}}


@pytest.mark.parametrize(
    ("family", "method"), [("mamba2", "ngram"), ("llama", "draft_model"), ("ernie4_5_moe", "mtp")]
)
def test_speculation_follows_the_model(cuda_llm, tiny_family, family, method):
    own = {"ngram": {"prompt_lookup_min": 1}, "draft_model": {"model": str(tiny_family("mamba2"))}}
    speculation = {"method": method, "num_speculative_tokens": 2, "adaptive": False}
    llm = cuda_llm(family, speculative_config=speculation | own.get(method, {}))
    params = exact(7, temperature=3, prompt_logprobs=1, logprobs=2, logit_bias={40: 50, 41: 50})
    (result,) = llm.generate([40, 41, 40, 40], params)
    assert max(errors([result], oracle(tiny_family(family), [result]))) < 1e-3
    assert result.outputs[0].num_accepted_tokens > 0


def test_a_prefix_hit_on_a_hybrid_resumes_from_its_snapshot(cuda_llm):
    llm = cuda_llm("granitemoehybrid")
    first, second = (llm.generate(random_prompt(18), exact(1))[0] for _ in range(2))
    assert second.num_cached_tokens == 16
    ours, theirs = (one.outputs[0].cumulative_logprob for one in (first, second))
    assert ours == pytest.approx(theirs, abs=1e-3)
