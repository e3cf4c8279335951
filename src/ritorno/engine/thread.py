"""Runs engines on one thread of their own, which sleeps while there is no work."""

import contextlib
import logging
import queue
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from ritorno.core.messages import EngineRequest, TokenEvent
from ritorno.engine.engine import Engine

logger = logging.getLogger(__name__)

T = TypeVar("T")

_IDLE_SECONDS = 1  # A client that has waited for the start sends its first request sooner.


@dataclass
class _Member:
    engine: Engine
    on_events: Callable[[list[TokenEvent]], object]
    on_failure: Callable[[Exception], object]
    seconds: float = 0
    """The time of its steps. Of the engines that have work, the one with least goes next."""


class EngineThread:
    """Its methods may be called from any thread. They take effect between two steps."""

    def __init__(self) -> None:
        self._members: list[_Member] = []
        self._inbox: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="ritorno-engine", daemon=True)
        self._thread.start()

    def attach(
        self,
        engine: Engine,
        on_events: Callable[[list[TokenEvent]], object],
        on_failure: Callable[[Exception], object],
    ) -> None:
        self._inbox.put(lambda: self._members.append(_Member(engine, on_events, on_failure)))
        engine.runner.team.on_failure(
            partial(self._inbox.put, lambda: None)
        )  # It wakes the thread.

    def add(self, engine: Engine, requests: Sequence[EngineRequest]) -> None:
        self._inbox.put(lambda: engine.add(*requests))

    def abort(self, engine: Engine, request_id: int) -> None:
        self._inbox.put(lambda: engine.abort(request_id))

    def call(self, function: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()

        def run() -> None:
            if not future.set_running_or_notify_cancel():
                return
            try:
                future.set_result(function())
            except Exception as problem:
                future.set_exception(problem)

        self._inbox.put(run)
        return future

    def stop(self) -> None:
        self._inbox.put(None)
        self._thread.join()

    def _run(self) -> None:
        try:
            while member := self._next_turn():
                started = time.perf_counter()
                events = member.engine.step()
                for other in self._members:  # An idle engine saves up no turns.
                    other.seconds = max(other.seconds, member.seconds)
                member.seconds += time.perf_counter() - started
                if events:
                    member.on_events(events)
        except Exception as problem:
            logger.exception("the engine failed")
            for member in self._members:
                member.on_failure(problem)
            while command := self._inbox.get():  # Nobody is left waiting on a call.
                command()

    def _next_turn(self) -> _Member | None:
        """Waits until an engine has work. None once it is told to stop."""
        while True:
            busy = [member for member in self._members if member.engine.is_busy]
            if busy and self._inbox.empty():
                return min(busy, key=lambda member: member.seconds)
            if (command := self._next_command()) is None:
                return None
            command()

    def _next_command(self) -> Callable[[], object] | None:
        """Once it has been idle for a while, it works on the drafters that are not ready."""
        for late in filter(None, (member.engine.late_drafter for member in self._members)):
            if late.has_work:
                with contextlib.suppress(queue.Empty):
                    return self._inbox.get(timeout=_IDLE_SECONDS)
            while late.has_work and self._inbox.empty():
                late.work(0)
        return self._inbox.get()
