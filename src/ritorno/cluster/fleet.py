"""The front's view of the replicas: which are up, how busy they are, and requests to them."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Any

from starlette.types import Message

from ritorno.cluster.affinity import Affinity, Wishes
from ritorno.core.errors import ConfigError, EngineError, RequestError

logger = logging.getLogger(__name__)

_MOST_SLACK = 8

Inbox = asyncio.Queue[list[Message] | EngineError | None]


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

    async def respond(
        self, number: int, method: str, path: str, body: bytes
    ) -> AsyncGenerator[Message]:
        """Raises EngineError if the replica is lost. Closing it aborts the request."""
        if number not in self.up:
            raise EngineError(f"the engine {number} was lost")
        inbox, inboxes = Inbox(), self.up[number]

        async def fill_inbox() -> None:
            try:
                async with aclosing(
                    _call(self._handles[number].respond, method, path, body)
                ) as batches:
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
                            self._bring_up(number, item)
            except Exception:
                logger.debug("the engine %d was lost", number, exc_info=True)
            if not self._started.done():
                return self._started.set_exception(ConfigError(why))
            logger.error("the engine %d is down and will be replaced: %s", number, why)
            self._take_down(number, f"the engine {number} was lost: {why}")
            await asyncio.sleep(1)

    def _bring_up(self, number: int, max_num_seqs: int) -> None:
        logger.info("the engine %d is up", number)
        self.up[number], self._slack = set(), min(max_num_seqs, _MOST_SLACK)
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
