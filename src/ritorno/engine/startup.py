"""Builds engines from flags and checkpoints."""

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ritorno.checkpoint.checkpoint import Checkpoint
from ritorno.core.config import EngineConfig
from ritorno.core.errors import CheckpointError, ConfigError, GraphError
from ritorno.core.units import readable_bytes
from ritorno.engine import default_drafting
from ritorno.engine.cache_identity import arithmetic_of
from ritorno.engine.declaring import Declared, backend_for, declare
from ritorno.engine.default_drafting import LateDrafter, expects_late_drafter
from ritorno.engine.engine import Engine
from ritorno.engine.live_weights import LiveWeights
from ritorno.engine.loading import load_runner
from ritorno.runner.inspection import verify_graphs
from ritorno.runner.runner import Runner
from ritorno.scheduler.drafts import DraftPlanner
from ritorno.scheduler.scheduler import Scheduler

logger = logging.getLogger(__name__)

_ENCODER_SHARE = 0.05  # Of the spare memory, beside a model with caches. An encoder needs little.


def load_engine(config: EngineConfig, checkpoint: Checkpoint) -> Engine:
    """A bad checkpoint or context length is refused before the slow reading of the weights."""
    return load_engines([(config, checkpoint)])[0]


def load_engines(models: Sequence[tuple[EngineConfig, Checkpoint]]) -> list[Engine]:
    """They share the compute threads, so only one may step at a time. Each gets the memory that it
    needs, and those with caches share what is left."""
    if any(config.ranks > 1 for config, _ in models):
        if len(models) > 1:
            raise ConfigError("a model with several ranks needs a server of its own")
        from ritorno.engine.leader import leading

        with leading(*models[0]) as (own_part, runner):
            return [_engine_of(own_part, runner)]
    declared: list[Declared] = []
    memory_bytes = 0
    for config, checkpoint in models:
        beside = declared[0].backend if declared else None
        with naming_model(config, len(models)):
            backend = backend_for(config, checkpoint, beside)
            memory_bytes = memory_bytes or backend.available_bytes()
            declared.append(declare(config, checkpoint, backend))
    if len(declared) == 1:
        return [_load(declared[0], memory_bytes)]
    needs = [model.least_bytes() for model in declared]
    if (spare := memory_bytes - sum(needs)) < 0:
        each = zip(declared, map(readable_bytes, needs), strict=True)
        raise ConfigError(
            f"the models do not fit in {readable_bytes(memory_bytes)} of memory: "
            + "; ".join(f"{model.config.model} needs {size}" for model, size in each)
        )
    shares = [_ENCODER_SHARE if one.target.model.is_bidirectional else 1 for one in declared]
    engines = []
    for model, need, share in zip(declared, needs, shares, strict=True):
        with naming_model(model.config, len(models)):
            engines.append(_load(model, need + int(spare * share / sum(shares))))
    return engines


@contextmanager
def naming_model(config: EngineConfig, models: int) -> Iterator[None]:
    """Say which of several models an error is about."""
    try:
        yield
    except (CheckpointError, ConfigError) as problem:
        raise type(problem)(f"{config.model}: {problem}") if models > 1 else problem from None


def _load(declared: Declared, memory_bytes: int) -> Engine:
    runner = load_runner(declared, memory_bytes)
    used_bytes = declared.weight_bytes + declared.costs.total_bytes(runner.limits)
    return _engine_of(declared, runner, memory_bytes - used_bytes - runner.step_bytes())


def _engine_of(declared: Declared, runner: Runner, spare_bytes: int = 0) -> Engine:
    config, backend, planner, late = declared.config, declared.backend, None, None
    if config.speculation:
        facts = runner.drafter.drafter_facts() if runner.drafter else None
        planner = DraftPlanner(config.speculation, config.block_size, runner.target.cost(), facts)
        if expects_late_drafter(config) and declared.weight_bytes >= default_drafting.LEAST_BYTES:
            late = LateDrafter(config, declared.checkpoint, runner, planner, spare_bytes)
    if config.verify_graphs:
        if late:
            late.work(math.inf)  # Its graphs can be checked only while no request runs.
        _require_sound_graphs(runner)
    # Drafts follow from the last step's tokens, and a step that is already submitted could not be
    # spared the damage that a check finds.
    waits = config.speculation or config.verify_graphs_every
    scheduler = Scheduler(
        runner.limits, config.enable_prefix_caching, planner, runner.target.break_even_context()
    )
    in_flight = 1 if waits else backend.steps_in_flight
    weights = LiveWeights(declared, runner)
    return Engine(runner, scheduler, weights, in_flight, arithmetic_of(declared), late)


def _require_sound_graphs(runner: Runner) -> None:
    logger.info("checking %d graphs against eager execution", len(runner.executor.graphs))
    for _, mismatch in verify_graphs(runner):
        if mismatch:
            raise GraphError(str(mismatch))
    logger.info("every graph matches eager execution")
