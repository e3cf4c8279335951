"""One allocator for each kind of paged cache. Each matches, grows and releases a sequence's blocks.

Latent caches are allocated like full ones, shared ones take no blocks, and states.py has the
recurrent kind.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from ritorno.core.limits import Limits
from ritorno.core.step import NewBlocks
from ritorno.scheduler.block_pool import BlockPool


@dataclass(slots=True)
class HeldBlocks:
    """A sequence's blocks in one cache group. Indices count blocks from the sequence's start."""

    blocks: list[int]
    first: int = 0
    """The index of `blocks[0]`."""
    in_table: int = 0
    """The runner has been told of those before this index."""

    @property
    def end(self) -> int:
        return self.first + len(self.blocks)


class FullAllocator:
    """A sequence holds a block for each of its tokens, and a hit is an unbroken prefix."""

    window: int | None = None

    def __init__(self, limits: Limits) -> None:
        self.pool = BlockPool(limits.pool_blocks(self.window))
        self._limits = limits

    def first_needed(self, position: int) -> int:
        """Return the index of the first block that the token at `position` reads."""
        return 0

    def longest_hit(self, digests: Sequence[bytes], most: int) -> int:
        """Return the most blocks, up to `most`, after which a sequence could start."""
        return next((at for at in range(most) if digests[at] not in self.pool), most)

    def most_held(self, start: int, end: int) -> int:
        """Return the most blocks that computing the positions [start, end) holds at once."""
        return self._limits.blocks_for(end)

    def furthest_end(self, held: HeldBlocks, start: int) -> int:
        """Return where a chunk must end at the latest, however many tokens the step has."""
        return self._limits.max_model_len

    def hit(self, digests: Sequence[bytes], count: int) -> HeldBlocks:
        """Look up what a sequence needs to start after `count` blocks. It does not hold it yet."""
        first = self.first_needed(count * self._limits.block_size)
        return HeldBlocks(
            [self.pool.block_of(digests[at]) for at in range(first, count)], first, first
        )

    def room(self, held: HeldBlocks) -> int:
        """Return the position up to which the free blocks could take a sequence."""
        return (held.end + self.pool.free_blocks) * self._limits.block_size

    def grow(self, held: HeldBlocks, end: int) -> None:
        while held.end * self._limits.block_size < end:
            held.blocks.append(self.pool.allocate())

    def take_new_blocks(self, held: HeldBlocks) -> NewBlocks:
        first, held.in_table = held.in_table, held.end
        return NewBlocks(self.window, first, tuple(held.blocks[first - held.first :]))

    def slide(self, held: HeldBlocks, position: int) -> None:
        """Release the blocks that no token from `position` on reads."""
        if (behind := self.first_needed(position) - held.first) > 0:
            self.pool.release(held.blocks[:behind])
            del held.blocks[:behind]
            held.first += behind


class WindowAllocator(FullAllocator):
    """A sequence holds the blocks of its window alone. Those behind it go back to the pool, where
    they can be found as part of a prefix until they are reused."""

    window: int

    def __init__(self, limits: Limits, window: int) -> None:
        self.window = window
        super().__init__(limits)

    def first_needed(self, position: int) -> int:
        # A window of 1 would need no earlier token, and then every prompt would count as a hit.
        return max(position - max(self.window - 1, 1), 0) // self._limits.block_size

    def longest_hit(self, digests: Sequence[bytes], most: int) -> int:
        count = at = most
        while at > self.first_needed(count * self._limits.block_size):
            at -= 1
            if digests[at] not in self.pool:
                count = at
        return count

    def most_held(self, start: int, end: int) -> int:
        limits = self._limits
        in_one_step = limits.window_blocks(self.window, limits.max_num_batched_tokens)
        whole = limits.blocks_for(end) - self.first_needed(start)
        return min(whole, in_one_step, self.pool.num_blocks)

    def furthest_end(self, held: HeldBlocks, start: int) -> int:
        """A shorter chunk needs fewer blocks, which is better than preempting for a long one."""
        return max(self.room(held), start + 1)
