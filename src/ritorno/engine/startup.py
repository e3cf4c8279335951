"""Builds an engine from flags and a checkpoint's folder."""

import logging
from dataclasses import replace
from pathlib import Path

from ritorno.backends.buffers import DType
from ritorno.backends.devices import create_backend
from ritorno.checkpoint.locate import locate
from ritorno.checkpoint.model_config import ModelConfig
from ritorno.checkpoint.random_source import RandomSource
from ritorno.checkpoint.safetensors import SafetensorsSource
from ritorno.checkpoint.weights import Weights
from ritorno.core.config import EngineConfig
from ritorno.core.errors import ConfigError, GraphError
from ritorno.engine.capacity import Costs, resolve_limits
from ritorno.engine.engine import Engine
from ritorno.engine.image_capacity import image_limits, warn_of_image_options
from ritorno.layers.blueprint import Blueprint
from ritorno.models.registry import family_of
from ritorno.runner.inspection import verify_graphs
from ritorno.runner.runner import Runner
from ritorno.scheduler.scheduler import Scheduler

logger = logging.getLogger(__name__)


def locate_checkpoint(config: EngineConfig) -> Path:
    return locate(config.model, config.revision, need_weights=config.load_format != "dummy")


def load_engine(config: EngineConfig, folder: Path) -> Engine:
    """A bad checkpoint or context length is refused before the slow reading of the weights."""
    backend = create_backend(config)
    model_config = ModelConfig.read(folder, config.hf_overrides)
    family = family_of(model_config)
    dtype = model_config.dtype(config.dtype)
    source = RandomSource() if config.load_format == "dummy" else SafetensorsSource(folder)
    weights = Weights(backend, source, dtype)
    image_settings = ModelConfig.read_image_settings(folder) if config.max_images else None
    blueprint = Blueprint(weights, image_settings)
    model = family(model_config, blueprint)

    block_size = config.block_size
    costs = Costs(
        block_bytes=sum(
            backend.cache_block_bytes(one, block_size, dtype) for one in blueprint.caches
        ),
        state_bytes=sum(blueprint.states) * DType.FLOAT32.itemsize,
    )
    available_bytes = backend.available_bytes() - weights.nbytes
    limits = resolve_limits(config, model.max_positions, costs, available_bytes)
    if model.encoder:
        limits = replace(limits, images=image_limits(config, limits, model.encoder.shape))
    else:
        warn_of_image_options(config)

    weights.load()
    logger.info(
        "%s: %.0f MB of %s weights on %s; %s",
        *(config.model, weights.nbytes / 1e6, dtype.label, backend.description),
        costs.describe(limits),
    )
    runner = Runner(backend, model, blueprint, dtype, limits, config)
    step_bytes = runner.executor.memory.rows + (runner.images.most_bytes() if runner.images else 0)
    if step_bytes > (spare_bytes := available_bytes - costs.total_bytes(limits)):
        raise ConfigError(
            f"a step needs {step_bytes:,} bytes, and the weights and the caches leave "
            f"{spare_bytes:,}; lower --max-num-batched-tokens, --max-model-len or "
            " --kv-cache-memory-bytes"
        )
    if config.verify_graphs:
        _require_sound_graphs(runner)
    # A step that is already submitted could not be spared the damage that a check finds.
    steps_in_flight = 1 if config.verify_graphs_every else backend.steps_in_flight
    return Engine(runner, Scheduler(limits, config.enable_prefix_caching), steps_in_flight)


def _require_sound_graphs(runner: Runner) -> None:
    logger.info("checking %d graphs against eager execution", len(runner.executor.graphs))
    for _, mismatch in verify_graphs(runner):
        if mismatch:
            raise GraphError(str(mismatch))
    logger.info("every graph matches eager execution")
