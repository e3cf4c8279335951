"""Sends an answer as it is generated, whole or as server-sent events."""

import asyncio
from collections.abc import Sequence

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ritorno.core.errors import RequestError, RitornoError
from ritorno.server.answer import Answer
from ritorno.server.engine_client import EngineClient, Generation
from ritorno.server.errors import ErrorShape, Problem, error_response, json_response
from ritorno.server.threads import in_thread
from ritorno.text.replies.reply import Delta

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
]


async def wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


class GeneratedResponse(Response):
    """However it ends, by a disconnect too, its requests are aborted."""

    def __init__(
        self, client: EngineClient, answer: Answer, errors: ErrorShape, body_bytes: int
    ) -> None:
        super().__init__()
        self._client, self._errors = client, errors
        self._answer, self._body_bytes = answer, body_bytes
        self._begun: set[int] = set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            generation = self._client.start(self._answer.replies, self._body_bytes)
        except RitornoError as problem:
            return await error_response(problem, self._errors)(scope, receive, send)
        watcher = asyncio.create_task(self._abort_on_disconnect(receive, generation))
        try:
            if self._answer.streams:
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
            if not all(reply.finish_reason for reply in generation.replies):
                raise RequestError("the client left before the reply was finished")
            if self._answer.hands_over:
                await self._client.flush_tiers()
            # Log probabilities can be megabytes.
            return await in_thread(lambda: json_response(self._answer.whole()))
        except RitornoError as problem:
            return error_response(problem, self._errors)

    async def _stream(self, generation: Generation, send: Send) -> None:
        answer = self._answer
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            while deltas := await generation.take():
                if answer.repeats_prompt and any(index not in self._begun for index, _ in deltas):
                    frames = await in_thread(lambda: self._frames(deltas))
                else:
                    frames = self._frames(deltas)
                if frames:
                    await send({"type": "http.response.body", "body": frames, "more_body": True})
            is_whole = all(reply.finish_reason for reply in generation.replies)
            if is_whole and answer.hands_over:
                await self._client.flush_tiers()
            ending = answer.last_frames() if is_whole else b""  # Or else the client has left.
        except RitornoError as problem:
            ending = answer.failure_frames(problem) or self._errors.last_frames(Problem.of(problem))
        await send({"type": "http.response.body", "body": ending})

    def _frames(self, deltas: Sequence[tuple[int, Delta]]) -> bytes:
        frames = []
        for index, delta in deltas:
            frames.append(self._answer.frames(index, delta, index not in self._begun))
            self._begun.add(index)
        return b"".join(frames)
