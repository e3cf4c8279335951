"""Keeps a model's matrices on disk as the kernels want them, so that the next start maps them.

A file is the digest of everything that the matrices depend on, the model's name, a record for each
matrix, and then their bytes. Only the installation that wrote a file can match its digest, so it
has no version.
"""

import contextlib
import itertools
import logging
import mmap
import os
import tempfile
import threading
from collections.abc import Generator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np

from ritorno.checkpoint.digests import digest, stamp
from ritorno.checkpoint.identity import ModelIdentity
from ritorno.checkpoint.tensors import Tensor
from ritorno.core.cache_folder import cache_folder, spare_disk_bytes
from ritorno.core.errors import CheckpointError
from ritorno.core.units import gigabytes
from ritorno.ir.buffers import Buffer, Matrix, WeightFormat
from ritorno.ir.host_arrays import HostArray

logger = logging.getLogger(__name__)

DEFAULT_LIMIT_BYTES = 20 << 30

_LEAST_BYTES = 64 << 20  # Less than this loads in no time anyway.
_DATA_ALIGNMENT_BYTES = 4096
_KEY_BYTES, _NAME_BYTES = 32, 992
_NAME_MARK = b"model:"
# A matrix that was to be packed is plain if its values do not pack.
_RECORD = np.dtype([("checksum", "<u4"), ("is_plain", "<u4")])
_PACKAGE = Path(__file__).parents[1]

Matrices = Mapping[tuple[Tensor, ...], Matrix]


@runtime_checkable
class HostMatrices(Protocol):
    """A back end whose matrices are plain host memory."""

    layout_name: str
    layout_file: Path
    """The code that lays a matrix out."""

    def lay_out(self, matrix: Matrix) -> Buffer: ...

    def bytes_of(self, matrix: Matrix) -> HostArray: ...

    def checksum_bytes(self, data: HostArray) -> int: ...

    def adopt(self, matrix: Matrix, data: HostArray) -> None:
        """Make these the matrix's bytes. They may be mapped from a file."""


class Entry(NamedTuple):
    file: Path
    nbytes: int
    used: float
    model: str


