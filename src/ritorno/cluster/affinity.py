"""Chooses the replica for a request: the one that stores a response that it names, or else the one
that last saw its prefix, unless that is too busy."""

import json
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ritorno.core.errors import RequestError
from ritorno.core.json_input import parse_json
from ritorno.server.response_store import engine_of
from ritorno.server.routes import MODEL_ROUTES

_PIECE_CHARACTERS = 128  # About a KV block.
_MOST_PIECES = 1024
_REMEMBERED_PREFIXES = 200_000


class Wishes(NamedTuple):
    prefixes: list[int]
    """A hash of each run of whole pieces from the prompt's start. The front has no tokenizer."""
    holder: int | None = None
    """The replica that holds a stored response which the request needs."""


def wishes_of(path: str, body: bytes | bytearray) -> Wishes:
    if path not in MODEL_ROUTES:
        return Wishes([], engine_of(path.removeprefix("/v1/responses/").partition("/")[0]))
    if MODEL_ROUTES[path].takes_forms:
        return Wishes([])
    try:
        given = parse_json(body, may_hold_media=True)
    except RequestError:
        return Wishes([])  # A replica will say what is wrong.
    stored = [given.get("previous_response_id")]
    for item in given["input"] if isinstance(given.get("input"), list) else ():
        if isinstance(item, dict) and item.keys() <= {"id", "type"}:
            stored.append(item.get("id"))
    holder = next((one for one in map(engine_of, stored) if one is not None), None)
    return Wishes(_prefixes(given, MODEL_ROUTES[path].prompt_keys), holder)


def _prefixes(given: Mapping[str, object], keys: Sequence[str]) -> list[int]:
    text = json.dumps([given.get(key) for key in keys], sort_keys=True)
    prefixes = [hash(str(given.get("cache_salt")))]
    for piece in range(min(len(text) // _PIECE_CHARACTERS, _MOST_PIECES)):
        start = piece * _PIECE_CHARACTERS
        prefixes.append(hash((prefixes[-1], text[start : start + _PIECE_CHARACTERS])))
    return prefixes[1:]


class Affinity:
    def __init__(self) -> None:
        self._replica_of: OrderedDict[int, int] = OrderedDict()  # Least recently used first.
        self._turn = 0

    def choose(self, prefixes: list[int], loads: Mapping[int, int], slack: int) -> int:
        """`loads` has the requests in flight on each replica that is up. One with `slack` more
        than another is overloaded."""
        least = min(loads.values())
        known = (self._replica_of.get(prefix, -1) for prefix in reversed(prefixes))
        choice = next((one for one in known if one in loads and loads[one] < least + slack), None)
        if choice is None:
            idlest = [number for number, load in loads.items() if load == least]
            choice, self._turn = idlest[self._turn % len(idlest)], self._turn + 1
        for prefix in reversed(prefixes):
            self._replica_of[prefix] = choice
            self._replica_of.move_to_end(prefix)
        while len(self._replica_of) > _REMEMBERED_PREFIXES:
            self._replica_of.popitem(last=False)
        return choice
