"""Runs the routes under uvicorn until a signal, or a failure of the engine, ends them."""

import asyncio
import gc
import logging
import signal
import socket
from collections.abc import Awaitable, Callable
from types import FrameType
from typing import Protocol

import uvicorn
import uvloop
from starlette.types import ASGIApp

from ritorno.core.errors import EngineError

logger = logging.getLogger(__name__)

_KEEP_ALIVE_SECONDS = 75  # Longer than the 60 s for which common clients keep a connection.
_LAST_BYTES_SECONDS = 5  # For readers to take what is left, once the requests have drained.


class Service(Protocol):
    """What is behind the routes."""

    error: EngineError | None

    async def drain(self, seconds: float) -> None: ...

    def close(self) -> None: ...


class _Server(uvicorn.Server):
    """Sleeps until it is stopped, where uvicorn's own loop wakes ten times a second to look. It
    then goes on listening while requests drain, so that a health check sees a 503."""

    def __init__(
        self, config: uvicorn.Config, stopping: asyncio.Event, drain: Callable[[], Awaitable[None]]
    ) -> None:
        super().__init__(config)
        self._drain = drain
        self._stopping = stopping
        self._loop = asyncio.get_running_loop()

    async def main_loop(self) -> None:
        await self._stopping.wait()
        draining = asyncio.ensure_future(self._drain())
        while not (draining.done() or self.force_exit):  # A second Ctrl-C does not wait.
            await asyncio.sleep(0.05)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        super().handle_exit(sig, frame)
        self._loop.call_soon_threadsafe(self._stopping.set)


def serve_http(
    start: Callable[[Callable[[], object]], Awaitable[tuple[ASGIApp, Service]]],
    listener: socket.socket,
    shutdown_timeout: int,
) -> None:
    """`start` runs on the event loop, and gets a function that stops the server."""

    async def serve() -> None:
        stopping = asyncio.Event()
        app, client = await start(stopping.set)
        config = uvicorn.Config(
            app,
            http="httptools",
            ws="none",
            lifespan="off",
            log_config=None,
            date_header=False,
            server_header=False,
            access_log=logger.isEnabledFor(logging.DEBUG),
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=_LAST_BYTES_SECONDS,
        )
        server = _Server(config, stopping, lambda: client.drain(shutdown_timeout))
        # After draining, uvicorn raises the signal again. That must not fail a clean exit.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, server.handle_exit)
        gc.freeze()
        gc.enable()
        listener.listen()
        host, port = listener.getsockname()[:2]
        logger.info("serving on http://%s:%d", f"[{host}]" if ":" in host else host, port)
        try:
            await server.serve([listener])
        finally:
            client.close()
        if client.error:
            raise client.error

    uvloop.run(serve())
