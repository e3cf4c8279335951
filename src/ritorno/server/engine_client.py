"""The event loop's side of the engine thread."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from ritorno.api.training import abort_event
from ritorno.core.errors import EngineError, RequestError, RitornoError
from ritorno.core.messages import PauseMode, TokenEvent
from ritorno.core.request_limits import (
    MAX_BODY_TEXT_BYTES,
    MAX_QUEUED_MEDIA_BYTES,
    MAX_QUEUED_REQUESTS,
    MAX_QUEUED_TEXT_BYTES,
)
from ritorno.engine.engine import Engine
from ritorno.engine.thread import EngineThread
from ritorno.server.observability.metrics import Metrics, Times
from ritorno.text.replies.reply import Delta, Reply
from ritorno.tiers.stack import PATIENCE_SECONDS

logger = logging.getLogger(__name__)

T = TypeVar("T")

_TOKEN_BYTES = 40  # A Python integer and its place in a list.
_MAX_TAKEN = 64  # Deltas that a stream turns into frames before the event loop goes on to others.


class Generation:
    """The deltas of one HTTP request's choices. They queue here, so a slow reader delays nobody."""

    def __init__(self, replies: Sequence[Reply], body_bytes: int, held_bytes: int = 0) -> None:
        prompts = replies[:: replies[0].request.params.n]  # Choices share their prompt and media.
        items = (item for reply in prompts for item in reply.request.media)
        self.media_bytes = held_bytes + sum(len(item.encoder_input) for item in items)
        self.text_bytes = _TOKEN_BYTES * sum(len(reply.request.prompt) for reply in prompts)
        self.text_bytes += min(body_bytes, MAX_BODY_TEXT_BYTES)  # Its stop strings and grammar.
        self.has_rounds = bool(held_bytes)
        self._ready: deque[tuple[int, Delta]] = deque()
        self._changed = asyncio.Event()
        self.error: RitornoError | None = None
        self.begin(replies)

    def begin(self, replies: Sequence[Reply]) -> None:
        """Begin a round. Any earlier one must have finished."""
        self.replies, self._unfinished, arrived = replies, len(replies), time.monotonic()
        self.times = [Times(arrived) for _ in replies]

    @property
    def is_finished(self) -> bool:
        return not self._unfinished

    async def take(self) -> list[tuple[int, Delta]]:
        """Wait for deltas, each with its choice's index. Empty once there will be no more."""
        if len(self._ready) > _MAX_TAKEN:
            await asyncio.sleep(0)
        while self._unfinished and not self._ready:
            self._changed.clear()
            await self._changed.wait()
        if self.error and not self._ready:
            raise self.error
        return [self._ready.popleft() for _ in range(min(len(self._ready), _MAX_TAKEN))]

    def put(self, index: int, delta: Delta) -> None:
        self._ready.append((index, delta))
        self._unfinished -= delta.finish_reason is not None
        self._changed.set()

    def end(self, error: RitornoError | None = None) -> None:
        self._unfinished, self.error = 0, error
        self._changed.set()


