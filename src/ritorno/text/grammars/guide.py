"""A compiled grammar's process as the server sees it, and each reply's progress through it."""

import contextlib
import itertools
import threading
import time
from collections import deque
from collections.abc import Sequence
from multiprocessing.connection import Connection

from ritorno.core.errors import RequestError
from ritorno.core.messages import Failure
from ritorno.text.grammars.launcher import Launcher
from ritorno.text.grammars.messages import Answer, Ask, Batch
from ritorno.text.grammars.source import PARAM, GrammarSource

_QUICK_MASK_SECONDS = 0.002  # Of processor time. A schema's masks mostly take a tenth of that.
_LOST = "its process was lost; the machine may be out of memory"
_reply_numbers = itertools.count()


class Grammar:
    """Its process may end at any time, and is then started again and sent each reply's tokens anew.

    The replies share llguidance's lexer, so one reply can use up a limit that another then meets.
    A reply therefore fails only if it is the first to be served by a fresh process.
    """

    def __init__(self, launcher: Launcher, source: GrammarSource) -> None:
        self.first_mask = b""
        self.memory_bytes = 0
        self._launcher, self._source = launcher, source
        self._refusal: str | None = None
        self._lock = threading.Lock()
        self._connection: Connection | None = None
        self._is_fresh = True
        self._sent_tokens: dict[int, int] = {}  # For each reply that the process knows.
        self._ended: list[int] = []
        self._queued: dict[GrammarGuide, None] = {}
        # What the process has yet to answer, in order. None stands for compiling. It gets no batch
        # until this is empty, so it is always reading when it is written to.
        self._pending: deque[tuple[GrammarGuide, int, tuple[int, ...]] | None] = deque()

    def compile(self, gate: threading.Semaphore) -> None:
        """Wait until it is compiled, or raise the reason why it cannot be."""
        if self.first_mask:
            return
        with self._lock:
            if not self.first_mask and not self._refusal:
                with gate:
                    self._compile()
        if self._refusal:
            raise RequestError(f"the grammar is not valid, or too complex: {self._refusal}", PARAM)

    def stop_if_unused(self) -> None:
        if self._lock.acquire(blocking=False):
            try:
                if not (self._sent_tokens or self._queued or self._pending):
                    self._stop()
            finally:
                self._lock.release()

    def ask(self, guide: "GrammarGuide") -> None:
        with self._lock:
            self._queued[guide] = None

    def forget(self, guide: "GrammarGuide") -> None:
        with self._lock:
            self._queued.pop(guide, None)
            if self._sent_tokens.pop(guide.number, None) is not None:
                self._ended.append(guide.number)

    def exchange(self, guide: "GrammarGuide", seconds: float) -> None:
        """Send what is queued and take the answers that have come, waiting for `guide`'s."""
        deadline = time.monotonic() + seconds
        with self._lock:
            try:
                while self._pending or self._send_queued():
                    left = 0 if guide.has_answer else max(deadline - time.monotonic(), 0)
                    if (answer := self._receive(left)) is None:
                        return
                    self._take(answer)
            except BaseException:
                self._stop()  # Ctrl-C may have cut a message in two.
                raise

    def _compile(self) -> None:
        try:
            self._start()
            answer = self._receive(None)
        except OSError as problem:
            message = f"no process can be started for the grammar: {problem}"
            raise RequestError(message, status=503) from None
        except BaseException:
            self._stop()
            raise
        assert answer
        self._pending.clear()
        if answer.error is None:
            (self.first_mask,), self.memory_bytes = answer.masks, answer.memory_bytes
            return
        self._stop()
        if answer.error == _LOST:
            raise RequestError(f"the grammar was not compiled: {_LOST}", status=503)
        self._refusal = answer.error

    def _start(self) -> None:
        self._connection, self._is_fresh = self._launcher.start_process(), True
        self._pending.append(None)
        self._send(self._source)

    def _stop(self) -> None:
        unanswered = [pending[0] for pending in self._pending if pending]
        self._queued = dict.fromkeys(one for one in unanswered if one.is_open) | self._queued
        connection, self._connection = self._connection, None
        self._pending, self._sent_tokens, self._ended, self.memory_bytes = deque(), {}, [], 0
        if connection:
            connection.close()

    def _send(self, message: object) -> None:
        assert self._connection
        with contextlib.suppress(OSError):  # If it has died, the next answer says why.
            self._connection.send(message)

    def _receive(self, seconds: float | None) -> Answer | None:
        assert self._connection
        try:
            answer: Answer | None = (
                self._connection.recv() if self._connection.poll(seconds) else None
            )
        except Exception:  # A process that is killed may leave half a message.
            return Answer(error=_LOST)
        return answer

    def _send_queued(self) -> bool:
        if not self._queued:
            return False
        if self._connection is None:
            try:
                self._start()
            except (OSError, RequestError) as problem:
                self._fail_queued(f"no process can be started for it: {problem}")
            return bool(self._pending)
        asks = []
        for guide in self._queued:
            sent = self._sent_tokens.get(guide.number, 0)
            asks.append(Ask(guide.number, guide.tokens[sent:], guide.drafts))
            self._sent_tokens[guide.number] = len(guide.tokens)
            self._pending.append((guide, len(guide.tokens), guide.drafts))
        self._send(Batch(self._ended, asks))
        self._queued, self._ended = {}, []
        return True

    def _take(self, answer: Answer) -> None:
        pending = self._pending[0]
        if answer.error is None:
            self._pending.popleft()
            self.memory_bytes = answer.memory_bytes
            if pending:
                self._is_fresh = False
                pending[0].take(answer, *pending[1:])
            return
        self._stop()  # This queues the unanswered again, with the one that met the error first.
        if pending is None:
            self._fail_queued(answer.error)
        elif pending[2]:
            pending[0].drafts = ()  # They are only guesses, and must not fail the reply.
        elif self._is_fresh:
            self._queued.pop(pending[0], None)
            pending[0].fail(answer.error)

    def _fail_queued(self, cause: str) -> None:
        while self._queued:
            self._queued.popitem()[0].fail(cause)


