"""An engine's tiers, the fastest first. A value is checked whenever it is read, and a tier that
fails only has nothing for a while."""

import hashlib
import logging
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple, TypeVar

from ritorno.core.tier_settings import TierSettings
from ritorno.tiers.folder import FolderTier
from ritorno.tiers.redis_store import RedisTier
from ritorno.tiers.tier import HostTier, Tier
from ritorno.tiers.worker import Worker

logger = logging.getLogger(__name__)

T = TypeVar("T")

PATIENCE_SECONDS = 10
_REST_SECONDS = 10
_MOST_WAITING_BYTES = 1 << 30
_SEAL_BYTES = 32


class Found(NamedTuple):
    tier: str
    value: memoryview


class Presence(NamedTuple):
    is_anywhere: bool
    is_wanted: bool
    """Whether a tier that is written lacks it."""


def open_tiers(settings: TierSettings, ranks_per_host: int) -> list[Tier]:
    tiers: list[Tier] = []
    if settings.host_bytes:
        tiers.append(HostTier(settings.host_bytes // ranks_per_host))
    if settings.folder:
        tiers.append(FolderTier("disk", settings.folder, settings.folder_bytes))
    if settings.shared_url:
        tiers.append(RedisTier(settings.shared_url))
    elif settings.shared_folder:
        tiers.append(FolderTier("shared", settings.shared_folder, settings.folder_bytes))
    if settings.is_shared:
        tiers[-1].is_written = settings.role != "kv_consumer"
    return tiers


class TierStack:
    def __init__(self, tiers: Sequence[Tier]) -> None:
        self.names = [tier.name for tier in tiers]
        self._tiers = _Guarded(tiers)
        self._writer = Worker("ritorno-tier-writer", PATIENCE_SECONDS)

    def touch(self, keys: Sequence[bytes]) -> list[Presence]:
        anywhere, wanted = [False] * len(keys), [False] * len(keys)
        for tier in self._tiers.all:
            for at, has in enumerate(self._tiers.ask(tier, partial(tier.touch, keys)) or ()):
                anywhere[at] |= has
                wanted[at] |= tier.is_written and not has
        return [*map(Presence, anywhere, wanted)]

    def read(self, key: bytes, nbytes: int) -> Found | None:
        """The faster tiers get a copy."""
        for at, tier in enumerate(self._tiers.all):
            sealed = self._tiers.ask(tier, partial(tier.get, key, _SEAL_BYTES + nbytes))
            if sealed is None:
                continue
            value = memoryview(sealed)[_SEAL_BYTES:]
            if len(value) == nbytes and sealed[:_SEAL_BYTES] == _seal(key, value):
                if at:
                    self.write_later(key, nbytes, lambda: [value], self._tiers.all[:at])  # noqa: B023
                return Found(tier.name, value)
            logger.warning("a damaged value in the %s tier is computed again", tier.name)
            self._tiers.ask(tier, partial(tier.delete, key))
        return None

    def has_room(self, nbytes: int) -> bool:
        """While writing lags far behind, values are not kept."""
        return (
            not self._tiers.waiting_bytes
            or self._tiers.waiting_bytes + nbytes <= _MOST_WAITING_BYTES
        )

    def write_later(
        self,
        key: bytes,
        nbytes: int,
        parts: Callable[[], Sequence[memoryview]],
        tiers: Sequence[Tier] = (),
    ) -> None:
        if self.has_room(nbytes):
            self._tiers.count(nbytes)
            self._writer.submit(partial(self._tiers.write, key, nbytes, parts, tiers))

    def flushed(self) -> Future[None]:
        return self._writer.submit(lambda: None)

    def clear(self, prefix: bytes) -> Future[None]:
        """It comes after all that waits to be written, and its result raises if a tier failed."""
        return self._writer.submit(partial(self._tiers.clear, prefix))


class _Guarded:
    """What the writer's calls refer to. They must not keep the stack, and so the writer, alive."""

    def __init__(self, tiers: Sequence[Tier]) -> None:
        self.all, self.waiting_bytes = tiers, 0
        self._resting_until = dict.fromkeys(tiers, 0.0)
        self._warned: set[str] = set()
        self._counting = threading.Lock()

    def ask(self, tier: Tier, call: Callable[[], T]) -> T | None:
        if time.monotonic() < self._resting_until[tier]:
            return None
        try:
            return call()
        except OSError as problem:
            self._resting_until[tier] = time.monotonic() + _REST_SECONDS
            self._warn(tier, problem)
            return None

    def count(self, nbytes: int) -> None:
        with self._counting:
            self.waiting_bytes += nbytes

    def write(
        self,
        key: bytes,
        nbytes: int,
        parts: Callable[[], Sequence[memoryview]],
        tiers: Sequence[Tier],
    ) -> None:
        try:
            written = (tier for tier in tiers or self.all if tier.is_written)
            lacking = [
                one for one in written if self.ask(one, partial(one.touch, [key])) == [False]
            ]
            own = parts() if lacking else ()
            sealed = b"".join([_seal(key, *own), *own])
            for tier in lacking:
                try:
                    tier.put(key, sealed)
                except OSError as problem:  # A full tier can still be read.
                    self._warn(tier, problem)
        finally:
            self.count(-nbytes)

    def clear(self, prefix: bytes) -> None:
        for tier in self.all:
            tier.clear(prefix)

    def _warn(self, tier: Tier, problem: OSError) -> None:
        if tier.name not in self._warned:
            self._warned.add(tier.name)
            logger.warning(
                "the %s tier failed, so prefixes may be recomputed: %s", tier.name, problem
            )


def _seal(key: bytes, *parts: memoryview) -> bytes:
    """It covers the key, so that a sound value under another name is refused too."""
    seal = hashlib.sha256(key)
    for part in parts:
        seal.update(part)
    return seal.digest()
