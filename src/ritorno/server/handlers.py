"""The routes that are about the server, and not requests to a model."""

import asyncio
from collections.abc import Iterator
from datetime import UTC, datetime
from importlib import metadata
from typing import Annotated, Literal

from msgspec import Meta
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from ritorno.core.errors import CheckpointError, ConfigError, RequestError
from ritorno.core.fields import convert, refuse_unknown
from ritorno.core.flag_values import is_set
from ritorno.core.graph_config import CaptureSizes
from ritorno.core.json_input import parse_json
from ritorno.core.messages import Adapter
from ritorno.core.unused_fields import log_unused
from ritorno.engine.engine import Engine
from ritorno.engine.profiling import Profiler
from ritorno.server.answer import Json
from ritorno.server.errors import json_response
from ritorno.server.http.clients import client_of
from ritorno.server.observability.metrics import render_metrics
from ritorno.server.protocols.responses_input import input_items_of
from ritorno.server.response_store import ResponseStore
from ritorno.server.served_model import ServedModel, not_served
from ritorno.server.server import Hosted, Server
from ritorno.server.threads import in_thread

_Name = Annotated[str, Meta(min_length=1, max_length=4096)]
_UPDATING = "VLLM_ALLOW_RUNTIME_LORA_UPDATING"


def _asked(server: Server, request: Request) -> Hosted:
    """The model that `?model=` names, or else the first."""
    return server.pick(request.query_params.get("model"))


def switch_in(request: Request, name: str, default: bool = False) -> bool:
    given = request.query_params.get(name, str(default)).lower()
    return convert(given, Literal["true", "1", "false", "0"], name, RequestError) in ("true", "1")


def _cards(server: Server) -> Iterator[Json]:
    for model, _ in server.hosted:
        shared = {"object": "model", "created": server.created, "owned_by": "ritorno"}
        shared |= {"max_model_len": model.builder.max_model_len, "task": model.task}
        shared["takes_images"] = model.text.prompts.takes("image")
        # Anthropic's clients ask the same route, and need these and `display_name`.
        shared |= {"type": "model", "created_at": datetime.fromtimestamp(server.created, UTC)}
        shared |= {"lifecycle": "active", "max_input_tokens": model.builder.max_model_len}
        origins = [(name, model.config.model, None) for name in model.names]
        for name, root, parent in [
            *origins,
            *((adapter.name, adapter.path, model.names[0]) for adapter in model.adapters),
        ]:
            card = {"id": name, "display_name": name, **shared, "root": root, "parent": parent}
            yield card | {"alias_of": model.names[0] if name in model.names[1:] else None}


def _page_of(entries: list[Json], has_more: bool = False) -> Json:
    first, last = (entries[at]["id"] if entries else None for at in (0, -1))
    ends = {"first_id": first, "last_id": last, "has_more": has_more}
    return {"object": "list", "data": entries, **ends}


async def list_models(server: Server, request: Request) -> Response:
    """List the models and adapters that a request's `model` may name."""
    return json_response(_page_of([*_cards(server)]))


async def get_model(server: Server, request: Request) -> Response:
    """Describe one model."""
    name = request.path_params["name"]
    if card := next((card for card in _cards(server) if card["id"] == name), None):
        return json_response(card)
    raise not_served(name, [model.names[0] for model, _ in server.hosted])


def _adapter_fields(data: bytearray, *others: str) -> tuple[str, Json]:
    if not is_set(_UPDATING):
        raise RequestError(f"adapters can be changed only if {_UPDATING} is 1", status=403)
    body = parse_json(data)
    log_unused(body.keys() - {"lora_name", "lora_int_id", *others})
    return convert(body.get("lora_name"), _Name, "lora_name", RequestError), body


async def load_adapter(server: Server, request: Request) -> Response:
    """Load a LoRA adapter. `model` names its base, if several models take adapters."""

    def read(data: bytearray) -> tuple[ServedModel, Adapter, bool]:
        name, body = _adapter_fields(data, "lora_path", "load_inplace", "model")
        path = convert(body.get("lora_path"), _Name, "lora_path", RequestError)
        able = (model for model, client in server.hosted if client.limits.adapter_slots)
        model = server.pick(body.get("model")).model
        model = model if body.get("model") else next(able, model)
        try:
            return model, model.adapters.read(name, path), body.get("load_inplace") is True
        except (CheckpointError, ConfigError) as problem:
            raise RequestError(str(problem), "lora_path") from None

    model, adapter, replaces = await server.intake.prepare(request, read)
    is_taken = any(one.serves(adapter.name) for one, _ in server.hosted)
    if is_taken and not (replaces and model.adapters.get(adapter.name)):
        message = f"the name {adapter.name!r} is taken; load_inplace replaces an adapter"
        raise RequestError(message, "lora_name")
    model.adapters.add(adapter)
    return PlainTextResponse(f"Success: LoRA adapter {adapter.name!r} added successfully.")


