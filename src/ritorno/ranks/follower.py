"""Any rank but the first. It does what the leader orders, and ends when that does."""

import atexit
import contextlib
import logging
import os
import queue
import threading
from collections.abc import Iterator
from typing import Any, TypeVar

from ritorno.core.config import EngineConfig
from ritorno.core.errors import ConfigError, EngineError, RitornoError
from ritorno.ranks.links import Kind, Link, StoreLink, join_store
from ritorno.ranks.member import HEARTBEAT_SECONDS, Member
from ritorno.ranks.processes import SharedFiles
from ritorno.ranks.terms import Terms, require_alike, terms_of
from ritorno.ranks.wire import OrderReader, decode, encode
from ritorno.runner.orders import Order

logger = logging.getLogger(__name__)

T = TypeVar("T")

_LEADERS_SILENT_SECONDS = 60
_LAST_SECONDS = 10  # After a failure, before a rank that is stuck is ended by force.


class Follower(Member):
    def __init__(self, config: EngineConfig, files: SharedFiles, parent: Link | None) -> None:
        """`parent` leads to the first rank of its host, unless it is that one."""
        super().__init__(config)
        self._children.files |= files
        if config.nnodes > 1:
            self._store = join_store(config)
        if config.node_rank or not parent:
            if self._store.add(f"joined {config.rank}", 1) > 1:
                raise ConfigError(f"another host has joined with --node-rank {config.node_rank}")
            parent = StoreLink(self._store, f"from {config.rank}", f"to {config.rank}")
        self._link = parent
        self._inbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._missed_heartbeats = 0
        self._has_left = threading.Event()
        self._start_thread(self._listen)
        self._start_thread(self._beat)
        if isinstance(parent, StoreLink):
            self._start_thread(self._watch)

    def start(self) -> None:
        """On another host's first rank: compare flags with the leader, and start the others."""
        config = self.config
        if not config.local_rank:
            require_alike(decode(self._store.get("terms"), Terms), terms_of(config), config.rank)
            self._children.start(config)

    def share(self, value: T, kind: Any) -> list[T]:
        self._send(Kind.DATA, encode(value))
        if (message := self._next()) is None:
            raise EngineError("the leader has ended")
        values: list[T] = decode(message, list[kind])
        return values

    def orders(self) -> Iterator[Order]:
        reader = OrderReader()
        while (message := self._next()) is not None:
            yield reader.read(message)

    def report(self, problem: BaseException) -> None:
        """Tell the leader why this rank cannot go on."""
        cause = str(problem) if isinstance(problem, RitornoError) else repr(problem)
        if not cause.startswith("rank "):
            cause = f"rank {self.config.rank} failed: {cause}"
        self._send(
            Kind.ERROR, encode((type(problem).__name__, cause.encode(errors="replace").decode()))
        )
        self._fail(EngineError(cause))

    def close(self) -> None:
        self._is_over.set()
        self._send(Kind.END)
        self._link.stop_receiving()
        self._join_threads(2)
        self._children.close()
        self._has_left.set()
        if self.failure and self._store:
            # A thread that returns from torch while the interpreter ends would abort the process.
            atexit.register(os._exit, 1)

    def _next(self) -> bytes | None:
        self.require_whole()
        message = self._inbox.get()
        self.require_whole()
        return message

    def _send(self, kind: Kind, body: bytes = b"") -> None:
        with contextlib.suppress(OSError):  # The listener learns of it too.
            self._link.send(kind, body)

    def _after_failure(self) -> None:
        self._inbox.put(None)
        self._children.kill()
        threading.Thread(target=self._leave_by_force, daemon=True).start()

    def _leave_by_force(self) -> None:
        if not self._has_left.wait(_LAST_SECONDS):
            logger.error("%s", self.failure)
            os._exit(1)

    def _listen(self) -> None:
        try:
            while (message := self._link.receive())[0] != Kind.END:
                self._inbox.put(message[1])
            reason = message[1].decode()
        except (EOFError, OSError):
            reason = "rank 0 was lost"
        if reason:
            self._fail(EngineError(reason))
        self._inbox.put(None)

    def _beat(self) -> None:
        while not self._is_over.wait(HEARTBEAT_SECONDS):
            self._send(Kind.HEARTBEAT)
            self._missed_heartbeats = 0

    def _watch(self) -> None:
        """A host that is cut off closes no connection, but no heartbeat gets through to it."""
        while not self._is_over.wait(HEARTBEAT_SECONDS):
            self._missed_heartbeats += 1
            if self._missed_heartbeats * HEARTBEAT_SECONDS > _LEADERS_SILENT_SECONDS:
                self._fail(
                    EngineError(f"rank 0 has not answered for {_LEADERS_SILENT_SECONDS} seconds")
                )
