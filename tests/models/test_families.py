"""Each family against transformers, on tiny random checkpoints."""

import pytest

from ritorno.backends.cpu.backend import instruction_set_names
from tests.support.checkpoints import (
    edited_copy,
    oracle_logprobs,
    random_prompt,
    save_tiny_checkpoint,
)
from tests.support.models import exact, fingerprints, small_llm

LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
WINDOW = {"use_sliding_window": True, "sliding_window": 19, "max_window_layers": 1}


def rope(**settings):
    return {"rope_parameters": {"rope_theta": 500.0, **settings}}


def worst_error(folder, **flags):
    """Over uneven prompts in one batch, prefilled in uneven chunks and then decoded."""
    prompts = [random_prompt(length) for length in (1, 23, 150)]
    llm = small_llm(folder, max_num_batched_tokens=37, **flags)
    results = llm.generate(prompts, exact(max_tokens=30, prompt_logprobs=20))
    sequences = [result.prompt_token_ids + result.outputs[0].token_ids for result in results]
    errors = [
        abs(entry.logprob - row[token])
        for result, expected in zip(results, oracle_logprobs(folder, sequences), strict=True)
        for position, row in zip(
            result.prompt_logprobs[1:] + result.outputs[0].logprobs, expected[:-1], strict=True
        )
        for token, entry in position.items()
    ]
    assert all(error == error for error in errors)
    return max(errors)


CASES = {
    "llama": ("llama", {}),
    "llama, tied and biased": (
        "llama",
        {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    ),
    "llama3 rope": ("llama", rope(**LLAMA3)),
    "linear rope": ("llama", rope(rope_type="linear", factor=3.0)),
    "yarn rope": ("llama", rope(**YARN)),
    "yarn rope, tuned": (
        "llama",
        rope(**YARN, beta_fast=8, beta_slow=2, mscale=2.0, mscale_all_dim=0.5, truncate=False),
    ),
    "qwen2": ("qwen2", {"sliding_window": 19, "max_window_layers": 0}),
    "qwen2, windowed": ("qwen2", WINDOW),
    "qwen3": ("qwen3", {"rms_norm_eps": 0.01}),
    "qwen3, windowed and biased": ("qwen3", WINDOW | {"attention_bias": True}),
    "mistral": ("mistral", {"sliding_window": 19}),
    "mistral, no window": ("mistral", {"sliding_window": None}),
}


@pytest.mark.parametrize("case", CASES)
def test_float32_is_within_1e_3_of_transformers(tmp_path, case):
    model_type, overrides = CASES[case]
    assert worst_error(save_tiny_checkpoint(tmp_path, model_type, **overrides)) < 1e-3


@pytest.mark.parametrize("instruction_set", instruction_set_names())
@pytest.mark.parametrize(
    ("dtype", "bound"), [("float32", 1e-3), ("float16", 0.1), ("bfloat16", 0.8)]
)
def test_every_instruction_set_and_dtype_runs_a_model(
    tiny_windowed, monkeypatch, instruction_set, dtype, bound
):
    monkeypatch.setenv("RITORNO_ISA", instruction_set)
    assert worst_error(tiny_windowed, dtype=dtype) < bound


@pytest.mark.parametrize("type_key", ["type", "rope_type"])
def test_published_spellings_mean_the_same_as_those_of_transformers_5(tmp_path, type_key):
    new = save_tiny_checkpoint(tmp_path / "new", "qwen2", **WINDOW, **rope(**YARN))
    scaling = {type_key: "yarn", "factor": 4, "original_max_position_embeddings": 256}
    old = edited_copy(
        new,
        tmp_path / "old",
        drop=["rope_parameters", "layer_types", "dtype"],
        rope_theta=500,
        rope_scaling=scaling,
        torch_dtype="float32",
    )
    results = [small_llm(folder).generate(random_prompt(60), exact()) for folder in (new, old)]
    assert fingerprints(results[0]) == fingerprints(results[1])


def test_mistral_with_no_window_key_has_a_window_of_4096(tmp_path):
    saved = save_tiny_checkpoint(tmp_path / "saved", "mistral", max_position_embeddings=4200)
    absent = edited_copy(saved, tmp_path / "absent", drop=["sliding_window"])

    def reply(**overrides):
        llm = small_llm(absent, num_gpu_blocks_override=132, hf_overrides=overrides)
        return fingerprints(llm.generate(random_prompt(4150), exact(max_tokens=1)))

    assert reply() == reply(sliding_window=4096) != reply(sliding_window=None)
