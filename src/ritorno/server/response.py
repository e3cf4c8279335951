"""Sends an answer as it is generated, whole or as server-sent events."""

import asyncio

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ritorno.core.errors import EngineError, RitornoError
from ritorno.server.engine_client import EngineClient, Generation
from ritorno.server.errors import describe, error_response, json_response
from ritorno.server.wire import Answer, Json

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
]
_DONE = b"data: [DONE]\n\n"


def _frame(content: Json) -> bytes:
    return b"data: " + msgspec.json.encode(content) + b"\n\n"


def failed_stream_ending(problem: RitornoError) -> bytes:
    return _frame(describe(problem)[1]) + _DONE


async def wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


class GeneratedResponse(Response):
    """However it ends, by a disconnect too, its requests are aborted."""

    def __init__(self, client: EngineClient, answer: Answer) -> None:
        super().__init__()
        self._client = client
        self._answer = answer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            generation = self._client.start(self._answer.replies)
        except RitornoError as problem:
            return await error_response(problem)(scope, receive, send)
        watcher = asyncio.create_task(self._abort_on_disconnect(receive, generation))
        try:
            if self._answer.body.stream:
                await self._stream(generation, send)
            else:
                response = await self._whole(generation)
                await response(scope, receive, send)
        finally:
            watcher.cancel()
            self._client.abort(generation)

    async def _abort_on_disconnect(self, receive: Receive, generation: Generation) -> None:
        await wait_for_disconnect(receive)
        self._client.abort(generation)

    async def _whole(self, generation: Generation) -> Response:
        try:
            while await generation.take():
                pass
        except EngineError as problem:
            return error_response(problem)
        # Log probabilities can be megabytes.
        return await asyncio.to_thread(lambda: json_response(self._answer.whole()))

    async def _stream(self, generation: Generation, send: Send) -> None:
        answer, options = self._answer, self._answer.body.stream_options
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        begun: set[int] = set()
        tokens = 0
        ending = _DONE
        try:
            while deltas := await generation.take():
                frames = []
                for index, delta in deltas:
                    tokens += len(delta.tokens)
                    choice = answer.choice(index, delta, index not in begun)
                    chunk = answer.envelope | {"choices": [choice]}
                    if index == 0 and index not in begun:
                        chunk |= answer.response_fields()
                    if options.continuous_usage_stats:
                        chunk["usage"] = answer.usage(tokens)
                    begun.add(index)
                    frames.append(_frame(chunk))
                await send(
                    {"type": "http.response.body", "body": b"".join(frames), "more_body": True}
                )
            if options.include_usage:
                ending = (
                    _frame(answer.envelope | {"choices": [], "usage": answer.usage(tokens)}) + _DONE
                )
        except EngineError as problem:
            ending = failed_stream_ending(problem)
        await send({"type": "http.response.body", "body": ending})
