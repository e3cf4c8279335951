"""Finds an engine's checkpoint, and declares its target and its drafter."""

from functools import partial
from pathlib import Path

from ritorno.checkpoint.checkpoint import Checkpoint
from ritorno.checkpoint.expert_file import MapsMatrices
from ritorno.checkpoint.locate import Check, Hub, locate
from ritorno.checkpoint.lora import ADAPTER_CONFIG
from ritorno.checkpoint.weights import DeviceWeights
from ritorno.core.config import EngineConfig
from ritorno.core.errors import CheckpointError, ConfigError
from ritorno.devices.base.interface import Backend
from ritorno.engine.building import (
    build_target,
    device_weights,
    require_place_for_tensors,
    require_supported,
)
from ritorno.engine.default_drafting import expects_late_drafter
from ritorno.engine.drafters import drafter_of
from ritorno.ir.splits import WHOLE, Place
from ritorno.models.registry import gguf_catalog
from ritorno.runner.components.component import BuiltModel


def locate_checkpoint(config: EngineConfig, before_weights: Check | None = None) -> Checkpoint:
    """What the settings alone show to be wrong is refused before any weights are downloaded."""

    def check(checkpoint: Checkpoint) -> None:
        require_supported(checkpoint, partial(build_target, config, checkpoint))
        _require_named_adapter(config, checkpoint)
        if config.stated_scheme and not checkpoint.quantization:
            raise ConfigError(
                f"--quantization {config.stated_scheme} names a checkpoint's own scheme, and this "
                "one has none; to round its weights as they load, use fp8, int8 or q4_mix"
            )
        if drafter := drafter_of(config, checkpoint):
            drafter.check()

    need_weights = config.load_format != "dummy"
    hub = Hub.of(config, config.revision)
    return locate(
        config.model,
        hub,
        need_weights,
        config.hf_overrides,
        check,
        gguf_catalog(),
        True,
        before_weights,
    )


def build_models(
    backend: Backend, config: EngineConfig, checkpoint: Checkpoint, place: Place = WHOLE
) -> tuple[BuiltModel, BuiltModel | None, list[DeviceWeights]]:
    """Return the target, its drafter if any, and their weights, which are yet to be loaded."""
    weights = device_weights(backend, config, checkpoint, place)
    weights.may_map_experts = isinstance(backend, MapsMatrices) and not config.enable_sleep_mode
    if config.enable_lora:
        weights.make_room_for_adapters(
            config.max_loras, config.max_lora_rank, config.lora_target_modules or ()
        )
    target = build_target(config, checkpoint, weights)
    require_place_for_tensors(checkpoint, weights, target)
    if expects_late_drafter(config) or not (drafter := drafter_of(config, checkpoint)):
        return target, None, [weights]
    built, own_weights = drafter.declare(backend, target, weights)
    return target, built, [weights, *own_weights]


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
