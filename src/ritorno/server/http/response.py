"""Sends an answer as it is generated, whole or as server-sent events."""

import asyncio
from collections.abc import AsyncIterator, Sequence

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


def whole_response(answer: Answer) -> Response:
    whole = answer.whole()
    if answer.text_type:
        return Response(whole["text"], media_type=answer.text_type)
    return json_response(whole)


def finished_response(answer: Answer) -> Response:
    """For one that needs no step of the engine."""
    if answer.streams:
        return Response(answer.last_frames(), media_type="text/event-stream")
    return whole_response(answer)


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
        answer = self._answer
        try:
            generation = self._client.start(answer.replies, self._body_bytes, answer.held_bytes)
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
            async for _ in self._pieces(generation):
                pass
            if not self._is_whole():
                raise RequestError("the client left before the reply was finished")
            if self._answer.hands_over:
                await self._client.flush_tiers()
            # Log probabilities can be megabytes.
            return await in_thread(lambda: whole_response(self._answer))
        except RitornoError as problem:
            return error_response(problem, self._errors)

    async def _stream(self, generation: Generation, send: Send) -> None:
        answer = self._answer
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            async for frames in self._pieces(generation):
                if frames:
                    await send({"type": "http.response.body", "body": frames, "more_body": True})
            is_whole = self._is_whole()
            if is_whole and answer.hands_over:
                await self._client.flush_tiers()
            ending = answer.last_frames() if is_whole else b""  # Or else the client has left.
        except RitornoError as problem:
            ending = answer.failure_frames(problem) or self._errors.last_frames(Problem.of(problem))
        await send({"type": "http.response.body", "body": ending})

    async def _pieces(self, generation: Generation) -> AsyncIterator[bytes]:
        """Run it to its end, and yield what there is to stream."""
        answer = self._answer
        while True:
            while deltas := await generation.take():
                if not answer.streams:
                    continue
                if answer.repeats_prompt and any(index not in self._begun for index, _ in deltas):
                    yield await in_thread(lambda: self._frames(deltas))
                else:
                    yield self._frames(deltas)
            if not (answer.held_bytes and self._is_whole()):
                return
            yield await in_thread(answer.next_round)
            if not answer.replies:
                return
            self._client.go_on(generation, answer.replies)

    def _is_whole(self) -> bool:
        return all(reply.finish_reason for reply in self._answer.replies)

    def _frames(self, deltas: Sequence[tuple[int, Delta]]) -> bytes:
        frames = []
        for index, delta in deltas:
            frames.append(self._answer.frames(index, delta, index not in self._begun))
            self._begun.add(index)
        return b"".join(frames)
