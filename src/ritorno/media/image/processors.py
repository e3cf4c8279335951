"""Resizes an image, cuts it up and writes it into a prompt, as its family's spec asks."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from msgspec import Meta
from PIL import Image

from ritorno.core.errors import RequestError
from ritorno.core.request_limits import MAX_IMAGE_TOKENS
from ritorno.layers.image_specs import (
    FilledSpec,
    ImageSpec,
    SoftTokens,
    SquareSpec,
    TileSpec,
    WholeImageSpec,
)
from ritorno.media.image.decoding import Size

_Pixels = Annotated[int, Meta(ge=1, le=2**31 - 1)]
_MAX_ASPECT_RATIO = 200


@dataclass(frozen=True)
class Layout:
    """What an image will become. It is known before any resizing is paid for."""

    text: str
    """Replaces the placeholder in the prompt."""
    tokens: int
    resized: Size
    """The image is first resized to this, so it need not be decoded any larger."""
    cut: Callable[[Image.Image], list[Image.Image]]
    """Makes its items."""


class Processor(ABC):
    option_types: Mapping[str, Any] = {}
    frames = 1
    """How many times the encoder wants each pixel."""
    is_colour_last = False
    max_item_tokens = MAX_IMAGE_TOKENS
    """The most in one item that the engine has room for."""

    def __init__(self, spec: ImageSpec) -> None:
        self.patch, self.merge = spec.patch, spec.merge
        self._resampling = Image.Resampling(spec.resampling)

    @abstractmethod
    def layout(self, size: Size, placeholder: str, options: Mapping[str, Any]) -> Layout: ...

    def _as_one_item(self, columns: int, rows: int, placeholder: str) -> Layout:
        side, tokens = self.patch * self.merge, columns * rows
        size = columns * side, rows * side
        return Layout(
            placeholder * tokens, tokens, size, lambda image: [image.resize(size, self._resampling)]
        )


class WholeImages(Processor):
    option_types: Mapping[str, Any] = {"min_pixels": _Pixels, "max_pixels": _Pixels}

    def __init__(self, spec: WholeImageSpec) -> None:
        super().__init__(spec)
        self.frames, self._least, self._most = spec.frames, spec.min_pixels, spec.max_pixels

    def layout(self, size: Size, placeholder: str, options: Mapping[str, Any]) -> Layout:
        side, area = self.patch * self.merge, math.prod(size)
        most = options.get("max_pixels", min(self._most, MAX_IMAGE_TOKENS * side**2))
        least = options.get("min_pixels", min(self._least, most))
        if least > most:
            raise RequestError(f"min_pixels is {least:,}, above the max_pixels of {most:,}")
        if max(size) > _MAX_ASPECT_RATIO * min(size):
            raise RequestError(
                f"it has {size[0]:,} x {size[1]:,} pixels; one side may be at most "
                f"{_MAX_ASPECT_RATIO} times the other"
            )
        grid = [round(length / side) for length in size]
        if math.prod(grid) * side**2 > most:
            grid = [max(1, math.floor(length / math.sqrt(area / most) / side)) for length in size]
        elif math.prod(grid) * side**2 < least:
            grid = [math.ceil(length * math.sqrt(least / area) / side) for length in size]
        if (tokens := math.prod(grid)) > self.max_item_tokens:
            raise RequestError(
                f"it takes {tokens:,} tokens; the limit is {self.max_item_tokens:,}; send a "
                "smaller one, or set max_pixels in mm_processor_kwargs to "
                f"{self.max_item_tokens * side**2}"
            )
        return self._as_one_item(grid[0], grid[1], placeholder)


class Squares(Processor):
    def __init__(self, spec: SquareSpec) -> None:
        super().__init__(spec)
        self._side_tokens = spec.side // (spec.patch * spec.merge)

    def layout(self, size: Size, placeholder: str, options: Mapping[str, Any]) -> Layout:
        return self._as_one_item(self._side_tokens, self._side_tokens, placeholder)


class FilledBudgets(Processor):
    option_types: Mapping[str, Any] = {"max_soft_tokens": SoftTokens}
    is_colour_last = True

    def __init__(self, spec: FilledSpec) -> None:
        super().__init__(spec)
        self._budget = spec.budget_tokens

    def layout(self, size: Size, placeholder: str, options: Mapping[str, Any]) -> Layout:
        budget = options.get("max_soft_tokens", self._budget)
        if budget > self.max_item_tokens:
            raise RequestError(
                f"max_soft_tokens is {budget:,}; this server's memory and --max-num-batched-tokens "
                f"allow {self.max_item_tokens:,}"
            )
        side = self.patch * self.merge
        factor = math.sqrt(budget * side**2 / math.prod(size))
        grid = [math.floor(factor * length / side) for length in size]
        if not all(grid):
            longer = min(max(size) // min(size), budget)
            grid = [longer, 1] if size[0] > size[1] else [1, longer]
        return self._as_one_item(grid[0], grid[1], placeholder)


class Tiles(Processor):
    option_types: Mapping[str, Any] = {"do_image_splitting": bool}

    def __init__(self, spec: TileSpec) -> None:
        super().__init__(spec)
        self._side, self._edge, self._splits = spec.side, spec.longest_edge, spec.splits

    def layout(self, size: Size, placeholder: str, options: Mapping[str, Any]) -> Layout:
        side = self._side
        enlarged = _with_long_edge(size, self._edge, lambda short: max(1, short + short % 2))
        whole = _with_long_edge(
            enlarged, _round_up(self._edge, side), lambda short: _round_up(max(short, 1), side)
        )
        splits = options.get("do_image_splitting", self._splits) and whole != (side, side)
        columns, rows = (whole[0] // side, whole[1] // side) if splits else (0, 0)

        def cut(image: Image.Image) -> list[Image.Image]:
            image = image.resize(enlarged, self._resampling)
            if splits:
                image = image.resize(whole, self._resampling)
            corners = [
                (column * side, row * side) for row in range(rows) for column in range(columns)
            ]
            tiles = [image.crop((x, y, x + side, y + side)) for x, y in corners]
            return [*tiles, image.resize((side, side), self._resampling)]

        tile_tokens = (side // (self.patch * self.merge)) ** 2
        fence, tile = "<fake_token_around_image>", placeholder * tile_tokens
        lines = [
            "".join(f"{fence}<row_{row + 1}_col_{column + 1}>{tile}" for column in range(columns))
            for row in range(rows)
        ]
        text = "\n".join([*lines, "\n"] if splits else []) + f"{fence}<global-img>{tile}{fence}"
        return Layout(text, (rows * columns + 1) * tile_tokens, enlarged, cut)


def _round_up(value: int, step: int) -> int:
    return value + -value % step


def _with_long_edge(size: Size, edge: int, adjust: Callable[[int], int]) -> Size:
    """The short edge is rounded down as transformers does it, and then adjusted."""
    aspect = size[0] / size[1]
    return (edge, adjust(int(edge / aspect))) if aspect >= 1 else (adjust(int(edge * aspect)), edge)


_PROCESSORS: Mapping[type[ImageSpec], Callable[[Any], Processor]] = {
    FilledSpec: FilledBudgets,
    SquareSpec: Squares,
    TileSpec: Tiles,
    WholeImageSpec: WholeImages,
}


def processor_for(spec: ImageSpec) -> Processor:
    return _PROCESSORS[type(spec)](spec)
