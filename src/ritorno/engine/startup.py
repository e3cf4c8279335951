"""Builds an engine from flags and a checkpoint."""

import logging
from dataclasses import replace
from functools import cache, partial

from ritorno.backends.devices import create_backend
from ritorno.backends.interface import Backend, Defaults
from ritorno.checkpoint.checkpoint import Checkpoint
from ritorno.core.config import EngineConfig
from ritorno.core.errors import ConfigError, GraphError
from ritorno.core.speculation import DrafterFacts
from ritorno.core.units import readable_bytes
from ritorno.engine.capacity import resolve_limits, usual_limits
from ritorno.engine.engine import Engine
from ritorno.engine.image_capacity import (
    defaults_for_images,
    fitting_item_tokens,
    image_limits,
    most_item_tokens,
    usual_item_tokens,
    warn_of_image_options,
)
from ritorno.engine.models import build_models
from ritorno.models.registry import dtype_of
from ritorno.runner.components.component import BuiltModel
from ritorno.runner.costs import Costs
from ritorno.runner.inspection import verify_graphs
from ritorno.runner.runner import Runner, memory_costs
from ritorno.scheduler.drafts import DraftPlanner
from ritorno.scheduler.scheduler import Scheduler

logger = logging.getLogger(__name__)


def load_engine(config: EngineConfig, checkpoint: Checkpoint) -> Engine:
    """A bad checkpoint or context length is refused before the slow reading of the weights."""
    backend = create_backend(config, dtype_of(checkpoint.config, config.dtype))
    memory_bytes = backend.available_bytes()
    target, drafter, all_weights = build_models(backend, config, checkpoint)
    weight_bytes = sum(weights.nbytes for weights in all_weights)
    encoder, defaults = target.model.encoder, backend.defaults
    if encoder:
        defaults = defaults_for_images(config, encoder.shape, defaults)
    else:
        warn_of_image_options(config)

    costs = memory_costs(backend, target, drafter, config.block_size)
    available_bytes = cache_bytes = max(memory_bytes - weight_bytes, 0)
    plan = cache(partial(_plan_step_bytes, backend, config, defaults, target, drafter, costs))
    if defaults.cache_share is None:
        reserved = 0
        if encoder:
            usual = usual_item_tokens(config, encoder.shape)
            reserved = fitting_item_tokens(encoder.shape, usual, plan, available_bytes // 2)
        cache_bytes = max(available_bytes - plan(reserved), 0)
    limits = resolve_limits(config, target.model.max_positions, costs, cache_bytes, defaults)
    spare_bytes = available_bytes - costs.total_bytes(limits)
    if encoder:
        most = most_item_tokens(limits, encoder.shape)
        item_tokens = fitting_item_tokens(encoder.shape, most, plan, spare_bytes)
        if item_tokens < min(most, usual_item_tokens(config, encoder.shape)):
            logger.warning("the memory left holds an image of %d tokens at most", item_tokens)
        limits = replace(limits, images=image_limits(config, limits, encoder.shape, item_tokens))

    for weights in all_weights:
        weights.load()
    logger.info(
        "%s: %.0f MB of %s weights on %s; %s",
        config.model,
        weight_bytes / 1e6,
        all_weights[0].formats(),
        backend.description,
        costs.describe(limits),
    )
    runner = Runner(backend, target, drafter, limits, config.graphs.passes)
    step_bytes = runner.step_bytes()
    if step_bytes > spare_bytes:
        raise ConfigError(
            f"a step needs {readable_bytes(step_bytes)}, and the weights and the caches leave "
            f"{readable_bytes(spare_bytes)}; lower --max-num-batched-tokens, --max-model-len or "
            "--kv-cache-memory-bytes"
        )
    runner.capture(config)
    if config.verify_graphs:
        _require_sound_graphs(runner)
    # Drafts follow from the last step's tokens, and a step that is already submitted could not be
    # spared the damage that a check finds.
    waits = config.speculation or config.verify_graphs_every
    scheduler = Scheduler(
        limits,
        config.enable_prefix_caching,
        _draft_planner(config, runner),
        runner.target.break_even_context(),
    )
    arithmetic = f"{backend.kernels} {all_weights[0].formats()} {config.kv_cache_dtype}"
    return Engine(runner, scheduler, 1 if waits else backend.steps_in_flight, arithmetic)


def _plan_step_bytes(
    backend: Backend,
    config: EngineConfig,
    defaults: Defaults,
    target: BuiltModel,
    drafter: BuiltModel | None,
    costs: Costs,
    item_tokens: int,
) -> int:
    """They do not depend on the size of the KV cache, so a runner with one block shows them."""
    limits = usual_limits(config, costs, defaults)
    if encoder := target.model.encoder:
        limits = replace(limits, images=image_limits(config, limits, encoder.shape, item_tokens))
    return Runner(backend, target, drafter, limits, config.graphs.passes).step_bytes()


def _draft_planner(config: EngineConfig, runner: Runner) -> DraftPlanner | None:
    if not config.speculation:
        return None
    facts = None
    if drafter := runner.drafter:
        is_recurrent = bool(drafter.built.blueprint.states)
        facts = DrafterFacts(drafter.cost(), drafter.model.max_positions, is_recurrent)
    return DraftPlanner(config.speculation, config.block_size, runner.target.cost(), facts)


def _require_sound_graphs(runner: Runner) -> None:
    logger.info("checking %d graphs against eager execution", len(runner.executor.graphs))
    for _, mismatch in verify_graphs(runner):
        if mismatch:
            raise GraphError(str(mismatch))
    logger.info("every graph matches eager execution")
