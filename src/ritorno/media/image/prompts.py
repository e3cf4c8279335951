"""Puts images into a prompt."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image

from ritorno.core.errors import CheckpointError, RequestError
from ritorno.core.messages import MediaItem
from ritorno.layers.image_processor import ImageProcessor
from ritorno.media.image.decoding import ImageFile
from ritorno.media.prompts import Expansion, KindPrompts, Room, special_text
from ritorno.text.tokenizer.tokenizer import Tokenizer

QWEN_FENCES = "<|vision_start|>", "<|vision_end|>"


class ImagePrompts(KindPrompts):
    def __init__(self, processor: ImageProcessor, tokenizer: Tokenizer) -> None:
        self.processor, self.option_types = processor, processor.option_types
        tokens, image = processor.tokens, processor.tokens.image
        if (token := tokenizer.token_id(image) if isinstance(image, str) else image) is None:
            raise CheckpointError(f"the tokenizer has no token {image}")
        self.token, self.placeholder = token, special_text(token, "image_token_id", tokenizer)
        opening, closing = "", ""
        if tokens.fences:
            opening = special_text(tokens.fences[0], "boi_token_id", tokenizer)
            closing = special_text(tokens.fences[1], "eoi_token_id", tokenizer)
        self.fences = tokens.margin + opening, closing + tokens.margin
        marker = tokens.marker
        self.marker = marker if isinstance(marker, str) else tokenizer.decode([marker])
        # Other families have Qwen's tokenizer too, and do not use its fences.
        is_qwen = self.marker == "<|image_pad|>"
        self.marker_in_text = (
            self.marker_between(tokenizer, *QWEN_FENCES) if is_qwen else self.marker
        )

    def expand(self, source: object, options: Mapping[str, Any], room: Room) -> Expansion:
        if not isinstance(source, bytes | Image.Image):
            raise RequestError(f"it is of type {type(source).__name__}, not a URL or an image")
        file, processor = ImageFile(source), self.processor
        layout = processor.layout(file.size, options, room.item_tokens)
        room.take(layout.tokens)
        with file.turn:
            image = file.decode(layout.resized)
            # Decoding may have shown that it is stored on its side.
            layout = processor.layout(file.size, options, room.item_tokens)
            pieces = layout.cut(image)
            del image
        items = [item_of(processor, [piece] * processor.frames) for piece in pieces]
        text = layout.text(self.placeholder).join(self.fences)
        label, room.images = processor.label(room.images, options), room.images + 1
        return Expansion(label + layout.arrange(text), items)


def item_of(
    processor: ImageProcessor, frames: Sequence[Image.Image], later_time: int | None = None
) -> MediaItem:
    """There are as many frames as the encoder takes at once."""
    patch, merge = processor.patch, processor.merge
    rows, columns = frames[0].height // (patch * merge), frames[0].width // (patch * merge)
    grid = np.array(frames).reshape(-1, rows, merge, patch, columns, merge, patch, 3)
    # To token and patch, and then to pixel and colour, or else to colour, frame and pixel.
    within = (3, 6, 7, 0) if processor.is_colour_last else (7, 0, 3, 6)
    pixels = grid.transpose(1, 4, 2, 5, *within).tobytes()
    digest = hashlib.sha256(f"{columns} {later_time} ".encode() + pixels).digest()
    return MediaItem(
        0, rows, columns, pixels, digest, later_time=later_time, row_gap=processor.row_gap
    )
