"""Writes a checkpoint with a published shape, random weights and a Smol model's tokenizer."""

import argparse
import json
import shutil
from pathlib import Path

from ritorno.checkpoint.locate import locate
from ritorno.core.config import DEFAULT_MODEL

_GRANITE = {
    "model_type": "granitemoehybrid",
    "architectures": ["GraniteMoeHybridForCausalLM"],
    "torch_dtype": "bfloat16",
    "vocab_size": 49152,
    "hidden_size": 768,
    "num_hidden_layers": 32,
    "layer_types": ["attention" if n in (10, 13, 17, 27) else "mamba" for n in range(32)],
    "num_attention_heads": 12,
    "num_key_value_heads": 4,
    "num_local_experts": 0,
    "num_experts_per_tok": 0,
    "intermediate_size": 2048,
    "shared_intermediate_size": 2048,
    "mamba_n_heads": 48,
    "mamba_d_head": 32,
    "mamba_d_state": 128,
    "mamba_d_conv": 4,
    "mamba_n_groups": 1,
    "mamba_expand": 2,
    "rms_norm_eps": 1e-5,
    "embedding_multiplier": 1.0,
    "residual_multiplier": 1.0,
    "logits_scaling": 1.0,
    "position_embedding_type": "nope",
    "attention_multiplier": 0.125,
    "max_position_embeddings": 32768,
    "tie_word_embeddings": True,
}
_EXPERTS = {
    "num_local_experts": 64,
    "num_experts_per_tok": 6,
    "intermediate_size": 256,
    "shared_intermediate_size": 512,  # So that a token meets as many weights as without experts.
}
_QWEN_VL = {
    "model_type": "qwen2_5_vl",
    "torch_dtype": "bfloat16",
    "vocab_size": 151936,
    "hidden_size": 2048,
    "num_hidden_layers": 36,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "intermediate_size": 11008,
    "max_position_embeddings": 32768,
    "tie_word_embeddings": True,
    "image_token_id": 49190,  # SmolVLM's.
    "vision_config": {
        "depth": 32,
        "hidden_size": 1280,
        "num_heads": 16,
        "intermediate_size": 3420,
        "out_hidden_size": 2048,
        "window_size": 112,
        "fullatt_block_indexes": [7, 15, 23, 31],
    },
}
_LLAMA = {
    "model_type": "llama",
    "torch_dtype": "bfloat16",
    "vocab_size": 128256,
    "hidden_size": 2048,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "intermediate_size": 8192,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
}
_LLAMA_8B = _LLAMA | {
    "hidden_size": 4096,
    "num_hidden_layers": 32,
    "intermediate_size": 14336,
    "tie_word_embeddings": False,
}
_QWEN_3_5 = {
    "model_type": "qwen3_5_text",
    "architectures": ["Qwen3_5ForCausalLM"],
    "torch_dtype": "bfloat16",
    "vocab_size": 248320,
    "hidden_size": 1024,
    "num_hidden_layers": 24,
    "full_attention_interval": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "intermediate_size": 3584,
    "rms_norm_eps": 1e-6,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_section": [11, 11, 10],
    },
    "max_position_embeddings": 32768,
    "tie_word_embeddings": True,
}
# The next three have their published widths, and fewer layers so that peers fit beside them.
_GEMMA_4 = {
    "model_type": "gemma4_text",
    "architectures": ["Gemma4ForCausalLM"],
    "torch_dtype": "bfloat16",
    "vocab_size": 262144,
    "hidden_size": 1536,
    "num_hidden_layers": 10,
    "num_kv_shared_layers": 5,
    "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 2,
    "sliding_window": 512,
    "num_attention_heads": 8,
    "num_key_value_heads": 1,
    "head_dim": 256,
    "global_head_dim": 512,
    "intermediate_size": 6144,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 256,
    "final_logit_softcapping": 30.0,
    "max_position_embeddings": 131072,
}
_GPT_OSS = {
    "model_type": "gpt_oss",
    "architectures": ["GptOssForCausalLM"],
    "torch_dtype": "bfloat16",
    "vocab_size": 201088,
    "hidden_size": 2880,
    "num_hidden_layers": 2,
    "num_local_experts": 32,
}
_GLM_FLASH = {
    "model_type": "glm4_moe_lite",
    "architectures": ["Glm4MoeLiteForCausalLM"],
    "torch_dtype": "bfloat16",
    "vocab_size": 154880,
    "hidden_size": 2048,
    "num_hidden_layers": 4,
    "first_k_dense_replace": 1,
    "num_attention_heads": 20,
    "num_nextn_predict_layers": 0,
}
_LFM2 = {
    "model_type": "lfm2",
    "architectures": ["Lfm2ForCausalLM"],
    "torch_dtype": "bfloat16",
    "vocab_size": 65536,
    "hidden_size": 2048,
    "num_hidden_layers": 16,
    "full_attn_idxs": [2, 5, 8, 10, 12, 14],
    "num_attention_heads": 32,
    "block_ff_dim": 12288,
}
_QWEN_4 = _QWEN_3_5 | {"model_type": "qwen4_text", "architectures": ["Qwen4ForCausalLM"]}
# These have the published widths, with a few layers, and only twice the experts that a token uses.
_SPARSE = {"torch_dtype": "bfloat16", "vocab_size": 8192, "num_attention_heads": 64}
_GLM_5 = _SPARSE | {
    "model_type": "glm_moe_dsa",
    "hidden_size": 6144,
    "num_hidden_layers": 2,
    "first_k_dense_replace": 0,
    "n_routed_experts": 16,
}
_DEEPSEEK_V4 = _SPARSE | {
    "model_type": "deepseek_v4",
    "hidden_size": 4096,
    "num_hidden_layers": 2,
    "compress_ratios": [4, 128],
    "num_hash_layers": 0,
    "n_routed_experts": 12,
}
_MINIMAX_M3 = _SPARSE | {
    "model_type": "minimax_m3",
    "hidden_size": 6144,
    "num_hidden_layers": 2,
    "layer_types": ["indexed_attention"] * 2,
    "intermediate_size": 3072,
    "num_local_experts": 8,
    "partial_rotary_factor": 0.5,
}
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
SHAPES = {
    "deepseek-v4-flash": _DEEPSEEK_V4,
    "gemma-4-e2b": _GEMMA_4,
    "glm-5": _GLM_5,
    "minimax-m3": _MINIMAX_M3,
    "glm-4.7-flash": _GLM_FLASH,
    "gpt-oss-20b": _GPT_OSS,
    "granite-4.0-h-350m": _GRANITE,
    "granite-64-experts": _GRANITE | _EXPERTS,
    "lfm2-1.2b": _LFM2,
    "llama-3.1-8b": _LLAMA_8B,
    "llama-3.2-1b": _LLAMA,
    "qwen2.5-vl-3b": _QWEN_VL,
    "qwen3.5-0.8b": _QWEN_3_5,
    "qwen4-at-0.8b-widths": _QWEN_4,
}


def write_config(shape: str, folder: Path) -> Path:
    """Enough for `--load-format dummy`."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(SHAPES[shape]))
    tokenizer = locate(
        SMOLVLM if "vision_config" in SHAPES[shape] else DEFAULT_MODEL, need_weights=False
    )
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(tokenizer.folder / name, folder / name)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--no-weights", action="store_true", help="for --load-format dummy")
    options = parser.parse_args()
    if not options.no_weights:
        import transformers

        config = transformers.AutoConfig.from_pretrained(
            write_config(options.shape, options.folder)
        )
        kind = "ImageTextToText" if hasattr(config, "vision_config") else "CausalLM"
        model = getattr(transformers, f"AutoModelFor{kind}").from_config(config, dtype="bfloat16")
        model.save_pretrained(options.folder)
    # Last, since llama.cpp's converter cannot read the spellings that transformers 5 saves.
    write_config(options.shape, options.folder)


if __name__ == "__main__":
    main()
