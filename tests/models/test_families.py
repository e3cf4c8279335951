"""Each family against transformers, on tiny random checkpoints."""

import pytest
from safetensors.torch import load_file, save_file

from ritorno.core.errors import CheckpointError
from ritorno.devices.cpu.backend import instruction_set_names
from ritorno.models.registry import FAMILIES
from tests.support.checkpoints import (
    edited_copy,
    load_oracle,
    oracle_logprobs,
    random_prompt,
    save_tiny_checkpoint,
)
from tests.support.models import NO_IMAGES, exact, fingerprints, logprob_errors, small_llm
from tests.support.shapes import ALIASES, AUTHORS_LAYOUTS, BUILT_APART, SETTINGS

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
    llm = small_llm(folder, max_num_batched_tokens=37, **NO_IMAGES, **flags)
    results = llm.generate(prompts, exact(max_tokens=64, prompt_logprobs=20))
    sequences = [result.prompt_token_ids + result.outputs[0].token_ids for result in results]
    pairs = zip(results, oracle_logprobs(folder, sequences), strict=True)
    return max(error for pair in pairs for error in logprob_errors(*pair))


CASES = {
    **{
        name: (name, {})
        for name in FAMILIES
        if name not in (*BUILT_APART, *ALIASES, *AUTHORS_LAYOUTS)
    },
    "llama, tied and biased": (
        "llama",
        {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    ),
    "llama3 rope": ("llama", rope(**LLAMA3)),
    "dynamic rope": ("llama", rope(rope_type="dynamic", factor=2.0)),
    "linear rope": ("llama", rope(rope_type="linear", factor=3.0)),
    "yarn rope": ("llama", rope(**YARN)),
    "yarn rope, tuned": (
        "llama",
        rope(**YARN, beta_fast=8, beta_slow=2, mscale=2.0, mscale_all_dim=0.5, truncate=False),
    ),
    "qwen2, with a window that is off": ("qwen2", {"sliding_window": 19, "max_window_layers": 0}),
    "qwen2, windowed": ("qwen2", WINDOW),
    "qwen3, with a large epsilon": ("qwen3", {"rms_norm_eps": 0.01}),
    "qwen3, windowed and biased": ("qwen3", WINDOW | {"attention_bias": True}),
    "mistral, windowed": ("mistral", {"sliding_window": 19}),
    "mistral, no window": ("mistral", {"sliding_window": None}),
    "qwen3_moe with a dense layer": ("qwen3_moe", {"mlp_only_layers": [0]}),
    "qwen3_moe, renormalized and windowed": (
        "qwen3_moe",
        WINDOW | {"norm_topk_prob": True, "decoder_sparse_step": 2, "num_hidden_layers": 4},
    ),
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
    "qwen3_5, tied, biased and by interval": (
        "qwen3_5",
        {
            "tie_word_embeddings": True,
            "attention_bias": True,
            "layer_types": None,
            "full_attention_interval": 2,
            "linear_conv_kernel_dim": 3,
            "rms_norm_eps": 0.01,
            **rope(**YARN, mrope_section=[1, 1, 1], mrope_interleaved=True),
        },
    ),
    "qwen3_next with dense layers, not renormalized": (
        "qwen3_next",
        {"mlp_only_layers": [2], "norm_topk_prob": False, "linear_num_value_heads": 2},
    ),
    "zamba2 with one plain block": (
        "zamba2",
        {"num_mem_blocks": 1, "use_shared_attention_adapter": False, "use_mem_rope": False},
    ),
    "gemma4 with biases and an untied head": (
        "gemma4_text",
        {"attention_bias": True, "tie_word_embeddings": False, "enable_moe_block": False},
    ),
    "deepseek_v3 with plain queries and rotation": (
        "deepseek_v3",
        {"q_lora_rank": None, "rope_interleave": False, "norm_topk_prob": False},
    ),
    "glm4_moe_lite at its published head sizes": (
        "glm4_moe_lite",
        {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "head_dim": 64, "attention_bias": True},
    ),
    "nemotron_h with experts of the full width": (
        "nemotron_h",
        {"moe_latent_size": None, "n_group": 1, "topk_group": 1, "mlp_bias": True},
    ),
    "lfm3, plain": ("lfm3", {"use_sandwich_norm": False, "use_attention_gate": False}),
    "mistral3 around mistral": (
        "mistral3",
        {"model_type": "mistral", "sliding_window": 19, **rope(rope_type="default")},
    ),
    "bailing_hybrid with no floor": (
        "bailing_hybrid",
        {"kda_safe_gate": False, "q_lora_rank": None},
    ),
    "deepseek_v4 at its published rates": (
        "deepseek_v4",
        {"compress_rates": None, "index_topk": 8},
    ),
    "laguna with a gate for each column": ("laguna", {"gating": "per-element"}),
    "mistral3 around mistral4": ("mistral3", SETTINGS["mistral4"] | {"model_type": "mistral4"}),
    "gpt2, unscaled": ("gpt2", {"scale_attn_weights": False, "activation_function": "gelu"}),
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
        ("zamba2", [], {"time_step_min": 0.5}),
        ("nemotron_h", ["layers_block_type"], {"hybrid_override_pattern": "ME*-"}),
        (
            "gemma3_text",
            ["rope_parameters", "layer_types"],
            {
                "rope_theta": 900,
                "rope_local_base_freq": 70,
                "rope_scaling": {"rope_type": "linear", "factor": 3},
                "sliding_window_pattern": 2,
            },
        ),
        (
            "gemma4_text",
            ["per_layer_config"],
            {"global_head_dim": 40, "num_global_key_value_heads": 1},
        ),
        (
            "lfm2",
            ["layer_types", "intermediate_size", "tie_word_embeddings"],
            {"full_attn_idxs": [1], "block_ff_dim": 151, "tie_embedding": True},
        ),
        ("minimax_m2", ["rope_parameters", "partial_rotary_factor"], {"rotary_dim": 12}),
        (
            "deepseek_v3",
            ["rope_parameters"],
            {
                "rope_theta": 500,
                "rope_scaling": {
                    "type": "yarn",
                    "factor": 16,
                    "mscale": 1,
                    "mscale_all_dim": 1,
                    "original_max_position_embeddings": 64,
                },
                "scoring_func": "sigmoid",
                "topk_method": "noaux_tc",
            },
        ),
    ],
)
def test_other_published_spellings_mean_the_same(tmp_path, tiny_family, family, drop, published):
    folders = tiny_family(family), edited_copy(tiny_family(family), tmp_path, drop, **published)
    results = [small_llm(folder).generate(random_prompt(60), exact()) for folder in folders]
    assert fingerprints(results[0]) == fingerprints(results[1])


