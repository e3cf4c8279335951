"""Sends streaming requests to any OpenAI-compatible server, and times every chunk."""

import asyncio
import math
import random
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import msgspec

_SILENCE_SECONDS = 3600


@dataclass(frozen=True)
class Load:
    url: str
    request_rate: float = math.inf
    """Requests a second."""
    max_concurrency: int | None = None
    api_key: str | None = None
    seed: int | None = None
    burstiness: float = 1
    """The shape of the gaps' gamma distribution. 1 is a Poisson process, and less is burstier."""

    def gap_seconds(self, rng: random.Random) -> float:
        if math.isinf(self.request_rate) or math.isinf(self.burstiness):
            return 1 / self.request_rate
        return rng.gammavariate(self.burstiness, 1 / (self.request_rate * self.burstiness))


@dataclass
class RequestTiming:
    start: float
    chunk_times: list[float] = field(default_factory=list)
    input_tokens: int = 0
    output_tokens: int = 0
    draft_tokens: int = 0
    accepted_tokens: int = 0
    error: str | None = None


def request_body(
    model: str,
    prompt: str,
    output_len: int,
    is_chat: bool,
    sampling: Mapping[str, Any],
    image_urls: Sequence[str] = (),
) -> dict[str, Any]:
    images = [{"type": "image_url", "image_url": {"url": url}} for url in image_urls]
    parts = [{"type": "text", "text": prompt}, *images] if images else prompt
    content = {"messages": [{"role": "user", "content": parts}]} if is_chat else {"prompt": prompt}
    stream = {"stream": True, "stream_options": {"include_usage": True}}
    return {"model": model, **content, "max_tokens": output_len, **stream, **sampling}


async def wait_until_ready(load: Load, body: Mapping[str, Any], seconds: float) -> str | None:
    """Send one request until it succeeds. Return its last error if it never does."""
    deadline = time.monotonic() + seconds
    while (error := (await send_requests(load, [body]))[0].error) and time.monotonic() < deadline:
        await asyncio.sleep(1)
    return error


async def send_requests(
    load: Load, bodies: Sequence[Mapping[str, Any]], on_done: Callable[[], None] = lambda: None
) -> list[RequestTiming]:
    arrivals = random.Random(load.seed)
    free = asyncio.Semaphore(load.max_concurrency or len(bodies))

    async def send(body: Mapping[str, Any]) -> RequestTiming:
        async with free:
            timing = await _time_request(session, load.url, body)
        on_done()
        return timing

    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(sock_connect=30, sock_read=_SILENCE_SECONDS),
        headers={"Authorization": f"Bearer {load.api_key}"} if load.api_key else {},
    ) as session:
        tasks = []
        due = time.perf_counter()
        for body in bodies:
            await asyncio.sleep(due - time.perf_counter())
            tasks.append(asyncio.create_task(send(body)))
            due += load.gap_seconds(arrivals)
        return await asyncio.gather(*tasks)


async def _time_request(
    session: aiohttp.ClientSession, url: str, body: Mapping[str, Any]
) -> RequestTiming:
    timing = RequestTiming(time.perf_counter())
    try:
        async with session.post(url, json=body, allow_redirects=False) as response:
            if response.status != 200:
                raise ValueError(f"HTTP {response.status}: {await response.text()}")
            if not body.get("stream"):  # An embedding or a score.
                _note_chunk(timing, await response.json() | {"choices": True})
                return timing
            async for line in response.content:
                if line.startswith(b"data:") and b"[DONE]" not in line[:12]:
                    _note_chunk(timing, msgspec.json.decode(line[5:], type=dict[str, Any]))
        if not timing.chunk_times:
            raise ValueError("the stream had no tokens")
    except (aiohttp.ClientError, TimeoutError, ValueError, msgspec.DecodeError) as problem:
        timing.error = str(problem) or type(problem).__name__
    timing.output_tokens = timing.output_tokens or len(timing.chunk_times)
    return timing


def _note_chunk(timing: RequestTiming, chunk: Mapping[str, Any]) -> None:
    if chunk.get("error"):
        raise ValueError(f"the stream ended in an error: {chunk['error']}")
    if usage := (chunk.get("response") or {}).get("usage"):  # The Responses API's last event.
        timing.input_tokens, timing.output_tokens = usage["input_tokens"], usage["output_tokens"]
    if chunk.get("choices") or chunk.get("type", "").endswith(".delta"):
        timing.chunk_times.append(time.perf_counter())
    if usage := chunk.get("usage"):
        timing.input_tokens = usage.get("prompt_tokens", 0)
        timing.output_tokens = usage.get("completion_tokens", 0)
        details = usage.get("completion_tokens_details") or {}
        timing.accepted_tokens = details.get("accepted_prediction_tokens") or 0
        timing.draft_tokens = timing.accepted_tokens + (
            details.get("rejected_prediction_tokens") or 0
        )
