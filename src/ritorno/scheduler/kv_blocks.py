"""A sequence's KV blocks in all the model's cache groups, which it has in all or in none."""

from collections import Counter
from collections.abc import Iterable, Iterator

from ritorno.core.limits import Limits
from ritorno.core.step import NewBlocks, OnCached
from ritorno.scheduler.allocators import FullAllocator, HeldBlocks, WindowAllocator
from ritorno.scheduler.sequence import Sequence


class KvBlocks:
    def __init__(self, limits: Limits, prefix_caching: bool, on_cached: OnCached) -> None:
        self._on_cached = on_cached
        self.allocators = [
            WindowAllocator(limits, window) if window else FullAllocator(limits)
            for window in limits.windows
        ]
        self._block_size = limits.block_size
        self._prefix_caching = prefix_caching
        self._has_windows = any(limits.windows)

    @property
    def usage(self) -> float:
        """The share of its blocks that the fullest pool has given out."""
        return max(1 - one.pool.free_blocks / one.pool.num_blocks for one in self.allocators)

    def longest_hit(self, sequence: Sequence, most: int | None = None) -> int:
        """Return the most blocks, up to `most`, that every group lets the sequence skip."""
        count = (
            sequence.next_logit // self._block_size * self._prefix_caching if most is None else most
        )
        digests, longer = sequence.digests(count, self._block_size), None
        while count != longer:  # A window that is cached at one length may not be at a shorter one.
            longer = count
            for allocator in self.allocators:
                count = allocator.longest_hit(digests, count)
        return count

    def hits(self, sequence: Sequence, count: int) -> list[HeldBlocks]:
        digests = sequence.digests(count, self._block_size)
        return [allocator.hit(digests, count) for allocator in self.allocators]

    def lacking_to_start(
        self, sequence: Sequence, hits: list[HeldBlocks], prefilling: Iterable[Sequence]
    ) -> list[int]:
        """For each group, count the blocks that the pool lacks for the sequence's whole prefill,
        once the `prefilling` sequences have had theirs."""
        lacking = [
            allocator.most_held(hit.end * self._block_size, sequence.length)
            - sum(map(allocator.pool.is_held, hit.blocks))
            - allocator.pool.free_blocks
            for allocator, hit in zip(self.allocators, hits, strict=True)
        ]
        for other in prefilling:
            for group, (allocator, held) in enumerate(self._groups(other)):
                most = allocator.most_held(other.computed, other.prefill_end)
                lacking[group] += max(most - len(held.blocks), 0)
        return lacking

    def victims_needed(
        self, lacking: list[int], hits: list[HeldBlocks], victims: list[Sequence]
    ) -> int | None:
        """Return how many of the victims, at least one, must go to free what is lacking."""
        released: list[Counter[int]] = [Counter() for _ in hits]
        kept, lacking = [set(hit.blocks) for hit in hits], list(lacking)
        for count, victim in enumerate(victims, 1):
            for group, (allocator, held) in enumerate(self._groups(victim)):
                released[group].update(held.blocks)
                lacking[group] -= sum(
                    released[group][block] == allocator.pool.holders(block)
                    for block in held.blocks
                    if block not in kept[group]
                )
            if max(lacking) <= 0:
                return count
        return None

    def admit(self, sequence: Sequence, hits: list[HeldBlocks]) -> None:
        sequence.held, sequence.blocks_offered = hits, hits[0].end
        for allocator, held in self._groups(sequence):
            allocator.pool.share(held.blocks)

    def furthest_end(self, sequence: Sequence) -> int:
        return min(
            one.furthest_end(held, sequence.computed) for one, held in self._groups(sequence)
        )

    def room(self, sequence: Sequence) -> int:
        """Return the position up to which the free blocks could take the sequence."""
        return min(allocator.room(held) for allocator, held in self._groups(sequence))

    def holds(self, sequence: Sequence, end: int) -> bool:
        return sequence.held[0].end * self._block_size >= end

    def grow(self, sequence: Sequence, end: int) -> None:
        for allocator, held in self._groups(sequence):
            allocator.grow(held, end)

    def take_new_blocks(self, sequence: Sequence) -> tuple[NewBlocks, ...]:
        """Return the blocks that the runner has yet to hear of."""
        if sequence.held[0].in_table == sequence.held[0].end:
            return ()
        return tuple(allocator.take_new_blocks(held) for allocator, held in self._groups(sequence))

    def offer_full_blocks(self, sequence: Sequence) -> None:
        """Let later sequences find the blocks that this one has filled."""
        full = min(sequence.computed, len(sequence.tokens)) // self._block_size
        if self._prefix_caching and full > sequence.blocks_offered:
            digests = sequence.digests(full, self._block_size)
            for allocator, held in self._groups(sequence):
                for index in range(max(sequence.blocks_offered, held.first), full):
                    if allocator.pool.cache(held.blocks[index - held.first], digests[index]):
                        self._on_cached(allocator.window or 0, digests[index])
            sequence.blocks_offered = full

    def slide_windows(self, running: Iterable[Sequence]) -> None:
        """Steps run in order, so this step may reuse a block that the last one still reads."""
        for sequence in running if self._has_windows else ():
            self.offer_full_blocks(sequence)
            for allocator, held in self._groups(sequence):
                allocator.slide(held, sequence.computed)

    def release(self, sequence: Sequence) -> None:
        self.offer_full_blocks(sequence)
        for allocator, held in self._groups(sequence):
            allocator.pool.release(held.blocks)
        sequence.held = []

    def forget_prefixes(self) -> None:
        for allocator in self.allocators:
            allocator.pool.forget_prefixes()

    # A drafter may have to catch up from any position, so its caches are in the full group.

    def drafter_has_filled(self, sequence: Sequence, position: int) -> bool:
        block = sequence.held[0].blocks[position // self._block_size]
        return block in self.allocators[0].pool.drafter_filled

    def note_drafter_fills(self, sequence: Sequence, start: int, end: int) -> None:
        blocks = sequence.held[0].blocks[start // self._block_size : end // self._block_size]
        self.allocators[0].pool.drafter_filled.update(blocks)

    def _groups(self, sequence: Sequence) -> Iterator[tuple[FullAllocator, HeldBlocks]]:
        return zip(self.allocators, sequence.held, strict=True)
