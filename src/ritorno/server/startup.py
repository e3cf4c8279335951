"""Starts the server, with the weights loading while the HTTP stack is imported."""

import gc
import socket
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass

from ritorno.core.config import EngineConfig
from ritorno.core.errors import ConfigError
from ritorno.engine.engine import Engine
from ritorno.engine.startup import load_engine, locate_checkpoint

# The engine's thread takes the interpreter back after each step, and waits this long if it is busy.
_SWITCH_INTERVAL_SECONDS = 0.0002


@dataclass(frozen=True)
class ServerOptions:
    host: str
    port: int
    model_names: Sequence[str]
    api_key: str | None
    shutdown_timeout: int


def run_server(config: EngineConfig, options: ServerOptions) -> None:
    sys.setswitchinterval(_SWITCH_INTERVAL_SECONDS)
    gc.disable()  # Until serving starts: nearly all that is made before then is kept.
    with _bind(options.host, options.port) as listener:
        folder = locate_checkpoint(config)
        loading = _in_background(lambda: load_engine(config, folder))

        from ritorno.frontend.text_model import TextModel
        from ritorno.server.app import ServedModel
        from ritorno.server.http import serve_http

        try:
            text = TextModel(config, folder)
        finally:
            engine = loading.result()
        model = ServedModel(
            names=options.model_names or [config.model],
            root=config.model,
            max_model_len=engine.limits.max_model_len,
            text=text,
            builder=text.request_builder(engine),
        )
        serve_http(engine, model, listener, options.api_key, options.shutdown_timeout)


def _bind(host: str, port: int) -> socket.socket:
    """Before the model loads, so that a port in use is reported at once."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, port))
    except OSError as problem:
        listener.close()
        raise ConfigError(f"cannot listen on {host}:{port}: {problem.strerror}") from None
    return listener


def _in_background(load: Callable[[], Engine]) -> Future[Engine]:
    """On a daemon thread, so that Ctrl-C need not wait for it."""
    future: Future[Engine] = Future()

    def run() -> None:
        try:
            future.set_result(load())
        except BaseException as problem:
            future.set_exception(problem)

    threading.Thread(target=run, name="ritorno-loader", daemon=True).start()
    return future
