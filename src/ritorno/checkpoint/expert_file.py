"""Serves experts that the memory does not hold from a mapped file.

The kernels read the same bytes as they would in memory, and the system keeps the pages that were
used last. The file has no name, so nothing of it outlasts the process.
"""

import logging
import mmap
import os
import tempfile
from collections.abc import Sequence
from typing import Protocol, runtime_checkable

import numpy as np

from ritorno.core.cache_folder import cache_folder, spare_disk_bytes
from ritorno.core.errors import CheckpointError
from ritorno.core.units import readable_bytes
from ritorno.ir.buffers import Matrix
from ritorno.ir.host_arrays import HostArray

logger = logging.getLogger(__name__)


@runtime_checkable
class MapsMatrices(Protocol):
    def place_in(self, matrix: Matrix, data: HostArray) -> None:
        """Make these the memory of a matrix that is yet to be filled."""


def has_room_on_disk(expert_bytes: int, weight_bytes: int, available_bytes: int) -> bool:
    """Refuse the model if the memory has no room for it either."""
    folder = cache_folder("weights")
    has_room = expert_bytes <= (free := spare_disk_bytes(folder))
    if not has_room and weight_bytes > available_bytes:
        raise CheckpointError(
            f"the model is too large: its weights need {readable_bytes(weight_bytes)}, and "
            f"{readable_bytes(available_bytes)} of memory is available; its experts could be "
            f"served from {readable_bytes(expert_bytes)} in {folder}, but {readable_bytes(free)} "
            "can be spared there"
        )
    return has_room


def place_in_file(backend: MapsMatrices, matrices: Sequence[Matrix]) -> None:
    folder, sizes = cache_folder("weights"), [one.data.storage.nbytes for one in matrices]
    starts = np.cumsum([0, *(size + -size % mmap.PAGESIZE for size in sizes)]).tolist()
    logger.info("%s of experts are served from a file in %s", readable_bytes(starts[-1]), folder)
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as file:
            # A write to a page that the disk has no room for would end the process.
            os.posix_fallocate(file.fileno(), 0, starts[-1])
            whole = np.frombuffer(mmap.mmap(file.fileno(), starts[-1]), np.uint8)
    except OSError as problem:
        raise CheckpointError(f"cannot keep the experts in {folder}: {problem.strerror}") from None
    for matrix, start, size in zip(matrices, starts, sizes, strict=False):
        backend.place_in(matrix, whole[start : start + size])
