"""The front's view of the replicas: which are up, how busy they are, and requests to them."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing, suppress
from dataclasses import replace
from typing import Any, NamedTuple

from starlette.types import Message, Scope

from ritorno.cluster.affinity import Affinity, Wishes
from ritorno.core.errors import ConfigError, EngineError, RequestError
from ritorno.core.messages import Adapter
from ritorno.server.http.clients import client_of

logger = logging.getLogger(__name__)

_MOST_SLACK = 8

Inbox = asyncio.Queue[list[Message] | EngineError | None]


class Asked(NamedTuple):
    """A request, as it travels to a replica."""

    method: str
    path: str
    query: bytes
    client: int | None
    body: bytes
    headers: list[tuple[bytes, bytes]]
    """Only the content's type, which says where a form's parts end."""

    @classmethod
    def of(cls, scope: Scope, body: bytes) -> "Asked":
        headers = [header for header in scope["headers"] if header[0] == b"content-type"]
        path, query = scope["path"], scope["query_string"]
        return cls(scope["method"], path, query, client_of(scope), body, headers)


class Fleet:
    """Must be made, and used, on the event loop. Each handle is of a deployment of one Replica."""

    error: EngineError | None = None  # The front outlives any engine.

    def __init__(self, handles: Sequence[Any]) -> None:
        self.draining = asyncio.Event()
        self.up: dict[int, set[Inbox]] = {}
        """The requests in flight on each replica that is up."""
        self._handles = [handle.options(stream=True) for handle in handles]
        self._affinity = Affinity()
        self._slack = _MOST_SLACK
        self._adapters: list[Adapter] | None = None
        """What every replica serves. A new one gets these weights, since files may have changed."""
        self._changing_adapters = asyncio.Lock()
        self._started: asyncio.Future[None] = asyncio.Future()
        self._watchers = [asyncio.create_task(self._watch(at)) for at in range(len(handles))]

    async def wait_until_all_serve(self) -> None:
        await self._started

    def numbers(self) -> list[int]:
        if not self.up:
            raise RequestError("no engine is up; they are restarting", status=503)
        return sorted(self.up)

    def choose(self, wishes: Wishes) -> int:
        if self.draining.is_set():
            raise RequestError("the server is shutting down", status=503)
        if wishes.holder is not None and wishes.holder in self.up:
            return wishes.holder
        loads = {number: len(self.up[number]) for number in self.numbers()}
        return self._affinity.choose(wishes.prefixes, loads, self._slack)

    async def respond(self, number: int, asked: Asked) -> AsyncGenerator[Message]:
        """Raises EngineError if the replica is lost. Closing it aborts the request."""
        if number not in self.up:
            raise EngineError(f"the engine {number} was lost")
        inbox, inboxes = Inbox(), self.up[number]

        async def fill_inbox() -> None:
            try:
                async with aclosing(_call(self._handles[number].respond, asked)) as batches:
                    async for batch in batches:
                        inbox.put_nowait(batch)
                inbox.put_nowait(None)
            except Exception:
                inbox.put_nowait(EngineError(f"the engine {number} was lost"))

        inboxes.add(inbox)
        filling = asyncio.create_task(fill_inbox())
        try:
            while (batch := await inbox.get()) is not None:
                if isinstance(batch, EngineError):
                    raise batch
                for message in batch:
                    yield message
        finally:
            inboxes.discard(inbox)
            filling.cancel()

    async def change_adapters(self, asked: Asked) -> list[Message]:
        """One replica answers the request, and the others are then given its adapters."""
        async with self._changing_adapters:
            number = self.numbers()[0]
            messages = [message async for message in self.respond(number, asked)]
            known = {adapter.load_id for adapter in self._adapters or ()}
            try:
                await self._learn_adapters(number)
            except Exception:
                raise EngineError(f"the engine {number} was lost") from None
            news = [
                replace(one, rows=()) if one.load_id in known else one
                for one in self._adapters or ()
            ]
            for other in self.up.keys() - {number}:
                while other in self.up:  # If it is lost, the next gets them all when it starts.
                    with suppress(Exception):
                        await _result(self._handles[other].serve_adapters, news)
                        break
                    await asyncio.sleep(0.1)
            return messages

    async def drain(self, seconds: float) -> None:
        self.draining.set()
        deadline = time.monotonic() + seconds
        while any(self.up.values()) and time.monotonic() < deadline:
            await asyncio.sleep(0.05)
        for number in [*self.up]:
            self._take_down(number, "the server shut down before the reply was finished")

    def close(self) -> None:
        for watcher in self._watchers:
            watcher.cancel()

    async def _watch(self, number: int) -> None:
        """A call that stays open learns of a death at once. The next one waits for the restart."""
        while True:
            why = "its process ended"
            try:
                async with aclosing(_call(self._handles[number].watch)) as news:
                    async for item in news:
                        if isinstance(item, str):
                            why = item
                        else:
                            await self._bring_up(number, item)
            except Exception:
                logger.debug("the engine %d was lost", number, exc_info=True)
            if not self._started.done():
                return self._started.set_exception(ConfigError(why))
            logger.error("the engine %d is down and will be replaced: %s", number, why)
            self._take_down(number, f"the engine {number} was lost: {why}")
            await asyncio.sleep(1)

    async def _learn_adapters(self, number: int) -> None:
        known = {adapter.load_id: adapter for adapter in self._adapters or ()}
        served = await _result(self._handles[number].adapters, {*known})
        self._adapters = [known.get(adapter.load_id, adapter) for adapter in served]

    async def _bring_up(self, number: int, max_num_seqs: int) -> None:
        async with self._changing_adapters:
            if self._adapters is None:
                await self._learn_adapters(number)
            else:
                await _result(self._handles[number].serve_adapters, self._adapters)
            self.up[number], self._slack = set(), min(max_num_seqs, _MOST_SLACK)
        logger.info("the engine %d is up", number)
        if len(self.up) == len(self._handles) and not self._started.done():
            self._started.set_result(None)

    def _take_down(self, number: int, message: str) -> None:
        for inbox in self.up.pop(number, ()):
            inbox.put_nowait(EngineError(message))


async def _call(method: Any, *arguments: object) -> AsyncGenerator[Any]:
    response = method.remote(*arguments)
    try:
        async for item in response:
            yield item
    except (asyncio.CancelledError, GeneratorExit):
        response.cancel()
        raise


async def _result(method: Any, *arguments: object) -> Any:
    (result,) = [item async for item in _call(method, *arguments)]
    return result
