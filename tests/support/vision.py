"""Tiny random vision checkpoints, pictures, and transformers' view of both."""

import base64
import io
import json
from functools import partial

import numpy as np
import torch
import transformers
from PIL import Image

from ritorno.checkpoint.folder import FolderCheckpoint
from ritorno.models.registry import family_of
from tests.support.checkpoints import (
    add_image_files,
    image_processor,
    load_oracle,
    save_with_random_weights,
)
from tests.support.shapes import EOS, IMAGE_TOKEN, PROCESSORS, VOCAB_SIZE

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
VISION_FAMILIES = tuple(
    family for family in PROCESSORS if family not in ("smolvlm", "qwen4", "qwen4_exp")
)

_TEXT = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 96,
    "intermediate_size": 151,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "bos_token_id": 1,
    "eos_token_id": EOS,
}
_MROPE = {"rope_type": "default", "rope_theta": 500.0, "mrope_section": [2, 5, 5]}
# Qwen's token is 8 pixels on a side and its window 3 tokens. Idefics' tile is 4 tokens on a side.
_CONFIGS = {
    "qwen2_5_vl": {
        "text_config": _TEXT | {"rope_parameters": _MROPE},
        "vision_config": {
            "depth": 3,
            "hidden_size": 60,
            "num_heads": 3,
            "intermediate_size": 77,
            "patch_size": 4,
            "window_size": 24,
            "fullatt_block_indexes": [1],
            "out_hidden_size": 96,
        },
    },
    "idefics3": {
        "text_config": _TEXT | {"model_type": "llama"},
        "vision_config": {
            "num_hidden_layers": 2,
            "hidden_size": 57,
            "num_attention_heads": 3,
            "intermediate_size": 77,
            "patch_size": 5,
            "image_size": 40,
        },
    },
}


def save_tiny_vision_checkpoint(folder, family):
    torch.manual_seed(0)
    settings = json.loads(json.dumps(_CONFIGS[family.replace("smolvlm", "idefics3")]))
    config = transformers.AutoConfig.for_model(family, image_token_id=IMAGE_TOKEN, **settings)
    model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    save_with_random_weights(model, folder)
    add_image_files(folder, family)
    return folder


def vision_logprobs(folder, tokens, images, **options):
    model = load_oracle(folder)
    family, ids = model.config.model_type, torch.tensor([tokens])
    if PROCESSORS[family][0]:
        processor = image_processor(family, **options)
        inputs = dict(processor([images] if family == "idefics3" else images, return_tensors="pt"))
    else:
        inputs = inputs_from_our_items(folder, images, options)
    for key in (
        "num_crops",
        "num_soft_tokens_per_image",
        "num_patches",
        "num_patches_per_image",
        "grids",
    ):
        inputs.pop(key, None)
    if family.startswith(("gemma", "glm", "qwen", "paddle")):
        key = "token_type_ids" if family == "gemma3" else "mm_token_type_ids"
        inputs[key] = (ids == IMAGE_TOKEN).int()
    if family == "gemma4_unified":
        # Its plain forward pass lets an image see ahead on every layer, unlike its generation.
        blank = torch.zeros(*ids.shape, 1)
        inputs["attention_mask"] = model.create_masks_for_generate(
            model.config, blank, None, None, None, inputs["mm_token_type_ids"]
        )
    with torch.no_grad():
        return model(ids, **inputs).logits[0].log_softmax(-1).numpy()


def inputs_from_our_items(folder, images, options):
    """Our processor resizes and cuts the images. Here the patches get transformers' layout."""
    checkpoint = FolderCheckpoint(folder)
    name, family = checkpoint.config.values["model_type"], family_of(checkpoint.config)
    processor = family.images(family.config.parse(checkpoint.config), checkpoint.image_settings)
    cut = [processor.layout(one.size, options, 9999).cut(one) for one in images]
    cut = [[torch.from_numpy(np.array(item)) / 127.5 - 1 for item in own] for own in cut]
    if name == "llama4":
        return {"pixel_values": _stacked([item for own in cut for item in own])}
    if name == "step3p7":
        return {
            "pixel_values": _stacked([own[-1] for own in cut]),
            "pixel_values_local": _stacked([item for own in cut for item in own[:-1]]),
            "num_local_patches": [len(own) - 1 for own in cut],
        }
    side, grids, patches = processor.patch, [], []
    for pixels in (item for own in cut for item in own):
        grid = pixels.unfold(0, side, side).unfold(1, side, side)  # To colour, and then pixel.
        grids.append(grid.shape[:2])
        patches.append(grid.flatten(0, 1))
    if name == "lfm2_vl":
        padded = partial(torch.nn.utils.rnn.pad_sequence, batch_first=True)
        return {
            "pixel_values": padded([one.permute(0, 2, 3, 1).flatten(1) for one in patches]),
            "pixel_attention_mask": padded([torch.ones(len(one), dtype=int) for one in patches]),
            "spatial_shapes": torch.tensor(grids),
        }
    values = torch.cat(patches)
    if name == "nemotron_h_omni":
        return {"pixel_values": values.flatten(1), "image_grid_hw": torch.tensor(grids)}
    return {
        "pixel_values": values if name == "kimi_k25" else values.flatten(1).repeat(1, 2),
        "image_grid_thw": torch.tensor([(1, *grid) for grid in grids]),
    }


def _stacked(items):
    return torch.stack(items).permute(0, 3, 1, 2) if items else None


def picture(width, height, seed=0):
    pixels = np.random.default_rng([width, height, seed]).integers(0, 256, (height, width, 3))
    return Image.fromarray(pixels.astype(np.uint8))


def file_bytes(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def data_url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def asking(*images, text="the lazy dog"):
    """A conversation. An image is Pillow's, or a URL."""
    urls = [one if isinstance(one, str) else data_url(file_bytes(one)) for one in images]
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]
