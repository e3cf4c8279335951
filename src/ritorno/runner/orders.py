"""What the leader has the other ranks' runners do."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ritorno.core.step import CachedItem, Step
from ritorno.graphs.plan import GraphKey

Masks = Mapping[int, Sequence[bytes]]
"""For each row that follows a grammar, the mask for its next token and then those after each of its
drafts. The latter may be missing."""


class Draft(NamedTuple):
    step: Step


class Submit(NamedTuple):
    step: Step | None
    """None for the one that was drafted last."""
    masks: Masks


class Recapture(NamedTuple):
    sizes: tuple[int, ...]


class Check(NamedTuple):
    key: GraphKey
    tokens: int


class Time(NamedTuple):
    key: GraphKey
    repeats: int


class Save(NamedTuple):
    items: tuple[CachedItem, ...]


class Restore(NamedTuple):
    items: tuple[CachedItem, ...]


class Flush(NamedTuple):
    clears: bool


class Update(NamedTuple):
    folder: str


class Sleep(NamedTuple):
    keeps_weights: bool


class Wake(NamedTuple):
    pass


Order = Draft | Submit | Recapture | Check | Time | Save | Restore | Flush | Update | Sleep | Wake
