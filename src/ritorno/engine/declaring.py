"""A model whose weights are checked and counted, and are yet to be read."""

import logging
from dataclasses import dataclass, replace

from ritorno.checkpoint.checkpoint import Checkpoint
from ritorno.checkpoint.weights import DeviceWeights
from ritorno.core.config import EngineConfig
from ritorno.core.errors import ConfigError
from ritorno.core.limits import Limits
from ritorno.core.team import ALONE, Team
from ritorno.devices.base.interface import Backend, Defaults
from ritorno.devices.registry import create_backend
from ritorno.engine.capacity import usual_limits
from ritorno.engine.default_drafting import with_default_speculation
from ritorno.engine.media_capacity import (
    MOST_AUDIO_ITEMS,
    defaults_for_clips,
    defaults_for_images,
    warn_of_media_options,
    with_media,
)
from ritorno.engine.models import build_models
from ritorno.engine.stages import cut_into_stages
from ritorno.ir.splits import WHOLE, Place
from ritorno.models.registry import dtype_of
from ritorno.runner.components.component import BuiltModel
from ritorno.runner.costs import Costs
from ritorno.runner.runner import Runner, memory_costs

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Declared:
    config: EngineConfig
    checkpoint: Checkpoint
    backend: Backend
    target: BuiltModel
    drafter: BuiltModel | None
    weights: list[DeviceWeights]
    costs: Costs
    defaults: Defaults
    weight_bytes: int
    team: Team = ALONE
    """With several ranks, `costs` and `weight_bytes` are the most that any has."""

    def probe(self, item_tokens: int) -> Runner:
        """Make a runner with a KV cache of one block, to learn what a step is made of."""
        config, target = self.config, self.target
        limits = for_pooling(usual_limits(config, self.costs, self.defaults), target)
        if encoder := target.model.encoder:
            item_tokens = item_tokens or encoder.shape.tile_tokens or 1
        if self.costs.clip_bytes:  # It allocates a slot for each, and few may fit.
            limits = replace(limits, max_num_seqs=min(limits.max_num_seqs, MOST_AUDIO_ITEMS))
        limits = with_media(config, limits, target.model, item_tokens)
        return Runner(self.backend, target, self.drafter, limits, config.graphs.passes)

    def step_bytes(self, item_tokens: int = 0) -> int:
        """By default, for the smallest image."""
        return max(self.team.share(self.probe(item_tokens).step_bytes(), int))

    def least_bytes(self) -> int:
        """For its weights, its largest step, and the caches that its flags ask for."""
        config = self.config
        limits = usual_limits(config, self.costs, self.defaults)
        length = config.max_model_len or limits.max_num_batched_tokens
        blocks = config.num_gpu_blocks_override or limits.blocks_for(length)
        limits = replace(limits, max_model_len=length, num_blocks=blocks)
        caches = max(self.costs.total_bytes(limits), config.kv_cache_memory_bytes or 0)
        return self.weight_bytes + self.step_bytes() + caches


def backend_for(
    config: EngineConfig, checkpoint: Checkpoint, beside: Backend | None = None
) -> Backend:
    return create_backend(config, dtype_of(checkpoint.config, config.dtype), beside)


def declare(
    config: EngineConfig, checkpoint: Checkpoint, backend: Backend, place: Place = WHOLE
) -> Declared:
    if config.kv_cache_dtype == "fp8" and not backend.has_fp8_cache:
        logger.info("--kv-cache-dtype fp8 gives int8, since FlashInfer cannot run here")
        config = replace(config, kv_cache_dtype="int8")
    config = with_default_speculation(config, checkpoint, backend)
    target, drafter, weights = build_models(backend, config, checkpoint, place)
    defaults = backend.defaults
    if encoder := target.model.encoder:
        defaults = defaults_for_images(config, encoder.shape, defaults)
    elif target.blueprint.cross_caches:
        defaults = defaults_for_clips(config, defaults)
    elif not target.model.audio_encoder:
        warn_of_media_options(config)
    if config.cpu_cache_bytes:
        if backend.has_own_memory or config.kv_cache_memory_bytes:
            logger.warning("VLLM_CPU_KVCACHE_SPACE has no effect: it is only a CPU's default")
        else:
            config = replace(config, kv_cache_memory_bytes=config.cpu_cache_bytes)
    if target.pooler:
        defaults = replace(defaults, scored_tokens=None)
    if target.model.is_bidirectional:
        config = _for_encoder(config, target, defaults)
    costs = memory_costs(backend, target, drafter, config.block_size)
    whole = Declared(config, checkpoint, backend, target, drafter, weights, costs, defaults, 0)
    if place.stages > 1:
        target, drafter = cut_into_stages(
            lambda one, other: replace(whole, target=one, drafter=other).probe(0),
            target,
            drafter,
            weights,
        )
        costs = memory_costs(backend, target, drafter, config.block_size)
    weights[0].map_experts_if_needed(sum(one.nbytes for one in weights[1:]))
    weight_bytes = sum(one.nbytes for one in weights)
    return Declared(
        config, checkpoint, backend, target, drafter, weights, costs, defaults, weight_bytes
    )


def max_positions(config: EngineConfig, target: BuiltModel) -> int:
    wanted, model = config.max_model_len or 0, target.model
    if config.allows_long_context and not model.has_position_table and wanted > model.max_positions:
        logger.warning("the model was trained for only %d positions", model.max_positions)
        return wanted
    stated = target.pooler and not config.max_model_len and target.pooler.pooling.max_length
    return min(stated or model.max_positions, model.max_positions)


def _for_encoder(config: EngineConfig, target: BuiltModel, defaults: Defaults) -> EngineConfig:
    """A step must hold the longest text whole, and there is nothing to cache."""
    if config.tiers:
        raise ConfigError("an encoder has no prefix cache, so it can have no tiers behind one")
    length = config.max_model_len or max_positions(config, target)
    tokens = config.max_num_batched_tokens or max(defaults.batched_tokens, length)
    if tokens < length:
        raise ConfigError(
            f"--max-num-batched-tokens is {tokens:,}, and an encoder's step must hold a whole text "
            f"of {length:,}; raise it or lower --max-model-len"
        )
    return replace(config, max_num_batched_tokens=tokens, enable_prefix_caching=False)


def for_pooling(limits: Limits, target: BuiltModel) -> Limits:
    if not target.pooler:
        return limits
    is_encoder = target.model.is_bidirectional
    return replace(
        limits, vector_size=target.pooler.width, takes_whole_texts=is_encoder, keeps_logits=False
    )
