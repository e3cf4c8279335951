"""How a family resizes an image, cuts it up and writes it into a prompt."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

from msgspec import Meta

from ritorno.checkpoint.model_config import ModelConfig
from ritorno.core.errors import CheckpointError, RequestError

if TYPE_CHECKING:  # A model that takes no images starts sooner without it.
    from PIL.Image import Image

LANCZOS, BILINEAR, BICUBIC = 1, 2, 3  # Pillow's numbers, which the settings use too.

Sides = tuple[int, int]
"""A width and a height in pixels."""
TileCount = Annotated[int, Meta(ge=1, le=100)]


@dataclass(frozen=True)
class ImageTokens:
    image: int | str
    """The token that fills an image's positions in the prompt, or its text."""
    marker: int | str
    """The token that the chat template writes where an image goes, or its text."""
    fences: tuple[int, ...] = ()
    """The tokens before and after an image, unless the template writes those itself."""
    margin: str = ""
    """The text outside each of the fences."""


@dataclass(frozen=True)
class Layout:
    """What an image will become, which is known before any resizing is paid for."""

    text: Callable[[str], str]
    """Makes its part of the prompt, given the text of the image token."""
    tokens: int
    resized: Sides
    """The image is first resized to this, so it need not be decoded any larger."""
    cut: Callable[["Image"], list["Image"]]
    """Makes the items that the encoder takes."""
    arrange: Callable[[str], str] = str
    """Makes all its part of the prompt from the text with its fences, if that is only a piece."""


@dataclass(frozen=True)
class ImageProcessor(ABC):
    option_types: ClassVar[Mapping[str, Any]] = {}
    """The keys of `mm_processor_kwargs` that it takes."""
    is_colour_last: ClassVar[bool] = False
    """Whether the encoder takes a patch pixel by pixel, and not colour by colour."""
    row_gap: ClassVar[int] = 0
    """The tokens of text that it writes between an item's rows."""

    tokens: ImageTokens
    patch: int
    merge: int
    """A token is a square of patches, with so many on a side."""
    resampling: int

    @property
    def token_side(self) -> int:
        return self.patch * self.merge

    @property
    def frames(self) -> int:
        """How many times the encoder wants each pixel."""
        return 1

    @abstractmethod
    def layout(self, size: Sides, options: Mapping[str, Any], most_tokens: int) -> Layout:
        """`most_tokens` is the largest item that the engine has room for."""

    def label(self, number: int, options: Mapping[str, Any]) -> str:
        """Return what stands before a prompt's image of this number, counting from 0."""
        return ""

    def as_one_item(self, columns: int, rows: int) -> Layout:
        size, tokens = (columns * self.token_side, rows * self.token_side), columns * rows
        return Layout(
            lambda token: token * tokens,
            tokens,
            size,
            lambda one: [one.resize(size, self.resampling)],
        )


def tiles_of(image: "Image", tile: Sides) -> list["Image"]:
    """Cut it up in reading order."""
    lefts, tops = (range(0, whole, own) for whole, own in zip(image.size, tile, strict=True))
    return [image.crop((x, y, x + tile[0], y + tile[1])) for y in tops for x in lefts]


def grids_of(least: int, most: int) -> list[tuple[int, int]]:
    """List the columns and rows that make so many tiles, the fewest first."""
    sides = range(1, most + 1)
    grids = ((one, other) for one in sides for other in sides if least <= one * other <= most)
    return sorted(grids, key=math.prod)


def closest_grid(size: Sides, tile: int, least: int, most: int) -> tuple[int, int]:
    """Of two grids equally near the image's shape, the larger wins if the image half fills it."""
    if least > most:
        raise RequestError(f"it cannot have at least {least} tiles and at most {most}")
    best, best_gap = (1, 1), math.inf
    for columns, rows in grids_of(least, most):
        gap = abs(size[0] / size[1] - columns / rows)
        is_half_full = 2 * math.prod(size) > tile**2 * columns * rows
        if gap < best_gap or (gap == best_gap and is_half_full):
            best, best_gap = (columns, rows), gap
    return best


def require_side(settings: ModelConfig, side: int) -> None:
    """For a processor whose tiles must be of the encoder's size."""
    size = settings.section("size", is_optional=True)
    if (size.size("width", side), size.size("height", side)) != (side, side):
        raise CheckpointError(f"size in {settings.file_name} is not the encoder's {side} pixels")


def require_room(tokens: int, most_tokens: int) -> None:
    if tokens > most_tokens:
        raise RequestError(
            f"it takes {tokens:,} tokens; the limit is {most_tokens:,}; send a smaller one"
        )


def resampling(settings: ModelConfig, default: int) -> int:
    return int(settings.get("resample", Annotated[int, Meta(ge=0, le=5)], default))
