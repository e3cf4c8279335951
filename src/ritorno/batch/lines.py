"""A batch file's requests and their results."""

import random
from collections.abc import Iterator
from typing import NamedTuple

from ritorno.batch.input import BatchInput
from ritorno.core.errors import RequestError
from ritorno.core.json_input import parse_json
from ritorno.core.request_limits import MAX_BODY_BYTES
from ritorno.core.unused_fields import log_unused
from ritorno.server.answer import Json
from ritorno.server.errors import describe
from ritorno.server.routes import MODEL_ROUTES

_KEYS = {"custom_id", "method", "url", "body"}


class Line(NamedTuple):
    number: int
    custom_id: str
    route: str
    body: Json


class Result(NamedTuple):
    number: int
    custom_id: str | None
    status: int
    body: Json


def read_lines(source: BatchInput, seed: int | None) -> Iterator[Line | Result]:
    """Each request, or for a line that is none, its refusal."""
    first_lines: dict[str, int] = {}
    for number, text in source.lines():
        custom_id = None
        outcome: Line | Result
        try:
            if len(text) > MAX_BODY_BYTES:
                raise RequestError(f"it is over {MAX_BODY_BYTES:,} bytes, the limit", status=413)
            given = parse_json(text, may_hold_media=True)
            if not isinstance(given.get("custom_id"), str):
                raise RequestError("custom_id must be a string", "custom_id")
            if (first := first_lines.setdefault(custom_id := given["custom_id"], number)) != number:
                raise RequestError(f"custom_id repeats that of line {first}", "custom_id")
            outcome = _line(number, given, seed)
        except RequestError as refusal:
            outcome = Result(number, custom_id, *describe(refusal))
        yield outcome


def _line(number: int, given: Json, seed: int | None) -> Line:
    if given.get("method", "POST") != "POST" or str(given.get("url")) not in MODEL_ROUTES:
        raise RequestError(
            f"a request must be a POST to the url {' or '.join(MODEL_ROUTES)}", "url"
        )
    if not isinstance(body := given.get("body"), dict):
        raise RequestError("body must be a JSON object", "body")
    if body.get("stream"):
        raise RequestError("a batch cannot stream", "stream")
    log_unused((key for key in given if key not in _KEYS), "it is outside the line's body")
    samples = "seed" in MODEL_ROUTES[given["url"]].body.model_fields
    if seed is not None and samples and body.get("seed") is None:
        # Its own, so that its reply does not depend on which engine runs it, or when.
        body["seed"] = random.Random(f"{seed} {given['custom_id']}").getrandbits(63)
    return Line(number, given["custom_id"], given["url"], body)
