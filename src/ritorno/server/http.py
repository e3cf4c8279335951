"""Runs the routes under uvicorn until a signal, or a failure of the engine, ends them."""

import gc
import logging
import signal
import socket

import uvicorn
import uvloop

from ritorno.engine.engine import Engine
from ritorno.server.app import ServedModel, create_app
from ritorno.server.engine_client import EngineClient

logger = logging.getLogger(__name__)

_KEEP_ALIVE_SECONDS = 75  # Longer than the 60 s for which common clients keep a connection.


def serve_http(
    engine: Engine,
    model: ServedModel,
    listener: socket.socket,
    api_key: str | None,
    shutdown_timeout: int,
) -> None:
    async def serve() -> None:
        client = EngineClient(engine, on_failure=lambda: setattr(server, "should_exit", True))
        config = uvicorn.Config(
            create_app(model, client, api_key),
            http="httptools",
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=logger.isEnabledFor(logging.DEBUG),
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=shutdown_timeout,
        )
        server = uvicorn.Server(config)
        # After draining, uvicorn raises the signal again. That must not fail a clean exit.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: setattr(server, "should_exit", True))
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
