"""One block of memory for the temporaries of every graph and every eager step.

The largest step is planned once: temporaries whose lifetimes do not overlap may share bytes. A
smaller step is derived from the largest, and uses the first rows of the same temporaries. The
arena's size is therefore exact, known at start-up, and never changes.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from ritorno.devices.base.interface import Backend
from ritorno.ir.buffers import Buffer, DType, Storage
from ritorno.ir.launch import Launch

_ALIGNMENT_BYTES = 256


@dataclass(frozen=True)
class Slot:
    """A temporary's bytes, which are its own from launch `first_use` through `last_use`."""

    offset: int
    nbytes: int
    first_use: int
    last_use: int

    @property
    def end(self) -> int:
        return self.offset + self.nbytes


def lifetimes(launches: Sequence[Launch]) -> tuple[dict[Storage, int], dict[Storage, int]]:
    """The first and the last launch that uses each storage."""
    uses = [
        (buffer.storage, at) for at, launch in enumerate(launches) for buffer in launch.buffers()
    ]
    return dict(reversed(uses)), dict(uses)


def plan_slots(launches: Sequence[Launch]) -> dict[Storage, Slot]:
    """Give each temporary, in order of birth, the lowest gap among those still alive."""
    first_uses, last_uses = lifetimes(launches)
    slots: dict[Storage, Slot] = {}
    alive: list[Slot] = []
    for storage in (op.out.storage for op in launches if op.out.storage.owner is None):
        nbytes = storage.nbytes + -storage.nbytes % _ALIGNMENT_BYTES
        alive = [slot for slot in alive if slot.last_use >= first_uses[storage]]
        offset = 0
        for slot in sorted(alive, key=lambda slot: slot.offset):
            if slot.offset - offset >= nbytes:
                break
            offset = slot.end
        slots[storage] = Slot(offset, nbytes, first_uses[storage], last_uses[storage])
        alive.append(slots[storage])
    return slots


class Arena:
    """One network's plan for the memory, which it shares with others that never run at its time."""

    memory: Buffer
    scratch: Buffer

    def __init__(self, backend: Backend, largest: Sequence[Launch]) -> None:
        self._slots = plan_slots(largest)
        self._slot_bytes = max((slot.end for slot in self._slots.values()), default=0)
        self.nbytes = self._slot_bytes + backend.scratch_bytes(largest)

    def occupy(self, memory: Buffer) -> None:
        """Give the temporaries their places in this memory."""
        self.memory, self.scratch = memory, memory.slice(self._slot_bytes, self.nbytes)
        for storage, slot in self._slots.items():
            storage.place(memory.storage, memory.offset_bytes + slot.offset)

    def offset_of(self, buffer: Buffer) -> int | None:
        """None if the buffer lives outside the arena."""
        offset = buffer.start_bytes - self.memory.start_bytes
        is_inside = buffer.storage.owner is self.memory.storage.owner and 0 <= offset < self.nbytes
        return offset if is_inside else None


def allocate_arenas(backend: Backend, arenas: Collection[Arena]) -> Buffer:
    memory = backend.allocate(max(arena.nbytes for arena in arenas), 1, DType.BYTE)
    for arena in arenas:
        arena.occupy(memory)
    return memory
