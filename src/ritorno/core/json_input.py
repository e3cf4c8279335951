"""Parses a client's JSON, once a scan has shown that it is within the limits.

A few megabytes of JSON can become gigabytes of Python objects, and a parser holds the interpreter
for as long as it runs. The scan makes no objects that last, and lets other threads run.
"""

import itertools
import re
from typing import Any

import msgspec

from ritorno.core.errors import RequestError
from ritorno.core.request_limits import (
    MAX_BODY_TEXT_BYTES,
    MAX_JSON_OBJECTS,
    MAX_JSON_VALUES,
    MAX_NESTING,
)

_SCAN_BYTES = 1 << 16
_DEPTH_CHANGES = {ord("["): 1, ord("{"): 1, ord("]"): -1, ord("}"): -1}
_NOT_BRACKETS = bytes(byte for byte in range(256) if byte not in _DEPTH_CHANGES)
_DATA_URL = re.compile(rb'"data(?::|"\s*:\s*")[^"]{1024,}', re.IGNORECASE)


class JsonAllowance:
    """What is left of the limits for one or more texts of JSON."""

    def __init__(self) -> None:
        self._values, self._objects = MAX_JSON_VALUES, MAX_JSON_OBJECTS

    def spend(self, data: bytes | bytearray, name: str) -> None:
        """The counts are of commas, brackets and quotes, so the JSON need not be valid."""
        depth, is_in_string, carried = 0, False, b""
        for start in range(0, len(data), _SCAN_BYTES):
            piece = (carried + data[start : start + _SCAN_BYTES]).replace(b"\\\\", b"")
            carried = b"\\" if piece.endswith(b"\\") else b""
            parts = piece.replace(b'\\"', b"").split(b'"')
            structure = b"".join(parts[is_in_string::2])
            self._values -= structure.count(b",")
            self._objects -= structure.count(b"[") + structure.count(b"{")
            self._objects -= (len(parts) - is_in_string) // 2
            is_in_string ^= len(parts) % 2 == 0
            changes = map(_DEPTH_CHANGES.__getitem__, structure.translate(None, _NOT_BRACKETS))
            depths = list(itertools.accumulate(changes, initial=depth))
            depth = depths[-1]
            if max(depths) > MAX_NESTING:
                problem = f"is nested too deeply; the limit is {MAX_NESTING} levels"
            elif self._objects < 0:
                problem = f"has over {MAX_JSON_OBJECTS:,} strings, arrays and objects, the limit"
            elif self._values <= 0:
                problem = f"has over {MAX_JSON_VALUES:,} values, the limit"
            elif depth < 0:
                return  # The parser stops here too.
            else:
                continue
            raise RequestError(f"{name} {problem}")


def parse_json(data: bytes | bytearray, may_hold_media: bool = False) -> dict[str, Any]:
    """A request's body, or a line of a batch file."""
    text_bytes = len(data)
    if may_hold_media and text_bytes > MAX_BODY_TEXT_BYTES:
        text_bytes -= sum(url.end() - url.start() for url in _DATA_URL.finditer(data))
    if text_bytes > MAX_BODY_TEXT_BYTES:
        raise RequestError(
            f"the body has {text_bytes:,} bytes that are not media for this model; "
            f"the limit is {MAX_BODY_TEXT_BYTES:,}",
            code="context_length_exceeded",
        )
    JsonAllowance().spend(data, "the body's JSON")
    try:
        value = msgspec.json.decode(memoryview(data)[3 * data.startswith(b"\xef\xbb\xbf") :])
    except (msgspec.DecodeError, UnicodeDecodeError) as problem:
        # Near the end, the parser takes half of a surrogate pair for a body that is cut short.
        cause = str(problem).replace("was truncated", "was truncated, or ends in a lone surrogate")
        raise RequestError(f"the body is not valid JSON: {cause}") from None
    if not isinstance(value, dict):
        raise RequestError("the body must be a JSON object")
    return value
