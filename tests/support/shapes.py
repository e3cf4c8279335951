"""The shape of each family's tiny checkpoint. Sizes are awkward, and every feature is on."""

VOCAB_SIZE = 331
EOS = 2
IMAGE_TOKEN = VOCAB_SIZE - 1  # The two before it open and close an image.
VIDEO_TOKEN, AUDIO_TOKEN = IMAGE_TOKEN - 3, IMAGE_TOKEN - 4

USUAL = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 96,
    "intermediate_size": 151,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 24,
    "max_position_embeddings": 1024,
    "eos_token_id": EOS,
}

_IDS = {"pad_token_id": 0, "bos_token_id": 1}
_EXPERTS = {"num_experts_per_tok": 3, "num_local_experts": 11}
_DELTA = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 19,
    "linear_value_head_dim": 37,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 500.0,
        "partial_rotary_factor": 0.5,
        "mrope_section": [2, 2, 2],
    },
}
_DELTA_EXPERTS = _DELTA | {
    "num_experts": 11,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 43,
    "shared_expert_intermediate_size": 77,
}
QWEN_3_5_LINE = ("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text", "qwen3_next")
_SLIDING = {
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    "sliding_window": 19,
}
_GEMMA3 = _SLIDING | {
    "query_pre_attn_scalar": 37,
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 3.0, "rope_theta": 900.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 70.0},
    },
}
_GEMMA4_UNIFIED = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 19,
    "final_logit_softcapping": 3.0,
    "global_head_dim": 40,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "pad_token_id": 0,
}
_GEMMA4_SMALL = _GEMMA4_UNIFIED | {
    "attention_k_eq_v": False,
    "num_global_key_value_heads": None,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "vocab_size_per_layer_input": VOCAB_SIZE,
    "hidden_size_per_layer_input": 21,
}
_GEMMA4_EXPERTS = _GEMMA4_UNIFIED | {
    "hidden_size_per_layer_input": 0,
    "enable_moe_block": True,
    "num_experts": 11,
    "top_k_experts": 3,
    "moe_intermediate_size": 43,
}
_GROUPED_EXPERTS = {
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "n_group": 3,
    "topk_group": 2,
    "routed_scaling_factor": 1.7,
    "moe_intermediate_size": 43,
    "num_nextn_predict_layers": 1,
}
_LATENT = _GROUPED_EXPERTS | {
    "first_k_dense_replace": 1,
    "num_key_value_heads": 6,
    "head_dim": 10,
    "q_lora_rank": 29,
    "kv_lora_rank": 35,
    "qk_rope_head_dim": 10,
    "qk_nope_head_dim": 17,
    "v_head_dim": 21,
    "rms_norm_eps": 0.01,
}
_YARN = {
    "rope_type": "yarn",
    "rope_theta": 500.0,
    "factor": 16.0,
    "original_max_position_embeddings": 64,
}
_MINISTRAL = {"rope_parameters": _YARN | {"llama_4_scaling_beta": 0.3}}
_CONVOLUTIONS = {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}
_THREE_AXES = {"rope_type": "default", "rope_theta": 500.0, "mrope_section": [6, 3, 3]}
_HALF_ON_THREE_AXES = _THREE_AXES | {"mrope_section": [2, 1, 3], "partial_rotary_factor": 0.5}
_QWEN3_VL = {"num_hidden_layers": 3, "rope_parameters": _THREE_AXES}
_STREAMS = {
    "layer_types": ["linear_attention", "indexed_attention", "linear_attention"],
    "hc_count": 3,
    "hc_lowrank": 13,
    "indexer_n_heads": 8,  # With fewer, many groups tie at zero, and transformers picks any.
    "indexer_kv_heads": 1,
    "indexer_compress_ratio": 4,
    "indexer_head_dim": 18,
    "indexer_budget": 24,
}
_NGRAMS = {
    "ple_layer_ids": [1, 3],
    "ple_embed_dim": 54,
    "heads_per_ngram": 3,
    "ngram_vocab_size_base": 100,
    "split_ngram_parts": 3,
    "output_gate_type": "sigmoid",
}

