"""What a family says about its GGUF files. Importing this does not import the gguf library.

The converter leaves out what llama.cpp takes as given. Those settings get the family's defaults,
or follow from the tensors that the file has.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from ritorno.checkpoint.gguf.header import Header, Settings, VisionHeader

Rules = Mapping[str, str]
"""From a pattern of a family's names to GGUF's, of which the first that the file has is meant. A
name has no .weight or .bias, and no prefix of the model or of a layer."""


@dataclass(frozen=True)
class Architecture:
    """How to read the files that have one `general.architecture`."""

    model_type: str
    settings: Callable[[Header], Settings] = lambda header: {}
    """Turns metadata into the keys of config.json, beyond those that all families share."""
    pairs_neighbours: bool = False
    """Whether the converter reorders queries and keys, so that rotation pairs neighbours."""
    centered_norms: str = "^$"
    """A pattern for the norms that multiply by 1 + w, to which the converter adds the 1."""
    deals_value_heads: bool = False
    names: Rules = field(default_factory=dict)
    """For the tensors that only this family has."""


@dataclass(frozen=True)
class Projector:
    """How to read a vision file of one `projector_type`, beside a model of one architecture."""

    model_type: str
    """That of the two together."""
    settings: Callable[[VisionHeader, Settings], Settings]
    """Its second argument is the language model's settings, which it may replace."""
    tokens: Mapping[str, str]
    """The text of the token that each key of config.json names."""
    pixels: tuple[int, ...] = ()
    """An image's least and most, as published, since the files do not have them."""
    needed_token: str | None = None
    """It tells a vision model from a plain one of the same architecture."""
    needed_tensor: str = ""
    """A pattern, for a type that some files have in a form that the family does not run."""
    names: Rules = field(default_factory=dict)
    image_settings: Callable[[VisionHeader], Settings] = lambda vision: {}
    """Gives the keys of the image processor, beyond its colours and its `pixels`."""
    head_order: Callable[[int], Sequence[int]] | None = None
    """If the converter reorders queries and keys: where it puts each row of a head of a size."""
    is_colour_last: bool = False
    """Whether the family's patches go pixel by pixel. The converter's go colour by colour."""


Catalog = Mapping[str, Callable[[], Architecture | Projector]]
"""Loads an architecture by its name, and a projector by `ARCHITECTURE+PROJECTOR_TYPE`."""
