"""Declares the target and its drafter, and checks them, before any weight is read."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ritorno.checkpoint.account import check_overrides, check_settings, check_tensors
from ritorno.checkpoint.checkpoint import Checkpoint
from ritorno.checkpoint.draft_weights import DraftWeights
from ritorno.checkpoint.identity import ModelIdentity
from ritorno.checkpoint.locate import Hub, locate
from ritorno.checkpoint.lora import ADAPTER_CONFIG
from ritorno.checkpoint.model_config import recording_reads
from ritorno.checkpoint.random_source import RandomSource
from ritorno.checkpoint.tensors import TensorSource
from ritorno.checkpoint.weight_cache import DEFAULT_LIMIT_BYTES, HostMatrices
from ritorno.checkpoint.weights import DeviceWeights, Weights
from ritorno.core.config import EngineConfig
from ritorno.core.errors import CheckpointError, ConfigError
from ritorno.core.speculation import Method, Speculation
from ritorno.devices.base.interface import Backend
from ritorno.ir.buffers import DType, WeightFormat
from ritorno.layers.blueprint import Blueprint
from ritorno.layers.pooler import Pooler
from ritorno.models.registry import dtype_of, family_of, pooling_of
from ritorno.runner.components.component import BuiltModel, Role

logger = logging.getLogger(__name__)


def locate_checkpoint(config: EngineConfig) -> Checkpoint:
    """What the settings alone show to be wrong is refused before any weights are downloaded."""
    speculation = config.speculation

    def check(checkpoint: Checkpoint) -> None:
        _require_supported(config, checkpoint, Role.TARGET)
        _require_named_adapter(config, checkpoint)
        if config.stated_scheme and not checkpoint.quantization:
            raise ConfigError(
                f"--quantization {config.stated_scheme} names a checkpoint's own scheme, and this "
                "one has none; to round its weights as they load, use fp8, int8 or q4_mix"
            )
        if speculation and speculation.method is Method.MTP:
            _require_supported(config, checkpoint, Role.MTP_HEAD)
        elif speculation and speculation.model:
            with _naming_the_drafter(speculation):
                _locate_drafter(config, speculation, need_weights=False)

    need_weights = config.load_format != "dummy"
    hub = Hub.of(config, config.revision)
    return locate(config.model, hub, need_weights, config.hf_overrides, check)


def build_models(
    backend: Backend, config: EngineConfig, checkpoint: Checkpoint
) -> tuple[BuiltModel, BuiltModel | None, list[DeviceWeights]]:
    """Return the target, its drafter if any, and their weights, which are yet to be loaded."""
    weights, speculation = _device_weights(backend, config, checkpoint), config.speculation
    if config.enable_lora:
        weights.make_room_for_adapters(config.max_loras, config.max_lora_rank)
    target = build_model(config, checkpoint, weights, Role.TARGET)
    _require_place_for_tensors(checkpoint, weights, target)
    if speculation and speculation.method is Method.MTP:
        return target, build_model(config, checkpoint, weights, Role.MTP_HEAD), [weights]
    if speculation and speculation.method is Method.SELF:
        draft_weights = DraftWeights(weights, _draft_format(backend))
        drafter = build_model(config, checkpoint, draft_weights, Role.SELF_DRAFTER)
        if not draft_weights.is_worth_running:
            raise ConfigError(
                "the method self drafts with a smaller copy of the weights, and these are about as "
                "small already; use the method suffix"
            )
        return target, drafter, [weights, draft_weights]
    if not speculation or speculation.model is None:
        return target, None, [weights]
    with _naming_the_drafter(speculation):
        own = _locate_drafter(config, speculation, need_weights=config.load_format != "dummy")
        own_weights = _device_weights(backend, config, own)
        drafter = build_model(config, own, own_weights, Role.DRAFT_MODEL, target.model.vocab_size)
        _require_place_for_tensors(own, own_weights, drafter)
        _require_same_tokens(drafter, own, target, checkpoint)
    return target, drafter, [weights, own_weights]


def build_model(
    config: EngineConfig,
    checkpoint: Checkpoint,
    weights: Weights,
    role: Role,
    vocab_size: int | None = None,
) -> BuiltModel:
    family = family_of(checkpoint.config)
    build = family.mtp_head if role is Role.MTP_HEAD else family.model
    if not build:
        model_type = checkpoint.config.get("model_type", str)
        raise CheckpointError(
            f"the method mtp needs an MTP head, and {model_type} checkpoints have none"
        )
    blueprint = Blueprint(weights, max_model_len=config.max_model_len, vocab_size=vocab_size)
    pooling = pooling_of(config, checkpoint) if role is Role.TARGET else None
    if pooling and config.speculation:
        raise ConfigError("--speculative-config is for a model that generates, and this one pools")
    blueprint.needs_logits = not pooling
    if role is not Role.DRAFT_MODEL and family.images and config.max_images and not pooling:
        blueprint.image_settings = checkpoint.image_settings
    if role in (Role.TARGET, Role.SELF_DRAFTER) and config.speculation:
        blueprint.draft_tokens = config.speculation.tokens
    model = build(family.config.parse(checkpoint.config), blueprint)
    dtype = dtype_of(checkpoint.config, config.dtype)
    if model.is_bidirectional and not pooling:
        raise CheckpointError("an encoder cannot draft")
    cache_dtype = {"auto": dtype, "int8": DType.INT8, "fp8": DType.FLOAT8}[config.kv_cache_dtype]
    pooler = Pooler(pooling, model, weights) if pooling else None
    return BuiltModel(model, blueprint, cache_dtype, role, pooler)


def _require_supported(config: EngineConfig, checkpoint: Checkpoint, role: Role) -> None:
    with recording_reads() as read:
        model = build_model(config, checkpoint, Weights(), role).model
        _ = checkpoint.quantization  # Reading it refuses a scheme that cannot run.
    if role is not Role.MTP_HEAD:
        check_overrides(checkpoint.overrides, checkpoint.saved_config.values, read)
        check_settings(checkpoint.config, read, is_causal=not model.is_bidirectional)


def _require_place_for_tensors(
    checkpoint: Checkpoint, weights: DeviceWeights, built: BuiltModel
) -> None:
    configs = checkpoint.config.text(), checkpoint.saved_config.text()
    keys = "num_hidden_layers", "n_layer"
    drops_layers = any(configs[0].unchecked(key) != configs[1].unchecked(key) for key in keys)
    has_encoder, pools = bool(built.model.encoder), bool(built.pooler)
    check_tensors(weights.source, checkpoint.config, has_encoder, pools, drops_layers)


def _require_named_adapter(config: EngineConfig, checkpoint: Checkpoint) -> None:
    """Such a folder's weights may be the base, or may have the adapter merged in already."""
    if not checkpoint.settings_in(ADAPTER_CONFIG).values:
        return
    folder = Path(checkpoint.name).resolve()
    paths = config.adapters.values()
    if not any(
        path == config.model or Path(path).expanduser().resolve() == folder for path in paths
    ):
        raise CheckpointError(
            f"{config.model} holds both a model and an adapter, so it is not clear which is meant; "
            f"--enable-lora --lora-modules NAME={config.model} serves each under its own name, or "
            f"move {ADAPTER_CONFIG} away to serve the model alone"
        )


