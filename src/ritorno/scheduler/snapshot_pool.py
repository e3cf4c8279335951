"""The slots that keep copies of recurrent states, so that a prefix hit has somewhere to start."""

from collections import OrderedDict


class SnapshotPool:
    """A snapshot is found by the digest of the tokens that it has seen. The least recently used one
    makes way for a new one."""

    def __init__(self, slots: range) -> None:
        self.slots = slots
        self._empty = list(reversed(slots))
        self._slot_of: OrderedDict[bytes, int] = OrderedDict()  # Least recently used first.
        self._resumed: set[bytes] = set()
        self._in_use: set[int] = set()

    def __contains__(self, digest: bytes) -> bool:
        return digest in self._slot_of

    def slot_of(self, digest: bytes) -> int:
        return self._slot_of[digest]

    def begin_step(self) -> None:
        """Steps run in order, so a slot that an earlier one reads may be written by this one."""
        self._in_use.clear()

    def resume(self, digest: bytes) -> int:
        """The slot for this step to read."""
        self._slot_of.move_to_end(digest)
        self._resumed.add(digest)
        self._in_use.add(self._slot_of[digest])
        return self._slot_of[digest]

    def keep(self, digest: bytes) -> None:
        """Count a snapshot as just used, if there is one."""
        if digest in self._slot_of:
            self._slot_of.move_to_end(digest)

    def reserve(self) -> int | None:
        """A slot for this step to write, which must then be published or given back."""
        if self._empty:
            return self._empty.pop()
        for digest, slot in self._slot_of.items():
            if slot not in self._in_use:
                return self._remove(digest)
        return None

    def publish(self, slot: int, digest: bytes) -> bool:
        """False if there is such a snapshot already. The slot is then given back."""
        if digest in self._slot_of:
            self._resumed.add(digest)  # Two requests have passed this way.
            self.give_back(slot)
            return False
        self._slot_of[digest] = slot
        return True

    def give_back(self, slot: int) -> None:
        self._empty.append(slot)

    def supersede(self, digest: bytes) -> None:
        """Drop a snapshot for a later one of the same request, unless others have used it."""
        if digest in self._slot_of and digest not in self._resumed:
            self.give_back(self._remove(digest))

    def _remove(self, digest: bytes) -> int:
        self._resumed.discard(digest)
        return self._slot_of.pop(digest)
