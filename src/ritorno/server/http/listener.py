"""Runs the routes under uvicorn until a signal, or a failure of the engine, ends them."""

import asyncio
import gc
import logging
import signal
import socket
import time
from collections.abc import Awaitable, Callable
from types import FrameType
from typing import Protocol

import uvicorn
import uvloop
from starlette.types import ASGIApp

from ritorno.core.errors import EngineError
from ritorno.core.request_limits import MAX_IDLE_SECONDS, MAX_UNREAD_SECONDS
from ritorno.server.http.connections import Connections, connection_limit
from ritorno.server.options import ServerOptions

logger = logging.getLogger(__name__)

_LAST_BYTES_SECONDS = 0.5  # After the shutdown timeout, for the errors that end the last replies.


class Service(Protocol):
    """What is behind the routes."""

    @property
    def error(self) -> EngineError | None: ...

    async def drain(self, seconds: float) -> None: ...

    def close(self) -> None: ...


class _Server(uvicorn.Server):
    """Sleeps until it is stopped, where uvicorn's own loop wakes ten times a second to look. It
    then goes on listening while requests drain, so that a health check sees a 503."""

    def __init__(
        self, app: ASGIApp, service: Service, stopping: asyncio.Event, options: ServerOptions
    ) -> None:
        self._connections = Connections(connection_limit())
        config = uvicorn.Config(
            app,
            http=self._connections.protocol(),
            ws="none",
            lifespan="off",
            log_config=None,
            date_header=False,
            server_header=False,
            access_log=False,
            timeout_keep_alive=MAX_IDLE_SECONDS,
            timeout_graceful_shutdown=1,
        )
        config.load()
        config.ssl = options.tls.context() if options.tls else None
        super().__init__(config)
        self._service, self._stopping = service, stopping
        self._shutdown_timeout = options.shutdown_timeout
        self._loop = asyncio.get_running_loop()

    async def main_loop(self) -> None:
        await self._stopping.wait()

        def has_readers() -> bool:
            return any(connection.is_replying for connection in self._connections.open)

        async def drain(seconds: float, is_forced: Callable[[], bool]) -> None:
            deadline = time.monotonic() + seconds + _LAST_BYTES_SECONDS
            draining = asyncio.ensure_future(self._service.drain(seconds))
            while not is_forced() and (
                not draining.done() or (has_readers() and time.monotonic() < deadline)
            ):
                await asyncio.sleep(0.05)

        if replies := sum(connection.is_replying for connection in self._connections.open):
            logger.info(
                "waiting up to %d seconds for %d running requests; Ctrl-C again ends them now",
                self._shutdown_timeout,
                replies,
            )
        await drain(self._shutdown_timeout, lambda: self.force_exit)
        if self.force_exit:
            await drain(0, lambda: False)  # So that each client is told.
        if has_readers():
            logger.warning("some clients had not read their replies by the shutdown timeout")
        for connection in list(self._connections.open):
            connection.drop()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        super().handle_exit(sig, frame)
        self._loop.call_soon_threadsafe(self._stopping.set)


def serve_http(
    start: Callable[[Callable[[], object]], Awaitable[tuple[ASGIApp, Service]]],
    listener: socket.socket,
    options: ServerOptions,
) -> None:
    """`start` runs on the event loop, and gets a function that stops the server."""

    async def serve() -> None:
        stopping = asyncio.Event()
        app, client = await start(stopping.set)
        server = _Server(app, client, stopping, options)
        # After draining, uvicorn raises the signal again. That must not fail a clean exit.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, server.handle_exit)
        gc.freeze()
        gc.enable()
        if hasattr(socket, "TCP_USER_TIMEOUT"):  # Accepted sockets inherit it.
            milliseconds = 1000 * MAX_UNREAD_SECONDS
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)
        listener.listen()
        host, port = listener.getsockname()[:2]
        scheme = "https" if options.tls else "http"
        logger.info("serving on %s://%s:%d", scheme, f"[{host}]" if ":" in host else host, port)
        try:
            await server.serve([listener])
        finally:
            client.close()
        if client.error:
            raise client.error

    uvloop.run(serve())
