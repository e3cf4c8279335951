"""The output of `ritorno run-batch`: a record in JSON on each line, in OpenAI's batch format."""

import contextlib
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import filelock
import msgspec

from ritorno.core.errors import ConfigError

FORMAT_VERSION = 1

_RECORD_START = b'{"id":"batch_req_'


class _Response(msgspec.Struct):
    status_code: int


class _Record(msgspec.Struct):
    custom_id: str | None
    response: _Response
    error: dict[str, Any] | None
    line: int
    format: int = FORMAT_VERSION
    request_digest: str | None = None


class StoredRecord(NamedTuple):
    """What resuming needs to know of a record that an earlier run wrote."""

    line: int
    custom_id: str | None
    status: int
    message: str
    digest: str | None
    """None in a record from before records had one."""
    offset: int


def error_message(line: int, body: Mapping[str, Any]) -> str:
    return f"line {line}: {body['error']['message']}"


class BatchOutput:
    """Appends whole records. A last line that an earlier run left torn is cut."""

    def __init__(self, path: Path) -> None:
        self.stored: list[StoredRecord] = []
        self.replaced_path = path.with_name(f"{path.name}.replaced")
        self._path = path
        with self._naming_faults(), contextlib.ExitStack() as held:
            if path.is_file() or not path.exists():  # A pipe has nothing to guard.
                real = path.resolve()
                held.enter_context(filelock.FileLock(real.with_name(f".{real.name}.lock"), 0))
            self._file: BinaryIO = path.open("a+b" if path.is_file() else "wb")
            if self._file.readable():
                self._read_stored()
            self._lock = held.pop_all()

    def write(
        self, line: int, custom_id: object, status: int, body: dict[str, Any], digest: str
    ) -> None:
        name, error = f"batch_req_{line}", body.get("error")
        record = {
            "id": name,
            "custom_id": custom_id,
            "response": {
                "status_code": status,
                "request_id": name,
                "body": None if error else body,
            },
            "error": error and error | {"message": error_message(line, body)},
            "line": line,
            "format": FORMAT_VERSION,
            "request_digest": digest,
        }
        with self._naming_faults():
            self._file.write(msgspec.json.encode(record) + b"\n")
            self._file.flush()

    def keep_only(self, lines: Mapping[StoredRecord, int]) -> None:
        """Keep these records, each as that of the line given. The other answers are moved to
        `replaced_path`. A kill at any moment leaves the output as it was, or as it is to be."""
        if all(lines.get(record) == record.line for record in self.stored):
            return
        path = self._path.resolve()
        with self._naming_faults():
            if replaced := [one for one in self.stored if one.status == 200 and one not in lines]:
                with self.replaced_path.open("ab") as file:
                    file.writelines(self._text_of(record, record.line) for record in replaced)
                    _sync(file)
            rewritten = path.with_name(f".{path.name}.new")
            file = rewritten.open("wb")
            file.writelines(self._text_of(one, lines[one]) for one in self.stored if one in lines)
            _sync(file)
            shutil.copymode(path, rewritten)
            rewritten.replace(path)
            self._file.close()
            self._file = file

    def close(self) -> None:
        with contextlib.suppress(OSError):  # `write` has reported it.
            self._file.close()
        self._lock.close()

    def _text_of(self, record: StoredRecord, line: int) -> bytes:
        self._file.seek(record.offset)
        text = self._file.readline()
        if line == record.line:
            return text
        fields = msgspec.json.decode(text)
        fields["id"] = fields["response"]["request_id"] = f"batch_req_{line}"
        return msgspec.json.encode(fields | {"line": line}) + b"\n"

    def _read_stored(self) -> None:
        offset = self._file.seek(0)
        for text in self._file:
            start = 3 * text.startswith(b"\xef\xbb\xbf")  # An editor may have saved it.
            try:
                if text[start:].strip():
                    self._add_stored(
                        msgspec.json.decode(text[start:], type=_Record), offset + start
                    )
            except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
                if text.endswith(b"\n") or not _RECORD_START.startswith(text[: len(_RECORD_START)]):
                    raise ConfigError(
                        f"{self._path} is not the output of run-batch; name another file"
                    ) from None
                self._file.truncate(offset)
                return
            offset += len(text)
            if not text.endswith(b"\n"):
                self._file.write(b"\n")
                return

    def _add_stored(self, record: _Record, offset: int) -> None:
        if record.format > FORMAT_VERSION:
            raise ConfigError(f"{self._path} is of format {record.format}, from a later release")
        status, message = record.response.status_code, str((record.error or {}).get("message"))
        self.stored.append(
            StoredRecord(
                record.line, record.custom_id, status, message, record.request_digest, offset
            )
        )

    @contextlib.contextmanager
    def _naming_faults(self) -> Iterator[None]:
        try:
            yield
        except filelock.Timeout:
            raise ConfigError(f"another run is writing {self._path}") from None
        except OSError as problem:
            raise ConfigError(
                f"cannot write {problem.filename or self._path}: {problem.strerror}"
            ) from None


def _sync(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())
