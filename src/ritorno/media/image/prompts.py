"""Puts images into a prompt's text and tokens."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image

from ritorno.core.config import EngineConfig, Limits
from ritorno.core.errors import CheckpointError, ConfigError, RequestError, RitornoError
from ritorno.core.fields import convert
from ritorno.core.messages import MediaItem
from ritorno.core.request_limits import MAX_IMAGE_TOKENS
from ritorno.layers.image_processor import ImageProcessor
from ritorno.media.image.decoding import ImageFile
from ritorno.media.image.sources import ImageSources
from ritorno.text.tokenizer.tokenizer import Tokenizer


class ImagePrompts:
    def __init__(
        self, config: EngineConfig, processor: ImageProcessor, tokenizer: Tokenizer
    ) -> None:
        self._processor, self._most_item_tokens = processor, MAX_IMAGE_TOKENS
        self._sources = ImageSources(config)
        self._tokenizer = tokenizer
        self._max_images = config.max_images
        tokens, self._token = processor.tokens, processor.tokens.image
        self._placeholder = _text_of(tokens.image, "image_token_id", tokenizer)
        opening, closing = "", ""
        if tokens.fences:
            opening = _text_of(tokens.fences[0], "boi_token_id", tokenizer)
            closing = _text_of(tokens.fences[1], "eoi_token_id", tokenizer)
        self._opening, self._closing = tokens.margin + opening, closing + tokens.margin
        self._marker = tokenizer.decode([tokens.marker])
        around = "<|vision_start|>", "<|vision_end|>"  # Qwen's templates write these themselves.
        self.marker_in_text = self._marker
        if all(tokenizer.token_id(one) is not None for one in around):
            self.marker_in_text = self._marker.join(around)
        self._defaults = self._checked(config.mm_processor_kwargs or {}, ConfigError)

    def limit_items(self, limits: Limits) -> None:
        """An image that the memory cannot hold is refused, and never shrunk, since the answer would
        then depend on what was free. One that overruns the context is refused as a text is."""
        if limits.media and limits.media.item_tokens < limits.max_model_len:
            self._most_item_tokens = limits.media.item_tokens

    def encode(
        self,
        text: str,
        images: Sequence[object],
        options: Mapping[str, Any],
        add_special_tokens: bool,
        max_tokens: int,
    ) -> tuple[list[int], tuple[MediaItem, ...]]:
        """`text` has a placeholder for each image, which is a URL, a file's bytes or Pillow's."""
        options = self._defaults | self._checked(options, RequestError)
        if len(images) > self._max_images:
            raise RequestError(
                f"the prompt has {len(images):,} images; "
                f"--limit-mm-per-prompt is {self._max_images:,}",
                "messages",
            )
        expanded, *after_each = text.split(self._marker)
        if self._marker != self._placeholder and self._placeholder in text:
            raise RequestError(f"a prompt with images cannot hold {self._placeholder}", "messages")
        if len(after_each) != len(images):
            raise RequestError(
                f"the prompt has {len(images):,} images and {self._marker} "
                f"{len(after_each):,} times; it needs one for each image",
                "messages",
            )
        pieces: list[Image.Image] = []
        image_tokens = 0
        for number, (source, after) in enumerate(zip(images, after_each, strict=True), 1):
            try:
                file = self._open(source)
                layout = self._processor.layout(file.size, options, self._most_item_tokens)
                _require_room(image_tokens := image_tokens + layout.tokens, max_tokens)
                with file.turn:
                    image = file.decode(layout.resized)
                    # Decoding may have shown that it is stored on its side.
                    layout = self._processor.layout(file.size, options, self._most_item_tokens)
                    pieces += layout.cut(image)
                    del image
            except RequestError as problem:
                message = f"image {number}: {problem}"
                raise RequestError(message, "messages", problem.code, problem.status) from None
            expanded += self._opening + layout.text(self._placeholder) + self._closing + after

        tokens = self._tokenizer.encode(expanded, add_special_tokens)
        items: list[MediaItem] = []
        for piece in pieces:
            items.append(
                self._item(piece, tokens.index(self._token, items[-1].end if items else 0))
            )
        return tokens, tuple(items)

    def _checked(self, options: Mapping[str, Any], error: type[RitornoError]) -> dict[str, Any]:
        types = self._processor.option_types
        for key in options.keys() - types.keys():
            raise error(
                f"mm_processor_kwargs has {key!r}; this model takes {', '.join(types) or 'none'}"
            )
        given = {key: value for key, value in options.items() if value is not None}
        return {key: convert(value, types[key], key, error) for key, value in given.items()}

    def _open(self, source: object) -> ImageFile:
        if isinstance(source, str):
            return ImageFile(self._sources.read(source))
        if not isinstance(source, bytes | Image.Image):
            raise RequestError(f"it is of type {type(source).__name__}, not a URL or an image")
        return ImageFile(source)

    def _item(self, image: Image.Image, start: int) -> MediaItem:
        patch, merge = self._processor.patch, self._processor.merge
        rows, columns = image.height // (patch * merge), image.width // (patch * merge)
        grid = np.asarray(image).reshape(rows, merge, patch, columns, merge, patch, 3, 1)
        if self._processor.is_colour_last:
            pixels = grid.transpose(0, 3, 1, 4, 2, 5, 6, 7).tobytes()
        else:  # To token, patch, colour, frame and pixel.
            ordered = grid.transpose(0, 3, 1, 4, 6, 7, 2, 5)
            pixels = ordered.repeat(self._processor.frames, 5).tobytes()
        digest = hashlib.sha256(columns.to_bytes(4) + pixels).digest()
        return MediaItem(start, rows, columns, pixels, digest)


def _text_of(token: int, key: str, tokenizer: Tokenizer) -> str:
    text = tokenizer.decode([token])
    if tokenizer.encode(text * 2, add_special_tokens=False) != [token] * 2:
        raise CheckpointError(f"{key} {token} is no special token of the tokenizer")
    return text


def _require_room(all_tokens: int, max_tokens: int) -> None:
    if all_tokens > max_tokens:
        raise RequestError(
            f"the images so far take {all_tokens:,} tokens; --max-model-len is {max_tokens:,}",
            code="context_length_exceeded",
        )
