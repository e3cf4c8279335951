"""Tiny random checkpoints with awkward shapes and no neutral weight, saved by transformers."""

import copy
import functools
import json
import random
import shutil
from types import SimpleNamespace

import safetensors.torch
import tokenizers
import torch
import transformers

from tests.support import reference
from tests.support.internvl import as_original_internvl
from tests.support.mtp_heads import add_mtp_head
from tests.support.shapes import (
    ALIASES,
    IMAGE_TOKEN,
    PROCESSORS,
    PUBLISHED_OMNI,
    QWEN_3_5_LINE,
    SETTINGS,
    USUAL,
    VOCAB_SIZE,
    WRAPPERS,
)

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT_TEMPLATE = (
    "{% for message in messages %}<s>{{ message.role }}: {{ message.content }}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}<s>assistant:{% endif %}"
)

_CORPUS = "the quick brown fox jumps over the lazy dog and then they rest in the shade of a tree"
_IMAGE_TEMPLATE = (
    "{% for message in messages %}<s>{{ message.role }}:{% for part in message.content %}"
    "{{ ' <image>.' if part.type == 'image' else part.text }}{% endfor %}{{ eos_token }}"
    "{% endfor %}<s>assistant:"
)
_BEFORE_IMAGE, _AFTER_IMAGE = "<fake_token_around_image>", "<global-img>"


def save_tiny_checkpoint(folder, model_type, /, seed=0, outer=(), **overrides):
    """`outer` has settings for a wrapper, and the others are for its language model."""
    if model_type in ALIASES:
        save_tiny_checkpoint(folder, ALIASES[model_type], seed, outer, **overrides)
        saved = json.loads((folder / "config.json").read_text())
        alias = saved.get("text_config", saved) | {"model_type": model_type, "dtype": "float32"}
        (folder / "config.json").write_text(json.dumps(alias))
        return folder
    if model_type == PUBLISHED_OMNI:
        return _with_published_keys(
            save_tiny_checkpoint(folder, "nemotron_h_omni", seed, outer, **overrides)
        )
    if model_type == "internvl_chat":
        vision = WRAPPERS["internvl"]["vision_config"] | {"use_mean_pooling": True}
        save_tiny_checkpoint(folder, "internvl", seed, {"vision_config": vision}, **overrides)
        return as_original_internvl(folder)
    torch.manual_seed(seed)
    text = settings = copy.deepcopy(USUAL | SETTINGS.get(model_type, {}) | overrides)
    if model_type in WRAPPERS:
        is_tied = text.setdefault("tie_word_embeddings", model_type.startswith("gemma"))
        settings = copy.deepcopy(WRAPPERS[model_type])
        settings |= {"text_config": text, "tie_word_embeddings": is_tied, **dict(outer)}
    config = transformers.AutoConfig.for_model(model_type, **settings)
    save_with_random_weights(_auto_class(config).from_config(config, dtype=torch.float32), folder)
    if model_type in PROCESSORS:
        add_image_files(folder, model_type)
    if model_type == "qwen3_asr":
        transformers.Qwen3ASRFeatureExtractor(feature_size=21).save_pretrained(folder)
        add_media_tokens(folder, model_type)
    if model_type in (*QWEN_3_5_LINE, "qwen4_moe_text", "qwen4_exp_text") or text.get(
        "num_nextn_predict_layers"
    ):
        add_mtp_head(
            folder / "model.safetensors",
            model_type.removesuffix("_omni"),
            text["num_hidden_layers"],
        )
    return folder


def _with_published_keys(folder):
    saved = json.loads((folder / "config.json").read_text()) | {"model_type": PUBLISHED_OMNI}
    older = {"text_config": "llm_config", "image_token_id": "img_context_token_id"}
    published = {older.get(key, key): value for key, value in saved.items()}
    (folder / "config.json").write_text(json.dumps(published))
    return folder


def _auto_class(config):
    if config.model_type == "qwen3_asr":
        return transformers.AutoModelForMultimodalLM
    is_wrapper = hasattr(config, "vision_config") or config.model_type == "mistral4"
    return (
        transformers.AutoModelForImageTextToText
        if is_wrapper
        else transformers.AutoModelForCausalLM
    )


def load_oracle(folder, dtype=torch.float32):
    config = transformers.AutoConfig.from_pretrained(folder)
    options = {"dtype": dtype, "experts_implementation": "eager"}
    if config.model_type == "gemma2":  # Its usual attention leaves out the cap.
        options["attn_implementation"] = "eager"
    return _auto_class(config).from_pretrained(folder, **options)


def image_processor(family, **options):
    name, settings = PROCESSORS[family]
    return getattr(transformers, f"{name}ImageProcessorPil")(**settings | options)


def add_image_files(folder, family):
    if PROCESSORS[family][0]:
        image_processor(family).save_pretrained(folder)
    else:
        (folder / "preprocessor_config.json").write_text(json.dumps(PROCESSORS[family][1]))
    add_media_tokens(folder, family)


