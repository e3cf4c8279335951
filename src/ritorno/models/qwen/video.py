"""The Qwen-VL line's two ways with video. Both take frames in pairs."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from ritorno.checkpoint.model_config import Config, ModelConfig, Size
from ritorno.layers.image_processor import ImageProcessor, Sides
from ritorno.layers.video_processor import Footage, VideoLayout, VideoProcessor

_FPS, _LEAST_FRAMES, _MOST_FRAMES = 2, 4, 768
# What Qwen's own tools allow Qwen2.5-VL. Its checkpoints state limits only for images.
_LEAST_FRAME_TOKENS, _MOST_FRAME_TOKENS, _MOST_VIDEO_TOKENS = 128, 768, 115_200
_LEAST_PIXELS, _MOST_PIXELS = 4096, 25_165_824  # Over all frames, as Qwen3-VL is published.


class _QwenVideos(VideoProcessor):
    option_types: ClassVar[Mapping[str, Any]] = {
        **VideoProcessor.option_types,
        "min_pixels": Size,
        "max_pixels": Size,
    }
    marker = "<|video_pad|>"

    def _stated_pixels(self, least: int, most: int) -> tuple[int, int]:
        size = self.settings.section("size", is_optional=True)
        return size.size("shortest_edge", least), size.size("longest_edge", most)


@dataclass(frozen=True)
class OneGrid(_QwenVideos):
    """Qwen2.5-VL's: the pairs follow each other with no text, and their positions tell the time."""

    positions_per_second: float | None
    """With None, each pair is one position later, as in Qwen2-VL."""

    def layout(
        self, footage: Footage, options: Mapping[str, Any], images: ImageProcessor
    ) -> VideoLayout:
        count = self.frame_count(footage, options, _FPS, _LEAST_FRAMES, _MOST_FRAMES)
        items, token_pixels = max(int(count) // images.frames, 1), images.token_side**2
        least, most = self._stated_pixels(
            _LEAST_FRAME_TOKENS * token_pixels, _MOST_FRAME_TOKENS * token_pixels
        )
        share = min(most, min(_MOST_FRAME_TOKENS, _MOST_VIDEO_TOKENS / items) * token_pixels)
        rate = self.positions_per_second
        step = rate * footage.seconds / items if rate else 1
        return VideoLayout(
            footage.runs(items * images.frames),
            [_resized(footage, options, images, least, share)],
            lambda item: item * items,
            [math.floor(round(number * step, 4)) for number in range(items)],
        )


class TimedPairs(_QwenVideos):
    """Qwen3-VL's: each pair is an image, after a text with its time."""

    writes_qwen_fences = True

    def layout(
        self, footage: Footage, options: Mapping[str, Any], images: ImageProcessor
    ) -> VideoLayout:
        count = int(self.frame_count(footage, options, _FPS, _LEAST_FRAMES, _MOST_FRAMES))
        frames = [round(at * ((footage.frames - 1) / max(count - 1, 1))) for at in range(count)]
        frames += frames[-1:] * (-count % (pair := images.frames))
        least, most = (
            one / len(frames) for one in self._stated_pixels(_LEAST_PIXELS, _MOST_PIXELS)
        )
        times = [frame / footage.rate for frame in frames]
        middles = [(times[at] + times[at + pair - 1]) / 2 for at in range(0, len(frames), pair)]
        return VideoLayout(
            frames,
            [_resized(footage, options, images, least, most)],
            lambda item: "".join(f"<{middle:.1f} seconds>{item}" for middle in middles),
        )


def timed_pairs(config: Config, settings: ModelConfig) -> TimedPairs:
    return TimedPairs(settings)


def _resized(
    footage: Footage, options: Mapping[str, Any], images: ImageProcessor, least: float, most: float
) -> Sides:
    """A request's own limits are for each frame."""
    most = options.get("max_pixels", max(most, options.get("min_pixels", 0)))
    limits = {"min_pixels": options.get("min_pixels", min(least, most)), "max_pixels": most}
    return images.layout(footage.size, limits, most_tokens=2**31).resized
