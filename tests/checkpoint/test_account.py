"""Every config key and tensor is read, or is known to change nothing, or is refused by name."""

import re

import pytest
import torch
from safetensors.torch import load_file, save_file

from ritorno import RitornoError
from ritorno.checkpoint.folder import FolderCheckpoint
from ritorno.checkpoint.model_config import recording_reads
from ritorno.checkpoint.weights import Weights
from ritorno.core.config import EngineConfig
from ritorno.engine.building import build_target
from ritorno.models.registry import ENCODERS, FAMILIES
from tests.support.checkpoints import edited_copy, random_prompt
from tests.support.encoders import save_tiny_encoder
from tests.support.models import exact, fingerprints, small_llm
from tests.support.shapes import PUBLISHED_OMNI

HARMLESS = {
    "it is for training": r"""
        .*(dropout|pdrop).* initializer_.* rescale_prenorm_residual output_router_logits
        router_(aux_loss_coef|jitter_noise) time_step_(floor|max|min|rank) sparse_pred.*""",
    "it chooses among transformers' ways to compute the same thing": """
        (mamba_)?chunk_size deterministic_flash_attn mamba_ssm_cache_dtype moe_shared_expert_overlap
        num_logits_to_keep pretraining_tp reorder_and_upcast_attn residual_in_fp32 use_cache
        use_mamba_kernels use_mem_eff_path transformers_version""",
    "it follows from other keys or from a tensor, whose shape is checked": """
        _sliding_window_pattern attention_head_dim attention_hidden_size expand hybrid_layer_ids
        in_channels kv_channels mamba_d_head mamba_headdim num_channels num_local_experts seed
        num_query_groups number_of_conv_states out_hidden_size output_proj_dims qk_head_dim""",
    "transformers' model does not read it": "mamba_proj_bias n_shared_experts use_conv_bias",
    "it is for another head": """
        classifier_pooling decoder_bias id2label label2id summary_.* mtp_layer_types num_mtp_layers
        token_classification_bias vision_use_head""",
    "the tokenizer and the processor place these tokens": ".*_token_(id|index)",
    "it is refused unless it is neutral": "add_cross_attention",
}
HARMLESS_IN = {
    "gpt2": "intermediate_size",
    "qwen3_asr": "max_position_embeddings output_dim scale_embedding",  # None is used.
    "mamba2": "head_dim intermediate_size num_attention_heads num_key_value_heads",
    # Starting values for training, sizes that follow from others, and settings for video and audio.
    **dict.fromkeys(
        ("internvl", "internvl_chat"), "use_mask_token image_seq_length layer_scale_init_value"
    ),
    "step3p7": "layer_scale_init_value",
    **dict.fromkeys(
        ("nemotron_h_omni", PUBLISHED_OMNI),
        "audio_config (force_)?image_size norm_(mean|std) patch_dim summary_idxs video_.* "
        "vision_hidden_size drop_path_rate",
    ),
    # transformers' model does not read these.
    "llama4": "vision_feature_select_strategy norm_eps vision_output_dim",
    "minicpmv4_6": "drop_vision_last_layer",
    # transformers' model reads none of these but the second, which follows from others.
    **dict.fromkeys(("minimax_m3", "minimax_m3_vl"), "image_size merged_hidden_size rotary_dim"),
    "mistral3": "image_size",  # The processor has the limit.
    "kimi_k25": "projection_hidden_size pos_emb_time",  # A shape, and a setting for video.
    "gemma2": "use_bidirectional_attention",  # It is refused unless it is neutral.
    "hy_v3": "enable_moe_fp32_combine",  # Experts are always summed in float32.
    "bailing_hybrid": "mtp_loss_scaling_factor",
    **dict.fromkeys(("deepseek_v32", "glm_moe_dsa"), "layer_types"),  # They are all alike.
    "deepseek_v4": "qk_rope_head_dim compress_rope_theta",  # rope_parameters has them too.
    **dict.fromkeys(ENCODERS, "tie_word_embeddings"),
    "nomic_bert": "tie_word_embeddings head_dim",  # The projections' shapes are checked.
    "distilbert": "tie_word_embeddings sinusoidal_pos_embds",  # The table is saved all the same.
}


