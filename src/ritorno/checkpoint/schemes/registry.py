"""Reads a checkpoint's `quantization_config`, and refuses what no scheme can read."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from ritorno.checkpoint.model_config import ModelConfig
from ritorno.checkpoint.schemes import float4, integers
from ritorno.checkpoint.schemes.float8 import Block, Float8
from ritorno.checkpoint.schemes.scheme import Scheme
from ritorno.checkpoint.tensors import Coding
from ritorno.core.errors import CheckpointError
from ritorno.ir.buffers import Groups, WeightFormat

_FP8 = Coding(WeightFormat.FP8)
_MXFP4, _NVFP4 = Coding.of(WeightFormat.MXFP4), Coding.of(WeightFormat.NVFP4)
_USUAL_GROUP = 128
_MX_BLOCK = 1, 32


@dataclass(frozen=True)
class Quantization:
    schemes: Sequence[Scheme]
    usual_coding: Coding
    """With `usual_names`, it stands for the tensors when there are none to look at."""
    usual_names: str = r"layers\.\d+\..*(proj|w\d)"
    has_fp8_inputs: bool = False
    """Whether the checkpoint was made to have the inputs of its FP8 matrices in FP8 too."""


def _integer_coding(settings: ModelConfig, bits: int) -> Coding:
    size = settings.get("group_size", int, _USUAL_GROUP)
    return Coding(
        integers.FORMATS[bits], Groups(size if size > 0 and size % 32 == 0 else _USUAL_GROUP)
    )


def _awq(settings: ModelConfig) -> Quantization:
    settings.get("version", Literal["gemm", "GEMM"], "gemm")
    settings.get("format", Literal["gemm"], "gemm")
    return Quantization(
        [integers.Awq()], _integer_coding(settings, settings.get("bits", Literal[4], 4))
    )


def _gptq(settings: ModelConfig) -> Quantization:
    formats = Literal["gptq", "gptq_v2"]
    format = settings.get("checkpoint_format", formats, settings.get("format", formats, "gptq"))
    coding = _integer_coding(settings, settings.get("bits", Literal[4, 8]))
    return Quantization([integers.Gptq(saves_zeros_less_one=format == "gptq")], coding)


def _fp8(settings: ModelConfig) -> Quantization:
    block = settings.get("weight_block_size", Block, (_USUAL_GROUP, _USUAL_GROUP))
    # DeepSeek-V4's experts are in 4 bits under this name too.
    schemes = [Float8([block]), float4.DEEPSEEK, float4.MODELOPT]
    return Quantization(schemes, _FP8, has_fp8_inputs=True)


def _mxfp8(settings: ModelConfig) -> Quantization:
    return Quantization([Float8([_MX_BLOCK])], Coding(WeightFormat.PLAIN))


def _compressed_tensors(settings: ModelConfig) -> Quantization:
    def refuse(what: str) -> CheckpointError:
        return CheckpointError(
            f"the checkpoint is quantized with compressed-tensors {what}; only int4, int8, FP8, "
            "NVFP4 and MXFP4 can be read"
        )

    if settings.values.get("transform_config"):
        raise refuse("and transforms")
    if (
        sparsity := settings.section("sparsity_config", True).get("format", str, "dense")
    ) != "dense":
        raise refuse(f"and stored as {sparsity}")
    blocks, codings, fp8_inputs = [], [], []
    groups = ModelConfig(settings.get("config_groups", dict[str, Any], {}))
    for name in groups.values:
        weights = groups.section(name).section("weights")
        kind, bits = weights.get("type", str), weights.size("num_bits")
        if bits not in (4, 8) or not (kind == "int" or weights.flag("symmetric", True)):
            raise refuse(f"in {kind}{bits}")
        group = weights.get("group_size", int, _USUAL_GROUP)
        blocks.append(weights.get("block_structure", Block, (1, group)))
        is_mx = group == float4.BLOCK_WEIGHTS[WeightFormat.MXFP4]
        floats = _FP8 if bits == 8 else _MXFP4 if is_mx else _NVFP4
        codings.append(_integer_coding(weights, bits) if kind == "int" else floats)
        if codings[-1] is _FP8:
            inputs = groups.section(name).section("input_activations", True)
            fp8_inputs.append(inputs.get("type", str, "") == "float")
    schemes = [Float8(blocks), integers.Compressed(), *float4.COMPRESSED]
    has_fp8_inputs = bool(fp8_inputs) and all(fp8_inputs)
    return Quantization(schemes, next(iter(codings), _FP8), has_fp8_inputs=has_fp8_inputs)


def _modelopt(settings: ModelConfig) -> Quantization:
    if settings.has("quantization"):
        settings = settings.section("quantization")
    if settings.unchecked("quant_algo") == "MXFP8":
        return _mxfp8(settings)
    known = Literal["FP8", "FP8_PER_CHANNEL_PER_TOKEN", "NVFP4", "W4A16_NVFP4", "MIXED_PRECISION"]
    is_fp8 = settings.get("quant_algo", known).startswith("FP8")
    schemes = [Float8([_MX_BLOCK]), float4.MODELOPT]
    return Quantization(schemes, _FP8 if is_fp8 else _NVFP4, has_fp8_inputs=is_fp8)


def _mxfp4(settings: ModelConfig) -> Quantization:
    return Quantization([float4.GPT_OSS], _MXFP4, r"experts\.\w+_proj$")


_METHODS: Mapping[str, Callable[[ModelConfig], Quantization]] = {
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "fbgemm_fp8": _fp8,
    "fp8": _fp8,
    "gptq": _gptq,
    "modelopt": _modelopt,
    "mxfp4": _mxfp4,
    "mxfp8": _mxfp8,
}


def quantization_of(config: ModelConfig, modelopt_settings: ModelConfig) -> Quantization | None:
    """Return None if the checkpoint is not quantized. ModelOpt may have a file of its own."""
    holder = config if config.has("quantization_config") else config.text()
    if not holder.has("quantization_config"):
        return _modelopt(modelopt_settings) if modelopt_settings.values else None
    settings = holder.section("quantization_config")
    unnamed = "modelopt" if settings.has("quant_algo") else "an unnamed method"
    method = settings.get("quant_method", str, unnamed)
    if method not in _METHODS:
        raise CheckpointError(
            f"the checkpoint is quantized with {method}; "
            f"quant_method must be one of {', '.join(_METHODS)}"
        )
    quantization = _METHODS[method](settings)
    if holder.unchecked("expert_dtype") == "fp4":
        return replace(quantization, usual_coding=_MXFP4, usual_names=r"\.experts\.")
    return quantization
