"""Puts videos into a prompt. The vision encoder takes their frames as it takes images."""

import math
from collections.abc import Mapping
from typing import Any

from ritorno.checkpoint.model_config import ModelConfig
from ritorno.core.errors import RequestError
from ritorno.core.messages import MediaItem
from ritorno.layers.video_processor import VideoProcessor
from ritorno.media.image.prompts import QWEN_FENCES, ImagePrompts, item_of
from ritorno.media.prompts import Expansion, KindPrompts, Room
from ritorno.media.video.decoding import TURNS, open_video
from ritorno.text.tokenizer.tokenizer import Tokenizer


class VideoPrompts(KindPrompts):
    def __init__(
        self,
        processor: VideoProcessor,
        images: ImagePrompts,
        image_settings: ModelConfig,
        tokenizer: Tokenizer,
    ) -> None:
        self._processor, self._images = processor, images.processor
        self.option_types, self.marker = processor.option_types, processor.marker
        self.marker_in_text = self.marker_between(tokenizer, *QWEN_FENCES)
        self.replaces_marker_in_text = processor.writes_qwen_fences
        self._fences = QWEN_FENCES if processor.writes_qwen_fences else images.fences
        self.token, self.placeholder = images.token, images.placeholder
        if processor.marker_fills and (own := tokenizer.token_id(self.marker)) is not None:
            self.token, self.placeholder = own, self.marker
        both = processor.settings.values, image_settings.values
        keys = {"image_mean", "image_std", "rescale_factor"}.intersection(*both)
        self._differences = sorted(key for key in keys if both[0][key] != both[1][key])

    def expand(self, source: object, options: Mapping[str, Any], room: Room) -> Expansion:
        for key in self._differences:
            raise RequestError(f"the checkpoint's {key} is not the same for video as for images")
        images, items, frames = self._images, list[MediaItem](), []
        with TURNS:
            video = open_video(source)
            layout = self._processor.layout(video.footage, options, images)
            if (tokens := math.prod(layout.sizes[-1]) // images.token_side**2) > room.item_tokens:
                raise RequestError(
                    f"a frame takes {tokens:,} tokens; the limit is {room.item_tokens:,}"
                )
            room.take(tokens * len(layout.frames) // images.frames)
            for frame in video.frames(layout.frames):
                for size in layout.sizes:
                    frame = frame.resize(size, images.resampling)
                frames.append(frame)
                if len(frames) == images.frames:
                    time = layout.times[len(items)] if layout.times and items else None
                    items.append(item_of(images, frames, time))
                    frames = []
        return Expansion(layout.text((self.placeholder * tokens).join(self._fences)), items)
