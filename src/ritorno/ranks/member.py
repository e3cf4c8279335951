"""What the leader and a follower both do."""

import threading
from collections.abc import Callable
from typing import Any

from ritorno.core.config import EngineConfig
from ritorno.core.errors import ConfigError, EngineError, RitornoError
from ritorno.core.team import Team
from ritorno.devices.base.collectives import Collectives, Connection, Meeting
from ritorno.ir.splits import Place
from ritorno.ranks.links import own_address, part_of_store
from ritorno.ranks.places import channels_of
from ritorno.ranks.processes import Children

HEARTBEAT_SECONDS = 0.5


class Member(Team):
    def __init__(self, config: EngineConfig) -> None:
        self.config = config
        self._children = Children()
        self._store: Any = None
        self._connections: list[Connection] = []
        self._threads: list[threading.Thread] = []
        self._is_over = threading.Event()
        self._ending = threading.Lock()

    def connect(self, backend: Collectives, place: Place) -> None:
        config = self.config
        for channel in channels_of(place):
            store = None
            if (file := self._children.files.get(channel.members)) is None:
                store = part_of_store(self._store, str(channel.members))
            meeting = Meeting(file, store, own_address(config), config.distributed_timeout_seconds)
            try:
                channel.owner = backend.connect(channel, meeting)
            except RuntimeError as problem:
                self.require_whole()
                raise ConfigError(
                    f"the ranks {channel.members} cannot connect: {problem}"
                ) from None
            self._connections.append(channel.owner)

    def require_whole(self) -> None:
        for cause in filter(None, (connection.failure for connection in self._connections)):
            self._fail(EngineError(cause))
        super().require_whole()

    def _fail(self, problem: RitornoError) -> None:
        """Any thread may call it. Only the first cause is kept."""
        with self._ending:
            if self._is_over.is_set():
                return
            self.failure = problem
            self._is_over.set()
        for connection in self._connections:
            connection.close()
        self._after_failure()

    def _after_failure(self) -> None:
        raise NotImplementedError

    def _start_thread(self, target: Callable[[], None]) -> None:
        self._threads.append(thread := threading.Thread(None, target, "ritorno-ranks", daemon=True))
        thread.start()

    def _join_threads(self, seconds: float) -> None:
        """One that is still inside torch when the interpreter exits would abort the process."""
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(seconds)
