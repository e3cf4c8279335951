"""Builds an engine from flags and a checkpoint's folder."""

import logging
from dataclasses import replace
from pathlib import Path

from ritorno.backends.buffers import DType
from ritorno.backends.devices import create_backend
from ritorno.backends.interface import Backend
from ritorno.checkpoint.locate import locate
from ritorno.core.config import EngineConfig
from ritorno.core.errors import ConfigError, GraphError
from ritorno.core.speculation import DrafterFacts, Method
from ritorno.engine.capacity import Costs, resolve_limits
from ritorno.engine.engine import Engine
from ritorno.engine.image_capacity import image_limits, warn_of_image_options
from ritorno.engine.models import build_drafter, build_target
from ritorno.runner.inspection import verify_graphs
from ritorno.runner.network import BuiltModel
from ritorno.runner.runner import Runner
from ritorno.scheduler.drafts import DraftPlanner
from ritorno.scheduler.scheduler import Scheduler

logger = logging.getLogger(__name__)


def locate_checkpoint(config: EngineConfig) -> Path:
    return locate(config.model, config.revision, need_weights=config.load_format != "dummy")


def load_engine(config: EngineConfig, folder: Path) -> Engine:
    """A bad checkpoint or context length is refused before the slow reading of the weights."""
    backend = create_backend(config)
    target = build_target(backend, config, folder)
    drafter = build_drafter(backend, config, folder, target)
    all_weights = {built.blueprint.weights for built in (target, drafter) if built}
    weight_bytes = sum(weights.nbytes for weights in all_weights)

    costs = _costs(backend, config.block_size, target, drafter)
    available_bytes = max(backend.available_bytes() - weight_bytes, 0)
    limits = resolve_limits(config, target.model.max_positions, costs, available_bytes)
    if target.model.encoder:
        limits = replace(limits, images=image_limits(config, limits, target.model.encoder.shape))
    else:
        warn_of_image_options(config)

    for weights in all_weights:
        weights.load()
    logger.info(
        "%s: %.0f MB of %s weights on %s; %s",
        *(config.model, weight_bytes / 1e6, target.cache_dtype.label, backend.description),
        costs.describe(limits),
    )
    runner = Runner(backend, target, drafter, limits, config)
    step_bytes = runner.executor.memory.rows + (runner.images.most_bytes() if runner.images else 0)
    if step_bytes > (spare_bytes := available_bytes - costs.total_bytes(limits)):
        raise ConfigError(
            f"a step needs {step_bytes:,} bytes, and the weights and the caches leave "
            f"{spare_bytes:,}; lower --max-num-batched-tokens, --max-model-len or "
            "--kv-cache-memory-bytes"
        )
    if config.verify_graphs:
        _require_sound_graphs(runner)
    # Drafts follow from the last step's tokens, and a step that is already submitted could not be
    # spared the damage that a check finds.
    waits = config.speculation or config.verify_graphs_every
    scheduler = Scheduler(limits, config.enable_prefix_caching, _draft_planner(config, runner))
    return Engine(runner, scheduler, steps_in_flight=1 if waits else backend.steps_in_flight)


def _costs(
    backend: Backend, block_size: int, target: BuiltModel, drafter: BuiltModel | None
) -> Costs:
    def state_bytes(built: BuiltModel | None) -> int:
        return sum(built.blueprint.states) * DType.FLOAT32.itemsize if built else 0

    block_bytes = sum(
        backend.cache_block_bytes(shape, block_size, built.cache_dtype)
        for built in (target, drafter)
        if built
        for shape in built.blueprint.caches
    )
    if drafter and drafter.is_mtp_head:
        block_bytes += block_size * target.model.hidden_size * backend.activation_dtype.itemsize
    return Costs(block_bytes, state_bytes(target), 2 * state_bytes(drafter))


def _draft_planner(config: EngineConfig, runner: Runner) -> DraftPlanner | None:
    if not config.speculation:
        return None
    facts = None
    if drafter := runner.drafter:
        is_mtp = config.speculation.method is Method.MTP
        facts = DrafterFacts(
            drafter.cost(), drafter.model.max_positions, bool(drafter.states), is_mtp
        )
    return DraftPlanner(config.speculation, config.block_size, runner.target.cost(), facts)


def _require_sound_graphs(runner: Runner) -> None:
    logger.info("checking %d graphs against eager execution", len(runner.executor.graphs))
    for _, mismatch in verify_graphs(runner):
        if mismatch:
            raise GraphError(str(mismatch))
    logger.info("every graph matches eager execution")
