"""Builds engines from flags and checkpoints."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache

from ritorno.checkpoint.checkpoint import Checkpoint
from ritorno.checkpoint.weights import DeviceWeights
from ritorno.core.config import EngineConfig, Limits
from ritorno.core.errors import CheckpointError, ConfigError, GraphError
from ritorno.core.speculation import DrafterFacts
from ritorno.core.units import gigabytes, readable_bytes
from ritorno.devices.base.interface import Backend, Defaults
from ritorno.devices.registry import create_backend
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

_ENCODER_SHARE = 0.05  # Of the spare memory, beside a model with caches. An encoder needs little.


@dataclass(frozen=True)
class _Declared:
    """A model whose weights are checked, and are yet to be read."""

    config: EngineConfig
    backend: Backend
    target: BuiltModel
    drafter: BuiltModel | None
    weights: list[DeviceWeights]
    costs: Costs
    defaults: Defaults

    @property
    def weight_bytes(self) -> int:
        return sum(weights.nbytes for weights in self.weights)

    def step_bytes(self, item_tokens: int) -> int:
        """They do not depend on the size of the KV cache, so a runner with one block shows them."""
        config, target = self.config, self.target
        limits = _for_pooling(usual_limits(config, self.costs, self.defaults), target)
        if encoder := target.model.encoder:
            images = image_limits(config, limits, encoder.shape, item_tokens)
            limits = replace(limits, media=images)
        return Runner(self.backend, target, self.drafter, limits, config.graphs.passes).step_bytes()

    def least_bytes(self) -> int:
        """For its weights, its largest step, and the caches that its flags ask for."""
        config, encoder = self.config, self.target.model.encoder
        limits = usual_limits(config, self.costs, self.defaults)
        length = config.max_model_len or limits.max_num_batched_tokens
        blocks = config.num_gpu_blocks_override or limits.blocks_for(length)
        limits = replace(limits, max_model_len=length, num_blocks=blocks)
        caches = max(self.costs.total_bytes(limits), config.kv_cache_memory_bytes or 0)
        item_tokens = (encoder.shape.tile_tokens or 1) if encoder else 0
        return self.weight_bytes + self.step_bytes(item_tokens) + caches


def load_engine(config: EngineConfig, checkpoint: Checkpoint) -> Engine:
    """A bad checkpoint or context length is refused before the slow reading of the weights."""
    return load_engines([(config, checkpoint)])[0]


def load_engines(models: Sequence[tuple[EngineConfig, Checkpoint]]) -> list[Engine]:
    """They share the compute threads, so only one may step at a time. Each gets the memory that it
    needs, and those with caches share what is left."""
    declared: list[_Declared] = []
    memory_bytes = 0
    for config, checkpoint in models:
        beside = declared[0].backend if declared else None
        with naming_model(config, len(models)):
            backend = create_backend(config, dtype_of(checkpoint.config, config.dtype), beside)
            memory_bytes = memory_bytes or backend.available_bytes()
            declared.append(_declare(config, checkpoint, backend))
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


def _declare(config: EngineConfig, checkpoint: Checkpoint, backend: Backend) -> _Declared:
    if config.kv_cache_dtype == "fp8" and not backend.has_fp8_cache:
        logger.info("--kv-cache-dtype fp8 gives int8, since FlashInfer cannot run here")
        config = replace(config, kv_cache_dtype="int8")
    target, drafter, weights = build_models(backend, config, checkpoint)
    defaults = backend.defaults
    if encoder := target.model.encoder:
        defaults = defaults_for_images(config, encoder.shape, defaults)
    else:
        warn_of_image_options(config)
    if config.cpu_cache_bytes:
        if backend.has_own_memory or config.kv_cache_memory_bytes:
            logger.warning("VLLM_CPU_KVCACHE_SPACE has no effect: it is only a CPU's default")
        else:
            config = replace(config, kv_cache_memory_bytes=config.cpu_cache_bytes)
    if target.pooler:
        defaults = replace(defaults, scored_tokens=0)
    if target.model.is_bidirectional:
        config = _for_encoder(config, target, defaults)
    costs = memory_costs(backend, target, drafter, config.block_size)
    return _Declared(config, backend, target, drafter, weights, costs, defaults)


def _max_positions(config: EngineConfig, target: BuiltModel) -> int:
    wanted, model = config.max_model_len or 0, target.model
    if config.allows_long_context and not model.has_position_table and wanted > model.max_positions:
        logger.warning("the model was trained for only %d positions", model.max_positions)
        return wanted
    stated = target.pooler and not config.max_model_len and target.pooler.pooling.max_length
    return min(stated or model.max_positions, model.max_positions)


def _for_encoder(config: EngineConfig, target: BuiltModel, defaults: Defaults) -> EngineConfig:
    """A step must hold the longest text whole, and there is nothing to cache."""
    length = config.max_model_len or _max_positions(config, target)
    tokens = config.max_num_batched_tokens or max(defaults.batched_tokens, length)
    if tokens < length:
        raise ConfigError(
            f"--max-num-batched-tokens is {tokens:,}, and an encoder's step must hold a whole text "
            f"of {length:,}; raise it or lower --max-model-len"
        )
    return replace(config, max_num_batched_tokens=tokens, enable_prefix_caching=False)


def _for_pooling(limits: Limits, target: BuiltModel) -> Limits:
    if not target.pooler:
        return limits
    is_encoder = target.model.is_bidirectional
    return replace(
        limits, vector_size=target.pooler.width, takes_whole_texts=is_encoder, keeps_logits=False
    )


def _load(declared: _Declared, memory_bytes: int) -> Engine:
    config, backend, defaults = declared.config, declared.backend, declared.defaults
    target, drafter, costs = declared.target, declared.drafter, declared.costs
    all_weights, weight_bytes = declared.weights, declared.weight_bytes
    encoder = target.model.encoder
    available_bytes = cache_bytes = max(memory_bytes - weight_bytes, 0)
    plan = cache(declared.step_bytes)
    if backend.has_own_memory:
        reserved = 0
        if encoder:
            usual = usual_item_tokens(config, encoder.shape)
            reserved = fitting_item_tokens(encoder.shape, usual, plan, available_bytes // 2)
        cache_bytes = max(available_bytes - plan(reserved), 0)
    limits = resolve_limits(config, _max_positions(config, target), costs, cache_bytes, defaults)
    limits = _for_pooling(limits, target)
    limits = replace(limits, short_rope_length=target.blueprint.short_rope_length)
    spare_bytes = available_bytes - costs.total_bytes(limits)
    if encoder:
        most = most_item_tokens(limits, encoder.shape)
        item_tokens = fitting_item_tokens(encoder.shape, most, plan, spare_bytes)
        if item_tokens < min(most, usual_item_tokens(config, encoder.shape)):
            logger.warning("images of over %d tokens are refused, for lack of memory", item_tokens)
        limits = replace(limits, media=image_limits(config, limits, encoder.shape, item_tokens))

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
    logger.info(
        "%s: the memory goes to %s of weights, %s of caches and %s for a step",
        config.model,
        *map(gigabytes, (weight_bytes, costs.total_bytes(limits), step_bytes)),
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
