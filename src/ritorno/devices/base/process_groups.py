"""Channels on torch's process groups. None is torch's default one, which a caller may be using."""

import contextlib
import os
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from typing import Any

import torch

from ritorno.devices.base.collectives import Meeting
from ritorno.ir.splits import Channel

_distributed: Any = torch.distributed
_UNUSED_TAG = 1


class TensorConnection:
    """Has the collectives that the ops' references call."""

    failure: str | None = None

    def __init__(self, channel: Channel, group: Any) -> None:
        self._rank, self._size, self._group = channel.rank, channel.size, group

    def all_gather(self, own: torch.Tensor) -> torch.Tensor:
        each = own.new_empty(self._size, *own.shape)
        self._group._allgather_base(each.view(-1), own.contiguous().view(-1)).wait()
        return each

    def add_up(self, own: torch.Tensor) -> torch.Tensor:
        self._group.allreduce([own]).wait()
        return own

    def send(self, values: torch.Tensor) -> None:
        self._group.send([values], 1, 0).wait()

    def receive(self, values: torch.Tensor) -> torch.Tensor:
        self._group.recv([values], 0, 0).wait()
        return values


class NcclConnection(TensorConnection):
    def __init__(self, channel: Channel, meeting: Meeting, device: torch.device) -> None:
        if meeting.address.startswith("127."):
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        options = _distributed.ProcessGroupNCCL.Options()
        options._timeout = timedelta(seconds=meeting.timeout_seconds)
        group = _distributed.ProcessGroupNCCL(
            _store(channel, meeting), channel.rank, channel.size, options
        )
        super().__init__(channel, group)
        # NCCL connects at the first use, which a capture could not hold.
        self.add_up(word := torch.zeros(1, device=device))
        if self._rank < 2:
            self.receive(word) if self._rank else self.send(word)

    def close(self) -> None:
        self._group.abort()


class GlooConnection(TensorConnection):
    def __init__(self, channel: Channel, meeting: Meeting) -> None:
        with ThreadPoolExecutor(1) as pool:
            super().__init__(channel, pool.submit(_gloo_group, channel, meeting).result())
        self._others = [rank for rank in range(self._size) if rank != self._rank]

    def exchange(self, messages: list[torch.Tensor | None]) -> None:
        """Send this rank's message to all, and fill theirs. Gloo's own all-gather hands its work
        to another thread, and takes three times as long over a small one."""
        group, own = self._group, messages[self._rank]
        works = [
            group.recv([messages[at]], at, 0) for at in self._others if messages[at] is not None
        ]
        works += [group.send([own], at, 0) for at in self._others if own is not None]
        for work in works:
            work.wait()

    def close(self) -> None:
        """Gloo cannot abort, but a wait that times out closes all of a group's connections."""
        for other in self._others:
            with contextlib.suppress(RuntimeError):
                work = self._group.recv([torch.empty(1)], other, _UNUSED_TAG)
                work.wait(timedelta(milliseconds=1))


def _gloo_group(channel: Channel, meeting: Meeting) -> Any:
    """Gloo's threads inherit this one's policy. Under the usual policy, its socket thread preempts
    a sender and then spins on the lock that the sender holds, for milliseconds."""
    with contextlib.suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    gloo = _distributed.ProcessGroupGloo
    options = gloo._Options()
    options._devices = [gloo.create_device(hostname=meeting.address)]
    options._threads, options._timeout = 1, timedelta(seconds=meeting.timeout_seconds)
    return gloo(_store(channel, meeting), channel.rank, channel.size, options)


def _store(channel: Channel, meeting: Meeting) -> Any:
    """On one host it is in the shared file, so that nothing has to listen."""
    if meeting.shared_file is None:
        return meeting.store
    return _distributed.FileStore(f"/proc/self/fd/{meeting.shared_file}", channel.size)