async def unload_adapter(server: Server, request: Request) -> Response:
    """Forget a LoRA adapter. Requests that use it go on."""
    name, _ = await server.intake.prepare(request, _adapter_fields)
    if not (adapters := server.pick(name).model.adapters).get(name):
        raise RequestError(f"{name!r} is a model, and not an adapter", "lora_name")
    adapters.remove(name)
    return PlainTextResponse(f"Success: LoRA adapter {name!r} removed successfully.")


def _responses(server: Server, request: Request) -> ResponseStore:
    return server.hosted[0].model.responses.for_client(client_of(request.scope))


async def list_input_items(server: Server, request: Request) -> Response:
    """List a page of the items that a stored response answered, by default the newest first."""
    query, response_id = request.query_params, request.path_params["response_id"]
    order = convert(query.get("order", "desc"), Literal["asc", "desc"], "order", RequestError)
    limit = query.get("limit", "20")
    if not (limit.isdecimal() and len(limit) < 4 and 1 <= int(limit) <= 100):
        raise RequestError("limit must be from 1 to 100", "limit")
    stored = _responses(server, request).get(response_id, "response_id")
    items = await in_thread(lambda: input_items_of(stored, response_id))
    items = items[:: 1 if order == "asc" else -1]
    if after := query.get("after"):
        if after not in (ids := [item["id"] for item in items]):
            raise RequestError("after names no item of this response's input", "after")
        items = items[ids.index(after) + 1 :]
    return json_response(_page_of(items[: int(limit)], len(items) > int(limit)))


async def get_response(server: Server, request: Request) -> Response:
    """Give a stored response."""
    if request.query_params.get("stream") == "true":
        raise RequestError("a stored response cannot be streamed again", "stream")
    stored = _responses(server, request).get(request.path_params["response_id"], "response_id")
    return Response(stored.body, media_type="application/json")


async def delete_response(server: Server, request: Request) -> Response:
    """Forget a stored response."""
    _responses(server, request).delete(response_id := request.path_params["response_id"])
    return json_response({"id": response_id, "object": "response", "deleted": True})


async def tokenizer_info(server: Server, request: Request) -> Response:
    """Give the special tokens and the chat template."""
    model = _asked(server, request).model
    if not model.config.enable_tokenizer_info_endpoint:
        raise RequestError("the server has --no-enable-tokenizer-info-endpoint", status=404)
    return json_response(model.text.tokenizer_info())


async def health(server: Server, request: Request) -> Response:
    """Answer 200 while requests are taken, and otherwise 503."""
    return Response(status_code=503 if server.error or server.draining.is_set() else 200)


async def load(server: Server, request: Request) -> Response:
    """Count the requests that are queued or running."""
    if not all(model.config.enable_server_load_tracking for model, _ in server.hosted):
        raise RequestError("the server has --no-enable-server-load-tracking", status=404)
    return json_response({"server_load": sum(client.load for _, client in server.hosted)})


async def version(server: Server, request: Request) -> Response:
    """Give Ritorno's version."""
    return json_response({"version": metadata.version("ritorno")})


async def metrics(server: Server, request: Request) -> Response:
    """Give the metrics, for Prometheus."""
    return Response(
        render_metrics([client.metrics for _, client in server.hosted]),
        media_type="text/plain; version=0.0.4",
    )


async def reset_prefix_cache(server: Server, request: Request) -> Response:
    """Forget the cached prefixes and images. With `reset_external`, the tiers forget them too."""
    clears_tiers = switch_in(request, "reset_external")
    for _, client in server.hosted:
        await client.call(Engine.forget_prefixes)
        if clears_tiers and not await client.flush_tiers(clears=True):
            raise RequestError("a tier could not be cleared; see the log", status=503)
    return json_response({"success": True})


async def graphs(server: Server, request: Request) -> Response:
    """Report the graphs, and how the steps so far have run."""
    return json_response(await _asked(server, request).client.call(Engine.graph_report))


async def recapture(server: Server, request: Request) -> Response:
    """Capture graphs of other sizes."""
    key = "cudagraph_capture_sizes"

    def read_sizes(data: bytearray) -> tuple[int, ...]:
        refuse_unknown(body := parse_json(data), [key], "key")
        return tuple(convert(body.get(key), CaptureSizes, key))

    try:
        sizes = await server.intake.prepare(request, read_sizes)
        return json_response(
            await _asked(server, request).client.call(lambda engine: engine.recapture(sizes))
        )
    except ConfigError as problem:
        raise RequestError(str(problem), key) from None


def _profiler(server: Server) -> Profiler:
    if not server.profiler:
        raise RequestError("profiling needs a server with --profiler-config", status=404)
    return server.profiler


async def start_profile(server: Server, request: Request) -> Response:
    """Begin to record a trace."""
    await _asked(server, request).client.call(_profiler(server).start)
    return Response()


async def stop_profile(server: Server, request: Request) -> Response:
    """Write the trace."""
    profiler = _profiler(server)
    timeline = await _asked(server, request).client.call(profiler.stop)
    return json_response({"trace": str(await asyncio.to_thread(profiler.write, timeline))})
