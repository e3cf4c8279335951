"""Copies cached items between the device and the tiers. Each rank keeps its own part of them."""

import hashlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from functools import partial

import numpy as np

from ritorno.checkpoint.digests import digest
from ritorno.core.step import CachedItem
from ritorno.core.team import ALONE, Team
from ritorno.devices.base.interface import Backend
from ritorno.ir.buffers import Buffer
from ritorno.ir.host_arrays import HOST_DTYPES, HostArray
from ritorno.runner.orders import Flush, Restore, Save
from ritorno.tiers.stack import PATIENCE_SECONDS, Found, Presence, TierStack

_OWNER_BYTES = 8


class TieredMemory:
    def __init__(
        self, backend: Backend, team: Team, stack: TierStack, cached: Sequence[tuple[int, Buffer]]
    ) -> None:
        """Nothing can be kept until `belong_to`."""
        self.names = stack.names
        self._backend, self._team, self._stack = backend, team, stack
        self._buffers: dict[int, list[Buffer]] = {}
        for kind, buffer in cached:
            self._buffers.setdefault(kind, []).extend([buffer] * bool(buffer.rows))
        self._row_bytes = {
            kind: sum(one.row_bytes for one in own) for kind, own in self._buffers.items()
        }

    def belong_to(self, maker: bytes) -> None:
        """`maker` is the digest of all that an item's bits depend on, beside its tokens."""
        layout = [(kind, [one.row_bytes for one in own]) for kind, own in self._buffers.items()]
        self.owner = digest(maker, layout)

    def takes_memory(self, kind: int) -> bool:
        return kind in self._buffers

    def nbytes(self, item: CachedItem) -> int:
        return self._row_bytes[item.kind] * len(item.rows)

    def touch(self, items: Sequence[CachedItem]) -> list[Presence]:
        """For any thread, as `read` is."""
        return self._stack.touch([*map(self._key, items)])

    def read(self, item: CachedItem) -> Found | None:
        return self._stack.read(self._key(item), self.nbytes(item))

    def save(self, items: tuple[CachedItem, ...]) -> None:
        """The steps that write them must have been submitted."""
        with self._team.together(Save(items)):
            for item in items:
                if self._stack.has_room(nbytes := self.nbytes(item)):
                    copies = [self._backend.read(one) for one in self._places(item)]
                    self._stack.write_later(self._key(item), nbytes, partial(_bytes_of, copies))

    def restore(self, items: tuple[CachedItem, ...], found: Mapping[bytes, Found]) -> list[bool]:
        """Say which are whole on every rank. `found` has what was read ahead, by `name_of`."""
        with self._team.together(Restore(items)):
            own = [self._write(one, found.get(name_of(one)) or self.read(one)) for one in items]
            return [*map(all, zip(*self._team.share(own, list[bool]), strict=True))]

    def flush(self, clears: bool = False) -> Future[None]:
        """The result comes once all that was saved is written, or else deleted."""
        with self._team.together(Flush(clears)):
            done = self._stack.clear(self.owner[:_OWNER_BYTES]) if clears else self._stack.flushed()
            if self._team is not ALONE:
                wait([done], PATIENCE_SECONDS)
                self._team.share(True, bool)
        return done

    def _key(self, item: CachedItem) -> bytes:
        return self.owner[:_OWNER_BYTES] + hashlib.sha256(self.owner + name_of(item)).digest()

    def _places(self, item: CachedItem) -> Iterator[Buffer]:
        """Its rows of each buffer, in runs."""
        numbered = itertools.groupby(enumerate(item.rows), lambda one: one[1] - one[0])
        runs = [[row for _, row in run] for _, run in numbered]
        for buffer, run in itertools.product(self._buffers[item.kind], runs):
            yield buffer.slice(run[0], run[-1] + 1)

    def _write(self, item: CachedItem, found: Found | None) -> bool:
        if not found:
            return False
        offset = 0
        for place in self._places(item):
            count = place.rows * place.columns
            self._backend.write(
                place, np.frombuffer(found.value, HOST_DTYPES[place.dtype], count, offset)
            )
            offset += place.rows * place.row_bytes
        return True


def name_of(item: CachedItem) -> bytes:
    return item.kind.to_bytes(8, signed=True) + item.digest


def _bytes_of(copies: Sequence[Callable[[], HostArray]]) -> list[memoryview]:
    return [copy().reshape(-1).view(np.uint8).data for copy in copies]
