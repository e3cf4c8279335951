"""Which items a sequence would take from the tiers, and where they go in the prefix cache. Once
they are there, it finds them as it would any others."""

from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass

from ritorno.core.step import MEDIA, NO_SLOT, STATE, CachedItem
from ritorno.scheduler.block_pool import BlockPool
from ritorno.scheduler.media_cache import ClipCache, key_of
from ritorno.scheduler.scheduler import Scheduler
from ritorno.scheduler.sequence import Sequence


@dataclass(frozen=True)
class Prefix:
    """All that a sequence could reuse. Nothing changes it, so any thread may read it."""

    block_size: int
    blocks: dict[int, list[CachedItem]]
    """By kind, an item for each of its full blocks. Snapshots are among them."""
    first_needed: Mapping[int, Callable[[int], int]]
    """By kind, the first of those that a start at a position reads."""
    media: list[tuple[int, CachedItem]]
    """Each with the end of the tokens that read it."""
    on_device: frozenset[CachedItem]

    def items(self) -> list[CachedItem]:
        blocks = [
            item for same_place in zip(*self.blocks.values(), strict=True) for item in same_place
        ]
        return blocks + [item for _, item in self.media]

    def longest_start(self, in_tiers: Container[CachedItem]) -> int:
        """Return the most blocks that it could skip."""
        runs = dict.fromkeys(self.blocks, 0)  # Of items that are at hand, up to the last block.
        longest = 0
        for count, same_place in enumerate(zip(*self.blocks.values(), strict=True), 1):
            for item in same_place:
                runs[item.kind] = (
                    runs[item.kind] + 1 if item in self.on_device or item in in_tiers else 0
                )
            position = count * self.block_size
            if all(
                count - runs[kind] <= first(position) for kind, first in self.first_needed.items()
            ):
                longest = count
        return longest

    def needed(self, count: int) -> list[CachedItem]:
        """List what a start after so many blocks reads."""
        position = count * self.block_size
        spans = (
            own[self.first_needed[kind](position) : count] for kind, own in self.blocks.items()
        )
        blocks = [item for span in spans for item in span] if count else []
        return [*blocks, *dict.fromkeys(item for end, item in self.media if end > position)]


def prefix_of(scheduler: Scheduler, sequence: Sequence, block_size: int) -> Prefix:
    count = sequence.next_logit // block_size
    digests = sequence.digests(count, block_size)[:count]
    first_needed = {one.window or 0: one.first_needed for one in scheduler.kv.allocators}
    if scheduler.states:
        first_needed[STATE] = lambda position: position // block_size - 1
    blocks = {kind: [CachedItem(kind, digest) for digest in digests] for kind in first_needed}
    least_end = sequence.max_length * isinstance(scheduler.media, ClipCache)
    media = [
        (
            max(item.end, least_end),
            CachedItem(MEDIA, key_of(sequence, item), (NO_SLOT,) * item.tokens),
        )
        for item in sequence.request.media
    ]
    every = [*(item for own in blocks.values() for item in own), *(item for _, item in media)]
    on_device = frozenset(item for item in every if placed(scheduler, *item[:2]))
    return Prefix(block_size, blocks, first_needed, media, on_device)


def placed(scheduler: Scheduler, kind: int, digest: bytes) -> CachedItem | None:
    """Return the item with its rows, if the device has it."""
    rows: tuple[int, ...] = ()
    if kind == MEDIA:
        rows = scheduler.media.rows_of(digest) if scheduler.media else ()
    elif kind == STATE:
        if scheduler.states and digest in scheduler.states.pool:
            rows = (scheduler.states.pool.slot_of(digest),)
    elif digest in (pool := _pool(scheduler, kind)):
        rows = (pool.block_of(digest),)
    return CachedItem(kind, digest, rows) if rows else None


def restore(
    scheduler: Scheduler,
    items: Iterable[CachedItem],
    spared: Iterable[CachedItem],
    fill: Callable[[tuple[CachedItem, ...]], list[bool]],
) -> None:
    """Between steps, give the items what room there is, though not that of the `spared` ones.
    `fill` writes them, and says which it could."""
    held = [
        own for one in spared if one.kind >= 0 and (own := placed(scheduler, one.kind, one.digest))
    ]
    for kind, _, rows in held:
        _pool(scheduler, kind).share(rows)
    new = tuple(filter(None, (_reserve(scheduler, item) for item in items)))
    for (kind, digest, rows), is_filled in zip(new, fill(new), strict=True):
        if kind == MEDIA and scheduler.media and not is_filled:
            scheduler.media.remove(digest)
        elif kind == STATE and scheduler.states:
            pool = scheduler.states.pool
            pool.publish(rows[0], digest) if is_filled else pool.give_back(rows[0])
        elif kind >= 0 and is_filled:
            _pool(scheduler, kind).cache(rows[0], digest)
    for kind, _, rows in reversed([*held, *(item for item in new if item.kind >= 0)]):
        _pool(scheduler, kind).release(rows)


def _reserve(scheduler: Scheduler, item: CachedItem) -> CachedItem | None:
    if placed(scheduler, item.kind, item.digest):
        return None
    if item.kind == MEDIA:
        assert scheduler.media
        return item._replace(rows=scheduler.media.add(item.digest, len(item.rows)))
    if item.kind == STATE:
        assert scheduler.states
        row = scheduler.states.pool.reserve()
    else:
        row = pool.allocate() if (pool := _pool(scheduler, item.kind)).free_blocks else None
    return None if row is None else item._replace(rows=(row,))


def _pool(scheduler: Scheduler, kind: int) -> BlockPool:
    return next(one.pool for one in scheduler.kv.allocators if (one.window or 0) == kind)
