"""Gives the device's adapter slots to the adapters of running requests, in turns."""

from collections import Counter

from ritorno.core.messages import Adapter


class AdapterSlots:
    """Slot 0 is for requests with no adapter."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._slot_of: dict[bytes, int] = {}  # By load. The least recently started comes first.
        self._running: Counter[bytes] = Counter()
        self._started: dict[bytes, None] = {}  # Those in use, the longest in use first.
        self._yielding: bytes | None = None

    def begin_step(self) -> None:
        self._yielding = None

    def can_start(self, adapter: Adapter | None) -> bool:
        """Requests ask in their order. Once one finds no slot, the adapter that has been in use
        longest starts no later request, so that its slot comes free."""
        if adapter is None:
            return True
        if adapter.load_id in self._slot_of:
            return adapter.load_id != self._yielding
        if len(self._started) < self._count:
            return True
        self._yielding = next(iter(self._started))
        return False

    def take(self, adapter: Adapter | None) -> int:
        if adapter is None:
            return 0
        slot = self._slot_of.pop(adapter.load_id, None)
        if slot is None and len(self._slot_of) < self._count:
            slot = len(self._slot_of) + 1
        elif slot is None:
            slot = self._slot_of.pop(next(one for one in self._slot_of if one not in self._started))
        self._slot_of[adapter.load_id], self._started[adapter.load_id] = slot, None
        self._running[adapter.load_id] += 1
        return slot

    def release(self, adapter: Adapter | None) -> None:
        if adapter is not None:
            self._running[adapter.load_id] -= 1
            if not self._running[adapter.load_id]:
                del self._running[adapter.load_id], self._started[adapter.load_id]
