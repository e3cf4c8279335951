"""Integers that a vision encoder has the host work out from the grid of each item in a batch."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

Grid = tuple[int, int]
"""An item's rows and columns of tokens."""
NO_ROW = -1


@dataclass(frozen=True)
class RowMap:
    entries: Callable[[Grid], Iterable[int]]
    per_token: int = 0
    per_item: int = 0
    """An item has so many entries for each of its tokens, and so many more."""
    source: tuple[int, int] = (0, 0)
    """The same two counts for the buffer whose rows the entries are. They count from the item's
    first row there."""
    width: int = 1
    are_lengths: bool = False
    """If so, the encoder gets the cumulative offsets of segments with these lengths."""


def item_offsets(per_token: int, per_item: int = 0) -> RowMap:
    return RowMap(lambda grid: [math.prod(grid) * per_token + per_item], 0, 1, are_lengths=True)


def counting(per_token: int) -> RowMap:
    """Make a map that only lends its number of live rows to a view of another buffer."""
    return RowMap(lambda grid: [0] * (per_token * math.prod(grid)), per_token)


def patch_places(grid: Grid, merge: int) -> Iterator[tuple[int, int]]:
    """Give the row and the column of each of an item's patches, in the encoder's order."""
    for row, column, down, across in itertools.product(*map(range, (*grid, merge, merge))):
        yield row * merge + down, column * merge + across
