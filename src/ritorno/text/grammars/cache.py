"""Keeps recent grammars compiled, so that equal ones share a process."""

import os
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable

from ritorno.text.grammars.guide import Grammar
from ritorno.text.grammars.launcher import Launcher
from ritorno.text.grammars.messages import Vocabulary
from ritorno.text.grammars.source import GrammarSource

_MAX_RECENT = 64
_MAX_RECENT_BYTES = 512 << 20
_MAX_COMPILING = 16


class GrammarCache:
    """A thread-safe cache. A grammar that is not recent lives while a request has it."""

    def __init__(self, vocabulary: Callable[[], Vocabulary]) -> None:
        self._vocabulary = vocabulary
        self._start_afresh()

    def compiled(self, source: GrammarSource, client: int | None = None) -> Grammar:
        """Clients share none, since a quick answer would show that another had sent it."""
        if self._owner != os.getpid():  # A forked child must not talk to its parent's processes.
            self._start_afresh()
        with self._lock:
            grammar = self._grammars.setdefault((client, source), Grammar(self._launcher, source))
        try:
            grammar.compile(self._compiling)
        finally:
            self._keep(grammar)  # A refused one too, so that it is refused at once the next time.
        return grammar

    def _start_afresh(self) -> None:
        self._launcher = Launcher(self._vocabulary)
        self._lock = threading.Lock()
        self._compiling = threading.Semaphore(_MAX_COMPILING)
        self._grammars = weakref.WeakValueDictionary[tuple[int | None, GrammarSource], Grammar]()
        self._recent: OrderedDict[Grammar, None] = OrderedDict()  # Least recently used first.
        self._owner = os.getpid()

    def _keep(self, grammar: Grammar) -> None:
        with self._lock:
            recent = self._recent
            recent[grammar] = None
            recent.move_to_end(grammar)
            while (
                len(recent) > _MAX_RECENT
                or sum(one.memory_bytes for one in recent) > _MAX_RECENT_BYTES
            ):
                recent.popitem(last=False)[0].stop_if_unused()
