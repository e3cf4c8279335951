"""Sizes the encoder's graphs, its share of a step and the cache of its outputs."""

import logging
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import replace

from ritorno.core.config import EngineConfig, Limits, MediaLimits
from ritorno.core.errors import ConfigError
from ritorno.core.fields import flag_name
from ritorno.core.request_limits import MAX_IMAGE_TOKENS
from ritorno.devices.base.interface import Defaults
from ritorno.layers.vision import EncoderShape

logger = logging.getLogger(__name__)

_PATCHES_PER_BATCHED_TOKEN = 4  # A step encodes so many patches for each token that it may prefill.
_SMALLEST_BUDGET = 64
_LARGEST_BUDGET = 2048  # The arena grows with it, and a graph saves nothing on larger images.
_DEFAULT_BATCH_ITEMS = 32
_MIN_CACHE_TOKENS = 8192


def usual_item_tokens(config: EngineConfig, shape: EncoderShape) -> int:
    """The most in one image or tile, unless a request asks for more."""
    options = config.mm_processor_kwargs or {}
    if shape.most_tokens and isinstance(tokens := options.get("max_soft_tokens"), int):
        return min(max(tokens, 1), shape.most_tokens)
    given = options.get("max_pixels")
    pixels = given if isinstance(given, int) else shape.max_pixels
    return shape.tile_tokens or min(max(pixels // shape.token_pixels, 1), MAX_IMAGE_TOKENS)


def defaults_for_images(config: EngineConfig, shape: EncoderShape, usual: Defaults) -> Defaults:
    """An item whose tokens see each other must fit in one step, beside every running request."""
    if not shape.is_seen_whole:
        return usual
    tokens, sequences = usual_item_tokens(config, shape), config.max_num_seqs or usual.sequences
    if (config.max_num_batched_tokens or tokens + sequences) < tokens + sequences:
        raise ConfigError(
            f"--max-num-batched-tokens is {config.max_num_batched_tokens:,}, and a step must hold "
            f"a whole image of {tokens:,} tokens beside {sequences:,} requests; raise it to "
            f"{tokens + sequences:,}, lower --max-num-seqs, or allow no images with "
            "--limit-mm-per-prompt.image 0"
        )
    scored = usual.scored_tokens and max(usual.scored_tokens, shape.most_tokens or tokens)
    batched = max(usual.batched_tokens, tokens + sequences)
    return replace(usual, batched_tokens=batched, scored_tokens=scored)


def most_item_tokens(limits: Limits, shape: EncoderShape) -> int:
    most = min(shape.most_tokens or MAX_IMAGE_TOKENS, limits.max_model_len)
    in_one_step = limits.max_num_batched_tokens - limits.max_num_seqs
    return min(most, in_one_step) if shape.is_seen_whole else most


def fitting_item_tokens(
    shape: EncoderShape, most: int, step_bytes: Callable[[int], int], room_bytes: int
) -> int:
    """The tokens of the largest image, up to `most`, whose step fits in the room. If not even a
    small one does, the tokens of that."""
    if shape.tile_tokens or step_bytes(most) <= room_bytes:
        return shape.tile_tokens or most
    sizes = range(_SMALLEST_BUDGET, most, _SMALLEST_BUDGET)
    return min(most, _SMALLEST_BUDGET * max(bisect_right(sizes, room_bytes, key=step_bytes), 1))


def image_limits(
    config: EngineConfig, limits: Limits, shape: EncoderShape, item_tokens: int
) -> MediaLimits:
    least = shape.tile_tokens or 1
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
    return MediaLimits(
        item_tokens=item_tokens,
        step_tokens=step_tokens,
        cache_tokens=max(most + step_tokens, _MIN_CACHE_TOKENS),
        budgets=budgets,
        batch_items=config.graphs.encoder_batch_items or _DEFAULT_BATCH_ITEMS,
        is_seen_whole=shape.is_seen_whole,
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
