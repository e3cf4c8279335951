"""Which media items' embeddings are on the device, and which a step may add."""

import hashlib
from collections import OrderedDict
from collections.abc import Iterable

from ritorno.core.limits import MediaLimits
from ritorno.core.messages import MediaItem
from ritorno.core.step import MEDIA, NO_SLOT, Chunk, Encoding, OnCached
from ritorno.scheduler.sequence import Sequence


class MediaCache:
    """An item is found by its content. One that the step being scheduled uses stays, and of the
    others the least recently used makes way. One lost between two chunks is encoded again."""

    def __init__(self, limits: MediaLimits, on_cached: OnCached) -> None:
        self._on_cached = on_cached
        self._limits = limits
        self._rows_of: OrderedDict[bytes, list[int]] = OrderedDict()  # Least recently used first.
        self._free_rows: list[int] = []
        self._in_step: dict[bytes, int] = {}  # With their tokens.
        self._encoded_tokens = 0
        self.forget()

    def begin_step(self, running: Iterable[Sequence]) -> None:
        self._in_step.clear()
        self._encoded_tokens = 0

    def forget(self) -> None:
        self._rows_of.clear()
        self._free_rows = list(reversed(range(self._limits.cache_tokens)))

    def reach(self, sequence: Sequence, start: int, end: int) -> int:
        """`end`, or sooner the start of the first item that this step cannot have."""
        items = sequence.media_in(start, end)
        if not items:
            return end
        used, encoded = dict(self._in_step), self._encoded_tokens
        for item in items:
            if (key := key_of(sequence, item)) in used:
                continue
            used[key] = item.tokens
            over_budget = False
            if key not in self._rows_of:
                over_budget = 0 < encoded > self._limits.step_tokens - item.tokens
                encoded += item.tokens
            if over_budget or sum(used.values()) > self._limits.cache_tokens:
                return max(start, item.start)
        return end

    def whole_end(self, sequence: Sequence, start: int, end: int, limit: int) -> int:
        """Move the end of a chunk out of an item whose tokens see each other: back to its start, or
        if the chunk would then be empty, on to its end. If that is past `limit`, it is empty."""
        items = sequence.media_in(end, end) if self._limits.is_seen_whole and end > start else ()
        if not items or items[0].is_audio:
            return end
        (item,) = items
        return item.end if item.start <= start and item.end <= limit else max(item.start, start)

    def attach(self, sequence: Sequence, chunk: Chunk) -> tuple[Chunk, list[Encoding]]:
        """Tell a chunk where its items are, and list those that must be encoded first."""
        if not chunk.is_prefill:
            return chunk, []
        rows, encodings = self._claim(sequence, chunk.start, chunk.end)
        return chunk._replace(media_rows=rows), encodings

    def _claim(
        self, sequence: Sequence, start: int, end: int
    ) -> tuple[tuple[int, ...], list[Encoding]]:
        """For positions within reach, return their rows and what must be encoded for them."""
        items = sequence.media_in(start, end)
        if not items:
            return (), []
        for item in items:  # First, so that none of these makes way for another.
            self._in_step[key := key_of(sequence, item)] = item.tokens
            if key in self._rows_of:
                self._rows_of.move_to_end(key)
        encodings, rows = [], [NO_SLOT] * (end - start)
        for item in items:
            if (key := key_of(sequence, item)) not in self._rows_of:
                self._rows_of[key] = self._allocate(item.tokens)
                self._encoded_tokens += item.tokens
                encodings.append(Encoding(item, tuple(self._rows_of[key])))
                self._on_cached(MEDIA, key)
            first, stop = max(item.start, start), min(item.end, end)
            own_rows = _by_position(item, self._rows_of[key])[
                first - item.start : stop - item.start
            ]
            rows[first - start : stop - start] = own_rows
        return tuple(rows), encodings

    def rows_of(self, key: bytes) -> tuple[int, ...]:
        return tuple(self._rows_of.get(key, ()))

    def add(self, key: bytes, tokens: int) -> tuple[int, ...]:
        """Between steps, for an item that the caller fills or else removes."""
        self._rows_of[key] = self._allocate(tokens)
        return self.rows_of(key)

    def remove(self, key: bytes) -> None:
        self._free_rows += self._rows_of.pop(key, [])

    def _allocate(self, tokens: int) -> list[int]:
        while len(self._free_rows) < tokens:
            self._free_rows += self._rows_of.popitem(last=False)[1]
        return [self._free_rows.pop() for _ in range(tokens)]


class ClipCache(MediaCache):
    """The allocator of the cross-attention cache. A row is a slot, which holds a whole clip. There
    are more of them than running requests, so only a clip that none reads makes way."""

    def begin_step(self, running: Iterable[Sequence]) -> None:
        super().begin_step(running)
        for sequence in running:
            if (key := key_of(sequence, *sequence.request.media)) in self._rows_of:
                self._rows_of.move_to_end(key)

    def reach(self, sequence: Sequence, start: int, end: int) -> int:
        return end if super().reach(sequence, 0, 1) else start

    def attach(self, sequence: Sequence, chunk: Chunk) -> tuple[Chunk, list[Encoding]]:
        (slot,), encodings = self._claim(sequence, 0, 1)
        return chunk._replace(clip_slot=slot), encodings


def media_cache_for(limits: MediaLimits, on_cached: OnCached) -> MediaCache:
    return (ClipCache if limits.is_cross_attended else MediaCache)(limits, on_cached)


def key_of(sequence: Sequence, item: MediaItem) -> bytes:
    # Salted like prefixes, or a quick reply would show that someone else had sent the image.
    return hashlib.sha256(item.digest + ascii(sequence.request.cache_salt).encode()).digest()


def _by_position(item: MediaItem, rows: list[int]) -> list[int]:
    if not item.row_gap:
        return rows
    gap, lines = [NO_SLOT] * item.row_gap, range(0, item.tokens, item.columns)
    return [row for first in lines for row in rows[first : first + item.columns] + gap]
