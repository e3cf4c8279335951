"""A thread for calls that may hang on a disk or a network. Unlike those of the standard library's
pools, it does not keep the process from ending."""

import queue
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")
_Calls = queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]


class Worker:
    def __init__(self, name: str, seconds_at_exit: float = 0) -> None:
        """When it is dropped, or the process ends, the calls that wait get so long to finish."""
        self._calls: _Calls = queue.SimpleQueue()
        thread = threading.Thread(target=_serve, args=[self._calls], name=name, daemon=True)
        thread.start()
        weakref.finalize(self, _stop, self._calls, thread, seconds_at_exit)

    def submit(self, call: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        self._calls.put((future, call))
        return future


def _serve(calls: _Calls) -> None:
    while waiting := calls.get():
        _run(*waiting)
        del waiting


def _run(future: Future[T], call: Callable[[], T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(call())
        except Exception as problem:
            future.set_exception(problem)


def _stop(calls: _Calls, thread: threading.Thread, seconds: float) -> None:
    calls.put(None)
    if thread is not threading.current_thread():
        thread.join(seconds)
