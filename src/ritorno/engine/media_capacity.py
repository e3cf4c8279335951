"""Sizes the encoders' graphs, their share of a step and the cache of their outputs."""

import logging
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import replace

from ritorno.core.config import EngineConfig
from ritorno.core.errors import ConfigError
from ritorno.core.fields import flag_name
from ritorno.core.limits import Limits, MediaLimits
from ritorno.core.request_limits import MAX_IMAGE_TOKENS
from ritorno.devices.base.interface import Defaults
from ritorno.layers.audio import AudioShape
from ritorno.layers.language_model import Model
from ritorno.layers.vision import EncoderShape

logger = logging.getLogger(__name__)

_PATCHES_PER_BATCHED_TOKEN = 4  # A step encodes so many patches for each token that it may prefill.
_SMALLEST_BUDGET = 64
_LARGEST_BUDGET = 2048  # The arena grows with it, and a graph saves nothing on larger images.
_DEFAULT_BATCH_ITEMS = 32
_MIN_CACHE_TOKENS = 8192
_BATCHED_TOKENS_PER_AUDIO_ITEM = 1024
MOST_AUDIO_ITEMS = 8  # Of the longest kind, in one run of the encoder.
_SEQUENCES_PER_CLIP = 16  # By then, reading the clips takes most of a decode step.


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


def with_media(config: EngineConfig, limits: Limits, model: Model, item_tokens: int) -> Limits:
    """`item_tokens` is for the largest image."""
    batch_items = config.graphs.encoder_batch_items or _DEFAULT_BATCH_ITEMS
    media = MediaLimits(0, 0, _MIN_CACHE_TOKENS, (), batch_items)
    if model.encoder:
        media = _with_images(config, limits, media, model.encoder.shape, item_tokens)
    if model.audio_encoder:
        media = _with_audio(config, limits, media, model.audio_encoder.shape)
    return replace(limits, media=media) if model.encoder or model.audio_encoder else limits


def defaults_for_clips(config: EngineConfig, usual: Defaults) -> Defaults:
    """For a model that attends across to clips."""
    if config.pipeline_parallel_size > 1:
        raise ConfigError(
            "--pipeline-parallel-size can only be 1, since every layer reads the clip"
        )
    if config.logprobs_mode.endswith("logits"):
        raise ConfigError(
            "--logprobs-mode cannot give logits, since transcripts are judged by them"
        )
    clips = _audio_items(config.max_num_batched_tokens or usual.batched_tokens)
    return replace(usual, sequences=min(usual.sequences, _SEQUENCES_PER_CLIP * clips))


def _audio_items(batched_tokens: int) -> int:
    return min(max(batched_tokens // _BATCHED_TOKENS_PER_AUDIO_ITEM, 1), MOST_AUDIO_ITEMS)


def _with_audio(
    config: EngineConfig, limits: Limits, media: MediaLimits, shape: AudioShape
) -> MediaLimits:
    longest = shape.tokens(shape.item_frames)
    items = min(_audio_items(limits.max_num_batched_tokens), limits.max_num_seqs)
    budgets = {max(longest * items >> halvings, 1) for halvings in range(3 + items.bit_length())}
    if asked := config.graphs.encoder_budgets:
        budgets = {longest, *(min(budget, longest * items) for budget in asked)}
    step_tokens = max(media.step_tokens, longest * items)
    cache_tokens = max(media.cache_tokens, 2 * step_tokens)
    return replace(
        media,
        step_tokens=step_tokens,
        cache_tokens=limits.clip_slots if shape.is_one_token else cache_tokens,
        audio_budgets=tuple(sorted(budgets)),
        is_cross_attended=shape.is_one_token,
    )


def _with_images(
    config: EngineConfig, limits: Limits, media: MediaLimits, shape: EncoderShape, item_tokens: int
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
    return replace(
        media,
        item_tokens=item_tokens,
        step_tokens=step_tokens,
        cache_tokens=max(most + step_tokens, media.cache_tokens),
        budgets=budgets,
        is_seen_whole=shape.is_seen_whole,
    )


def warn_of_media_options(config: EngineConfig) -> None:
    """For an engine with no encoder."""
    graphs = config.graphs
    flags = ("mm_processor_kwargs", "allowed_media_domains", "allowed_local_media_path")
    options = {
        "--limit-mm-per-prompt": any((config.limit_mm_per_prompt or {}).values()) or None,
        **{flag_name(flag): getattr(config, flag) for flag in flags},
        "cudagraph_mm_encoder": graphs.encoder_graphs,
        "encoder_cudagraph_token_budgets": graphs.encoder_budgets,
        "encoder_cudagraph_max_vision_items_per_batch": graphs.encoder_batch_items,
    }
    for name, value in options.items():
        if value is not None:
            logger.warning("%s has no effect: the model takes no images, video or audio", name)