def _locate_drafter(
    config: EngineConfig, speculation: Speculation, need_weights: bool
) -> Checkpoint:
    assert speculation.model is not None
    return locate(
        speculation.model,
        Hub.of(config, speculation.revision),
        need_weights,
        check=lambda checkpoint: _require_supported(config, checkpoint, Role.DRAFT_MODEL),
    )


@contextmanager
def _naming_the_drafter(speculation: Speculation) -> Iterator[None]:
    try:
        yield
    except CheckpointError as problem:
        raise CheckpointError(f"the drafter {speculation.model}: {problem}") from None


def _device_weights(
    backend: Backend, config: EngineConfig, checkpoint: Checkpoint
) -> DeviceWeights:
    dtype, is_dummy = dtype_of(checkpoint.config, config.dtype), config.load_format == "dummy"
    quantization: str | None = config.quantization
    if quantization and quantization not in backend.quantizations:
        known = ", ".join(backend.quantizations) or "left out"
        raise ConfigError(f"on {backend.description}, --quantization can only be {known}")
    source: TensorSource = RandomSource() if is_dummy else checkpoint.open_tensors()
    if is_dummy and (own := checkpoint.quantization):
        if own.usual_coding.format.is_coded:
            source = RandomSource(own.usual_coding, own.usual_names)
        else:
            quantization = quantization or own.usual_coding.format.label
    can_pack = backend.format_for(WeightFormat.PACKED, False) is WeightFormat.PACKED
    if config.pack_weights and (quantization or dtype is not DType.BFLOAT16 or not can_pack):
        logger.warning("--pack-weights has no effect: it is for bfloat16 weights on a CPU")
    packs = backend.packs_by_default if config.pack_weights is None else config.pack_weights
    renames = family_of(checkpoint.config).renames
    if pooling_of(config, checkpoint):  # With no head, a model is saved without its prefix.
        renames = [*renames, ("model.", "")]
    keeps_dtypes = config.dtype == "auto" and backend.activation_dtype is DType.FLOAT32
    weights = DeviceWeights(backend, source, dtype, quantization, packs, renames, keeps_dtypes)
    weights.allows_fp8_inputs = config.quantization == "fp8" or bool(
        checkpoint.quantization and checkpoint.quantization.has_fp8_inputs
    )
    if (limit := config.weight_cache_bytes) and not isinstance(backend, HostMatrices):
        logger.warning("--weight-cache-bytes has no effect on %s", backend.description)
    if not is_dummy:
        limit = DEFAULT_LIMIT_BYTES if limit is None else limit
        weights.cache_on_disk(ModelIdentity(config, checkpoint), limit)
    return weights


def _draft_format(backend: Backend) -> WeightFormat:
    """Q4_K's drafts were accepted no more often than int4's, and took longer. A GPU can round
    weights to nothing smaller than FP8."""
    return WeightFormat.INT4 if "int4" in backend.quantizations else WeightFormat.FP8


def _require_same_tokens(
    drafter: BuiltModel, own: Checkpoint, target: BuiltModel, checkpoint: Checkpoint
) -> None:
    """Special tokens are not compared, since the models of one family often add their own."""
    own_names, names = own.read_token_names(), checkpoint.read_token_names()
    ours, theirs = drafter.model.saved_vocab_size, target.model.vocab_size
    # The sizes may differ in rows of padding, which are no tokens.
    if ours != theirs and not (names and own_names.keys() == names.keys() and max(names) < ours):
        raise CheckpointError(f"its vocabulary has {ours:,} tokens, and the model's {theirs:,}")
    for token in sorted(own_names.keys() & names.keys()):
        if own_names[token] != names[token]:
            raise CheckpointError(
                f"its vocabulary differs: the token {token} is {own_names[token]!r}, and in the "
                f"model's {names[token]!r}"
            )
