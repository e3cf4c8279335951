"""Runs the routes under uvicorn until a signal, or a failure of the engine, ends them."""

import asyncio
import gc
import logging
import signal
import socket
from collections.abc import Awaitable, Callable
from types import FrameType

import uvicorn
import uvloop

from ritorno.engine.engine import Engine
from ritorno.server.app import create_app
from ritorno.server.engine_client import EngineClient
from ritorno.server.profiling import Profiler
from ritorno.server.served_model import ServedModel

logger = logging.getLogger(__name__)

_KEEP_ALIVE_SECONDS = 75  # Longer than the 60 s for which common clients keep a connection.
_LAST_BYTES_SECONDS = 5  # For readers to take what is left, once the requests have drained.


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
    engine: Engine,
    model: ServedModel,
    listener: socket.socket,
    api_key: str | None,
    shutdown_timeout: int,
    profiler: Profiler | None,
) -> None:
    async def serve() -> None:
        stopping = asyncio.Event()
        client = EngineClient(engine, model.names[0], on_failure=stopping.set)
        config = uvicorn.Config(
            create_app(model, client, api_key, profiler),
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
