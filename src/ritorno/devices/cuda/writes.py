"""Holds small writes back until the device needs them, so that a step takes one upload."""

import itertools
from typing import NamedTuple

import numpy as np
import torch

from ritorno.devices.base.tensors import tensor_of
from ritorno.devices.cuda.calls import KernelCall
from ritorno.devices.cuda.kernels.upkeep import OPTIONS, WRITE_WORDS, spread_writes
from ritorno.devices.cuda.queues import Queue
from ritorno.ir.buffers import Buffer, DType
from ritorno.ir.host_arrays import HostArray

UPLOAD_WORDS = 2**18
_PROGRAMS_EACH, _BLOCK = 8, 1024


class _Write(NamedTuple):
    address: int
    words: HostArray
    buffer: Buffer
    """Holding it keeps its memory from being freed first."""


class HeldWrites:
    def __init__(self, queue: Queue, upload: Buffer) -> None:
        """`upload` has UPLOAD_WORDS."""
        self._queue, self._upload = queue, tensor_of(upload).view(-1)
        self._writes: list[_Write] = []
        self._words = 0
        self.call = KernelCall(spread_writes, (1,), {"upload": upload, "BLOCK": _BLOCK, **OPTIONS})
        """To compile its kernel by."""

    def hold(self, buffer: Buffer, start: int, values: HostArray) -> bool:
        """Return False if it is not a write of integers that fits in the next upload."""
        words = WRITE_WORDS.value + values.size
        if buffer.dtype is not DType.INT32 or self._words + words > UPLOAD_WORDS:
            return False
        if start + values.size > buffer.rows * buffer.columns:
            raise ValueError(f"{values.size} values do not fit from element {start} of a buffer")
        copy = values.astype(np.int32, order="C").ravel()
        self._writes.append(_Write(_address_of(buffer) + 4 * start, copy, buffer))
        self._words += words
        return True

    def send(self, precedes_graph: bool) -> None:
        """The queue must be active."""
        writes, self._writes, self._words = self._writes, [], 0
        if len(writes) > 1 and not _overlap(writes):
            self._send_together(writes)
            if not precedes_graph:
                # A step's kernel may read its live count before the kernel just ahead of it ends.
                # So that one must change nothing.
                spread_writes[1, 1](upload=self._upload, BLOCK=_BLOCK, **OPTIONS)
            return
        for address, words, buffer in writes:
            start = (address - _address_of(buffer)) // 4
            target = tensor_of(buffer).view(-1)[start : start + len(words)]
            self._queue.upload(target, torch.from_numpy(words))

    def _send_together(self, writes: list[_Write]) -> None:
        counts = np.array([len(write.words) for write in writes])
        header = np.empty((len(writes), WRITE_WORDS.value), np.int32)
        header.view(np.int64)[:, 0] = [write.address for write in writes]
        header[:, 2], header[:, 3] = header.size + counts.cumsum() - counts, counts
        words = np.concatenate([header.ravel(), *(write.words for write in writes)])
        self._queue.upload(self._upload[: len(words)], torch.from_numpy(words))
        spread_writes[len(writes), _PROGRAMS_EACH](upload=self._upload, BLOCK=_BLOCK, **OPTIONS)


def _address_of(buffer: Buffer) -> int:
    owner: torch.Tensor = buffer.storage.owner
    return owner.data_ptr() + buffer.start_bytes


def _overlap(writes: list[_Write]) -> bool:
    """The kernel makes its writes in no order."""
    spans = sorted((write.address, write.address + write.words.nbytes) for write in writes)
    return any(end > start for (_, end), (start, _) in itertools.pairwise(spans))