_KINDS_ROPE = {
    "full_attention": _YARN,
    "sliding_attention": {"rope_type": "default", "rope_theta": 70.0},
}
_PARTLY_TURNED = {kind: rope | {"partial_rotary_factor": 0.5} for kind, rope in _KINDS_ROPE.items()}
_NUMBERED_EXPERTS = {"num_experts": 11, "num_experts_per_tok": 3, "moe_intermediate_size": 43}
_DENSE_FIRST = {"mlp_layer_types": ["dense", "sparse", "sparse"]}
# With fewer heads, many keys tie at zero, and transformers picks any.
_INDEX = {"index_topk": 21, "index_n_heads": 19, "index_head_dim": 18}
_DELTA_LATENT = {
    **{key: value for key, value in _LATENT.items() if key != "n_routed_experts"},
    "num_local_experts": 12,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "pad_token_id": 0,
}
_LLAMA4 = {
    "num_hidden_layers": 3,
    "no_rope_layers": [1, 0, 1],
    "attention_chunk_size": 19,
    "floor_scale": 23,
    "attn_scale": 0.4,
    "num_local_experts": 5,
    "moe_layers": [0, 2],
    "intermediate_size": 48,  # So that a stack's shape does not tell its orientation.
    "intermediate_size_mlp": 151,
}
_NEMOTRON = {
    **_GROUPED_EXPERTS,
    "num_hidden_layers": 4,
    "layers_block_type": ["linear_attention", "moe", "full_attention", "mlp"],
    "mamba_num_heads": 6,
    "mamba_head_dim": 21,
    "n_groups": 3,
    "ssm_state_size": 19,
    "chunk_size": 16,
    "time_step_min": 1e-9,
    "moe_shared_expert_intermediate_size": 77,
    "moe_latent_size": 37,
    "mtp_layers_block_type": ["full_attention", "moe"],
}
_LIMITS = {"swiglu_limits": [0, 0.9, 1.5], "swiglu_limits_shared": [1.1, 0, 0.8]}
_STEP = {
    **_SLIDING,
    **_DENSE_FIRST,
    **_LIMITS,
    "num_sliding_attention_heads": 8,
    "n_routed_experts": 11,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 43,
    "share_expert_dim": 77,
    "mtp_layer_types": ["sliding_attention"],
    "mtp_mlp_layer_types": ["dense"],
    "num_nextn_predict_layers": 1,
    "moe_router_scaling_factor": 1.7,
    "rope_parameters": _PARTLY_TURNED,
}

# transformers runs these only under the second name, or within its wrapper.
ALIASES = {"kimi_k2": "deepseek_v3", "minimax_m3": "minimax_m3_vl", "step3p5": "step3p7"}
PUBLISHED_OMNI = "NemotronH_Nano_Omni_Reasoning_V3"
# The types of the authors' own layouts, which transformers does not save.
AUTHORS_LAYOUTS = PUBLISHED_OMNI, "internvl_chat"

BUILT_APART = "idefics3", "qwen2_5_vl", "smolvlm"  # In vision.py.

