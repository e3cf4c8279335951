"""`LLM` for asyncio, with the names of vLLM's `AsyncLLM`."""

import asyncio
import os
import uuid
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from ritorno.api.adapters import LoRARequest
from ritorno.api.local_model import GivenPrompt, LocalModel
from ritorno.api.outputs import RequestOutput, request_output
from ritorno.api.tokenizer_view import TokenizerView
from ritorno.api.training import GivenWeights, abort_event, folder_of
from ritorno.core.config import DEFAULT_MODEL
from ritorno.core.engine_args import EngineArgs
from ritorno.core.errors import EngineError, RequestError
from ritorno.core.fields import convert
from ritorno.core.messages import PauseMode, TokenEvent
from ritorno.core.sampling_params import SamplingParams
from ritorno.engine.thread import EngineThread
from ritorno.text.replies.reply import Reply, new_replies

T = TypeVar("T")


@dataclass
class _Request:
    replies: list[Reply]
    changed: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def is_finished(self) -> bool:
        return all(reply.finish_reason for reply in self.replies)


class AsyncLLM:
    """Its engine has a thread of its own. It is for one event loop at a time."""

    def __init__(self, model: str | os.PathLike[str] = DEFAULT_MODEL, **flags: Any) -> None:
        self._model = LocalModel(model, **flags)
        self._engine, self._thread = self._model._engine, EngineThread()
        self._requests: dict[str, _Request] = {}
        self._unfinished: dict[int, tuple[_Request, Reply]] = {}  # By the engine's own id.
        self._loop: asyncio.AbstractEventLoop | None = None
        self._error: EngineError | None = None
        self._pause: PauseMode | None = None
        self._thread.attach(
            self._engine,
            lambda events: self._on_loop(self._deliver, events),
            lambda problem: self._on_loop(self._fail, f"the engine failed: {problem}"),
        )

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> "AsyncLLM":
        return cls(**vars(engine_args))

    def get_tokenizer(self) -> TokenizerView:
        return self._model.get_tokenizer()

    async def generate(
        self,
        prompt: GivenPrompt,
        sampling_params: SamplingParams,
        request_id: str | None = None,
        *,
        lora_request: LoRARequest | str | None = None,
        final_only: bool = False,
    ) -> AsyncIterator[RequestOutput]:
        """Yield all that there is so far, whenever there is more. Closing it ends the request."""
        model, tokenizer = self._model, self._model._text.tokenizer

        def prepare() -> tuple[str | None, list[Reply]]:
            encoded = model._encode(prompt)
            requests = model._builder_for(lora_request).build(encoded, sampling_params)
            return encoded.text, new_replies(requests, tokenizer)

        text, replies = await asyncio.to_thread(prepare)
        request_id = uuid.uuid4().hex if request_id is None else request_id
        request = self._add(request_id, replies)
        try:
            is_finished = False
            while not is_finished:
                await request.changed.wait()
                request.changed.clear()
                if self._error and not request.is_finished:
                    raise self._error
                if (is_finished := request.is_finished) or not final_only:
                    output = request_output(text, replies, [None] * len(replies), tokenizer)
                    yield replace(output, request_id=request_id, finished=is_finished)
        finally:
            self._abort(self._requests.pop(request_id).replies)

    async def abort(self, request_ids: str | Sequence[str]) -> None:
        """Their replies end with the finish reason `abort`."""
        for name in [request_ids] if isinstance(request_ids, str) else request_ids:
            self._abort(self._requests[name].replies if name in self._requests else [])

    async def pause_generation(
        self, *, mode: PauseMode = "abort", clear_cache: bool = True
    ) -> None:
        """Until `resume_generation`, new requests are refused, or with `keep` they wait."""
        self._pause = convert(mode, PauseMode, "mode", RequestError)
        await self._settle(mode)
        await self._call(lambda: self._engine.pause(clear_cache))

    async def resume_generation(self) -> None:
        self._pause = None
        await self._call(self._engine.resume)

    async def is_paused(self) -> bool:
        return self._pause is not None

    async def update_weights(self, weights: GivenWeights) -> None:
        def update() -> None:
            with folder_of(weights) as folder:
                self._thread.call(lambda: self._engine.update_weights(folder)).result()

        self._require_running()
        await asyncio.to_thread(update)

    async def sleep(self, level: int = 1, mode: PauseMode = "abort") -> None:
        if convert(mode, PauseMode, "mode", RequestError) == "wait":
            await self._settle(mode)
        await self._call(lambda: self._engine.sleep(level))
        await self._settle("keep" if mode == "keep" else "abort")

    async def wake_up(self, tags: Sequence[str] | None = None) -> None:
        await self._call(lambda: self._engine.wake_up(tags))

    async def is_sleeping(self) -> bool:
        return self._engine.is_sleeping

    async def reset_prefix_cache(self, **options: bool) -> bool:
        return await self._call(lambda: self._model.reset_prefix_cache(**options))

    def shutdown(self) -> None:
        """End its thread. Unfinished requests get an error."""
        self._thread.stop()
        self._on_loop(self._fail, message := "the engine has been shut down")
        self._error = EngineError(message)

    def _add(self, request_id: str, replies: list[Reply]) -> _Request:
        self._require_running()
        self._engine.require_awake()
        if self._pause in ("abort", "wait"):
            raise RequestError("generation is paused", status=503)
        if request_id in self._requests:
            raise RequestError(f"the request {request_id!r} is still running")
        self._loop = asyncio.get_running_loop()
        request = self._requests[request_id] = _Request(replies)
        self._unfinished |= {reply.request.id: (request, reply) for reply in replies}
        self._thread.add(self._engine, [reply.request for reply in replies])
        return request

    def _require_running(self) -> None:
        if self._error:
            raise self._error

    async def _call(self, function: Callable[[], T]) -> T:
        self._require_running()
        return await asyncio.wrap_future(self._thread.call(function))

    async def _settle(self, mode: PauseMode) -> None:
        if mode == "abort":
            self._abort([reply for _, reply in self._unfinished.values()])
        while mode == "wait" and self._unfinished and self._engine.may_step and not self._error:
            await asyncio.sleep(0.01)

    def _abort(self, replies: Sequence[Reply]) -> None:
        self._deliver([*map(abort_event, replies)])

    def _on_loop(self, callback: Callable[[T], None], value: T) -> None:
        if self._loop and not self._loop.is_closed():
            self._loop.call_soon_threadsafe(callback, value)

    def _deliver(self, events: list[TokenEvent]) -> None:
        for event in events:
            if event.request_id in self._unfinished:
                request, reply = self._unfinished[event.request_id]
                if reply.add(event).finish_reason:
                    del self._unfinished[event.request_id]
                    self._thread.abort(self._engine, event.request_id)
                request.changed.set()

    def _fail(self, message: str) -> None:
        self._error = EngineError(message)
        for request in self._requests.values():
            request.changed.set()