class WeightCache:
    """The entry of one set of matrices, which have been declared and not yet loaded."""

    def __init__(
        self,
        backend: HostMatrices,
        identity: ModelIdentity,
        matrices: Matrices,
        limit_bytes: int,
        rank: int,
    ) -> None:
        self._backend, self._identity, self._limit_bytes = backend, identity, limit_bytes
        self._matrices = [*matrices.values()]
        files = [file.resolve() for file in identity.checkpoint.tensor_files()]
        forms = [
            (tensors, one.data.rows, one.gated, one.dtype.label, one.format.label, one.groups)
            for tensors, one in matrices.items()
        ]
        splits = [(one.output_split, one.expert_split) for one in self._matrices]
        # The name leaves out what changes over time, so that a stale file is replaced.
        name = digest(files, backend.layout_name, forms, splits, rank)
        self._path = cache_folder("weights") / f"{name.hex()[:32]}.weights"
        code = [*_PACKAGE.glob("checkpoint/**/*.py"), *_PACKAGE.glob("ir/*.py")]
        code += _PACKAGE.glob("devices/cpu/*.py")
        self._layout = digest(name, [stamp(file) for file in (backend.layout_file, *sorted(code))])
        self._stamps = {file: stamp(file) for file in files}
        self._records_end = _KEY_BYTES + _NAME_BYTES + len(matrices) * _RECORD.itemsize
        self._data_start = self._records_end + -self._records_end % _DATA_ALIGNMENT_BYTES
        self.writer: threading.Thread | None = None

    def loading(self) -> Generator[None, None, bool]:
        """Give every matrix its bytes, or leave all as they were and return False. It pauses after
        checking each."""
        try:
            with self._path.open("rb") as file:
                mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)  # For updates.
        except (OSError, ValueError):  # The latter is for an empty file.
            return False
        with contextlib.suppress(AttributeError, OSError):  # Not every file system has them.
            mapping.madvise(mmap.MADV_HUGEPAGE)
        if not (found := (yield from self._contents(np.frombuffer(mapping, np.uint8)))):
            logger.info("the cached weights are stale or damaged, and will be made again")
            return False
        for matrix, (format, data) in zip(self._matrices, found, strict=True):
            matrix.format = format
            self._backend.adopt(matrix, data)
        with contextlib.suppress(OSError):
            self._path.touch()  # The files that were used longest ago are the first to go.
        return True

    def save(self) -> None:
        """Start writing the loaded matrices. The process does not exit before that ends."""
        parts = [self._backend.bytes_of(matrix) for matrix in self._matrices]
        nbytes = self._data_start + sum(map(len, parts))
        if nbytes > self._limit_bytes:
            logger.info(
                "the weights are not cached: %s is over --weight-cache-bytes",
                gigabytes(nbytes),
            )
            return
        records = [
            (self._backend.checksum_bytes(part), matrix.format is WeightFormat.PLAIN)
            for matrix, part in zip(self._matrices, parts, strict=True)
        ]
        name = _NAME_MARK + os.fsencode(self._identity.checkpoint.name)
        header = name[:_NAME_BYTES].ljust(_NAME_BYTES, b"\0") + np.array(records, _RECORD).tobytes()
        logger.info(
            "writing %s of weights to %s, so that the next start is faster; see `ritorno cache`",
            gigabytes(nbytes),
            self._path.parent,
        )
        self.writer = threading.Thread(
            target=self._write, args=(header, parts, nbytes), name="ritorno-weights", daemon=False
        )
        self.writer.start()

    def _key(self) -> bytes:
        return digest(self._layout, self._identity.weights)

    def _contents(
        self, whole: HostArray
    ) -> Generator[None, None, list[tuple[WeightFormat, HostArray]] | None]:
        if len(whole) < self._data_start or whole[:_KEY_BYTES].tobytes() != self._key():
            return None
        records = whole[_KEY_BYTES + _NAME_BYTES : self._records_end].view(_RECORD).tolist()
        found, end = [], self._data_start
        for matrix, (checksum, is_plain) in zip(self._matrices, records, strict=True):
            if is_plain:
                matrix = replace(matrix, format=WeightFormat.PLAIN)
            start, end = end, end + self._backend.lay_out(matrix).storage.nbytes
            if end > len(whole) or self._backend.checksum_bytes(whole[start:end]) != checksum:
                return None
            found.append((matrix.format, whole[start:end]))
            yield
        return found

    def _write(self, header: bytes, parts: Sequence[HostArray], nbytes: int) -> None:
        folder = self._path.parent
        try:
            header = (self._key() + header).ljust(self._data_start, b"\0")
            if any(stamp(file) != before for file, before in self._stamps.items()):
                raise OSError("the checkpoint changed while it was read")
            folder.mkdir(0o700, parents=True, exist_ok=True)
            with _writing_lock():
                self._path.unlink(missing_ok=True)
                _trim(self._limit_bytes - nbytes)
                if spare_disk_bytes(folder) < nbytes:
                    raise OSError("the disk is nearly full")
                # A reader that has the old file mapped keeps it, and none sees half of the new.
                descriptor, partial = tempfile.mkstemp(".partial", dir=folder)
                try:
                    with open(descriptor, "wb") as file:
                        file.writelines(itertools.chain([header], (part.data for part in parts)))
                    os.replace(partial, self._path)
                finally:
                    Path(partial).unlink(missing_ok=True)
        except (OSError, CheckpointError) as problem:
            logger.warning("the weights cannot be cached in %s: %s", folder, problem)


def open_cache(
    backend: object, identity: ModelIdentity, matrices: Matrices, limit_bytes: int, rank: int = 0
) -> WeightCache | None:
    with contextlib.suppress(OSError):
        remove_abandoned()
    nbytes = sum(matrix.data.storage.nbytes for matrix in matrices.values())
    if not limit_bytes or nbytes < _LEAST_BYTES or not isinstance(backend, HostMatrices):
        return None
    return WeightCache(backend, identity, matrices, limit_bytes, rank)


def entries() -> list[Entry]:
    """List the cached files, the last used first."""
    found = []
    for file in cache_folder("weights").glob("*.weights"):
        # Another process may be deleting it.
        with contextlib.suppress(FileNotFoundError), file.open("rb") as opened:
            name = opened.read(_KEY_BYTES + _NAME_BYTES)[_KEY_BYTES:].rstrip(b"\0")
            name = name.removeprefix(_NAME_MARK) if name.startswith(_NAME_MARK) else b""
            status = file.stat()
            found.append(
                Entry(file, status.st_size, status.st_mtime, name.decode(errors="replace"))
            )
    return sorted(found, key=lambda entry: -entry.used)


def remove_abandoned() -> None:
    """Delete what killed writers left. A living one holds the lock."""
    if partials := [*cache_folder("weights").glob("*.partial")]:
        with contextlib.suppress(TimeoutError), _writing_lock(seconds=0):
            for file in partials:
                file.unlink(missing_ok=True)


def _writing_lock(seconds: float = -1) -> contextlib.AbstractContextManager[object]:
    from filelock import FileLock  # Only here, since it would delay every start.

    return FileLock(cache_folder("weights.lock"), seconds)


def _trim(most_bytes: int) -> None:
    """Delete the files that were used longest ago, until the rest fit."""
    for entry in entries():
        if (most_bytes := most_bytes - entry.nbytes) < 0:
            entry.file.unlink(missing_ok=True)
