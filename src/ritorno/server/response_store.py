"""Keeps finished responses of the Responses API in memory, up to a number of bytes."""

import re
import threading
import uuid
from collections import Counter, OrderedDict
from dataclasses import dataclass, field, replace

from ritorno.core.errors import RequestError

_ENTRY_BYTES = 512
_LINK_BYTES = 8
# An id has the number of the engine that holds it, and an item's has its response's too.
_ID = re.compile(r"[a-z]+_([0-9a-f]{4})([0-9a-f]{32})(?:_([0-9]{1,6}))?")


def engine_of(stored_id: object) -> int | None:
    match = _ID.fullmatch(stored_id) if isinstance(stored_id, str) else None
    return int(match[1], 16) if match else None


def item_id(prefix: str, response_id: str, index: int) -> str:
    return f"{prefix}_{response_id.partition('_')[2]}_{index}"


def place_of_item(item: str) -> tuple[str, int]:
    """The id of an item's response, and its index there."""
    match = _ID.fullmatch(item)
    return (f"resp_{match[1]}{match[2]}", int(match[3] or 0)) if match else (item, 0)


@dataclass(frozen=True)
class StoredResponse:
    body: bytes
    history: tuple[bytes, ...]
    """A JSON array of items for each turn so far. A conversation's responses share these."""
    outputs: int = 0
    """How many items at the end of the last turn are the response's own output."""


class _Responses:
    """All clients' responses, by client and id. The least recently used goes first."""

    def __init__(self) -> None:
        self.bytes = 0
        self.by_key: OrderedDict[tuple[int | None, str], StoredResponse] = OrderedDict()
        self.lock = threading.Lock()
        self._holders: Counter[int] = Counter()  # Of each turn, by its identity.

    def count(self, response: StoredResponse, change: int) -> None:
        self.bytes += change * _own_bytes(response)
        for turn in response.history:
            self._holders[id(turn)] += change
            if self._holders[id(turn)] == (change > 0):
                self.bytes += change * len(turn)
            if not self._holders[id(turn)]:
                del self._holders[id(turn)]


@dataclass(frozen=True)
class ResponseStore:
    """One client's thread-safe view of the stored responses."""

    max_bytes: int
    engine_number: int = 0
    client: int | None = None
    _all: _Responses = field(default_factory=_Responses)

    @property
    def bytes(self) -> int:
        return self._all.bytes

    def for_client(self, client: int | None) -> "ResponseStore":
        return replace(self, client=client)

    def new_id(self) -> str:
        return f"resp_{self.engine_number:04x}{uuid.uuid4().hex}"

    def put(self, response_id: str, response: StoredResponse) -> None:
        if _own_bytes(response) + sum(map(len, response.history)) > self.max_bytes:
            return
        with self._all.lock:
            self._all.by_key[self.client, response_id] = response
            self._all.count(response, 1)
            while self.bytes > self.max_bytes:
                self._all.count(self._all.by_key.popitem(last=False)[1], -1)

    def get(self, response_id: str, param: str) -> StoredResponse:
        with self._all.lock:
            if (key := (self.client, response_id)) not in self._all.by_key:
                raise not_stored(response_id, param)
            self._all.by_key.move_to_end(key)
            return self._all.by_key[key]

    def delete(self, response_id: str) -> None:
        with self._all.lock:
            if (key := (self.client, response_id)) not in self._all.by_key:
                raise not_stored(response_id, "response_id")
            self._all.count(self._all.by_key.pop(key), -1)


def not_stored(stored_id: str, param: str) -> RequestError:
    return RequestError(
        f"{param} {stored_id[:100]!r} is not stored here; responses are kept in memory, and the "
        "oldest make way for new ones; send the whole conversation as input",
        param,
        "previous_response_not_found" if param == "previous_response_id" else "not_found",
        status=404,
    )


def _own_bytes(response: StoredResponse) -> int:
    return _ENTRY_BYTES + len(response.body) + _LINK_BYTES * len(response.history)
