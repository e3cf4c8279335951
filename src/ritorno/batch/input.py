"""The input of `ritorno run-batch`: JSON Lines, or one JSON array, in UTF-8 or UTF-16."""

import codecs
import io
import json
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import cast

import msgspec

from ritorno.core.errors import ConfigError
from ritorno.core.request_limits import MAX_BODY_BYTES

_BLANKS = "\ufeff \t\r\n"

# Damaged text becomes a byte that is not UTF-8, so that its own line, and no other, is refused.
codecs.register_error(
    "ritorno.spoil", lambda error: ("\udcff", cast(UnicodeDecodeError, error).end)
)


class BatchInput:
    def __init__(self, path: Path) -> None:
        self._path = path
        with self._naming_faults():
            self._file: io.BufferedReader | io.BufferedRandom = path.open("rb")
            start = self._file.peek(4)
        self._encoding = json.detect_encoding(start)
        self._array: list[msgspec.Raw] | None = None
        if (text := start.decode(self._encoding, "replace").lstrip(_BLANKS)).startswith("["):
            self._array = self._read_array()
        elif re.match(r'\{\s*\n\s*"', text):
            self.close()
            raise ConfigError(
                f"{path} has a request spread over several lines; put each on one line, as "
                "`jq -c` does, or put them all in one JSON array"
            )

    @property
    def can_repeat(self) -> bool:
        """A pipe can be read only once."""
        return self._file.seekable()

    def make_repeatable(self) -> None:
        if not self.can_repeat:
            with self._naming_faults(), self._file as pipe:
                self._file = tempfile.TemporaryFile()  # noqa: SIM115
                shutil.copyfileobj(pipe, self._file)

    def lines(self) -> Iterator[tuple[int, bytes]]:
        """Those that are not blank, in UTF-8, with their numbers. An array's items count as lines.
        Of a line over the limit for a body, only enough is given to show that it is."""
        if self._array is not None:
            yield from enumerate(map(bytes, self._array), 1)
            return
        with self._text() as text:
            for number, line in enumerate(iter(lambda: text.readline(MAX_BODY_BYTES + 2), ""), 1):
                rest = line
                while rest and not rest.endswith("\n"):
                    rest = text.readline(1 << 20)
                if line := line.strip(_BLANKS):
                    yield number, line.encode(errors="surrogateescape")

    def close(self) -> None:
        self._file.close()

    def _read_array(self) -> list[msgspec.Raw] | None:
        """None if the file only begins with a bad line."""
        self.make_repeatable()
        with self._text() as text:
            whole = text.read().strip(_BLANKS)
        try:
            return msgspec.json.decode(
                whole.encode(errors="surrogateescape"), type=list[msgspec.Raw]
            )
        except (msgspec.DecodeError, RecursionError) as problem:
            if not whole.endswith("]") or whole.partition("\n")[0].strip().endswith("]"):
                return None
            raise ConfigError(
                f"{self._path} is a JSON array that is not valid: {problem}"
            ) from None

    @contextmanager
    def _text(self) -> Iterator[io.TextIOWrapper]:
        with self._naming_faults():
            if self.can_repeat:
                self._file.seek(0)
            text = io.TextIOWrapper(self._file, self._encoding, "ritorno.spoil")
            try:
                yield text
            finally:
                if not text.closed:
                    text.detach()  # Or dropping it would close the file.

    @contextmanager
    def _naming_faults(self) -> Iterator[None]:
        try:
            yield
        except OSError as problem:
            raise ConfigError(f"cannot read {self._path}: {problem.strerror}") from None
