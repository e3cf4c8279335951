"""Starts the server, with the weights loading while the HTTP stack is imported."""

import gc
import hashlib
import logging
import socket
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from ritorno.core.config import EngineConfig
from ritorno.core.errors import ConfigError
from ritorno.core.request_limits import MAX_STORED_RESPONSE_BYTES
from ritorno.engine.engine import Engine
from ritorno.engine.startup import load_engine
from ritorno.frontend.checkpoints import checked_checkpoint
from ritorno.server.options import ServerOptions
from ritorno.server.response_store import ResponseStore
from ritorno.server.threads import start_thread

if TYPE_CHECKING:
    from ritorno.server.served_model import ServedModel

logger = logging.getLogger(__name__)

# The engine's thread takes the interpreter back after each step, and waits this long if it is busy.
SWITCH_INTERVAL_SECONDS = 0.0002


def run_server(config: EngineConfig, options: ServerOptions) -> None:
    sys.setswitchinterval(SWITCH_INTERVAL_SECONDS)
    gc.disable()  # Until serving starts: nearly all that is made before then is kept.
    with bind(options.host, options.port) as listener:

        def import_the_rest() -> None:
            import ritorno.server.app
            import ritorno.server.http  # noqa: F401

        profiler = None
        if options.profiler_config is not None:
            from ritorno.server.profiling import Profiler

            profiler = Profiler.parse(options.profiler_config)
        engine, model = load_served_model(config, options.model_names, import_the_rest)

        from starlette.types import ASGIApp

        from ritorno.server.app import create_app
        from ritorno.server.engine_client import EngineClient
        from ritorno.server.http import Service, serve_http

        async def start(on_failure: Callable[[], object]) -> tuple[ASGIApp, Service]:
            client = EngineClient(engine, model.names[0], on_failure)
            return create_app(model, client, options.access, profiler), client

        serve_http(start, listener, options.shutdown_timeout)


def load_served_model(
    config: EngineConfig,
    names: Sequence[str],
    meanwhile: Callable[[], None] = lambda: None,
    engine_number: int | None = 0,
) -> tuple[Engine, "ServedModel"]:
    """With no `engine_number`, as in a batch, no response is stored."""
    checkpoint = checked_checkpoint(config)
    loading = start_thread(lambda: load_engine(config, checkpoint), "ritorno-loader")
    try:
        from importlib import metadata

        from ritorno.frontend.text_model import TextModel
        from ritorno.server.served_model import ServedModel

        meanwhile()
        text = TextModel(config, checkpoint)
    finally:
        engine = loading.result()
    logger.info("%s: %s", config.model, text.chat.describe())
    bits = f"{metadata.version('ritorno')} {engine.arithmetic}"
    return engine, ServedModel(
        names or [config.model],
        config.model,
        text,
        text.request_builder(engine),
        fingerprint=f"fp_{hashlib.sha256(bits.encode()).hexdigest()[:10]}",
        responses=ResponseStore(
            0 if engine_number is None else MAX_STORED_RESPONSE_BYTES, engine_number or 0
        ),
    )


def bind(host: str, port: int) -> socket.socket:
    """Before the model loads, so that a port in use is reported at once."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, port))
    except OSError as problem:
        listener.close()
        raise ConfigError(f"cannot listen on {host}:{port}: {problem.strerror}") from None
    return listener
