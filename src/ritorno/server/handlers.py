"""The routes that are about the server, and not requests to a model."""

import time
from dataclasses import dataclass, field
from importlib import metadata

from starlette.requests import Request
from starlette.responses import Response

from ritorno.core.errors import ConfigError, RequestError
from ritorno.core.fields import convert, refuse_unknown
from ritorno.core.graph_config import CaptureSizes
from ritorno.core.json_input import parse_json
from ritorno.engine.engine import Engine
from ritorno.server.answer import Json
from ritorno.server.engine_client import EngineClient
from ritorno.server.errors import json_response
from ritorno.server.intake import Intake
from ritorno.server.profiling import Profiler
from ritorno.server.served_model import ServedModel


@dataclass(frozen=True)
class Server:
    model: ServedModel
    client: EngineClient
    intake: Intake
    profiler: Profiler | None
    created: int = field(default_factory=lambda: int(time.time()))


def _card(server: Server, name: str) -> Json:
    return {
        "id": name,
        "object": "model",
        "created": server.created,
        "owned_by": "ritorno",
        "root": server.model.root,
        "max_model_len": server.model.builder.max_model_len,
    }


async def list_models(server: Server, request: Request) -> Response:
    """List the names that a request's `model` may give."""
    cards = [_card(server, name) for name in server.model.names]
    return json_response({"object": "list", "data": cards})


async def get_model(server: Server, request: Request) -> Response:
    """Describe one model."""
    return json_response(_card(server, server.model.name(request.path_params["name"])))


async def get_response(server: Server, request: Request) -> Response:
    """Give a stored response."""
    if request.query_params.get("stream") == "true":
        raise RequestError("a stored response cannot be streamed again", "stream")
    stored = server.model.responses.get(request.path_params["response_id"], "response_id")
    return Response(stored.body, media_type="application/json")


async def delete_response(server: Server, request: Request) -> Response:
    """Forget a stored response."""
    server.model.responses.delete(response_id := request.path_params["response_id"])
    return json_response({"id": response_id, "object": "response", "deleted": True})


async def tokenizer_info(server: Server, request: Request) -> Response:
    """Give the special tokens and the chat template."""
    return json_response(server.model.text.tokenizer_info())


async def health(server: Server, request: Request) -> Response:
    """Answer 200 while requests are taken, and otherwise 503."""
    client = server.client
    return Response(status_code=503 if client.error or client.draining.is_set() else 200)


async def version(server: Server, request: Request) -> Response:
    """Give Ritorno's version."""
    return json_response({"version": metadata.version("ritorno")})


async def metrics(server: Server, request: Request) -> Response:
    """Give the metrics, for Prometheus."""
    return Response(server.client.metrics.render(), media_type="text/plain; version=0.0.4")


async def reset_prefix_cache(server: Server, request: Request) -> Response:
    """Forget the cached prefixes and images."""
    await server.client.call(Engine.forget_prefixes)
    return json_response({"success": True})


async def graphs(server: Server, request: Request) -> Response:
    """Report the graphs, and how the steps so far have run."""
    return json_response(await server.client.call(Engine.graph_report))


async def recapture(server: Server, request: Request) -> Response:
    """Capture graphs of other sizes."""
    key = "cudagraph_capture_sizes"

    def read_sizes(data: bytearray) -> tuple[int, ...]:
        refuse_unknown(body := parse_json(data), [key], "key")
        return tuple(convert(body.get(key), CaptureSizes, key))

    try:
        sizes = await server.intake.prepare(request, read_sizes)
        return json_response(await server.client.call(lambda engine: engine.recapture(sizes)))
    except ConfigError as problem:
        raise RequestError(str(problem), key) from None


def _profiler(server: Server) -> Profiler:
    if not server.profiler:
        raise RequestError("profiling needs a server with --profiler-config", status=404)
    return server.profiler


async def start_profile(server: Server, request: Request) -> Response:
    """Begin to record a trace."""
    await _profiler(server).start(server.client)
    return Response()


async def stop_profile(server: Server, request: Request) -> Response:
    """Write the trace."""
    return json_response({"trace": str(await _profiler(server).stop(server.client))})
