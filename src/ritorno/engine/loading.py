"""Shares out a device's memory, reads the weights and captures the graphs."""

import logging
from dataclasses import replace
from functools import cache

from ritorno.core.errors import CheckpointError, ConfigError
from ritorno.core.limits import Limits
from ritorno.core.units import gigabytes, readable_bytes
from ritorno.engine.cache_identity import maker_of
from ritorno.engine.capacity import resolve_limits
from ritorno.engine.declaring import Declared, for_pooling, max_positions
from ritorno.engine.default_drafting import default_head, expects_late_drafter
from ritorno.engine.media_capacity import (
    fitting_item_tokens,
    most_item_tokens,
    usual_item_tokens,
    with_media,
)
from ritorno.runner.runner import Runner
from ritorno.runner.tiered_memory import TieredMemory
from ritorno.tiers.stack import TierStack, open_tiers

logger = logging.getLogger(__name__)


def share_memory(declared: Declared, memory_bytes: int) -> tuple[Limits, int]:
    """Return the limits, and the bytes that the weights and the caches then leave."""
    config, backend, defaults = declared.config, declared.backend, declared.defaults
    target, costs, weight_bytes = declared.target, declared.costs, declared.weight_bytes
    encoder = target.model.encoder
    if weight_bytes > memory_bytes and config.ranks > 1:
        raise CheckpointError(
            f"the model is too large: a rank's weights need {readable_bytes(weight_bytes)}, and "
            f"{readable_bytes(memory_bytes)} of memory is available to each"
        )
    available_bytes = cache_bytes = max(memory_bytes - weight_bytes, 0)
    plan = cache(declared.step_bytes)
    if backend.has_own_memory:
        reserved = 0
        if encoder:
            usual = usual_item_tokens(config, encoder.shape)
            reserved = fitting_item_tokens(encoder.shape, usual, plan, available_bytes // 2)
        cache_bytes = max(available_bytes - plan(reserved), 0)
    limits = resolve_limits(config, max_positions(config, target), costs, cache_bytes, defaults)
    limits = for_pooling(limits, target)
    limits = replace(limits, short_rope_length=target.blueprint.short_rope_length)
    spare_bytes = available_bytes - costs.total_bytes(limits)
    item_tokens = 0
    if encoder:
        most = most_item_tokens(limits, encoder.shape)
        item_tokens = fitting_item_tokens(encoder.shape, most, plan, spare_bytes)
        if item_tokens < min(most, usual_item_tokens(config, encoder.shape)):
            logger.warning("images of over %d tokens are refused, for lack of memory", item_tokens)
    limits = with_media(config, limits, target.model, item_tokens)
    if costs.clip_bytes and spare_bytes < 0:
        raise ConfigError(
            f"the memory does not hold {limits.clip_slots:,} clips of "
            f"{readable_bytes(costs.clip_bytes)}; lower --max-num-seqs"
        )
    return limits, spare_bytes


def require_room_for_step(step_bytes: int, spare_bytes: int) -> None:
    if step_bytes > spare_bytes:
        raise ConfigError(
            f"a step needs {readable_bytes(step_bytes)}, and the weights and the caches leave "
            f"{readable_bytes(spare_bytes)}; lower --max-num-batched-tokens, --max-model-len or "
            "--kv-cache-memory-bytes"
        )


def load_runner(declared: Declared, memory_bytes: int) -> Runner:
    config, backend, costs = declared.config, declared.backend, declared.costs
    target, drafter = declared.target, declared.drafter
    all_weights, weight_bytes = declared.weights, declared.weight_bytes
    limits, spare_bytes = share_memory(declared, memory_bytes)
    tiers = open_tiers(config.tiers, config.ranks_per_host)  # Before the slow reading of weights.
    head, is_late = None, expects_late_drafter(config)
    if is_late:
        head = default_head(config, declared.checkpoint, backend, target, limits, spare_bytes)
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
    runner = Runner(
        backend,
        target,
        drafter,
        limits,
        config.graphs.passes,
        declared.team,
        is_late,
        head,
    )
    require_room_for_step(step_bytes := runner.step_bytes(), spare_bytes)
    logger.info(
        "%s: the memory goes to %s of weights, %s of caches and %s for a step",
        config.model,
        *map(gigabytes, (weight_bytes, costs.total_bytes(limits), step_bytes)),
    )
    if tiers:
        runner.tiers = TieredMemory(backend, declared.team, TierStack(tiers), runner.cached())
        runner.tiers.belong_to(maker_of(declared, declared.checkpoint))
        names, owner = " and ".join(runner.tiers.names), runner.tiers.owner.hex()[:16]
        logger.info("%s: prefixes are kept in the %s tier, as %s", config.model, names, owner)
    runner.capture(config)
    return runner
