"""Saves what the prefix cache gains, and restores a request's prefix just before its first step.

The tiers are read and written on other threads, so a slow one delays only the requests that wait
for it, and those for a bounded time.
"""

import logging
import time
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field
from functools import partial

from ritorno.core.step import CachedItem
from ritorno.runner.tiered_memory import TieredMemory, name_of
from ritorno.scheduler.restoring import Prefix, placed, prefix_of, restore
from ritorno.scheduler.scheduler import Scheduler
from ritorno.scheduler.sequence import Sequence
from ritorno.tiers.stack import PATIENCE_SECONDS, Found
from ritorno.tiers.worker import Worker

logger = logging.getLogger(__name__)

_PIECE_BYTES = 64 << 20  # The most that a request holds on the host, and copies between two steps.


@dataclass
class _Piece:
    items: list[CachedItem] = field(default_factory=list)
    found: dict[bytes, Found] = field(default_factory=dict)
    needed: list[CachedItem] = field(default_factory=list)
    """All that the request will start from."""
    unsaved: list[CachedItem] = field(default_factory=list)
    """What the device has of its prefix, and a tier has lost."""
    is_last: bool = False


@dataclass
class _Fetch:
    pieces: Iterator[_Piece]
    next_piece: Future[_Piece]


class PrefixTiers:
    def __init__(self, scheduler: Scheduler, memory: TieredMemory, block_size: int) -> None:
        scheduler.has_tiers = True
        self.memory = memory
        scheduler.tier_hits |= dict.fromkeys(memory.names, 0)
        self._scheduler, self._block_size = scheduler, block_size
        self._reader = Worker("ritorno-tier-reader")
        self._fetches: dict[Sequence, _Fetch] = {}
        self._waiting_since = 0.0
        self._hung: Future[object] | None = None

    def before_step(self) -> None:
        """Put what has been read into the prefix cache."""
        for sequence, fetch in [*self._fetches.items()]:
            if fetch.next_piece.done():
                self._waiting_since = time.monotonic()
                self._take(sequence, fetch)
        if self._fetches and time.monotonic() > self._waiting_since + PATIENCE_SECONDS:
            logger.warning("a tier does not answer, so prefixes are recomputed until it does")
            self.give_up()
            self._hung = self._reader.submit(object)

    def start_fetches(self) -> None:
        """For the requests whose turn has come."""
        asking, self._scheduler.asking_tiers = self._scheduler.asking_tiers, []
        if not self._fetches:
            self._waiting_since = time.monotonic()
        for sequence in asking:
            if self._hung and not self._hung.done():
                sequence.awaits_tiers = False
                continue
            pieces = _pieces(self.memory, prefix_of(self._scheduler, sequence, self._block_size))
            self._fetches[sequence] = _Fetch(pieces, self._reader.submit(pieces.__next__))

    def save(self) -> None:
        """Every step that has been scheduled must have been submitted."""
        new, self._scheduler.unsaved = self._scheduler.unsaved, []
        kept = (one for one in dict.fromkeys(new) if self.memory.takes_memory(one[0]))
        if items := tuple(filter(None, (placed(self._scheduler, *one) for one in kept))):
            self.memory.save(items)

    def wait(self, seconds: float) -> None:
        wait([one.next_piece for one in self._fetches.values()], seconds, FIRST_COMPLETED)

    def give_up(self) -> None:
        for sequence, fetch in self._fetches.items():
            fetch.next_piece.cancel()
            sequence.awaits_tiers = False
        self._fetches.clear()

    def _take(self, sequence: Sequence, fetch: _Fetch) -> None:
        scheduler, piece = self._scheduler, fetch.next_piece.result()
        scheduler.unsaved += (item[:2] for item in piece.unsaved)
        if piece.items and not sequence.finished:
            restore(scheduler, piece.items, piece.needed, partial(self._fill, piece.found))
            tiers = [sequence.restored_from, *(one.tier for one in piece.found.values())]
            sequence.restored_from = max(tiers, key=[*scheduler.tier_hits].index)
        if piece.is_last or sequence.finished:
            sequence.awaits_tiers = False
            del self._fetches[sequence]
        else:
            fetch.next_piece = self._reader.submit(fetch.pieces.__next__)

    def _fill(self, found: dict[bytes, Found], items: tuple[CachedItem, ...]) -> list[bool]:
        real = tuple(item for item in items if self.memory.takes_memory(item.kind))
        filled = dict(zip(real, self.memory.restore(real, found), strict=True))
        return [filled.get(item, True) for item in items]


def _pieces(memory: TieredMemory, prefix: Prefix) -> Iterator[_Piece]:
    """This runs on the reader's thread. A model with no attention has blocks that hold nothing."""
    real = [item for item in prefix.items() if memory.takes_memory(item.kind)]
    presence = dict(zip(real, memory.touch(real), strict=True))
    in_tiers = {one for one in prefix.items() if one not in presence or presence[one].is_anywhere}
    needed = prefix.needed(prefix.longest_start(in_tiers))
    unsaved = [item for item in real if item in prefix.on_device and presence[item].is_wanted]
    piece, nbytes = _Piece(needed=needed, unsaved=unsaved), 0
    for item in (one for one in needed if one in in_tiers and one not in prefix.on_device):
        if nbytes >= _PIECE_BYTES:
            yield piece
            piece, nbytes = _Piece(needed=needed), 0
        if item not in presence:
            piece.items.append(item)
        elif found := memory.read(item):
            piece.items.append(item)
            piece.found[name_of(item)] = found
            nbytes += len(found.value)
    piece.is_last = True
    yield piece