def keys_in(values, read):
    for key, value in values.items():
        yield key
        if (
            key in read
            and key in ("text_config", "vision_config", "audio_config", "rope_parameters")
            and value
        ):
            yield from keys_in(value, read)


@pytest.mark.parametrize("name", [*FAMILIES, *ENCODERS])
def test_each_key_that_transformers_saves_is_read_or_harmless(tiny_family, tmp_path, name):
    folder = save_tiny_encoder(tmp_path, name) if name in ENCODERS else tiny_family(name)
    checkpoint = FolderCheckpoint(folder)
    with recording_reads() as read:
        build_target(EngineConfig(), checkpoint, Weights())
    harmless = "|".join(" ".join([*HARMLESS.values(), HARMLESS_IN.get(name, "")]).split())
    unread = {*keys_in(checkpoint.config.values, read)} - read
    assert [key for key in unread if not re.fullmatch(harmless, key)] == []


def reply(folder, **flags):
    return fingerprints(small_llm(folder, **flags).generate(random_prompt(9), exact(3)))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"is_causal": False}, "is_causal is False"),
        ({"final_logit_softcapping": 30}, "final_logit_softcapping is 30"),
        ({"rope_scaling": {"rope_type": "linear", "factor": 2, "alpha": 9}}, "setting alpha is 9"),
        ({"num_hidden_layers": 1}, r"the tensor model\.layers\.1\."),
    ],
)
def test_a_key_that_would_change_the_maths_is_refused(tiny, tmp_path, changes, message):
    with pytest.raises(RitornoError, match=message):
        reply(edited_copy(tiny, tmp_path, **changes))


def test_neutral_and_foreign_keys_change_nothing(tiny, tmp_path):
    keys = {"is_causal": True, "clip_qkv": None, "pruned_heads": {}, "unsloth_fixed": True}
    assert reply(edited_copy(tiny, tmp_path, **keys)) == reply(tiny)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"rms_norm_epsilon": 0.1}, "'rms_norm_epsilon'; did you mean 'rms_norm_eps'"),
        ({"rope_scaling": {"rope_type": "yarn", "factr": 2}}, "'factr'; did you mean 'factor'"),
    ],
)
def test_a_mistyped_override_is_refused(tiny, overrides, message):
    with pytest.raises(RitornoError, match=message):
        reply(tiny, hf_overrides=overrides)


def test_layers_that_an_override_drops_are_not_missed(tiny):
    assert reply(tiny, hf_overrides={"num_hidden_layers": 1}) != reply(tiny)


def with_tensors(source, folder, added):
    file = edited_copy(source, folder) / "model.safetensors"
    save_file(load_file(file) | added, file)
    return folder


@pytest.mark.parametrize("name", ["self_attn.q_proj.bias", "self_attn.q_norm.weight"])
def test_a_tensor_with_no_place_is_refused(tiny, tmp_path, name):
    with pytest.raises(RitornoError, match=rf"the tensor model\.layers\.0\.{name}"):
        reply(with_tensors(tiny, tmp_path, {f"model.layers.0.{name}": torch.ones(8)}))


def test_tensors_that_published_checkpoints_carry_change_nothing(tiny, tmp_path):
    names = "layers.0.self_attn.rotary_emb.inv_freq", "layers.0.self_attn.k_scale", "mtp.fc.weight"
    added = {f"model.{name}": torch.ones(8) for name in names}
    added |= {"model.layers.0.mlp.up_proj.bias": torch.zeros(8), "v_head.weight": torch.ones(8)}
    assert reply(with_tensors(tiny, tmp_path, added)) == reply(tiny)
