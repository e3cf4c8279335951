"""KV blocks: who holds them, and which of the unheld ones still cache a prefix."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence


class BlockPool:
    """A cached block is full, is never written again, and is found by a digest of all the tokens up
    to its end. It may have several holders, or none until its memory is needed."""

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self.drafter_filled: set[int] = set()
        """Full blocks that hold the drafter's keys and values too."""
        self._holders: dict[int, int] = {}
        # Used blocks are reused before fresh ones, whose memory has never been touched.
        self._next_fresh = 0
        self._empty: list[int] = []
        self._evictable: OrderedDict[int, None] = OrderedDict()  # Least recently released first.
        self._block_of: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}

    @property
    def free_blocks(self) -> int:
        return self.num_blocks - len(self._holders)

    def is_held(self, block: int) -> bool:
        return block in self._holders

    def holders(self, block: int) -> int:
        return self._holders.get(block, 0)

    def __contains__(self, digest: bytes) -> bool:
        return digest in self._block_of

    def block_of(self, digest: bytes) -> int:
        return self._block_of[digest]

    def share(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._evictable.pop(block, None)
            self._holders[block] = self._holders.get(block, 0) + 1

    def allocate(self) -> int:
        if self._empty:
            block = self._empty.pop()
        elif self._next_fresh < self.num_blocks:
            block, self._next_fresh = self._next_fresh, self._next_fresh + 1
        else:
            block, _ = self._evictable.popitem(last=False)
            del self._block_of[self._digest_of.pop(block)]
        self._holders[block] = 1
        self.drafter_filled.discard(block)
        return block

    def cache(self, block: int, digest: bytes) -> bool:
        """False if another block has these tokens already."""
        if is_new := digest not in self._block_of:
            self._block_of[digest] = block
            self._digest_of[block] = digest
        return is_new

    def release(self, blocks: Sequence[int]) -> None:
        # Last first: the end of a prefix is useless without its start, so it is evicted sooner.
        for block in reversed(blocks):
            self._holders[block] -= 1
            if self._holders[block]:
                continue
            del self._holders[block]
            if block in self._digest_of:
                self._evictable[block] = None
            else:
                self._empty.append(block)

    def forget_prefixes(self) -> None:
        self._empty += self._evictable
        self._evictable.clear()
        self._block_of.clear()
        self._digest_of.clear()
        self.drafter_filled.clear()
