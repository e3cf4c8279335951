"""Starts the grammars' processes, through the program in worker.py."""

import contextlib
import os
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable
from multiprocessing.connection import Connection

from ritorno.core.errors import RequestError
from ritorno.text.grammars.messages import Vocabulary
from ritorno.text.grammars.source import PARAM


class Launcher:
    """Nothing runs until the first process is wanted, and all end when this is dropped."""

    def __init__(self, vocabulary: Callable[[], Vocabulary]) -> None:
        self._vocabulary = vocabulary
        self._lock = threading.Lock()
        self._program: _Program | None = None

    def start_process(self) -> Connection:
        """Raises OSError if the system has no room for one."""
        with self._lock:
            if self._program is None or self._program.process.poll() is not None:
                self._program = _Program(self._vocabulary())
            ours, theirs = socket.socketpair()
            with ours, theirs:
                socket.send_fds(self._program.control, [b"."], [theirs.fileno()])
                ours.setblocking(True)  # Whatever default timeout the application has set.
                return Connection(ours.detach())


class _Program:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self.control, theirs = socket.socketpair()
        with theirs:
            for end in (self.control, theirs):
                end.setblocking(True)
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.worker", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
                process_group=0,  # Ctrl-C in a terminal is for the command alone.
            )
        weakref.finalize(self, _stop, self.process, self.control, os.getpid())
        with Connection(os.dup(self.control.fileno())) as connection:
            try:
                connection.send(vocabulary)
                error = connection.recv()
            except EOFError:
                raise ConnectionError("it ended as it started") from None
        if error:
            raise RequestError(f"the tokenizer cannot be used with a grammar: {error}", PARAM)


def _stop(process: subprocess.Popen[bytes], control: socket.socket, owner: int) -> None:
    with control, contextlib.suppress(OSError):
        if os.getpid() == owner:  # A forked child leaves its parent's processes alone.
            control.shutdown(socket.SHUT_RDWR)
            process.wait()