class EngineClient:
    """Must be made, and used, on the event loop."""

    def __init__(
        self,
        engine: Engine,
        thread: EngineThread,
        metrics: Metrics,
        draining: asyncio.Event,
        on_failure: Callable[[], object],
    ) -> None:
        """Once `draining` is set, it takes no more requests."""
        self.metrics, self.limits, self.draining = metrics, engine.limits, draining
        self.error: EngineError | None = None
        self.pause_mode: PauseMode | None = None
        self._engine, self._thread, self._on_failure = engine, thread, on_failure
        self._capacity = MAX_QUEUED_REQUESTS + engine.limits.max_num_seqs
        self._choices: dict[int, tuple[Generation, int]] = {}  # By request id.
        self._generations: set[Generation] = set()
        self._media_bytes = self._text_bytes = 0
        loop = asyncio.get_running_loop()
        self._shut_down: asyncio.Future[None] = loop.create_future()
        thread.attach(
            engine,
            on_events=lambda events: loop.call_soon_threadsafe(self._deliver, events),
            on_failure=lambda problem: loop.call_soon_threadsafe(self._fail, problem),
        )

    @property
    def load(self) -> int:
        return len(self._generations)

    def require_room(self, requests: int = 1) -> None:
        if self.error:
            raise self.error
        if self.draining.is_set():
            raise RequestError("the server is shutting down", status=503)
        self._engine.require_awake()
        if self.pause_mode in ("abort", "wait"):
            raise RequestError("generation is paused until /resume", status=503)
        if len(self._choices) + requests > self._capacity:
            raise RequestError(f"the queue of {MAX_QUEUED_REQUESTS:,} requests is full", status=503)

    async def drain(self, seconds: float) -> None:
        """Give the running requests so long to finish."""
        deadline = time.monotonic() + seconds
        while self._has_work() and time.monotonic() < deadline:
            await asyncio.sleep(0.05)
        self._end_all(EngineError("the server shut down before the reply was finished"))
        if not self._shut_down.done():
            self._shut_down.set_result(None)

    def start(
        self, replies: Sequence[Reply], body_bytes: int = 0, held_bytes: int = 0
    ) -> Generation:
        """The caller must `abort` it in the end, even if it has finished. One that holds bytes
        does so for later rounds."""
        self.require_room(len(replies))
        generation = Generation(replies, body_bytes, held_bytes)
        for held, limit, what in (
            (self._media_bytes + generation.media_bytes, MAX_QUEUED_MEDIA_BYTES, "media"),
            (self._text_bytes + generation.text_bytes, MAX_QUEUED_TEXT_BYTES, "prompts"),
        ):
            if held > limit:
                raise RequestError(f"the queue of {limit:,} bytes of {what} is full", status=503)
        self._generations.add(generation)
        self.metrics.count_start()
        self._media_bytes += generation.media_bytes
        self._text_bytes += generation.text_bytes
        self._add(generation)
        return generation

    def go_on(self, generation: Generation, replies: Sequence[Reply]) -> None:
        """Start its next round. That needs no room, since the request has been taken."""
        if generation.error or generation not in self._generations:
            raise generation.error or RequestError("the client left before the reply was finished")
        generation.begin(replies)
        self._add(generation)

    def abort(self, generation: Generation, error: RitornoError | None = None) -> None:
        if generation not in self._generations:
            return
        self._generations.remove(generation)
        self._media_bytes -= generation.media_bytes
        self._text_bytes -= generation.text_bytes
        for reply in generation.replies:
            if self._choices.pop(reply.request.id, None):
                self._thread.abort(self._engine, reply.request.id)
                self.metrics.count_end("abort")
        generation.end(error)

    async def call(self, function: Callable[[Engine], T]) -> T:
        """Run `function` on the engine's thread, between two steps."""
        if self.error:
            raise self.error
        result = asyncio.wrap_future(self._thread.call(lambda: function(self._engine)))
        try:
            either: list[asyncio.Future[Any]] = [result, self._shut_down]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if not result.done():
                raise RequestError("the server is shutting down", status=503)
            return result.result()
        finally:
            result.cancel()

    async def settle(self, mode: PauseMode) -> None:
        """End the unfinished requests with what they have, or wait for them, or leave them."""
        while mode == "wait" and self._has_work() and self._engine.may_step:
            await asyncio.sleep(0.01)
        if mode != "abort":
            return
        for generation in [*self._generations]:
            if generation.has_rounds or (self.limits.vector_size and not generation.is_finished):
                self.abort(generation, RequestError("the request was aborted", status=503))
        replies = [generation.replies[index] for generation, index in self._choices.values()]
        for reply in replies:
            self._thread.abort(self._engine, reply.request.id)
        self._deliver([*map(abort_event, replies)])

    async def flush_tiers(self, clears: bool = False) -> bool:
        """Wait for `Engine.flush_tiers`, and return whether it ended well and in time."""
        if done := await self.call(lambda engine: engine.flush_tiers(clears)):
            try:
                await asyncio.wait_for(asyncio.shield(asyncio.wrap_future(done)), PATIENCE_SECONDS)
            except OSError as problem:
                logger.warning("the tiers failed: %r", problem)
                return False
        return True

    def _add(self, generation: Generation) -> None:
        for index, reply in enumerate(generation.replies):
            self._choices[reply.request.id] = generation, index
        self._thread.add(self._engine, [reply.request for reply in generation.replies])

    def _has_work(self) -> bool:
        return bool(self._choices) or any(
            one.has_rounds and not one.error for one in self._generations
        )

    def _deliver(self, events: list[TokenEvent]) -> None:
        for event in events:
            if event.request_id not in self._choices:
                continue  # Aborted while its step ran.
            generation, index = self._choices[event.request_id]
            reply = generation.replies[index]
            delta = reply.add(event)
            self.metrics.count_event(reply, event, generation.times[index])
            generation.put(index, delta)
            if delta.finish_reason:
                del self._choices[event.request_id]
                if generation.is_finished:
                    self.metrics.count_request(generation.replies)
                if not event.finish_reason:
                    self._thread.abort(self._engine, event.request_id)
            if reply.failure:
                self.abort(generation, reply.failure.as_error())
        self.metrics.count_step()

    def _fail(self, problem: Exception) -> None:
        self.error = EngineError(f"the engine failed: {problem}")
        self._end_all(self.error)
        self._on_failure()

    def _end_all(self, error: EngineError) -> None:
        for generation in self._generations:
            if generation.has_rounds or not generation.is_finished:
                generation.end(error)
        self._choices.clear()
