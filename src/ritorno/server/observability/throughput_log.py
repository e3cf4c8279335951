"""Logs a model's throughput and cache use every ten seconds while it is busy."""

import asyncio
import logging
import time
from collections.abc import Callable

from ritorno.engine.engine import Engine

logger = logging.getLogger(__name__)

INTERVAL_SECONDS = 10.0


class ThroughputLog:
    """It keeps no timer while the model is idle, so that an idle server never wakes."""

    def __init__(self, name: str, engine: Engine, tokens: Callable[[], tuple[int, int]]) -> None:
        """`tokens` counts those of all the prompts so far, and of all the replies."""
        self._name, self._engine, self._tokens = name, engine, tokens
        self._is_awake = False

    def wake(self) -> None:
        if not self._is_awake:
            self._is_awake = True
            loop = asyncio.get_running_loop()
            loop.call_later(INTERVAL_SECONDS, self._log, time.monotonic(), self._tokens())

    def _log(self, since: float, before: tuple[int, int]) -> None:
        seconds, counts = time.monotonic() - since, self._engine.statistics()
        logger.info(
            "%r: %.1f prompt tokens/s, %.1f generated tokens/s, %d running, %d waiting, "
            "KV cache %.1f%% in use, prefix cache %.1f%% hits",
            self._name,
            *((now - then) / seconds for now, then in zip(self._tokens(), before, strict=True)),
            counts.running,
            counts.waiting,
            100 * counts.cache_usage,
            100 * counts.hit_tokens / max(counts.queried_tokens, 1),
        )
        self._is_awake = False
        if counts.running or counts.waiting:
            self.wake()
