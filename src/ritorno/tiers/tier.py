"""What a tier must do, and the one that is in the host's memory."""

import threading
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Sequence


class Tier(ABC):
    """One thread reads while another writes. A method that fails raises OSError."""

    name: str
    is_written = True

    @abstractmethod
    def touch(self, keys: Sequence[bytes]) -> list[bool]:
        """Say which it has. Those count as just used, and the first as the latest, since the end of
        a prefix is useless without its start."""

    @abstractmethod
    def get(self, key: bytes, most_bytes: int) -> bytes | None: ...

    @abstractmethod
    def put(self, key: bytes, value: bytes) -> None: ...

    @abstractmethod
    def delete(self, key: bytes) -> None: ...

    @abstractmethod
    def clear(self, prefix: bytes) -> None:
        """Delete all whose keys begin so."""


class HostTier(Tier):
    name = "host"

    def __init__(self, limit_bytes: int) -> None:
        self._values: OrderedDict[bytes, bytes] = OrderedDict()  # Least recently used first.
        self._room, self._lock = limit_bytes, threading.RLock()

    def touch(self, keys: Sequence[bytes]) -> list[bool]:
        with self._lock:
            for key in filter(self._values.__contains__, reversed(keys)):
                self._values.move_to_end(key)
            return [key in self._values for key in keys]

    def get(self, key: bytes, most_bytes: int) -> bytes | None:
        return self._values.get(key)

    def put(self, key: bytes, value: bytes) -> None:
        with self._lock:
            self.delete(key)
            self._values[key] = value
            self._room -= len(value)
            while self._room < 0:
                self.delete(next(iter(self._values)))

    def delete(self, key: bytes) -> None:
        with self._lock:
            self._room += len(self._values.pop(key, b""))

    def clear(self, prefix: bytes) -> None:
        with self._lock:
            for key in [key for key in self._values if key.startswith(prefix)]:
                self.delete(key)
