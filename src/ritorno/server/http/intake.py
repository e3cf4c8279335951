"""Reads requests' bodies and prepares them off the event loop, with a bound on what is in progress.

Bodies wait in lanes by size, so that a small one never queues behind large ones.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from typing import TypeVar

from starlette.requests import ClientDisconnect, Request

from ritorno.core.errors import RequestError
from ritorno.core.request_limits import MAX_BODY_BYTES, MAX_BODY_SECONDS, MAX_QUEUED_BODY_BYTES
from ritorno.server.threads import in_thread

T = TypeVar("T")

_SMALL_BODY_BYTES = 64 << 10
_LANES = {_SMALL_BODY_BYTES: 256, 1 << 20: 16, MAX_BODY_BYTES: 3}  # Largest body: how many at once.
_DISCARD_SECONDS = 0.5


class Intake:
    """For the event loop. Once `draining` is set, what has not been prepared yet is refused."""

    def __init__(self, draining: asyncio.Event) -> None:
        self._draining = draining
        self._lanes = {size: asyncio.Semaphore(width) for size, width in _LANES.items()}
        self._queued_bytes = 0

    async def prepare(self, request: Request, work: Callable[[bytearray], T]) -> T:
        """The result of `work` on the request's body."""
        # The body is held only here. A refusal's traceback keeps the frames that it passes through
        # until the next collection, and must not keep megabytes with them.
        held = [bytearray()]
        try:
            await self._read(request, held)
            preparing = asyncio.ensure_future(self._in_lane(held, work))
            draining = asyncio.ensure_future(self._draining.wait())
            try:
                await asyncio.wait([preparing, draining], return_when=asyncio.FIRST_COMPLETED)
                if not preparing.done():
                    raise RequestError("the server is shutting down", status=503)
                return preparing.result()
            finally:
                preparing.cancel()
                draining.cancel()
        finally:
            self._queued_bytes -= len(held[0])
            held[0] = bytearray()

    async def _read(self, request: Request, held: list[bytearray]) -> None:
        declared = request.headers.get("content-length", "")
        declared_bytes = int(declared) if declared.isdecimal() else 0
        pieces = request.stream()
        try:
            self._require_room(declared_bytes, 0)
            async with asyncio.timeout(MAX_BODY_SECONDS):
                async for piece in pieces:
                    self._require_room(len(held[0]) + len(piece), len(piece))
                    self._queued_bytes += len(piece)
                    held[0] += piece
        except RequestError:
            if held[0] or "expect" not in request.headers:
                await _discard(pieces)
            raise
        except TimeoutError:
            message = f"the body did not arrive within {MAX_BODY_SECONDS} seconds, the limit"
            raise RequestError(message, status=408) from None
        except ClientDisconnect:
            raise RequestError("the client left before it had sent the body") from None

    def _require_room(self, body_bytes: int, new_bytes: int) -> None:
        if body_bytes > MAX_BODY_BYTES:
            raise RequestError(f"the body is over {MAX_BODY_BYTES:,} bytes, the limit", status=413)
        if (
            body_bytes > _SMALL_BODY_BYTES
            and self._queued_bytes + new_bytes > MAX_QUEUED_BODY_BYTES
        ):
            message = f"the queue of {MAX_QUEUED_BODY_BYTES:,} bytes of bodies is full"
            raise RequestError(message, status=503)

    async def _in_lane(self, held: list[bytearray], work: Callable[[bytearray], T]) -> T:
        lane = next(lane for size, lane in self._lanes.items() if len(held[0]) <= size)
        await lane.acquire()
        # A thread cannot be cancelled, so it keeps its place in the lane until it ends.
        working = asyncio.ensure_future(in_thread(lambda: work(held[0])))
        working.add_done_callback(lambda _: lane.release())
        return await asyncio.shield(working)


async def _discard(pieces: AsyncIterator[bytes]) -> None:
    """Most clients read no reply until they have sent the whole body."""
    with contextlib.suppress(TimeoutError, ClientDisconnect):
        async with asyncio.timeout(_DISCARD_SECONDS):
            async for _ in pieces:
                pass
