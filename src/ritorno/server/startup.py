"""Starts the server, with the weights loading while the HTTP stack is imported."""

import gc
import logging
import socket
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from ritorno.api.checkpoints import checked_checkpoint
from ritorno.checkpoint.identity import ModelIdentity
from ritorno.core.config import EngineConfig
from ritorno.core.errors import ConfigError
from ritorno.core.request_limits import MAX_STORED_RESPONSE_BYTES
from ritorno.engine.engine import Engine
from ritorno.engine.startup import load_engines, naming_model
from ritorno.server.options import NamedConfig, ServerOptions
from ritorno.server.response_store import ResponseStore
from ritorno.server.threads import start_thread

if TYPE_CHECKING:
    from ritorno.server.served_model import ServedModel

logger = logging.getLogger(__name__)

# The engine's thread takes the interpreter back after each step, and waits this long if it is busy.
SWITCH_INTERVAL_SECONDS = 0.0002


def run_server(models: Sequence[NamedConfig], options: ServerOptions) -> None:
    sys.setswitchinterval(SWITCH_INTERVAL_SECONDS)
    gc.disable()  # Until serving starts: nearly all that is made before then is kept.
    with bind(options.host, options.port) as listener:

        def import_the_rest() -> None:
            import ritorno.server.app
            import ritorno.server.http.listener  # noqa: F401

        profiler = None
        if options.profiler_config is not None:
            from ritorno.engine.profiling import Profiler

            profiler = Profiler.parse(options.profiler_config)
        loaded = load_served_models(models, import_the_rest)

        from starlette.types import ASGIApp

        from ritorno.server.app import create_app
        from ritorno.server.http.listener import Service, serve_http
        from ritorno.server.server import Server

        async def start(on_failure: Callable[[], object]) -> tuple[ASGIApp, Service]:
            server = Server(loaded, on_failure, profiler, 0, options.logs.has_throughput_lines)
            return create_app(server, options), server

        serve_http(start, listener, options)


def load_served_model(
    config: EngineConfig, names: Sequence[str], engine_number: int | None = 0
) -> tuple[Engine, "ServedModel"]:
    return load_served_models([NamedConfig(config, names)], engine_number=engine_number)[0]


def load_served_models(
    models: Sequence[NamedConfig],
    meanwhile: Callable[[], None] = lambda: None,
    engine_number: int | None = 0,
) -> list[tuple[Engine, "ServedModel"]]:
    """With no `engine_number`, as in a batch, no response is stored."""
    models = [NamedConfig(config, names or [config.model]) for config, names in models]
    counts = Counter(name for config, names in models for name in (*{*names}, *config.adapters))
    for name in (name for name, count in counts.items() if count > 1):
        raise ConfigError(f"two models or adapters have the name {name!r}; see --served-model-name")
    located = []
    for config, _ in models:
        with naming_model(config, len(models)):
            located.append((config, checked_checkpoint(config)))
    loading = start_thread(lambda: load_engines(located), "ritorno-loader")
    try:
        from ritorno.api.adapters import Adapters
        from ritorno.api.text_model import TextModel
        from ritorno.server.served_model import ServedModel, served_identity

        meanwhile()
        texts = []
        for config, checkpoint in located:
            with naming_model(config, len(models)):
                texts.append(TextModel(config, checkpoint))
                if pooling := texts[-1].pooling:
                    pooling.require_template()  # A request cannot bring one.
        identities = [ModelIdentity(*one).whole for one in located]
    finally:
        engines = loading.result()
    stored_bytes = 0 if engine_number is None else MAX_STORED_RESPONSE_BYTES
    responses, served = ResponseStore(stored_bytes, engine_number or 0), []
    for at, (engine, text) in enumerate(zip(engines, texts, strict=True)):
        config, names = models[at]
        logger.info("%s: %s", config.model, (text.pooling or text.speech or text.chat).describe())
        identity = served_identity(identities[at], engine)
        with naming_model(config, len(models)):
            builder, adapters = text.request_builder(engine), Adapters(*located[at], engine)
        model = ServedModel(
            names, config, text, builder, identity, responses, adapters, engine.cache_owner
        )
        served.append((engine, model))
    return served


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