def add_media_tokens(folder, family):
    marker = {"gemma3": _BEFORE_IMAGE, "llama4": "<|image|>"}.get(family, "<image>")
    placeholder = "<|image_pad|>" if family == "minicpmv4_6" else "<image>"  # That is its fence.
    marker = marker.replace("<image>", placeholder)
    (folder / "chat_template.jinja").write_text(_IMAGE_TEMPLATE.replace("<image>", marker))
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    spare = [f"<spare {n}>" for n in range(IMAGE_TOKEN - 4 - tokenizer.get_vocab_size())]
    if family == "mistral3":
        spare[:2] = "[IMG_BREAK]", "[IMG_END]"
    video = "<|video|>" if family.startswith("gemma") else "<|video_pad|>"
    tokenizer.add_special_tokens(
        [*spare, "<audio>", video, _BEFORE_IMAGE, _AFTER_IMAGE, placeholder]
    )
    tokenizer.save(str(folder / "tokenizer.json"))


def save_with_random_weights(model, folder):
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if "norm" in name or "ln_q" in name:
                is_zero_centered = name.endswith("weight") and not weight.any()
                weight.uniform_(0.5, 1.5).sub_(int(is_zero_centered))
            elif name.endswith(
                (
                    "router.scale",
                    "per_expert_scale",
                    "patch_ln1.weight",
                    "lambda_1",
                    "lambda_2",
                    "lambda1",
                )
            ):
                weight.uniform_(0.5, 1.5)
            elif name.endswith("sinks"):
                weight.normal_(2, 1)
            elif name.endswith("A_log"):
                weight.uniform_(-5, 1)  # Some heads forget at once, and some remember for long.
            elif name.endswith(("dt_bias", ".D", "conv1d.weight")):
                weight.normal_(0, 0.7)
            elif "shared_transformer" in name or "vis" in name:
                # Their inputs are wide. Any sharper, and transformers is 1e-3 from itself.
                weight.normal_(0, 0.08)
            else:
                weight.normal_(0, 0.15)
        for name, buffer in model.named_buffers():
            if name.endswith(("layer_scalar", "std_scale")):
                buffer.uniform_(0.7, 1.2)
            elif name.endswith("_bias"):
                buffer.normal_(0, 0.2)
            elif name.endswith("tid2eid"):
                buffer.copy_(torch.rand(len(buffer), 11).argsort()[:, : buffer.shape[1]])
            elif name.endswith(("put_min", "put_max")):
                buffer.uniform_(1, 2).mul_(1 if name.endswith("max") else -1)
    model.save_pretrained(folder)
    _save_tokenizer(folder)
    return folder


def _save_tokenizer(folder):
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = byte_level(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE - 11,  # As in real checkpoints, some ids have no token.
        special_tokens=["<pad>", "<s>", "</s>"],
        initial_alphabet=byte_level.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([_CORPUS], trainer)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"eos_token": "</s>", "chat_template": CHAT_TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def edited_copy(source, folder, drop=(), **changes):
    """A copy of a checkpoint with some keys of its config.json dropped or changed."""
    shutil.copytree(source, folder, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    kept = {key: value for key, value in config.items() if key not in drop}
    (folder / "config.json").write_text(json.dumps(kept | changes))
    return folder


def hub_listing(folder):
    """What the hub's `model_info` says of a repository with a folder's files."""
    files = (str(one.relative_to(folder)) for one in folder.rglob("*") if one.is_file())
    return SimpleNamespace(siblings=[SimpleNamespace(rfilename=name) for name in files])


def hub_headers(folder):
    """A stand-in for the hub's `parse_safetensors_file_metadata`."""

    def parse(repository, name, revision, token):
        data = (folder / name).read_bytes()
        header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
        header.pop("__metadata__", None)
        return SimpleNamespace(tensors={key: SimpleNamespace(**own) for key, own in header.items()})

    return parse


def with_tensor_value(source, folder, name, row, value):
    """A copy of a checkpoint in which the first value of one row of a tensor is changed."""
    file = edited_copy(source, folder) / "model.safetensors"
    tensors = safetensors.torch.load_file(file)
    tensors[name][row : row + 1].view(-1)[0] = value
    safetensors.torch.save_file(tensors, file, {"format": "pt"})
    return folder


def oracle_logprobs(model, sequences, dtype=torch.float32, groups_mamba_norms=False):
    """For each sequence, transformers' log probabilities of what follows each position. Its older
    releases take Mamba's gated norm over all the groups at once, so ours can stand in for it."""
    oracle = load_oracle(model, dtype)
    # With no image, these are tokens like any other.
    oracle.config.image_token_id = oracle.config.video_token_id = -1
    for layer in oracle.modules() if groups_mamba_norms else ():
        if hasattr(layer, "n_groups") and hasattr(layer, "norm"):
            layer.norm.forward = functools.partial(_gated_norm, layer.norm, layer.n_groups)
    with torch.no_grad():
        return [
            oracle(torch.tensor([tokens])).logits[0].float().log_softmax(-1).numpy()
            for tokens in sequences
        ]


def _gated_norm(norm, groups, rows, gate):
    gated = (rows.float() * torch.nn.functional.silu(gate.float())).unflatten(-1, (groups, -1))
    normed = torch.from_numpy(reference.rms_norm(gated.numpy(), 1, norm.variance_epsilon))
    return norm.weight * normed.flatten(-2).to(norm.weight.dtype)


def random_prompt(length, seed=0):
    return random.Random(seed * 10_000 + length).choices(range(3, VOCAB_SIZE), k=length)
