"""How a family resizes an image, cuts it up and writes it into a prompt."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

from msgspec import Meta

from ritorno.checkpoint.model_config import ModelConfig
from ritorno.core.errors import RequestError

if TYPE_CHECKING:  # A model that takes no images starts sooner without it.
    from PIL.Image import Image

LANCZOS, BILINEAR, BICUBIC = 1, 2, 3  # Pillow's numbers, which the settings use too.

Sides = tuple[int, int]
"""A width and a height in pixels."""


@dataclass(frozen=True)
class ImageTokens:
    image: int
    """The token that fills an image's positions in the prompt."""
    marker: int
    """The token that the chat template writes where an image goes."""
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

    def as_one_item(self, columns: int, rows: int) -> Layout:
        size, tokens = (columns * self.token_side, rows * self.token_side), columns * rows
        return Layout(
            lambda token: token * tokens,
            tokens,
            size,
            lambda one: [one.resize(size, self.resampling)],
        )


def require_room(tokens: int, most_tokens: int) -> None:
    if tokens > most_tokens:
        raise RequestError(
            f"it takes {tokens:,} tokens; the limit is {most_tokens:,}; send a smaller one"
        )


def resampling(settings: ModelConfig, default: int) -> int:
    return int(settings.get("resample", Annotated[int, Meta(ge=0, le=5)], default))
