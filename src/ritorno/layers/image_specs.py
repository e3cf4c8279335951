"""How a family wants its images resized and cut. media/image/processors.py does the work."""

from dataclasses import dataclass
from typing import Annotated, Literal

from msgspec import Meta

from ritorno.checkpoint.model_config import ModelConfig

LANCZOS, BILINEAR, BICUBIC = 1, 2, 3  # Pillow's numbers, which the settings use too.


SoftTokens = Literal[70, 140, 280, 560, 1120]
MOST_SOFT_TOKENS = 1120


@dataclass(frozen=True)
class ImageTokens:
    image: int
    """It fills an image's positions in the prompt."""
    marker: int
    """The chat template writes it where an image goes."""
    fences: tuple[int, ...] = ()
    """The tokens before and after an image, unless the template writes those itself."""
    margin: str = ""
    """The text outside each of the fences."""


@dataclass(frozen=True)
class ImageSpec:
    tokens: ImageTokens
    patch: int
    merge: int
    """A token is a square of patches, with so many on a side."""
    resampling: int


@dataclass(frozen=True)
class WholeImageSpec(ImageSpec):
    """An image is one item, whose sides are rounded to whole tokens."""

    frames: int
    """How many times the encoder wants each pixel."""
    min_pixels: int
    max_pixels: int


@dataclass(frozen=True)
class TileSpec(ImageSpec):
    """An image is enlarged and cut into square tiles, and then all of it is one more tile."""

    side: int
    longest_edge: int
    splits: bool


@dataclass(frozen=True)
class SquareSpec(ImageSpec):
    """An image is stretched to one square."""

    side: int


@dataclass(frozen=True)
class FilledSpec(ImageSpec):
    """An image keeps its aspect, and is resized to the most whole tokens that a budget holds. The
    encoder takes a patch pixel by pixel, and not colour by colour."""

    budget_tokens: int


def resampling(settings: ModelConfig, default: int) -> int:
    return int(settings.get("resample", Annotated[int, Meta(ge=0, le=5)], default))
