"""Bounds the number of connections, how long one may be idle, and the size of a request's head."""

import asyncio
import contextlib
import logging
import resource
import time
from collections import Counter
from http import HTTPStatus
from typing import Any

import msgspec
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from ritorno.core.errors import RequestError
from ritorno.core.request_limits import MAX_CONNECTIONS, MAX_HEADER_BYTES, MAX_IDLE_SECONDS
from ritorno.server.errors import describe

logger = logging.getLogger(__name__)

_SPARE_FILES = 1024  # For imports, images and the grammars' processes.
_LOG_SECONDS = 10


def connection_limit() -> int:
    """Raise the soft limit on open files as far as is useful, and say how many may be sockets."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = MAX_CONNECTIONS + _SPARE_FILES
    if soft == resource.RLIM_INFINITY or soft >= wanted:
        return MAX_CONNECTIONS
    with contextlib.suppress(OSError, ValueError):
        raised = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (raised, hard))
        soft = raised
    limit = soft - min(soft // 2, _SPARE_FILES)
    if limit < MAX_CONNECTIONS:
        logger.warning("at most %d connections, since only %d files may be open", limit, soft)
    return limit


class Connections:
    """All of a server's. When there are too many, the one that has been idle longest is closed."""

    def __init__(self, limit: int) -> None:
        self.open: set[Connection] = set()
        self.idle: dict[Connection, None] = {}
        """Those that have not sent a whole request since their last reply, the longest first."""
        self._limit = limit
        self._unlogged: Counter[str] = Counter()
        self._logged_at: dict[str, float] = {}

    def protocol(self) -> type["Connection"]:
        return type("Connection", (Connection,), {"_all": self})

    def admit(self, connection: "Connection") -> bool:
        if len(self.open) >= self._limit:
            idlest = next((one for one in self.idle if not one.has_unsent_bytes), None)
            action = "closed the idlest connection" if idlest else "refused a connection"
            self.log(f"{action}, since {self._limit} are open, the limit")
            if not idlest:
                message = f"the server has {self._limit:,} connections, the limit"
                connection.refuse(RequestError(message, status=503))
                return False
            idlest.drop()
        self.open.add(connection)
        return True

    def log(self, event: str) -> None:
        """Each kind of event gets a line now and then, with how often it has happened."""
        self._unlogged[event] += 1
        if (now := time.monotonic()) > self._logged_at.get(event, -_LOG_SECONDS) + _LOG_SECONDS:
            self._logged_at[event] = now
            logger.warning("%s (%d since the last such line)", event, self._unlogged.pop(event))


class Connection(HttpToolsProtocol):
    _all: Connections
    _idle_timer: asyncio.TimerHandle | None = None
    _head_bytes = 0  # Received since the parser last handed anything on.

    @property
    def has_unsent_bytes(self) -> bool:
        return self.transport.get_write_buffer_size() > 0

    @property
    def is_replying(self) -> bool:
        return self not in self._all.idle or self.has_unsent_bytes

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        if self._all.admit(self):
            self._become_idle()

    def connection_lost(self, exc: Exception | None) -> None:
        self._forget()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        while data and not self.transport.is_closing():
            room = MAX_HEADER_BYTES - self._head_bytes
            if not room:
                message = f"the URL and the headers are over {MAX_HEADER_BYTES:,} bytes, the limit"
                return self.refuse(RequestError(message, status=431))
            piece, data = data[:room], data[room:]
            self._head_bytes += len(piece)
            super().data_received(piece)
        return None

    def on_headers_complete(self) -> None:
        self._head_bytes = 0
        self._stop_idle_timer()
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._head_bytes = 0
        if not self.cycle.response_complete:
            self._all.idle.pop(self, None)
        super().on_message_complete()

    def on_response_complete(self) -> None:
        if not self.pipeline and self in self._all.open:
            self._become_idle()
        super().on_response_complete()

    def refuse(self, problem: RequestError) -> None:
        status, content = describe(problem)
        body = msgspec.json.encode(content)
        head = (
            f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\ncontent-type: application/json\r\n"
            f"content-length: {len(body)}\r\nconnection: close\r\n\r\n"
        )
        self.transport.write(head.encode() + body)
        self.transport.close()

    def drop(self) -> None:
        self._forget()
        self.transport.abort()

    def _become_idle(self) -> None:
        self._stop_idle_timer()
        self._all.idle.pop(self, None)
        self._all.idle[self] = None
        # uvicorn's own timer starts only after a reply, and stops for good at any byte.
        self._idle_timer = self.loop.call_later(MAX_IDLE_SECONDS, self._time_out)

    def _time_out(self) -> None:
        if self.cycle is None or self._head_bytes:
            self._all.log(f"closed a connection that sent no request in {MAX_IDLE_SECONDS} seconds")
        self.transport.close()

    def _stop_idle_timer(self) -> None:
        if self._idle_timer:
            self._idle_timer.cancel()

    def _forget(self) -> None:
        self._stop_idle_timer()
        self._all.open.discard(self)
        self._all.idle.pop(self, None)
