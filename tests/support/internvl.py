"""InternVL in the layout that its authors publish."""

import json

import torch
from safetensors.torch import load_file, save_file

_NAMES = {
    "vision_tower.": "vision_model.",
    "encoder.layer.": "encoder.layers.",
    "attention.projection_layer": "attn.proj",
    ".attention.": ".attn.",
    "layernorm_before": "norm1",
    "layernorm_after": "norm2",
    "lambda_": "ls",
    "cls_token": "class_embedding",
    "patch_embeddings.projection": "patch_embedding",
    "position_embeddings": "position_embedding",
    "multi_modal_projector.layer_norm": "mlp1.0",
    "multi_modal_projector.linear_1": "mlp1.1",
    "multi_modal_projector.linear_2": "mlp1.3",
}


def as_original_internvl(folder):
    """Rewrite a checkpoint that transformers saved."""
    tensors = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        for ours, theirs in _NAMES.items():
            name = name.replace(ours, theirs)
        tensors[name] = tensor
    for name in [name for name in tensors if ".attn.q_proj" in name]:
        parts = [tensors.pop(name.replace("q_proj", f"{part}_proj")) for part in "qkv"]
        tensors[name.replace("q_proj", "qkv")] = torch.cat(parts)
    save_file(tensors, folder / "model.safetensors")

    saved = json.loads((folder / "config.json").read_text())
    vision = saved["vision_config"] | {"model_type": "intern_vit_6b"}
    vision["qkv_bias"] = vision.pop("attention_bias")
    vision["qk_normalization"] = vision.pop("use_qk_norm")
    vision |= {key: vision[key][0] for key in ("image_size", "patch_size")}
    config = {
        "model_type": "internvl_chat",
        "architectures": ["InternVLChatModel"],
        "llm_config": saved["text_config"],
        "vision_config": vision,
        "dtype": "float32",
        "downsample_ratio": 0.5,
        "ps_version": "v2",
        "select_layer": -1,
        "max_dynamic_patch": 12,
        **dict.fromkeys(("dynamic_image_size", "use_thumbnail"), True),
    }
    (folder / "config.json").write_text(json.dumps(config))
    tokenizer = (folder / "tokenizer.json").read_text()
    (folder / "tokenizer.json").write_text(tokenizer.replace('"<image>"', '"<IMG_CONTEXT>"'))
    # The published one is another library's, and is not used.
    (folder / "preprocessor_config.json").write_text(
        '{"size": 24, "image_mean": [0, 0, 0], "image_std": [1, 1, 1]}'
    )
    return folder
