"""Digests of values and of files. A large file is read once, and then known by its stamp."""

import contextlib
import hashlib
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec

from ritorno.core.cache_folder import cache_folder
from ritorno.core.errors import CheckpointError

_PIECE_BYTES = 16 << 20  # Pieces are hashed side by side. A file of one is not remembered.
_MOST_THREADS = 16
# A file that changed more recently could change again within one tick of its file system's clock.
_SETTLED_NANOSECONDS = 2 * 10**9

_one_reader = threading.Lock()


def digest(*values: object) -> bytes:
    def plain(value: object) -> object:
        return getattr(value, "values", None) or repr(value)  # A config may nest others.

    return hashlib.sha256(msgspec.json.encode(values, enc_hook=plain)).digest()


def stamp(file: Path) -> tuple[int, int, int, int]:
    """The change time shows an edit even if the modification time was put back."""
    status = file.stat()
    return status.st_size, status.st_ctime_ns, status.st_mtime_ns, status.st_ino


def file_digest(file: Path) -> bytes:
    """It depends on every byte of the file, and on nothing else."""
    try:
        with _one_reader:
            return _remembered_digest(file.resolve())
    except OSError as problem:
        raise CheckpointError(f"cannot read {file}: {problem.strerror}") from None


def _remembered_digest(file: Path) -> bytes:
    size, changed, *_ = before = stamp(file)
    if size <= _PIECE_BYTES:
        return _read_digest(file, size)
    note, key = cache_folder("digests") / digest(file).hex()[:32], digest(before)
    with contextlib.suppress(OSError):
        known, check = (text := note.read_bytes())[:32], text[32:]
        if check == digest(key, known):
            return known
    is_settled = time.time_ns() - changed > _SETTLED_NANOSECONDS
    found = _read_digest(file, size)
    if is_settled:
        with contextlib.suppress(OSError):
            note.parent.mkdir(0o700, parents=True, exist_ok=True)
            note.write_bytes(found + digest(key, found))
    return found


def _read_digest(file: Path, size: int) -> bytes:
    threads = min(os.cpu_count() or 1, _MOST_THREADS)
    with file.open("rb") as opened, ThreadPoolExecutor(threads) as pool:

        def of_piece(start: int) -> bytes:
            hashed = hashlib.sha256()
            for offset in range(start, min(start + _PIECE_BYTES, size), 1 << 20):
                hashed.update(os.pread(opened.fileno(), 1 << 20, offset))
            return hashed.digest()

        return digest(*pool.map(of_piece, range(0, size, _PIECE_BYTES)))
