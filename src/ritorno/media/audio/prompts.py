"""Puts audio into a prompt."""

import math
from collections.abc import Mapping
from typing import Any

from ritorno.core.request_limits import MAX_AUDIO_SECONDS
from ritorno.layers.audio_processor import SAMPLE_RATE, AudioProcessor
from ritorno.media.audio.decoding import read_audio
from ritorno.media.audio.frames import frame_samples, items_of
from ritorno.media.prompts import Expansion, KindPrompts, Room, special_text
from ritorno.text.tokenizer.tokenizer import Tokenizer


class AudioPrompts(KindPrompts):
    def __init__(self, processor: AudioProcessor, tokenizer: Tokenizer) -> None:
        self._processor, self.token = processor, processor.token
        self.marker = self.placeholder = special_text(self.token, "audio_token_id", tokenizer)
        fences = [special_text(one, "a token around audio", tokenizer) for one in processor.fences]
        self._fences = fences or ["", ""]
        self.marker_in_text = self.marker_between(tokenizer, "<|audio_start|>", "<|audio_end|>")

    def expand(self, source: object, options: Mapping[str, Any], room: Room) -> Expansion:
        processor, shape = self._processor, self._processor.shape
        item_seconds = shape.item_frames * frame_samples(processor) / SAMPLE_RATE
        count = 1 if processor.is_one_item else room.most / shape.tokens(shape.item_frames)
        samples = read_audio(source, min(math.ceil(count * item_seconds), MAX_AUDIO_SECONDS))
        items = items_of(processor, samples)
        room.take(tokens := sum(item.tokens for item in items))
        return Expansion((self.placeholder * tokens).join(self._fences), items)