@pytest.mark.parametrize(
    "family",
    [
        *("qwen3_moe", "granitemoehybrid", "qwen3_5_moe_text", "deepseek_v3", "lfm2_moe"),
        *("minimax_m2", "nemotron_h", "qwen4_moe", "gemma3", "gemma4_unified", "mistral3"),
    ],
)
def test_tensors_under_the_names_of_transformers_5_are_the_same(tmp_path, tiny_family, family):
    model = load_oracle(tiny_family(family))
    folders = tiny_family(family), edited_copy(tiny_family(family), tmp_path)
    model.save_pretrained(tmp_path, save_original_format=False)
    before, after = (load_file(folder / "model.safetensors").keys() for folder in folders)
    assert after - before
    results = [small_llm(folder).generate(random_prompt(60), exact()) for folder in folders]
    assert fingerprints(results[0]) == fingerprints(results[1])


@pytest.mark.parametrize(
    ("family", "overrides", "message"),
    [
        ("qwen3_moe", {"num_experts_per_tok": 12}, "num_experts_per_tok cannot be 12: .* 11"),
        ("llama", {"head_dim": 25}, "head_dim cannot be 25"),
        ("llama", {"num_hidden_layers": 10**9}, "num_hidden_layers in config.json cannot be"),
        ("llama", rope(rope_type="linear"), "factor cannot be None"),
        ("llama", rope(partial_rotary_factor=0.5), "partial_rotary_factor cannot be 0.5"),
        ("mamba2", {"n_groups": 4}, "n_groups cannot be 4: it must divide 6 heads"),
        ("mamba2", {"conv_kernel": 17}, "conv_kernel in config.json cannot be 17"),
        ("mamba2", {"state_size": 9000}, "state_size cannot be 9000"),
        ("mamba2", {"hidden_act": "gelu"}, "hidden_act .* expected one of silu"),
        ("granitemoehybrid", {"layer_types": ["mamba"]}, "layer_types .* there are 3 layers"),
        ("zamba2", {"layers_block_type": ["moe"] * 4}, "layers_block_type cannot be .*'moe'"),
        ("zamba2", {"add_bias_linear": True}, "add_bias_linear cannot be True"),
        ("qwen3_5", {"linear_num_key_heads": 4}, "linear_num_key_heads cannot be 4"),
        ("qwen3_5", {"linear_key_head_dim": 999}, "linear_key_head_dim in text_config in config"),
        ("qwen3_5", {"attn_output_gate": False}, "attn_output_gate cannot be False"),
        ("qwen3_5", rope(partial_rotary_factor=0.3), "partial_rotary_factor .* 7 dimensions"),
        ("gemma3", {"attn_logit_softcapping": 50}, "attn_logit_softcapping cannot be 50"),
        ("gemma3", {"mm_tokens_per_image": 25}, "mm_tokens_per_image cannot be 25"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4", {"num_kv_shared_layers": 3}, "num_kv_shared_layers cannot be 3"),
        ("gemma4_text", {"top_k_experts": 12}, "top_k_experts cannot be 12"),
        ("gpt_oss", {"hidden_act": "gelu"}, "hidden_act"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention cannot be True"),
        ("deepseek_v3", {"n_group": 5}, "n_group cannot be 5"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func"),
        ("deepseek_v3", {"kv_lora_rank": 1024}, "kv_lora_rank cannot be 1024"),
        ("nemotron_h", {"sliding_window": 8}, "sliding_window cannot be 8"),
        ("lfm2", {"layer_types": ["conv", "mamba", "conv"]}, "layer_types cannot be"),
        ("minimax_m2", {"qk_norm_type": "per_head"}, "qk_norm_type"),
        ("muse_glimmer", {"layer_rope_theta": [1, 2, 3, 0]}, "layer_rope_theta cannot be"),
        ("phi3", rope(rope_type="longrope", short_factor=[1], long_factor=[1]), "_factor cannot"),
        ("qwen3_vl_moe", {"norm_topk_prob": False}, "norm_topk_prob cannot be False"),
        ("qwen4_moe", {"indexer_compress_ratio": 5}, "indexer_budget cannot be 24"),
        ("llama4", {"num_experts_per_tok": 2}, "num_experts_per_tok"),
        ("glm_moe_dsa", {"indexer_types": ["shared"] * 3}, "the first layer needs an index"),
        ("minimax_m3_vl", {"index_n_heads": 3}, "index_n_heads cannot be 3"),
        ("deepseek_v4", {"o_groups": 4}, "o_groups cannot be 4"),
        ("qwen4_moe", {"ple_layer_ids": [4]}, "ple_layer_ids cannot be"),
    ],
)
def test_a_config_that_cannot_run_is_refused_by_its_key_before_any_weight_is_looked_at(
    tiny_family, tmp_path, family, overrides, message
):
    (edited_copy(tiny_family(family), tmp_path) / "model.safetensors").unlink()
    with pytest.raises(CheckpointError, match=message):
        small_llm(tmp_path, hf_overrides=overrides)


def test_mistral_with_no_window_key_has_a_window_of_4096(tmp_path):
    saved = save_tiny_checkpoint(tmp_path / "saved", "mistral", max_position_embeddings=4200)
    absent = edited_copy(saved, tmp_path / "absent", drop=["sliding_window"])

    def reply(**overrides):
        llm = small_llm(absent, num_gpu_blocks_override=132, hf_overrides=overrides)
        return fingerprints(llm.generate(random_prompt(4150), exact(max_tokens=1)))

    assert reply() == reply(sliding_window=4096) != reply(sliding_window=None)


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("gemma3_text", "final_logit_softcapping", None),
        ("gemma3_text", "sliding_window", 1000),
        ("gemma4", "final_logit_softcapping", None),
        ("gemma4", "sliding_window", 1000),
        ("gpt_oss", "swiglu_limit", 1000),
        ("gpt_oss", "sliding_window", 1000),
        ("muse_glimmer", "final_logit_softcapping", 1000),
        ("muse_glimmer", "post_norm_eps", 1e-8),
        ("lfm3", "sliding_window", 1000),
        ("deepseek_v3", "topk_group", 3),
        ("qwen4", "indexer_budget", 1000),
        ("gemma2", "attn_logit_softcapping", None),
        ("llama4", "attention_chunk_size", None),
        ("llama4", "floor_scale", 1000),
        ("deepseek_v32", "index_topk", 1000),
        ("deepseek_v4", "index_topk", 1000),
        ("deepseek_v4", "swiglu_limit", 1000),
        ("minimax_m3_vl", "index_topk_blocks", 1000),
        ("step3p7", "swiglu_limits", []),
        ("laguna", "moe_router_logit_softcapping", 0),
    ],
)
def test_the_tiny_checkpoints_limits_are_low_enough_to_matter(tiny_family, family, key, value):
    def logprobs(**overrides):
        llm = small_llm(tiny_family(family), hf_overrides=overrides)
        (result,) = llm.generate(prompt, exact(1, prompt_logprobs=0))
        pairs = zip(prompt[1:], result.prompt_logprobs[1:], strict=True)
        return [position[token].logprob for token, position in pairs]

    prompt = random_prompt(60)
    assert logprobs(**{key: value}) != pytest.approx(logprobs(), abs=0.01)


def test_qwen3_vls_published_experts_have_their_inputs_first(tiny_family, tmp_path):
    folders = tiny_family("qwen3_vl_moe"), edited_copy(tiny_family("qwen3_vl_moe"), tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    turned = {name: one.mT.contiguous() for name, one in tensors.items() if ".experts." in name}
    save_file(tensors | turned, tmp_path / "model.safetensors")
    results = [small_llm(folder).generate(random_prompt(60), exact()) for folder in folders]
    assert turned
    assert fingerprints(results[0]) == fingerprints(results[1])


def test_a_saved_head_wins_over_tied_embeddings(tiny, tmp_path):
    folders = tiny, edited_copy(tiny, tmp_path, tie_word_embeddings=True)
    results = [small_llm(folder).generate(random_prompt(60), exact()) for folder in folders]
    assert fingerprints(results[0]) == fingerprints(results[1])


def test_hunyuan_needs_no_head_dim(tmp_path):
    source = save_tiny_checkpoint(tmp_path / "source", "hunyuan_v1_moe", head_dim=16)
    folders = source, edited_copy(source, tmp_path / "published", ["head_dim"])
    results = [small_llm(folder).generate(random_prompt(60), exact()) for folder in folders]
    assert fingerprints(results[0]) == fingerprints(results[1])
