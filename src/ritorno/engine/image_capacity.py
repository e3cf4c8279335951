"""Sizes the encoder's graphs, its share of a step and the cache of its outputs."""

import logging

from ritorno.core.config import MAX_IMAGE_TOKENS, EngineConfig, ImageLimits, Limits
from ritorno.core.fields import flag_name
from ritorno.layers.vision import EncoderShape

logger = logging.getLogger(__name__)

_PATCHES_PER_BATCHED_TOKEN = 4  # A step encodes so many patches for each token that it may prefill.
_SMALLEST_BUDGET = 64
_LARGEST_BUDGET = 2048  # The arena grows with it, and a graph saves nothing on larger images.
_DEFAULT_BATCH_ITEMS = 32
_MIN_CACHE_TOKENS = 8192


def image_limits(config: EngineConfig, limits: Limits, shape: EncoderShape) -> ImageLimits:
    least = shape.tile_tokens or 1
    item_tokens = shape.tile_tokens or min(MAX_IMAGE_TOKENS, limits.max_model_len)
    step_patches = limits.max_num_batched_tokens * _PATCHES_PER_BATCHED_TOKEN
    step_tokens = max(step_patches // shape.token_patches, least)
    budgets = config.graphs.encoder_budgets
    if not budgets:
        cap = max(step_tokens, min(item_tokens, _LARGEST_BUDGET))
        doublings = (max(least, _SMALLEST_BUDGET) << power for power in range(cap.bit_length()))
        budgets = (*(budget for budget in doublings if budget < cap), cap)
    # As with capture sizes, one that no step could use is clipped to one that it could.
    most = max(step_tokens, item_tokens)
    budgets = tuple(sorted({min(max(budget, least), most) for budget in budgets}))
    return ImageLimits(
        item_tokens=item_tokens,
        step_tokens=step_tokens,
        cache_tokens=max(most + step_tokens, _MIN_CACHE_TOKENS),
        budgets=budgets,
        batch_items=config.graphs.encoder_batch_items or _DEFAULT_BATCH_ITEMS,
    )


def warn_of_image_options(config: EngineConfig) -> None:
    """For an engine with no encoder."""
    graphs = config.graphs
    flags = ("mm_processor_kwargs", "allowed_media_domains", "allowed_local_media_path")
    options = {
        "--limit-mm-per-prompt": config.limit_mm_per_prompt if config.max_images else None,
        **{flag_name(flag): getattr(config, flag) for flag in flags},
        "cudagraph_mm_encoder": graphs.encoder_graphs,
        "encoder_cudagraph_token_budgets": graphs.encoder_budgets,
        "encoder_cudagraph_max_vision_items_per_batch": graphs.encoder_batch_items,
    }
    for name, value in options.items():
        if value is not None:
            logger.warning("%s has no effect: the model takes no images", name)