# What each family changes of the usual settings. A wrapper's are those of its language model.
SETTINGS = {
    "mixtral": _EXPERTS | {"intermediate_size": 43, "sliding_window": 19},
    "gemma2": {
        "sliding_window": 19,
        "query_pre_attn_scalar": 37,
        "attn_logit_softcapping": 2.0,
        "final_logit_softcapping": 3.0,
    },
    "qwen2_moe": _NUMBERED_EXPERTS | {"shared_expert_intermediate_size": 77},
    "glm4": _IDS,
    "smollm3": _IDS | {"no_rope_layers": [1, 0], "use_sliding_window": True, "sliding_window": 19},
    "seed_oss": {"attention_out_bias": True},
    "afmoe": _SLIDING | _NUMBERED_EXPERTS | {"route_scale": 1.7, "mup_enabled": True},
    "hunyuan_v1_moe": {
        "num_experts": 11,
        "moe_topk": [3, 3],
        "intermediate_size": 43,
        "rope_parameters": {
            "rope_type": "dynamic",
            "alpha": 50.0,
            "factor": 1.0,
            "rope_theta": 500.0,
        },
    },
    "olmo3": _SLIDING | {"rope_parameters": _KINDS_ROPE},
    "mistral4": {
        **_LATENT,
        "head_dim": _LATENT["qk_nope_head_dim"] + _LATENT["qk_rope_head_dim"],
        "n_group": 1,
        "topk_group": 1,
        "num_nextn_predict_layers": 0,
        "rope_parameters": _MINISTRAL["rope_parameters"] | {"mscale": 1.0, "mscale_all_dim": 1.0},
    },
    "hy_v3": _NUMBERED_EXPERTS | {"router_scaling_factor": 1.7, "num_nextn_predict_layers": 1},
    "mellum": {
        **_SLIDING,
        **_NUMBERED_EXPERTS,
        **_DENSE_FIRST,
        "rope_parameters": _KINDS_ROPE,
        "num_nextn_predict_layers": 1,
    },
    "laguna": {
        **_SLIDING,
        **_NUMBERED_EXPERTS,
        "shared_expert_intermediate_size": 77,
        "num_attention_heads_per_layer": [8, 6, 8],
        "moe_routed_scaling_factor": 1.7,
        "moe_router_logit_softcapping": 1.5,
        "rope_parameters": _PARTLY_TURNED,
    },
    "mimo_v2_flash": {
        **_SLIDING,
        **_GROUPED_EXPERTS,
        "num_key_value_heads": 1,
        "v_head_dim": 19,
        "rope_parameters": _PARTLY_TURNED,
    },
    "step3p7": _STEP,
    "deepseek_v32": _LATENT | _INDEX,
    "glm_moe_dsa": {
        **_LATENT,
        **_INDEX,
        "num_hidden_layers": 3,
        "indexer_types": ["full", "shared", "full"],
    },
    "kimi_linear": {
        **_DELTA_LATENT,
        "num_nextn_predict_layers": 0,
        "linear_num_heads": 3,
        "linear_head_dim": 37,
    },
    "bailing_hybrid": {
        **_DELTA_LATENT,
        "head_dim": 19,
        "kda_lower_bound": -1.5,
        "expert_swiglu_limit_list": _LIMITS["swiglu_limits"],
        "share_expert_swiglu_limit_list": _LIMITS["swiglu_limits_shared"],
    },
    **dict.fromkeys(["llama4", "llama4_text"], _LLAMA4),
    "minimax_m3_vl": {
        **_EXPERTS,
        "mlp_layer_types": ["dense", "sparse"],
        "layer_types": ["indexed_attention", "full_attention"],
        "intermediate_size": 43,
        "dense_intermediate_size": 151,
        "shared_intermediate_size": 77,
        "swiglu_limit": 1.5,
        "index_n_heads": 2,
        "index_head_dim": 18,
        "index_block_size": 7,
        "index_topk_blocks": 5,
        "index_local_blocks": 2,
        "num_nextn_predict_layers": 1,
        "rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.5},
    },
    "deepseek_v4": {
        **_INDEX,
        "index_topk": 9,
        "num_hidden_layers": 3,
        "layer_types": [
            *("compressed_sparse_attention", "sliding_attention", "heavily_compressed_attention")
        ],
        "compress_rates": {"compressed_sparse_attention": 3, "heavily_compressed_attention": 37},
        "mlp_layer_types": ["hash_moe", "moe", "moe"],
        "num_key_value_heads": 1,
        "qk_rope_head_dim": 6,
        "q_lora_rank": 29,
        "o_groups": 3,
        "o_lora_rank": 17,
        "sliding_window": 19,
        "hc_mult": 3,
        "hc_sinkhorn_iters": 4,
        "swiglu_limit": 1.5,
        "n_routed_experts": 11,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 43,
        "intermediate_size": 43,
        "rope_parameters": _YARN,
        "num_nextn_predict_layers": 1,
    },
    "gemma3": _GEMMA3,
    "gemma3_text": _GEMMA3 | {"final_logit_softcapping": 3.0},  # transformers' wrapper has no cap.
    "gemma4": _GEMMA4_SMALL,
    "gemma4_text": _GEMMA4_EXPERTS,
    "gemma4_unified": _GEMMA4_UNIFIED,
    "gemma4_unified_text": _GEMMA4_UNIFIED,
    "gpt_oss": {
        **_EXPERTS,
        "intermediate_size": 43,
        "sliding_window": 19,
        "swiglu_limit": 1.5,
        "rope_parameters": _YARN | {"truncate": False},
    },
    "qwen2_vl": _IDS | {"num_attention_heads": 4, "rope_parameters": _THREE_AXES},
    "glm4v": {"num_attention_heads": 4, "rope_parameters": _HALF_ON_THREE_AXES},
    "glm4v_moe": _GROUPED_EXPERTS
    | {"rope_parameters": _HALF_ON_THREE_AXES, "num_nextn_predict_layers": 0},
    "kimi_k25": _LATENT | {"model_type": "kimi_k2", "num_nextn_predict_layers": 0},
    "lfm2_vl": _CONVOLUTIONS | {"model_type": "lfm2", "block_multiple_of": 7},
    "internvl": {"model_type": "qwen3"},
    "minicpmv4_6": _DELTA | {"model_type": "qwen3_5_text"},
    "paddleocr_vl": {"rope_parameters": _THREE_AXES, "use_bias": True},
    "qwen3_vl": _QWEN3_VL,
    "qwen3_vl_moe": _QWEN3_VL | _EXPERTS | {"moe_intermediate_size": 43},
    "nemotron_h": _NEMOTRON,
    "nemotron_h_omni": _NEMOTRON | {"model_type": "nemotron_h"},
    "deepseek_v3": _LATENT | {"rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    "glm4_moe_lite": _LATENT,
    "glm4_moe": _GROUPED_EXPERTS | {"use_qk_norm": True, "attention_bias": True},
    "lfm2": _CONVOLUTIONS | {"block_multiple_of": 7, "conv_bias": True},
    "lfm2_moe": {
        **_CONVOLUTIONS,
        "num_dense_layers": 1,
        "num_experts": 11,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 43,
        "routed_scaling_factor": 1.7,
    },
    "lfm3": _SLIDING | {"layer_types": ["conv", "sliding_attention", "full_attention"], **_IDS},
    "ministral3": _MINISTRAL,
    "mistral3": _MINISTRAL | {"model_type": "ministral3"},
    "phi3": {
        **_IDS,
        "sliding_window": 19,
        "rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.75},
    },
    "granite": {
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.7,
        "attention_multiplier": 0.11,
        "logits_scaling": 1.3,
    },
    "minimax_m2": {
        **_EXPERTS,
        **_IDS,
        "intermediate_size": 43,
        "rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.5},
    },
    "muse_glimmer": {
        **_IDS,
        "num_hidden_layers": 4,
        "sliding_window": 19,
        "qk_scale_factor": 1.7,
        "post_norm_eps": 0.01,
        "output_multiplier": 0.8,
        "final_logit_softcapping": 3.0,
    },
    "gpt2": {**_IDS, "n_inner": 151, "scale_attn_by_inverse_layer_idx": True},
    **dict.fromkeys(["qwen4", "qwen4_text"], _DELTA | _STREAMS),
    **dict.fromkeys(["qwen4_moe", "qwen4_moe_text"], _DELTA_EXPERTS | _STREAMS | _NGRAMS),
    **dict.fromkeys(["qwen4_exp", "qwen4_exp_text"], _DELTA_EXPERTS | _STREAMS | _NGRAMS),
    **dict.fromkeys(QWEN_3_5_LINE[:2], _DELTA),
    **dict.fromkeys(QWEN_3_5_LINE[2:], _DELTA_EXPERTS),
    "qwen3_moe": {**_EXPERTS, "moe_intermediate_size": 43},
    "ernie4_5_moe": {
        "num_hidden_layers": 3,
        "moe_num_experts": 11,
        "moe_k": 3,
        "moe_intermediate_size": 43,
        "num_nextn_predict_layers": 1,
    },
    "mamba2": {"num_heads": 6, "head_dim": 32, "n_groups": 3, "state_size": 19, "chunk_size": 16},
    "granitemoehybrid": {
        **_EXPERTS,
        "num_hidden_layers": 3,
        "layer_types": ["linear_attention", "full_attention", "linear_attention"],
        "intermediate_size": 43,
        "shared_intermediate_size": 77,
        "mamba_n_heads": 24,
        "mamba_n_groups": 3,
        "mamba_d_state": 19,
        "mamba_chunk_size": 16,
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.7,
        "attention_multiplier": 0.11,
        "logits_scaling": 1.3,
    },
    "zamba2": {
        "num_hidden_layers": 4,
        "layers_block_type": ["hybrid", "linear_attention", "hybrid", "hybrid"],
        "num_key_value_heads": 6,
        "head_dim": 32,
        "num_mem_blocks": 2,
        "adapter_rank": 5,
        "use_shared_attention_adapter": True,
        "use_mem_rope": True,
        "n_mamba_heads": 8,
        "mamba_ngroups": 2,
        "mamba_d_state": 19,
        "chunk_size": 16,
        "time_step_min": 1e-9,  # Only transformers puts a floor under dt.
    },
}

_QWEN_ENCODER = {
    "depth": 3,
    "hidden_size": 60,
    "num_heads": 3,
    "intermediate_size": 77,
    "patch_size": 4,
    "num_position_embeddings": 49,
    "out_hidden_size": 96,
}
_QWEN3_5_WRAPPER = {"vision_config": _QWEN_ENCODER, "image_token_id": IMAGE_TOKEN}
_GLM_WRAPPER = _QWEN3_5_WRAPPER | {
    "vision_config": {key: own for key, own in _QWEN_ENCODER.items() if "position" not in key}
    | {"image_size": 28}
}
_QWEN3_VL_WRAPPER = _QWEN3_5_WRAPPER | {
    "vision_config": _QWEN_ENCODER | {"deepstack_visual_indexes": [0, 2]}
}
_ENCODER = {
    "num_hidden_layers": 2,
    "hidden_size": 60,
    "num_attention_heads": 3,
    "intermediate_size": 77,
    "patch_size": 4,
}
_GEMMA4_TOKENS = {
    "boi_token_id": IMAGE_TOKEN - 2,
    "eoi_token_id": IMAGE_TOKEN - 1,
    "image_token_id": IMAGE_TOKEN,
}

# The settings around a wrapper's language model.
WRAPPERS = {
    "llama4": {
        "vision_config": {
            **_ENCODER,
            "image_size": 24,
            "intermediate_size": 240,  # transformers takes it for a token's width too.
            **dict.fromkeys(("projector_input_dim", "projector_output_dim"), 37),
            "vision_output_dim": 37,
        },
        **{key.replace("_id", "_index"): token for key, token in _GEMMA4_TOKENS.items()},
    },
    "internvl": {
        "vision_config": {
            **_ENCODER,
            "image_size": 24,
            **dict.fromkeys(("attention_bias", "use_qk_norm"), True),
            "norm_type": "rms_norm",
            "use_mean_pooling": False,
        },
        "image_token_id": IMAGE_TOKEN,
    },
    "minicpmv4_6": {
        "vision_config": _ENCODER | {"image_size": 28},
        "insert_layer_id": 0,
        "image_token_id": IMAGE_TOKEN,
    },
    "nemotron_h_omni": {
        "vision_config": {
            **{key: own for key, own in _ENCODER.items() if key != "intermediate_size"},
            "mlp_ratio": 1.3,
            "max_img_size": 28,
            "video_temporal_patch_size": 2,
        },
        "vision_hidden_size": 60,
        "projector_hidden_size": 37,
        "image_token_id": IMAGE_TOKEN,
    },
    "paddleocr_vl": {"vision_config": _ENCODER | {"image_size": 28}, "image_token_id": IMAGE_TOKEN},
    "minimax_m3_vl": {
        "vision_config": _ENCODER,
        "projector_hidden_size": 37,
        "image_token_index": IMAGE_TOKEN,
    },
    "step3p7": {
        "vision_config": _ENCODER | {"image_size": 64, "mlp_ratio": 1.3},
        "projector_bias": True,
        "image_token_id": IMAGE_TOKEN,
    },
    "qwen3_asr": {
        "audio_config": {
            "num_mel_bins": 21,
            "d_model": 42,
            "encoder_layers": 2,
            "encoder_attention_heads": 3,
            "encoder_ffn_dim": 77,
            "downsample_hidden_size": 7,
            "n_window_infer": 200,
            "output_dim": 96,
        },
        "audio_token_id": AUDIO_TOKEN,
        "eos_token_id": EOS,
        "pad_token_id": 0,
    },
    **dict.fromkeys(
        ["qwen3_5", "qwen3_5_moe", "qwen4", "qwen4_moe", "qwen4_exp"], _QWEN3_5_WRAPPER
    ),
    **dict.fromkeys(["qwen3_vl", "qwen3_vl_moe"], _QWEN3_VL_WRAPPER),
    "gemma3": {
        "vision_config": _ENCODER | {"image_size": 72, "vision_use_head": False},
        "mm_tokens_per_image": 36,
        **{key.replace("_id", "_index"): token for key, token in _GEMMA4_TOKENS.items()},
    },
    "gemma4": {
        "vision_config": {
            **_ENCODER,
            "num_key_value_heads": 3,
            "head_dim": 12,
            "pooling_kernel_size": 2,
            "position_embedding_size": 290,
            "use_clipped_linears": True,
            "standardize": True,
        },
        **_GEMMA4_TOKENS,
    },
    "gemma4_unified": {
        "vision_config": {
            "patch_size": 4,
            "pooling_kernel_size": 2,
            "mm_embed_dim": 57,
            "output_proj_dims": 57,
            "mm_posemb_size": 145,
        },
        **_GEMMA4_TOKENS,
    },
    "mistral3": {
        "vision_config": _ENCODER | {"model_type": "pixtral", "image_size": 120},
        "image_token_index": IMAGE_TOKEN,
    },
    "muse_glimmer": {
        "vision_config": _ENCODER | {"pos_emb_height": 6, "pos_emb_width": 6},
        "out_hidden_size": 240,
        "projector_hidden_size": 16,
        "image_token_id": IMAGE_TOKEN,
    },
    "qwen2_vl": {
        "vision_config": {
            "depth": 2,
            "embed_dim": 60,
            "hidden_size": 96,
            "num_heads": 3,
            "patch_size": 4,
        },
        "image_token_id": IMAGE_TOKEN,
    },
    **dict.fromkeys(["glm4v", "glm4v_moe"], _GLM_WRAPPER),
    "kimi_k25": {
        "vision_config": _ENCODER | {"pos_emb_height": 7, "pos_emb_width": 7},
        "projection_hidden_size": 60,
        "image_token_id": IMAGE_TOKEN,
    },
    "lfm2_vl": {
        "vision_config": _ENCODER | {"num_patches": 49, "vision_use_head": False},
        "projector_hidden_size": 37,
        "image_token_id": IMAGE_TOKEN,
    },
}

_QWEN_PROCESSOR = "Qwen2VL", {"patch_size": 4, "min_pixels": 256, "max_pixels": 20_000}
_TILES = {
    "size": {"longest_edge": 110},
    "max_image_size": {"longest_edge": 40},
    "image_mean": [0.4, 0.5, 0.6],
}
_GLM_AREAS = {"patch_size": 4, "size": {"shortest_edge": 512, "longest_edge": 30_000}}
_HALVES = dict.fromkeys(("image_mean", "image_std"), (0.5, 0.5, 0.5))
_GEMMA4_BUDGET = {"max_soft_tokens": 70}
# For the families that take images, transformers' class of image processor and its settings.
PROCESSORS = {
    **dict.fromkeys(["qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"], _QWEN_PROCESSOR),
    **dict.fromkeys(["qwen2_vl", "qwen3_5", "qwen3_5_moe"], _QWEN_PROCESSOR),
    **dict.fromkeys(["qwen4", "qwen4_moe", "qwen4_exp"], _QWEN_PROCESSOR),
    **dict.fromkeys(["glm4v", "glm4v_moe"], ("Glm4v", _GLM_AREAS)),
    "minimax_m3_vl": _QWEN_PROCESSOR,  # Its own needs torchvision, and does the same.
    "mistral3": ("Pixtral", {"patch_size": 8, "size": {"longest_edge": 100}}),
    "internvl": ("GotOcr2", {"size": {"height": 24, "width": 24}, "crop_to_patches": True}),
    "minicpmv4_6": ("MiniCPMV4_6", {"patch_size": 4, "scale_resolution": 56}),
    "paddleocr_vl": ("PaddleOCRVL", _QWEN_PROCESSOR[1]),
    # These have no class, since transformers' needs torchvision.
    "llama4": (None, {"max_patches": 6}),
    "step3p7": (None, {"patch_size": 48, "max_image_size": 200, **_HALVES}),
    "nemotron_h_omni": (None, {"min_num_patches": 24, "max_num_patches": 500, **_HALVES}),
    "muse_glimmer": (None, {"max_image_tokens": 150}),
    "kimi_k25": (None, {"max_patches": 500, "size": {"max_height": 50, "max_width": 50}}),
    "lfm2_vl": (
        None,
        {"tile_size": 40, "max_tiles": 6, "min_image_tokens": 6, "max_image_tokens": 40},
    ),
    "idefics3": ("Idefics3", _TILES),
    "smolvlm": ("SmolVLM", _TILES),
    "gemma3": ("Gemma3", {"size": {"height": 72, "width": 72}, "image_mean": [0.4, 0.5, 0.6]}),
    "gemma4": ("Gemma4", _GEMMA4_BUDGET | {"patch_size": 4, "pooling_kernel_size": 2}),
    # Its own processor needs torchvision, and gives what Gemma 4's does for patches of a token.
    "gemma4_unified": ("Gemma4", _GEMMA4_BUDGET | {"patch_size": 8, "pooling_kernel_size": 1}),
}

SEE_IMAGES_WHOLE = ("gemma3", "gemma4_unified")  # So a step must hold an image.
