"""The routes."""

import asyncio
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from ritorno.core.errors import ConfigError, RequestError, RitornoError
from ritorno.core.fields import convert, refuse_unknown
from ritorno.core.graph_config import CaptureSizes
from ritorno.engine.engine import Engine
from ritorno.frontend.requests import RequestBuilder
from ritorno.frontend.text_model import TextModel
from ritorno.server.authentication import RequireApiKey
from ritorno.server.chat import ChatAnswer
from ritorno.server.completions import CompletionAnswer
from ritorno.server.engine_client import EngineClient
from ritorno.server.errors import error_response, json_response
from ritorno.server.protocol import Body, ChatBody, CompletionBody, parse_body, parse_json
from ritorno.server.response import GeneratedResponse
from ritorno.server.wire import Answer

MAX_BODY_BYTES = 64 << 20


@dataclass(frozen=True)
class ServedModel:
    names: Sequence[str]
    root: str
    max_model_len: int
    text: TextModel
    builder: RequestBuilder


def create_app(model: ServedModel, client: EngineClient, api_key: str | None) -> FastAPI:
    app = FastAPI(openapi_url=None)
    created = int(time.time())
    if api_key is not None:
        app.add_middleware(RequireApiKey, api_key=api_key)
    for kind in (RitornoError, HTTPException, Exception):
        app.add_exception_handler(kind, _handle_error)

    async def generate(
        request: Request,
        kind: type[Body],
        make_answer: Callable[[Body, TextModel, RequestBuilder], Answer],
    ) -> Response:
        def prepare(data: bytes) -> Answer:
            body = parse_body(data, kind)
            if body.model and body.model not in model.names:
                message = f"the model {body.model!r} is not served here; {model.names[0]!r} is"
                raise RequestError(message, "model", "model_not_found", status=404)
            return make_answer(body, model.text, model.builder)

        answer = await asyncio.to_thread(prepare, await _read_body(request))
        return GeneratedResponse(client, answer, answer.body.model or model.names[0])

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return await generate(request, CompletionBody, CompletionAnswer)

    @app.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        return await generate(request, ChatBody, ChatAnswer)

    @app.get("/v1/models")
    async def models() -> Response:
        card = {
            "object": "model",
            "created": created,
            "owned_by": "ritorno",
            "root": model.root,
            "max_model_len": model.max_model_len,
        }
        return json_response({"object": "list", "data": [{"id": n} | card for n in model.names]})

    @app.get("/health")
    async def health() -> Response:
        return Response(status_code=503 if client.error else 200)

    @app.get("/graphs")
    async def graphs() -> Response:
        return json_response(await client.call(Engine.graph_report))

    @app.post("/graphs/recapture")
    async def recapture(request: Request) -> Response:
        body, key = parse_json(await _read_body(request)), "cudagraph_capture_sizes"
        try:
            refuse_unknown(body, [key], "key")
            sizes = convert(body.get(key), CaptureSizes, key)
            return json_response(await client.call(lambda engine: engine.recapture(sizes)))
        except ConfigError as problem:
            raise RequestError(str(problem), key) from None

    return app


async def _handle_error(request: Request, problem: Exception) -> Response:
    return error_response(problem)


async def _read_body(request: Request) -> bytes:
    body = bytearray()
    try:
        async for piece in request.stream():
            body += piece
            if len(body) > MAX_BODY_BYTES:
                raise RequestError(f"the body is over {MAX_BODY_BYTES:,} bytes", status=413)
    except ClientDisconnect:
        raise RequestError("the client left before it had sent the body") from None
    return bytes(body)
