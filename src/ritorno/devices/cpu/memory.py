"""Host memory on huge pages, reserved now and touched on use."""

import contextlib
import ctypes
import mmap
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ritorno.core.units import readable_bytes
from ritorno.devices.base.host import out_of_memory
from ritorno.ir.buffers import Buffer, Storage

_HUGE_PAGE_BYTES = 2 << 20
_SLAB_BYTES = 64 << 20
_ALIGNMENT_BYTES = 128


class Region:
    """Host memory, which stays mapped while a buffer refers to it."""

    def __init__(self, memory: NDArray[Any], referred: object = None) -> None:
        """`referred` is whatever the memory holds addresses of, which must live as long."""
        self.bytes, self._referred = memory.reshape(-1).view(np.uint8), referred
        self.address: int = memory.ctypes.data

    def whole(self) -> Storage:
        return Storage(len(self.bytes), self)


class Allocator:
    """Packs small allocations into slabs, so that they share huge pages. A slab is unmapped when
    the last buffer in it is dropped."""

    def __init__(self, huge_pages: bool = True) -> None:
        self._advice = "MADV_HUGEPAGE" if huge_pages else "MADV_NOHUGEPAGE"
        self._slab: Region | None = None
        self._used_bytes = 0

    def allocate(self, nbytes: int) -> Storage:
        if nbytes > _SLAB_BYTES // 2:
            return self._map(nbytes).whole()
        if not self._slab or self._used_bytes + nbytes > _SLAB_BYTES:
            self._slab, self._used_bytes = self._map(_SLAB_BYTES), 0
        storage = Storage(nbytes, self._slab, self._used_bytes)
        self._used_bytes += nbytes + -nbytes % _ALIGNMENT_BYTES
        return storage

    def _map(self, nbytes: int) -> Region:
        """It starts on a huge page."""
        try:
            mapping = mmap.mmap(-1, nbytes + _HUGE_PAGE_BYTES, flags=mmap.MAP_PRIVATE)
        except (OSError, OverflowError):
            raise out_of_memory(f"{readable_bytes(nbytes)} more is needed") from None
        with contextlib.suppress(AttributeError, OSError):  # Only Linux has it, and not always.
            mapping.madvise(getattr(mmap, self._advice))
        whole = np.frombuffer(mapping, np.uint8)
        skip = -whole.ctypes.data % _HUGE_PAGE_BYTES
        return Region(whole[skip : skip + nbytes])


def release(buffers: Iterable[Buffer]) -> None:
    """Drop the pages that lie wholly inside them, and the freed memory that malloc keeps."""
    library = ctypes.CDLL(None)
    library.madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    for buffer in buffers:
        skipped = -address_of(buffer) % mmap.PAGESIZE
        nbytes = (buffer.rows * buffer.row_bytes - skipped) // mmap.PAGESIZE * mmap.PAGESIZE
        if nbytes > 0:
            library.madvise(address_of(buffer) + skipped, nbytes, mmap.MADV_DONTNEED)
    if hasattr(library, "malloc_trim"):
        library.malloc_trim(0)


def address_of(buffer: Buffer) -> int:
    """An unplaced buffer is lowered only to learn how much scratch its launch needs."""
    storage = buffer.storage
    return (
        (storage.owner.address if storage.owner else 0) + storage.offset_bytes + buffer.offset_bytes
    )


def bytes_of(buffer: Buffer) -> NDArray[np.uint8]:
    region: Region = buffer.storage.owner
    return region.bytes[buffer.start_bytes :][: buffer.rows * buffer.row_bytes]
