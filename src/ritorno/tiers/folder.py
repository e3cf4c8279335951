"""A tier with a file for each value. Several processes may share it, with no lock: a file appears
whole by a rename, and each of them deletes the least recently used."""

import contextlib
import errno
import os
import shutil
import stat
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from ritorno.core.errors import ConfigError
from ritorno.tiers.tier import Tier

_PARTIAL = ".partial"
_ABANDONED_SECONDS = 60
# Trimming leaves this share of the limit free, and comes again after half of that is written.
_SLACK = 0.1


class FolderTier(Tier):
    def __init__(self, name: str, parent: str, limit_bytes: int) -> None:
        """It has a folder of its own in `parent`, so it never deletes another program's file."""
        self.name, self._limit_bytes = name, limit_bytes
        self._until_trim = 0
        self._folder = Path(parent).expanduser().absolute() / f"ritorno-prefixes-{os.geteuid()}"
        try:
            self._make_folder()
            self._trim()
        except OSError as problem:
            raise ConfigError(f"cannot keep prefixes in {self._folder}: {problem}") from None

    def touch(self, keys: Sequence[bytes]) -> list[bool]:
        def touched(number: int, key: bytes) -> bool:
            try:
                os.utime(self._folder / key.hex(), ns=(now - number, now - number))
            except FileNotFoundError:
                return False
            return True

        now = time.time_ns()
        return [touched(*one) for one in enumerate(keys)]

    def get(self, key: bytes, most_bytes: int) -> bytes | None:
        try:
            with (self._folder / key.hex()).open("rb") as file:
                is_own = os.fstat(file.fileno()).st_uid == os.geteuid()
                return file.read(most_bytes + 1) if is_own else None
        except FileNotFoundError:
            return None

    def put(self, key: bytes, value: bytes) -> None:
        self._make_folder()  # It may have been deleted to free the disk.
        self._until_trim -= len(value)
        if self._until_trim < 0 and self._trim(len(value)) < len(value):
            return
        descriptor, partial = tempfile.mkstemp(_PARTIAL, dir=self._folder)
        try:
            with open(descriptor, "wb") as file:
                file.write(value)
            os.replace(partial, self._folder / key.hex())
        except OSError as problem:
            Path(partial).unlink(missing_ok=True)
            if problem.errno == errno.ENOSPC:
                self._until_trim = 0
            raise

    def delete(self, key: bytes) -> None:
        (self._folder / key.hex()).unlink(missing_ok=True)

    def clear(self, prefix: bytes) -> None:
        for file in self._folder.glob(f"{prefix.hex()}*"):
            file.unlink(missing_ok=True)

    def _make_folder(self) -> None:
        """Whoever could write there could choose what the model has read."""
        self._folder.mkdir(0o700, parents=True, exist_ok=True)
        status = self._folder.lstat()
        if status.st_uid != os.geteuid() or status.st_mode & 0o077 or stat.S_ISLNK(status.st_mode):
            raise PermissionError("it must be a folder that is open to its owner alone")

    def _trim(self, coming_bytes: int = 0) -> int:
        """Return the limit, which never takes over half of what the disk has for it."""
        files = []
        for entry in os.scandir(self._folder):
            with contextlib.suppress(FileNotFoundError):  # Another process may be deleting it.
                status = entry.stat(follow_symlinks=False)
                if not entry.name.endswith(_PARTIAL):
                    files.append((status.st_mtime_ns, status.st_size, entry.path))
                elif status.st_mtime < time.time() - _ABANDONED_SECONDS:
                    os.unlink(entry.path)
        used = sum(size for _, size, _ in files)
        limit = min(self._limit_bytes, (used + shutil.disk_usage(self._folder).free) // 2)
        for _, size, path in sorted(files) if coming_bytes <= limit else ():
            if used + coming_bytes <= (1 - _SLACK) * limit:
                break
            Path(path).unlink(missing_ok=True)
            used -= size
        self._until_trim = int(_SLACK / 2 * limit)
        return limit
