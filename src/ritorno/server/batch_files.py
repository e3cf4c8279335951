"""The input and the output of `ritorno run-batch`, both JSON Lines."""

import codecs
import contextlib
import fcntl
import io
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from ritorno.core.errors import ConfigError

FORMAT_VERSION = 1

_RECORD_START = b'{"id":"batch_req_'


def numbered_lines(path: Path) -> Iterator[tuple[int, bytes]]:
    """Those that are not blank, in UTF-8, however the file was saved."""
    try:
        with path.open("rb") as raw:
            is_wide = raw.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
            # Bytes that are no text pass through, and spoil only their own line.
            encoding, errors = (
                ("utf-16", "replace") if is_wide else ("utf-8-sig", "surrogateescape")
            )
            for number, line in enumerate(io.TextIOWrapper(raw, encoding, errors), 1):
                if line := line.strip("\ufeff \t\n"):
                    yield number, line.encode(errors="surrogateescape")
    except OSError as problem:
        raise ConfigError(f"cannot read {path}: {problem.strerror}") from None


class BatchOutput:
    """Appends whole records. What an earlier run finished is kept, and a torn last line is cut."""

    def __init__(self, path: Path) -> None:
        self.finished: dict[int, object] = {}
        """The custom_id of each line of the input that has its record."""
        self._path = path
        try:
            self._file = path.open("a+b" if path.is_file() else "wb")
            if path.is_file():
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConfigError(f"another run is writing {path}") from None
        except OSError as problem:
            raise ConfigError(f"cannot write {path}: {problem.strerror}") from None
        if self._file.readable():
            self._read_finished()

    def write(self, line: int, custom_id: object, status: int, body: dict[str, Any]) -> None:
        name, error = f"batch_req_{line}", body.get("error")
        record = {
            "id": name,
            "custom_id": custom_id,
            "response": {
                "status_code": status,
                "request_id": name,
                "body": None if error else body,
            },
            "error": error and error | {"message": f"line {line}: {error['message']}"},
            "line": line,
            "format": FORMAT_VERSION,
        }
        try:
            self._file.write(msgspec.json.encode(record) + b"\n")
            self._file.flush()
        except OSError as problem:
            raise ConfigError(f"cannot write {self._path}: {problem.strerror}") from None

    def close(self) -> None:
        with contextlib.suppress(OSError):  # `write` has reported it.
            self._file.close()

    def _read_finished(self) -> None:
        self._file.seek(0)
        for text in self._file:
            try:
                record = json.loads(text) if text.strip() else None
                if record is not None:
                    self.finished[int(record["line"])] = record["custom_id"]
            except (ValueError, TypeError, KeyError):
                if text.endswith(b"\n") or not _RECORD_START.startswith(text[: len(_RECORD_START)]):
                    raise ConfigError(
                        f"{self._path} is not the output of run-batch; name another file"
                    ) from None
                self._file.truncate(self._file.seek(-len(text), os.SEEK_END))
                return
            if not text.endswith(b"\n"):
                self._file.write(b"\n")
                return
