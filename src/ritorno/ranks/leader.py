"""Rank 0, which has the scheduler, gives the orders, and notices when another rank is lost."""

import contextlib
import os
import queue
import signal
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar

from ritorno.core.config import EngineConfig
from ritorno.core.errors import CheckpointError, ConfigError, EngineError
from ritorno.ranks.links import Kind, Link, StoreLink, host_store
from ritorno.ranks.member import HEARTBEAT_SECONDS, Member
from ritorno.ranks.terms import terms_of
from ritorno.ranks.wire import OrderWriter, decode, encode

T = TypeVar("T")

SILENT_SECONDS = 10
_ERRORS = {error.__name__: error for error in (CheckpointError, ConfigError)}


class Leader(Member):
    def __init__(self, config: EngineConfig) -> None:
        super().__init__(config)
        self.on_close = contextlib.ExitStack()
        self._links: dict[int, Link] = {}
        self._inboxes: dict[int, queue.SimpleQueue[bytes | None]] = {}
        self._missed_heartbeats: dict[int, int] = {}
        # A rank that imports a framework can be silent for long.
        self._patience_seconds = config.distributed_timeout_seconds
        self._callbacks: list[Callable[[], object]] = []
        self._writer = OrderWriter()
        self._process = os.getpid()

    def start(self) -> int:
        """Start this host's other ranks. Return the port where other hosts can join, if any can."""
        config = self.config
        if config.nnodes > 1:
            self._store = host_store(config)
            self._store.set("terms", encode(terms_of(config)))
        self._links |= self._children.start(config)
        for rank in range(config.ranks_per_host, config.ranks):
            self._links[rank] = StoreLink(self._store, f"to {rank}", f"from {rank}")
        self._inboxes = {rank: queue.SimpleQueue() for rank in self._links}
        self._missed_heartbeats = dict.fromkeys(self._links, 0)
        for rank in self._links:
            self._start_thread(partial(self._listen, rank))
        self._start_thread(self._watch)
        return int(self._store.port) if self._store else 0

    def begin_serving(self) -> None:
        self._missed_heartbeats.update(dict.fromkeys(self._links, 0))
        self._patience_seconds = SILENT_SECONDS

    def share(self, value: T, kind: Any) -> list[T]:
        values = [value]
        for inbox in self._inboxes.values():
            message = None if self.failure else inbox.get()
            self.require_whole()
            values.append(decode(message or b"", kind))
        self._broadcast(encode(values))
        return values

    @contextlib.contextmanager
    def together(self, order: Any) -> Iterator[None]:
        if os.getpid() != self._process:
            raise EngineError("a model with several ranks cannot be used in a forked process")
        self.require_whole()
        with _interrupts_deferred():
            try:
                self._broadcast(self._writer.write(order))
                yield
            except BaseException as problem:  # The others are now at another point of the step.
                self._fail(EngineError(f"rank 0 failed: {problem}"))
                raise self.failure or problem from problem
        self.require_whole()

    def on_failure(self, callback: Callable[[], object]) -> None:
        self._callbacks.append(callback)

    def abandon(self, problem: BaseException) -> None:
        self._fail(EngineError(f"rank 0 failed: {problem or type(problem).__name__}"))
        self.close()

    def close(self) -> None:
        if os.getpid() != self._process:
            return  # A forked child leaves its parent's ranks alone.
        with self._ending:
            is_orderly = not self._is_over.is_set()
            self._is_over.set()
        if is_orderly:
            self._dismiss("")
        self._children.close()
        self._join_threads(2)  # Each ends when its follower answers.
        for link in self._links.values():
            link.stop_receiving()
        self._join_threads(2)
        self._links.clear()
        self._store = None
        self.on_close.close()

    def _after_failure(self) -> None:
        self._children.kill()
        self._dismiss(str(self.failure))
        for inbox in self._inboxes.values():
            inbox.put(None)
        for callback in self._callbacks:
            callback()

    def _dismiss(self, reason: str) -> None:
        for link in self._links.values():
            with contextlib.suppress(OSError):
                link.send(Kind.END, reason.encode(errors="replace"))

    def _broadcast(self, message: bytes) -> None:
        for rank, link in self._links.items():
            try:
                link.send(Kind.DATA, message)
            except OSError:
                self._lose(rank)

    def _listen(self, rank: int) -> None:
        link = self._links[rank]
        with contextlib.suppress(EOFError, OSError):
            while (message := link.receive())[0] != Kind.END:
                (kind, body), self._missed_heartbeats[rank] = message, 0
                if kind == Kind.DATA:
                    self._inboxes[rank].put(body)
                elif kind == Kind.ERROR:
                    name, cause = decode(body, tuple[str, str])
                    self._fail(_ERRORS.get(name, EngineError)(cause))
        self._lose(rank)

    def _lose(self, rank: int) -> None:
        if not self._is_over.is_set():
            fate = self._children.fate_of(rank) or "its connection has ended"
            self._fail(EngineError(f"rank {rank} was lost: {fate}"))

    def _watch(self) -> None:
        """It counts heartbeats and reads no clock, since all ranks may be suspended together."""
        while not self._is_over.wait(HEARTBEAT_SECONDS):
            for rank in self._missed_heartbeats:
                self._missed_heartbeats[rank] += 1
                if self._missed_heartbeats[rank] * HEARTBEAT_SECONDS > self._patience_seconds:
                    silence = f"it has not answered for {self._patience_seconds} seconds"
                    self._fail(EngineError(f"rank {rank} was lost, or never joined: {silence}"))


@contextlib.contextmanager
def _interrupts_deferred() -> Iterator[None]:
    """A Ctrl-C in the middle of an order would leave the ranks out of step."""
    usual = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(usual):
        yield
        return
    interrupts = []
    signal.signal(signal.SIGINT, lambda *arguments: interrupts.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual)
        if interrupts:
            usual(*interrupts[0])
