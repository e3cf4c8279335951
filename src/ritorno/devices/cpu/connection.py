"""A channel for the native kernels: shared memory on one host, and Gloo between hosts."""

import ctypes
import functools
import logging
import os
from typing import Any

from ritorno.devices.base.collectives import Meeting
from ritorno.devices.cpu import _native
from ritorno.ir.splits import Channel

logger = logging.getLogger(__name__)

# In the order of Channel::Failure in csrc/channel.h.
_FAILURES = (
    None,
    "a channel was closed",
    "a rank did not reach a collective within --distributed-timeout-seconds",
    "the ranks disagree about the size of a collective",
    "there is no memory for the ranks' messages",
    "the connection to another host was lost",
)


class NativeConnection:
    def __init__(self, channel: Channel, meeting: Meeting) -> None:
        self._gloo = transport = None
        if meeting.shared_file is None:
            from ritorno.devices.base.process_groups import GlooConnection

            self._gloo = GlooConnection(channel, meeting)
            transport = functools.partial(_exchange, self._gloo)
        own = os.memfd_create("ritorno-channel")
        try:
            file, seconds = meeting.shared_file or own, meeting.timeout_seconds
            self._channel = _native.Channel(channel.rank, channel.size, file, seconds, transport)
        finally:
            os.close(own)
        self.address = self._channel.address

    @property
    def failure(self) -> str | None:
        return _FAILURES[self._channel.failure]

    def close(self) -> None:
        self._channel.close()
        if self._gloo:
            self._gloo.close()


def _exchange(gloo: Any, *messages: tuple[int, int]) -> bool:
    try:
        gloo.exchange(_tensors_at(messages))
    except RuntimeError as problem:
        logger.debug("Gloo failed: %s", problem)
        return False
    return True


@functools.lru_cache(256)
def _tensors_at(messages: tuple[tuple[int, int], ...]) -> list[Any]:
    """View the bytes at each address. A view owns nothing, so it may outlive a mapping."""
    import torch

    return [
        torch.frombuffer((ctypes.c_byte * count).from_address(address), dtype=torch.uint8)
        if count
        else None
        for address, count in messages
    ]