class GrammarGuide:
    """The Guide of one reply under a compiled grammar."""

    def __init__(self, grammar: Grammar) -> None:
        self.number = next(_reply_numbers)
        self.tokens: list[int] = []
        self.drafts: tuple[int, ...] = ()
        self.failure: Failure | None = None
        self.is_quick = True
        self._grammar: Grammar | None = grammar
        self._masks = [grammar.first_mask]
        self._has_asked = False

    @property
    def is_open(self) -> bool:
        return self._grammar is not None

    @property
    def has_answer(self) -> bool:
        return len(self._masks) > len(self.drafts) or self.failure is not None

    def advance(self, token: int) -> None:
        self.tokens.append(token)
        self._masks, self.drafts, self._has_asked = [], (), False

    def ask(self, drafts: Sequence[int] = ()) -> None:
        """Drafts may be given only once the next token's mask has come."""
        if tuple(drafts) != self.drafts:
            self._masks, self.drafts, self._has_asked = self._masks[:1], tuple(drafts), False
        if self._grammar and not self._has_asked and not self.has_answer:
            self._has_asked = True
            self._grammar.ask(self)

    def wait(self, seconds: float) -> bool:
        if self._grammar and not self.has_answer:
            self._grammar.exchange(self, seconds)
        return self.has_answer

    def masks(self) -> list[bytes]:
        return self._masks

    def close(self) -> None:
        if self._grammar:
            self._grammar.forget(self)
        self._grammar = None

    def take(self, answer: Answer, tokens: int, drafts: tuple[int, ...]) -> None:
        """Take the answer to an ask made after so many tokens, unless it is out of date."""
        self.is_quick = answer.cpu_seconds < _QUICK_MASK_SECONDS
        if (tokens, drafts) == (len(self.tokens), self.drafts):
            self._masks = [*self._masks[: bool(drafts)], *answer.masks]

    def fail(self, cause: str) -> None:
        # Later lines may quote the grammar or the reply, which do not belong in the log.
        message = f"the grammar became too complex to follow: {cause.partition(chr(10))[0]}"
        self.failure = Failure(message, "grammar_too_complex", status=400)
