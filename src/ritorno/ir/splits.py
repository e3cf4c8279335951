"""How a model's columns and heads are shared out among ranks. No sum is ever split, so a result
has the same bits at any number of ranks."""

import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class Piece(NamedTuple):
    """A run of a whole row's columns, and the rank that supplies it."""

    rank: int
    start_in_rank: int
    start: int
    length: int


class Split:
    """The columns of a row that each rank holds, side by side and in their order. Several ranks may
    hold a column. It is no dataclass, so that the search for a launch's buffers passes it by."""

    def __init__(self, width: int, runs: Iterable[Iterable[range]]) -> None:
        self.width = width
        self.runs = tuple(_merged(own) for own in runs)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Split) and (self.width, self.runs) == (other.width, other.runs)

    def __repr__(self) -> str:
        return f"Split({self.width}, {self.runs})"

    @classmethod
    def evenly(cls, width: int, ranks: int, unit: int = 1) -> "Split":
        """Cut at multiples of `unit` if there are enough. Every rank gets at least one column."""
        unit = unit if width >= unit * ranks else 1
        units = -(-width // unit)
        shares = (_share(units, rank, ranks) for rank in range(ranks))
        runs = ([range(one.start * unit, min(one.stop * unit, width))] for one in shares)
        return cls(width, runs)

    @classmethod
    def joined(cls, splits: Iterable["Split"]) -> "Split":
        width, each = 0, []
        for split in splits:
            each.append([[_moved(run, width) for run in own] for own in split.runs])
            width += split.width
        by_rank = zip(*each, strict=True)
        return cls(width, ([run for own in parts for run in own] for parts in by_rank))

    def count(self, rank: int) -> int:
        return sum(map(len, self.runs[rank]))

    def repeated(self, times: int) -> "Split":
        return Split.joined([self] * times)

    def scaled(self, unit: int) -> "Split":
        """Make so many columns of each."""
        runs = ([range(run.start * unit, run.stop * unit) for run in own] for own in self.runs)
        return Split(self.width * unit, runs)

    def in_units(self, unit: int) -> "Split | None":
        """Take each run of so many columns as one, unless some rank holds only a part of one."""
        runs = ([range(run.start // unit, run.stop // unit) for run in own] for own in self.runs)
        coarse = Split(self.width // unit, runs)
        return coarse if coarse.scaled(unit) == self else None

    def window(self, start: int, stop: int) -> "Split":
        runs = (
            [_moved(range(max(run.start, start), min(run.stop, stop)), -start) for run in own]
            for own in self.runs
        )
        return Split(stop - start, runs)

    def mask(self, rank: int) -> NDArray[np.bool]:
        is_own = np.zeros(self.width, bool)
        for run in self.runs[rank]:
            is_own[run.start : run.stop] = True
        return is_own

    def pieces(self) -> Iterator[Piece]:
        """Cover the row once, from its first column to its last."""
        offers = []
        for rank, own in enumerate(self.runs):
            held = 0
            for run in own:
                offers.append((run.start, rank, run.stop, held))
                held += len(run)
        covered = 0
        for start, rank, stop, held in sorted(offers):
            if stop > covered:
                yield Piece(rank, held + covered - start, covered, stop - covered)
                covered = stop

    @functools.cached_property
    def table(self) -> NDArray[np.int64]:
        """For a kernel: each rank's count, the number of pieces, and then their fields."""
        pieces = [*self.pieces()]
        counts = map(self.count, range(len(self.runs)))
        return np.array([*counts, len(pieces), *(word for one in pieces for word in one)], np.int64)


def split_heads(groups: int, heads: int, ranks: int) -> tuple[Split, Split]:
    """Share out heads that come in equal groups, as query heads do by their KV head. A rank gets
    whole groups, or else some heads of one group. Return the groups' split, and the heads'."""
    by_group, size = Split.evenly(groups, ranks), heads // groups
    runs = []
    for rank, own in enumerate(by_group.runs):
        (run,), sharers = own, by_group.runs.count(own)
        within = _share(len(run) * size, rank - by_group.runs.index(own), sharers)
        runs.append([_moved(within, run.start * size)])
    return by_group, Split(heads, runs)


@dataclass(eq=False)
class Channel:
    """One rank's end of a connection among some ranks. All must use it in the same order."""

    members: tuple[int, ...] = (0,)
    """Their numbers among all the model's ranks."""
    rank: int = 0
    """Its own place among the members."""
    owner: Any = None
    """The back end's own object, once the members have met."""

    @property
    def size(self) -> int:
        return len(self.members)


@dataclass(frozen=True)
class Place:
    """The part of a model that one rank holds."""

    group: Channel
    """It joins the ranks that share out the same layers."""
    splits_experts: bool = False
    """Whether a rank holds some whole experts, and not a part of each."""
    stage: int = 0
    stages: int = 1
    ring: tuple[Channel, ...] = ()
    """With several stages, the channel from the one before and the channel to the one after."""

    def own_heads(self, groups: int, heads: int) -> int:
        return split_heads(groups, heads, self.group.size)[1].count(self.group.rank)


WHOLE = Place(Channel())


def _share(count: int, rank: int, ranks: int) -> range:
    first = count * rank // ranks
    return range(first, max(count * (rank + 1) // ranks, first + 1))


def _moved(run: range, by: int) -> range:
    return range(run.start + by, run.stop + by)


def _merged(runs: Iterable[range]) -> tuple[range, ...]:
    merged: list[range] = []
    for run in filter(None, runs):
        if merged and merged[-1].stop == run.start:
            run = range(merged.pop().start, run.stop)
        merged.append(run)
    return tuple(merged)
