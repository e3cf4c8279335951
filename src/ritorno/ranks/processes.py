"""The other ranks of one host, as children of its first."""

import logging
import os
import socket
import subprocess
import sys
import threading
import time
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import NamedTuple

from ritorno.core.config import EngineConfig
from ritorno.core.errors import ConfigError
from ritorno.ranks.links import PipeLink
from ritorno.ranks.places import Members, channels_within_host

_PROGRAM = "ritorno.engine.follower"
_PARTING_SECONDS = 120  # A child may still be writing its weights to the cache.

SharedFiles = dict[Members, int]
"""They have no names, so nothing is left of them when the last rank ends."""


class _Start(NamedTuple):
    config: EngineConfig
    files: SharedFiles
    parent: int
    is_verbose: bool


class Children:
    def __init__(self) -> None:
        self.files: SharedFiles = {}
        self._processes: dict[int, subprocess.Popen[bytes]] = {}

    def start(self, config: EngineConfig) -> dict[int, PipeLink]:
        """Return a link to each, by its rank."""
        if sys.platform != "linux":
            raise ConfigError("a model can have several ranks only on Linux")
        is_verbose, links = logging.getLogger("ritorno").isEnabledFor(logging.DEBUG), {}
        try:
            for members in channels_within_host(config):
                self.files[members] = os.memfd_create("ritorno-channel")
            for local_rank in range(1, config.ranks_per_host):
                own = replace(config, local_rank=local_rank)
                connection = self._start_one(own.rank)
                connection.send(_Start(own, self.files, os.getpid(), is_verbose))
                links[own.rank] = PipeLink(connection)
        except OSError as problem:
            raise ConfigError(f"cannot start the ranks: {problem.strerror}") from None
        return links

    def fate_of(self, rank: int) -> str | None:
        """Say how a child has ended, if it has."""
        try:
            code = self._processes[rank].wait(1)
        except (KeyError, subprocess.TimeoutExpired):
            return None
        return f"it was killed by signal {-code}" if code < 0 else f"it ended with code {code}"

    def kill(self) -> None:
        for process in self._processes.values():
            process.kill()
            process.wait()

    def close(self) -> None:
        """They must have been told to end."""
        try:
            for process in self._processes.values():
                process.wait(_PARTING_SECONDS)
        except subprocess.TimeoutExpired:
            self.kill()
        while self.files:
            os.close(self.files.popitem()[1])

    def _start_one(self, rank: int) -> Connection:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            for end in (ours, theirs):
                end.setblocking(True)  # Whatever default timeout the application has set.
            paths = os.pathsep.join(map(str, sys.path))
            self._processes[rank] = subprocess.Popen(
                [sys.executable, "-P", "-m", _PROGRAM, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno(), *self.files.values()],
                env={"OPENBLAS_NUM_THREADS": "1", **os.environ, "PYTHONPATH": paths},
                process_group=0,  # Ctrl-C in a terminal is for the leader alone.
            )
            return Connection(ours.detach())


def begin_as_child() -> tuple[EngineConfig, SharedFiles, PipeLink]:
    """Take what the parent has sent, and end this process as soon as that one has ended."""
    connection = Connection(int(sys.argv[1]))
    start: _Start = connection.recv()
    logging.basicConfig(format=f"%(levelname)s rank {start.config.rank}: %(message)s")
    logging.getLogger("ritorno").setLevel(logging.DEBUG if start.is_verbose else logging.CRITICAL)

    def watch_parent() -> None:
        while os.getppid() == start.parent:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=watch_parent, daemon=True).start()
    return start.config, start.files, PipeLink(connection)
