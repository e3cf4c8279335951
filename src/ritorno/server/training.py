"""The routes by which a trainer pauses a model, puts it to sleep and gives it new weights."""

import asyncio
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from ritorno.checkpoint.safetensors import WHOLE_FILE
from ritorno.core.errors import CheckpointError, ConfigError, RequestError
from ritorno.core.fields import convert, refuse_unknown
from ritorno.core.flag_values import is_set
from ritorno.core.json_input import parse_json
from ritorno.core.messages import PauseMode
from ritorno.core.unused_fields import log_unused
from ritorno.engine.engine import Engine
from ritorno.server.errors import json_response
from ritorno.server.handlers import switch_in
from ritorno.server.served_model import served_identity
from ritorno.server.server import Hosted, Server
from ritorno.server.threads import in_thread

_SWITCH = "VLLM_SERVER_DEV_MODE"
_Path = Annotated[str, Meta(min_length=1, max_length=4096, pattern="^[^\0]*$")]


def _asked(server: Server, request: Request, *keys: str) -> Hosted:
    """The model that `?model=` names, or else the first."""
    if not is_set(_SWITCH):
        raise RequestError(f"this route is served only if {_SWITCH} is 1", status=404)
    log_unused(request.query_params.keys() - {"model", *keys})
    return server.pick(request.query_params.get("model"))


def _mode(request: Request) -> PauseMode:
    usual = "wait" if switch_in(request, "wait_for_inflight_requests") else "abort"
    mode: PauseMode = convert(
        request.query_params.get("mode", usual), PauseMode, "mode", RequestError
    )
    return mode


async def pause(server: Server, request: Request) -> Response:
    """Stop generating. `mode` is abort, wait or keep, for the unfinished requests."""
    client = _asked(server, request, "mode", "clear_cache", "wait_for_inflight_requests").client
    mode, clears = _mode(request), switch_in(request, "clear_cache", default=True)
    client.pause_mode = mode
    await client.settle(mode)
    await client.call(lambda engine: engine.pause(clears) if client.pause_mode else None)
    return json_response({"status": "paused"})


async def resume(server: Server, request: Request) -> Response:
    """Go on generating."""
    client = _asked(server, request).client
    client.pause_mode = None
    await client.call(Engine.resume)
    return json_response({"status": "resumed"})


async def is_paused(server: Server, request: Request) -> Response:
    """Say whether generation is paused."""
    return json_response({"is_paused": _asked(server, request).client.pause_mode is not None})


async def sleep(server: Server, request: Request) -> Response:
    """Give back the memory of the weights and the caches. `level` 2 does not keep the weights."""
    client, mode = _asked(server, request, "level", "mode").client, _mode(request)
    given = request.query_params.get("level", "1")
    level = int(convert(given, Literal["0", "1", "2"], "level", RequestError))
    if mode == "wait":
        await client.settle(mode)
    try:
        await client.call(lambda engine: engine.sleep(level))
    except (CheckpointError, ConfigError) as problem:
        raise RequestError(str(problem)) from None
    await client.settle("keep" if mode == "keep" else "abort")
    return Response()


async def wake_up(server: Server, request: Request) -> Response:
    """Wake the model, or only the parts that `tags` names."""
    tags = request.query_params.getlist("tags")
    await _asked(server, request, "tags").client.call(lambda engine: engine.wake_up(tags))
    return Response()


async def is_sleeping(server: Server, request: Request) -> Response:
    """Say whether any part of the model is asleep."""
    answer = await _asked(server, request).client.call(lambda engine: engine.is_sleeping)
    return json_response({"is_sleeping": answer})


async def collective_rpc(server: Server, request: Request) -> Response:
    """With the method reload_weights, take the weights in `kwargs.weights_path`, or the model's."""
    _asked(server, request)

    def read_folder(data: bytearray) -> str | None:
        body = parse_json(data)
        convert(body.get("method"), Literal["reload_weights"], "method", RequestError)
        log_unused(key for key in body.keys() - {"method", "kwargs"} if body[key])
        given = convert(body.get("kwargs") or {}, dict[str, Any], "kwargs", RequestError)
        try:
            refuse_unknown(given, ["weights_path"], "key of kwargs")
        except ConfigError as problem:
            raise RequestError(str(problem), "kwargs") from None
        folder: str | None = convert(
            given.get("weights_path"), _Path | None, "weights_path", RequestError
        )
        return folder

    await _update(server, request, await server.intake.prepare(request, read_folder))
    return json_response({"results": [None]})


async def load_weights(server: Server, request: Request) -> Response:
    """Take the weights in the body, which is a safetensors file."""
    _asked(server, request)
    with tempfile.TemporaryDirectory(prefix="ritorno-weights-") as folder:
        try:
            with (Path(folder) / WHOLE_FILE).open("wb") as file:
                async for piece in request.stream():
                    file.write(piece)
        except ClientDisconnect:
            raise RequestError("the client left before it had sent the body") from None
        except OSError as problem:
            raise RequestError(f"cannot store the body: {problem.strerror}", status=507) from None
        await _update(server, request, folder)
    return json_response({"success": True})


async def _update(server: Server, request: Request, folder: str | None) -> None:
    if server.is_replica:
        raise RequestError(
            "engines on Ray take no new weights, since one that is replaced would have the old ones"
        )

    async def update() -> None:
        async with server.one_update_at_a_time:
            at = server.hosted.index(_asked(server, request))
            model, client = server.hosted[at]
            engine = await client.call(lambda engine: engine)
            path = (
                str(Path(folder).expanduser().absolute()) if folder else engine.weights.first_folder
            )
            identity = await in_thread(lambda: engine.weights.identity_in(path).whole)
            await client.call(lambda engine: engine.update_weights(path))
            server.hosted[at] = Hosted(
                replace(model, identity=served_identity(identity, engine)), client
            )

    try:
        await asyncio.shield(update())  # The fingerprint must follow, even if the client leaves.
    except (CheckpointError, ConfigError) as problem:
        raise RequestError(str(problem)) from None
