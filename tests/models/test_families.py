"""Each family against transformers, on tiny random checkpoints."""

import pytest
import transformers

from ritorno.backends.cpu.backend import instruction_set_names
from ritorno.core.errors import CheckpointError
from tests.support.checkpoints import (
    edited_copy,
    oracle_logprobs,
    random_prompt,
    save_tiny_checkpoint,
)
from tests.support.models import exact, fingerprints, logprob_errors, small_llm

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
    results = llm.generate(prompts, exact(max_tokens=64, prompt_logprobs=20))
    sequences = [result.prompt_token_ids + result.outputs[0].token_ids for result in results]
    pairs = zip(results, oracle_logprobs(folder, sequences), strict=True)
    return max(error for pair in pairs for error in logprob_errors(*pair))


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
    "qwen3_moe": ("qwen3_moe", {"mlp_only_layers": [0]}),
    "qwen3_moe, renormalized and windowed": (
        "qwen3_moe",
        WINDOW | {"norm_topk_prob": True, "decoder_sparse_step": 2, "num_hidden_layers": 4},
    ),
    "ernie4_5_moe": ("ernie4_5_moe", {}),
    "ernie4_5_moe, sparser and with no shared experts": (
        "ernie4_5_moe",
        {
            "num_hidden_layers": 6,
            "moe_layer_interval": 2,
            "moe_layer_end_index": 4,
            "moe_num_shared_experts": 0,
            "moe_norm_min": 0.5,
        },
    ),
    "mamba2": ("mamba2", {}),
    "mamba2, tied, biased and clamped": (
        "mamba2",
        {
            "tie_word_embeddings": True,
            "use_bias": True,
            "use_conv_bias": False,
            "conv_kernel": 3,
            "time_step_limit": (0.2, 1.5),
            "layer_norm_epsilon": 0.01,
        },
    ),
    "granite with experts": ("granitemoehybrid", {}),
    "granite with rope and no experts": (
        "granitemoehybrid",
        {
            "num_local_experts": 0,
            "position_embedding_type": "rope",
            "mamba_proj_bias": True,
            "attention_bias": True,
            "tie_word_embeddings": True,
        },
    ),
    "zamba2": ("zamba2", {}),
    "zamba2 with one plain block": (
        "zamba2",
        {"num_mem_blocks": 1, "use_shared_attention_adapter": False, "use_mem_rope": False},
    ),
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


@pytest.mark.parametrize(
    ("family", "drop", "published"),
    [
        ("qwen3_moe", ["num_local_experts"], {"num_experts": 11}),
        ("mamba2", [], {"time_step_limit": [0.0, float("inf")]}),
        ("granitemoehybrid", ["time_step_limit"], {"layer_types": ["mamba", "attention", "mamba"]}),
        ("zamba2", [], {"layers_block_type": ["hybrid", "mamba", "hybrid", "hybrid"]}),
    ],
)
def test_published_spellings_of_experts_and_mamba(tmp_path, tiny_family, family, drop, published):
    folders = tiny_family(family), edited_copy(tiny_family(family), tmp_path, drop, **published)
    results = [small_llm(folder).generate(random_prompt(60), exact()) for folder in folders]
    assert fingerprints(results[0]) == fingerprints(results[1])


@pytest.mark.parametrize("family", ["qwen3_moe", "granitemoehybrid"])
def test_experts_under_the_names_of_transformers_5_are_the_same(tmp_path, tiny_family, family):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_family(family))
    folders = tiny_family(family), edited_copy(tiny_family(family), tmp_path)
    model.save_pretrained(tmp_path, save_original_format=False)
    assert b"experts.gate_up_proj" in (tmp_path / "model.safetensors").read_bytes()
    results = [small_llm(folder).generate(random_prompt(60), exact()) for folder in folders]
    assert fingerprints(results[0]) == fingerprints(results[1])


@pytest.mark.parametrize(
    ("family", "overrides", "message"),
    [
        ("qwen3_moe", {"num_experts_per_tok": 12}, "takes 12 of 11 experts"),
        ("mamba2", {"n_groups": 4}, "192 Mamba channels do not divide into 6 heads in 4 groups"),
        ("mamba2", {"conv_kernel": 17}, "has 17 taps"),
        ("mamba2", {"state_size": 9000}, "288,000 values"),
        ("mamba2", {"hidden_act": "gelu"}, "other than silu"),
        ("granitemoehybrid", {"layer_types": ["mamba"]}, "1 entries for 3 layers"),
        ("zamba2", {"layers_block_type": ["moe"] * 4}, "layers_block_type has 'moe'"),
        ("zamba2", {"add_bias_linear": True}, "add_bias_linear is not supported"),
    ],
)
def test_a_shape_that_cannot_run_is_named(tiny_family, family, overrides, message):
    with pytest.raises(CheckpointError, match=message):
        small_llm(tiny_family(family), hf_overrides=overrides)


def test_mistral_with_no_window_key_has_a_window_of_4096(tmp_path):
    saved = save_tiny_checkpoint(tmp_path / "saved", "mistral", max_position_embeddings=4200)
    absent = edited_copy(saved, tmp_path / "absent", drop=["sliding_window"])

    def reply(**overrides):
        llm = small_llm(absent, num_gpu_blocks_override=132, hf_overrides=overrides)
        return fingerprints(llm.generate(random_prompt(4150), exact(max_tokens=1)))

    assert reply() == reply(sliding_window=4096) != reply(sliding_window=None)
