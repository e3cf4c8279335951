"""Reads the values of the flags that load a model, in each spelling that vLLM has for them."""

import contextlib
import logging
import os
import re
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import msgspec.inspect

from ritorno.core.errors import ConfigError
from ritorno.core.fields import convert, flag_name, json_object, json_value

logger = logging.getLogger(__name__)


class Alias(NamedTuple):
    """A flag that stands for another, or for one key of another's JSON."""

    kind: Any
    flag: str
    key: str | None = None


ALIASES = {
    "cudagraph_capture_sizes": Alias(list[int], "compilation_config", "cudagraph_capture_sizes"),
    "device_memory_utilization": Alias(float, "gpu_memory_utilization"),
    "language_model_only": Alias(bool, "limit_mm_per_prompt", "image"),
    "max_cudagraph_capture_size": Alias(int, "compilation_config", "max_cudagraph_capture_size"),
    "optimization_level": Alias(int, "compilation_config", "cudagraph_mode"),
    "spec_method": Alias(str, "speculative_config", "method"),
    "spec_model": Alias(str, "speculative_config", "model"),
    "spec_tokens": Alias(int, "speculative_config", "num_speculative_tokens"),
}
LIST_FLAGS = ("allowed_media_domains", "cudagraph_capture_sizes", "lora_modules")
CHECKPOINT_SCHEMES = (
    *("awq", "awq_marlin", "compressed-tensors", "gptq", "gptq_marlin", "moe_wna16"),
    *("modelopt", "modelopt_fp4", "mxfp4"),
)

_LEVEL_MODES = {0: "NONE", 1: "PIECEWISE"}  # Higher levels take the default, which is the highest.
_DTYPES = {"half": "float16", "float": "float32"}
_FP8_CACHES = "fp8", "fp8_e4m3", "fp8_e5m2"
_FP8_WEIGHTS = "fp8_per_block", "fp8_per_channel", "fp8_per_tensor"
_OTHER_READERS = "fastsafetensors", "gguf", "hf", "instanttensor", "mistral", "runai_streamer"


def is_set(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() in ("1", "true")


def fold_aliases(given: Mapping[str, Any]) -> dict[str, Any]:
    flags = {name: value for name, value in given.items() if name not in ALIASES}
    for name in (name for name in ALIASES if name in given):
        (kind, flag, key), value, label = ALIASES[name], given[name], flag_name(name)
        if kind == list[int] and isinstance(value, list):
            value = [parse_text(one, int, label) if isinstance(one, str) else one for one in value]
        elif isinstance(value, str):
            value = parse_text(value, kind, label)
        value = convert(value, kind, label)
        holder = dict(json_object(flags.get(flag, {}), flag_name(flag))) if key else flags
        if name == "language_model_only":
            value = 0 if value else None
        elif name == "optimization_level":
            level = convert(value, Literal[0, 1, 2, 3], label)
            is_chosen = key in holder or given.get("enforce_eager")
            value = None if is_chosen else _LEVEL_MODES.get(level)
        if value is not None:
            if holder.setdefault(key or flag, value) != value:
                raise ConfigError(f"{label} contradicts {flag_name(flag)}")
            flags |= {flag: holder} if key else {}
    return flags


def with_attention_backend(given: Mapping[str, Any]) -> dict[str, Any]:
    """Take the back end from `--attention-config` or vLLM's variable, if its own flag is absent."""
    flags, named = dict(given), os.environ.get("VLLM_ATTENTION_BACKEND")
    if "attention_config" in flags:
        others = dict(json_object(flags.pop("attention_config"), "--attention-config"))
        if backend := others.pop("backend", None):
            named = flags.get("attention_backend", backend)
            if str(named).upper() != str(backend).upper():
                raise ConfigError("--attention-backend contradicts --attention-config")
        flags |= {"attention_config": others} if others else {}
    if named:
        flags.setdefault("attention_backend", named)
    wants_flashinfer = str(flags.get("attention_backend")).upper() == "FLASHINFER"
    if (variable := "VLLM_USE_TRTLLM_ATTENTION") in os.environ:
        if wants_flashinfer and not is_set(variable):
            raise ConfigError(
                f"{variable} is off, and only TRT-LLM's kernels of FlashInfer are used"
            )
        if is_set(variable):
            flags.setdefault("attention_backend", "FLASHINFER")
    return flags


def respelled(name: str, value: Any) -> Any:
    """None stands for the flag's default."""
    if name == "dtype":
        return _DTYPES.get(str(value), str(value).removeprefix("torch."))
    if name == "max_model_len" and str(value) in ("auto", "-1", "0"):  # The last is llama.cpp's.
        return None
    if name == "allowed_media_domains" and isinstance(value, list):
        return ",".join(map(str, value))
    if name == "hf_token" and str(value) == "True":  # The token that is saved on this machine.
        return None
    if name == "kv_cache_dtype" and value in _FP8_CACHES:
        return "fp8"
    if name in ("attention_backend", "mm_encoder_attn_backend"):
        if str(value).upper() == "FLASHINFER":
            return "FLASHINFER"
        logger.warning(
            "%s has no effect: only FLASHINFER replaces Ritorno's kernels", flag_name(name)
        )
        return None
    if name == "quantization" and value in _FP8_WEIGHTS:
        logger.info("--quantization %s gives fp8, which has one way to scale", value)
        return "fp8"
    if name == "load_format" and value in _OTHER_READERS:
        logger.warning("--load-format %s has no effect: the files show their format", value)
        return None
    return value


def parse_text(text: str, kind: Any, name: str) -> object:
    """Read a value from the command line as its flag's type asks."""
    info = msgspec.inspect.type_info(kind)
    match info.types[0] if isinstance(info, msgspec.inspect.UnionType) else info:
        case msgspec.inspect.DictType():
            return json_object(text, name)
        case msgspec.inspect.ListType():
            return json_value(text, name) if text.startswith("[") else [text]
        case msgspec.inspect.IntType():
            return _parse_count(text, name)
        case msgspec.inspect.FloatType():
            with contextlib.suppress(ValueError):
                return float(text)
    return text


def _parse_count(text: str, name: str) -> int:
    """A whole number. As in vLLM, k, m and g are powers of 1,000, and K, M and G of 1,024."""
    if re.fullmatch(r"-?[0-9]{1,30}", text):
        return int(text)
    match = re.fullmatch(r"([0-9]{1,30}(?:\.[0-9]+)?)([kmgKMG])", text)
    if not match:
        raise ConfigError(f"{name} must be a whole number, such as 4096 or 4K, not {text[:100]!r}")
    number, unit = match.groups()
    return int(
        float(number) * (1024 if unit.isupper() else 1000) ** ("kmg".index(unit.lower()) + 1)
    )
