"""Builds a model from its checkpoint, and checks it, before any weight is read."""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ritorno.checkpoint.account import check_overrides, check_settings, check_tensors
from ritorno.checkpoint.checkpoint import Checkpoint
from ritorno.checkpoint.identity import ModelIdentity
from ritorno.checkpoint.model_config import recording_reads
from ritorno.checkpoint.random_source import RandomSource
from ritorno.checkpoint.tensors import TensorSource
from ritorno.checkpoint.weight_cache import DEFAULT_LIMIT_BYTES, HostMatrices
from ritorno.checkpoint.weights import DeviceWeights, Renames, Weights
from ritorno.core.config import EngineConfig
from ritorno.core.errors import ConfigError
from ritorno.devices.base.interface import Backend
from ritorno.ir.buffers import DType, WeightFormat
from ritorno.ir.splits import Place
from ritorno.layers.blueprint import Blueprint
from ritorno.layers.language_model import Model
from ritorno.layers.pooler import Pooler
from ritorno.models.registry import dtype_of, family_of, pooling_of
from ritorno.runner.components.component import BuiltModel

logger = logging.getLogger(__name__)


def blueprint_for(config: EngineConfig, checkpoint: Checkpoint, weights: Weights) -> Blueprint:
    """Return the blueprint of a model that takes the requests' media, and verifies no drafts."""
    blueprint = Blueprint(weights, max_model_len=config.max_model_len)
    blueprint.needs_logits = not pooling_of(config, checkpoint)
    family = family_of(checkpoint.config)
    if family.images and config.loads_vision_encoder and blueprint.needs_logits:
        blueprint.image_settings = checkpoint.image_settings
    if family.audio and config.max_media["audio"] and blueprint.needs_logits:
        blueprint.audio_settings = checkpoint.audio_settings
        blueprint.generation_settings = checkpoint.generation_defaults
    return blueprint


def build_model(
    config: EngineConfig,
    checkpoint: Checkpoint,
    blueprint: Blueprint,
    build: Callable[[Any, Blueprint], Model] | None = None,
) -> BuiltModel:
    """`build` stands in for the family's own model."""
    family = family_of(checkpoint.config)
    model = (build or family.model)(family.config.parse(checkpoint.config), blueprint)
    dtype = dtype_of(checkpoint.config, config.dtype)
    cache_dtype = {"auto": dtype, "int8": DType.INT8, "fp8": DType.FLOAT8}[config.kv_cache_dtype]
    return BuiltModel(model, blueprint, cache_dtype)


def build_target(config: EngineConfig, checkpoint: Checkpoint, weights: Weights) -> BuiltModel:
    pooling = pooling_of(config, checkpoint)
    if pooling and config.speculation:
        raise ConfigError("--speculative-config is for a model that generates, and this one pools")
    blueprint = blueprint_for(config, checkpoint, weights)
    blueprint.draft_tokens = config.speculation.tokens if config.speculation else 0
    built = build_model(config, checkpoint, blueprint)
    if 0 < (heads := blueprint.most_heads) < config.tensor_parallel_size:
        raise ConfigError(
            f"--tensor-parallel-size is {config.tensor_parallel_size}, and for this model it can "
            f"be 1 to {heads}, since a layer has {heads} heads"
        )
    return replace(built, pooler=Pooler(pooling, built.model, weights)) if pooling else built


def require_supported(checkpoint: Checkpoint, build: Callable[[Weights], BuiltModel]) -> None:
    """Build a model with no weights, and account for every setting of its checkpoint."""
    with recording_reads() as read:
        model = build(Weights()).model
        _ = checkpoint.quantization  # Reading it refuses a scheme that cannot run.
    check_overrides(checkpoint.overrides, checkpoint.saved_config.values, read)
    check_settings(checkpoint.config, read, is_causal=not model.is_bidirectional)


def require_place_for_tensors(
    checkpoint: Checkpoint, weights: DeviceWeights, built: BuiltModel
) -> None:
    configs = checkpoint.config.text(), checkpoint.saved_config.text()
    keys = "num_hidden_layers", "n_layer"
    drops_layers = any(configs[0].unchecked(key) != configs[1].unchecked(key) for key in keys)
    encoders = bool(built.model.encoder), bool(built.model.audio_encoder)
    check_tensors(weights.source, checkpoint.config, *encoders, bool(built.pooler), drops_layers)


def device_weights(
    backend: Backend, config: EngineConfig, checkpoint: Checkpoint, place: Place
) -> DeviceWeights:
    renames = family_of(checkpoint.config).renames
    if pooling_of(config, checkpoint):  # With no head, a model is saved without its prefix.
        renames = [*renames, ("model.", "")]
    dtype = dtype_of(checkpoint.config, config.dtype)
    return weights_in(dtype, renames, backend, config, checkpoint, place)


def weights_in(
    dtype: DType,
    renames: Renames,
    backend: Backend,
    config: EngineConfig,
    checkpoint: Checkpoint,
    place: Place,
) -> DeviceWeights:
    is_dummy = config.load_format == "dummy"
    quantization: str | None = config.quantization
    if quantization and quantization not in backend.quantizations:
        known = ", ".join(backend.quantizations) or "left out"
        raise ConfigError(f"on {backend.description}, --quantization can only be {known}")
    source: TensorSource = RandomSource() if is_dummy else checkpoint.open_tensors()
    if is_dummy and (own := checkpoint.quantization):
        if own.usual_coding.format.is_coded:
            source = RandomSource(own.usual_coding, own.usual_names)
        elif own.usual_coding.format is WeightFormat.FP8:
            quantization = quantization or own.usual_coding.format.label
    can_pack = backend.format_for(WeightFormat.PACKED, False) is WeightFormat.PACKED
    if config.pack_weights and (quantization or dtype is not DType.BFLOAT16 or not can_pack):
        logger.warning("--pack-weights has no effect: it is for bfloat16 weights on a CPU")
    packs = backend.packs_by_default if config.pack_weights is None else config.pack_weights
    keeps_dtypes = config.dtype == "auto" and backend.activation_dtype is DType.FLOAT32
    weights = DeviceWeights(
        backend, source, dtype, quantization, packs, renames, keeps_dtypes, place
    )
    weights.allows_fp8_inputs = config.quantization == "fp8" or bool(
        checkpoint.quantization and checkpoint.quantization.has_fp8_inputs
    )
    if (limit := config.weight_cache_bytes) and not isinstance(backend, HostMatrices):
        logger.warning("--weight-cache-bytes has no effect on %s", backend.description)
    if not is_dummy:
        limit = DEFAULT_LIMIT_BYTES if limit is None else limit
        weights.cache_on_disk(ModelIdentity(config, checkpoint), limit)
    return weights
