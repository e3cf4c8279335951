"""Refuses a checkpoint with a setting or a tensor that would change the maths, and is not read.

transformers ignores a key that a family's config class does not have, so such a key is harmless,
unless it is one of the few below. A test shows that each key of those classes is read or harmless.
"""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from ritorno.checkpoint.model_config import ModelConfig
from ritorno.checkpoint.tensors import TensorSource
from ritorno.core.errors import CheckpointError
from ritorno.core.fields import refuse_unknown

# Keys that transformers, vLLM or checkpoints' own code honour in many families, each with the value
# at which it does nothing. Null and empty values do nothing either.
_NEUTRAL: Mapping[str, object] = {
    "add_cross_attention": False,
    "alibi": False,
    "attention_chunk_size": None,
    "attn_logit_softcapping": None,
    "clip_qkv": None,
    "final_logit_softcapping": None,
    "is_encoder_decoder": False,
    "per_layer_config": None,
    "pruned_heads": None,
    "use_bidirectional_attention": False,
}
_NEUTRAL_IN_ROPE: Mapping[str, object] = dict.fromkeys(
    ("alpha", "attn_factor", "extrapolation_factor", "long_mscale", "short_mscale"), 1
)
_ROPE_SECTIONS = ("rope_parameters", "rope_scaling")
# These are read outside the building of a model, or only under some flags.
_READ_ELSEWHERE = (
    *("id2label", "num_labels", "problem_type"),
    *("classifier_from_token", "dtype", "eos_token_id", "is_causal", "is_matryoshka"),
    *("is_original_qwen3_reranker", "matryoshka_dimensions", "quantization_config", "torch_dtype"),
)

_HARMLESS_TENSORS = re.compile(
    "|".join(
        (
            # Buffers that follow from the config.
            r"inv_freq$|(cos|sin)_cached$|(position|token_type)_ids$|\.attn\.(masked_)?bias$",
            r"\.ngram_heads_(offsets|vocab_sizes)$",
            r"^rope_(freqs|factors_\w+)\.weight$",
            # Scales for activations and caches, which are rounded here by their own, or not at all.
            r"[._](input|output|[kvq]|kv|prob|activation)_(global_)?(scale|zero_point)(_ub)?$",
            # A quantized matrix's shape, and its order of inputs where all are of one group.
            r"\.weight_shape$|[._]g_idx$",
            # Heads for other tasks, and for drafting.
            r"(^|\.)(mtp\w*|nextn|medusa_head|pooler|v_head|value_head)\.|^(cls|score)\.",
            # What an image encoder has for pooling, masked training, packing and video, and its
            # copy of the processor's scaling.
            r"vision_model\.head\.|\.(summary_idxs|mask_token)$|\.packing_position_embedding\.",
            r"^v\.(patch_embd\.weight\.1|token_embd\.img_break)$|^a\.position_embd\.",
            r"\.(video_embedder|video_patch_projection|input_conditioner)\.",
            # What a drafter is trained with, or judges its own drafts by.
            r"^t2d$|^verifier_|^confidence_head\.",
        )
    )
)
_VISION = re.compile(r"vis(ion|ual)|multi_?modal|connector|projector|patch_merge|image_|^(v|mm)\.")
_PROJECTORS = re.compile(r"^(mlp1|mlp_AR|model\.merger)\.")
_AUDIO = re.compile(r"audio|^sound_|^a\.|^mm\.a\.")
_HEADS = re.compile(r"^(lm_head|output|(pre_)?classifier|decoder|head|vocab_\w+)\.")
_SHARED_KV = re.compile(r"\.(self_attn\.[kv]_(proj|norm)|attn_[kv](_norm)?)\.")
_HEAD_NORMS = re.compile(r"\.attn_[qk]_norm\.")  # Constants that a converter makes from the config.
_LAYER = re.compile(r"^(.*?\b(?:layers?|h|blk)\.(\d+)\.)")


def check_settings(config: ModelConfig, read: Collection[str], is_causal: bool) -> None:
    """`read` has the keys that building the model asked for."""
    for level in (config, config.text()):
        for key, value in _changing(level.values, _NEUTRAL, read):
            raise _refusal(level, key, value)
        if level.values.get("is_causal") is (not is_causal):
            raise _refusal(level, "is_causal", not is_causal)
        for rope in (level.values.get(key) for key in _ROPE_SECTIONS):
            for key, value in _changing(rope, _NEUTRAL_IN_ROPE, read):
                raise _refusal(level, f"the rope setting {key}", value)


def check_overrides(
    overrides: Mapping[str, Any], saved: Mapping[str, Any], read: Collection[str]
) -> None:
    """A key that neither the checkpoint has nor the model reads is a mistake."""
    known = {*read, *_READ_ELSEWHERE, *_keys(saved)}
    refuse_unknown(_keys(overrides), known, "key of --hf-overrides")


def check_tensors(
    source: TensorSource,
    config: ModelConfig,
    has_encoder: bool,
    has_audio_encoder: bool,
    pools: bool,
    drops_layers: bool,
) -> None:
    """For a source from which every model has been declared. `drops_layers` says that the user
    chose the number of layers."""
    text, names = config.text(), source.unread()
    drafting = {_layer_of(name) for name in names if "eh_proj" in name}
    layers = text.get("num_hidden_layers", int, 0) or text.get("n_layer", int, 0)
    for name in names:
        layer = _layer_of(name)
        if (
            _HARMLESS_TENSORS.search(name)
            or ((_VISION.search(name) or _PROJECTORS.match(name)) and not has_encoder)
            or (_AUDIO.search(name) and not has_audio_encoder)
            or (_HEADS.match(name) and pools)
            or (_SHARED_KV.search(name) and text.get("num_kv_shared_layers", int, 0))
            or (_HEAD_NORMS.search(name) and config.unchecked("model_type") == "muse_glimmer")
            or (layer and (layer in drafting or (drops_layers and layer[1] >= layers)))
            or (name.endswith((".bias", "_zero_point")) and source.is_zero(name))
        ):
            continue
        raise CheckpointError(
            f"the checkpoint has the tensor {name}, for which the model that {config.file_name} "
            "describes has no place"
        )


def _layer_of(name: str) -> tuple[str, int] | None:
    match = _LAYER.match(name)
    return (match[1], int(match[2])) if match else None


def _changing(
    values: object, neutral: Mapping[str, object], read: Collection[str]
) -> Iterator[tuple[str, object]]:
    for key, value in values.items() if isinstance(values, dict) else ():
        if key in neutral and key not in read and value and value != neutral[key]:
            yield key, value


def _refusal(config: ModelConfig, key: str, value: object) -> CheckpointError:
    return CheckpointError(
        f"{key} is {value!r:.100} in {config.file_name}, which is not supported for this family"
    )


def _keys(values: Mapping[str, Any]) -> Iterator[str]:
    for key, value in values.items():
        yield key
        if isinstance(value, dict) and key in ("text_config", "vision_config", *_ROPE_SECTIONS):
            yield from _keys(value)
