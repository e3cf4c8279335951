"""Carries orders and reports between the leader and one follower."""

import contextlib
import socket
import threading
from datetime import timedelta
from enum import IntEnum
from importlib.util import find_spec
from multiprocessing.connection import Connection
from typing import Any, Protocol

from ritorno.core.config import EngineConfig
from ritorno.core.errors import ConfigError

_PART_BYTES = 4 << 20  # The store refuses values of 8 MB.
_LONGEST_WAIT = timedelta(days=20)  # Its milliseconds must fit 31 bits.


class Kind(IntEnum):
    """A message's first byte."""

    DATA = 0
    HEARTBEAT = 1
    ERROR = 2
    END = 3
    """From the leader it has the reason, unless nothing went wrong."""


class Link(Protocol):
    """Its methods raise OSError or EOFError once the other end is gone."""

    def send(self, kind: Kind, body: bytes = b"") -> None: ...

    def receive(self) -> tuple[int, bytes]: ...

    def stop_receiving(self) -> None:
        """Make a `receive` on another thread return."""


class PipeLink:
    """To a child process."""

    def __init__(self, connection: Connection) -> None:
        self._connection, self._sending = connection, threading.Lock()

    def send(self, kind: Kind, body: bytes = b"") -> None:
        with self._sending:
            self._connection.send_bytes(bytes([kind]) + body)

    def receive(self) -> tuple[int, bytes]:
        message = self._connection.recv_bytes()
        return message[0], message[1:]

    def stop_receiving(self) -> None:
        family = socket.AF_UNIX, socket.SOCK_STREAM
        with contextlib.suppress(OSError), socket.fromfd(self._connection.fileno(), *family) as end:
            end.shutdown(socket.SHUT_RD)


class StoreLink:
    """To another host, as two queues in the leader's store. A part of a message starts with a byte
    that says whether more follow."""

    def __init__(self, store: Any, outward: str, inward: str) -> None:
        self._outward, self._inward = outward, inward
        self._writer, self._reader, self._sending = store.clone(), store.clone(), threading.Lock()
        self._reader.set_timeout(_LONGEST_WAIT)

    def send(self, kind: Kind, body: bytes = b"") -> None:
        self._push(self._outward, bytes([kind]) + body)

    def receive(self) -> tuple[int, bytes]:
        import torch

        parts: list[bytes] = []
        while not parts or parts[-1][0]:
            try:
                parts.append(self._reader.queue_pop(self._inward))
            except torch.distributed.DistStoreError:
                continue  # Nothing came for the longest wait.
            except RuntimeError as problem:
                raise ConnectionError(problem) from None
        message = b"".join(memoryview(part)[1:] for part in parts)
        return message[0], message[1:]

    def stop_receiving(self) -> None:
        with contextlib.suppress(OSError):
            self._push(self._inward, bytes([Kind.END]))

    def _push(self, queue: str, message: bytes) -> None:
        try:
            with self._sending:
                for start in range(0, len(message), _PART_BYTES):
                    has_more = start + _PART_BYTES < len(message)
                    self._writer.queue_push(
                        queue, bytes([has_more]) + message[start:][:_PART_BYTES]
                    )
                if message[0] == Kind.HEARTBEAT:
                    self._writer.queue_len(queue)  # Its answer shows that the leader is there.
        except RuntimeError as problem:
            raise ConnectionError(problem) from None


def host_store(config: EngineConfig) -> Any:
    """Listen on the master's address alone, where torch would listen on all."""
    distributed, place = _distributed(), (config.master_addr, config.master_port)
    try:
        family = socket.getaddrinfo(*place, type=socket.SOCK_STREAM)[0][0]
        listener = socket.create_server(place, family=family)
    except OSError as problem:
        raise ConfigError(
            f"cannot listen on {place[0]}:{place[1]}: {problem.strerror}; --master-addr must be an "
            "address of host 0, and --master-port free there"
        ) from None
    return distributed.TCPStore(
        *listener.getsockname()[:2],
        is_master=True,
        timeout=timedelta(seconds=config.distributed_timeout_seconds),
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )


def join_store(config: EngineConfig) -> Any:
    distributed, place = _distributed(), (config.master_addr, config.master_port)
    try:
        return distributed.TCPStore(
            *place, timeout=timedelta(seconds=config.distributed_timeout_seconds)
        )
    except RuntimeError:
        raise ConfigError(
            f"host 0 did not answer at {place[0]}:{place[1]} within --distributed-timeout-seconds"
        ) from None


def part_of_store(store: Any, name: str) -> Any:
    return _distributed().PrefixStore(name, store.clone())


def own_address(config: EngineConfig) -> str:
    """Find the address from which this host reaches host 0. No packet is sent."""
    if config.nnodes == 1:
        return "127.0.0.1"
    family, *_, master = socket.getaddrinfo(config.master_addr, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(master)
        return str(probe.getsockname()[0])


def _distributed() -> Any:
    if not find_spec("torch"):
        raise ConfigError("ranks on several hosts need torch, from `pip install '.[torch]'`")
    import torch

    return torch.distributed
