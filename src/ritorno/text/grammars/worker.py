"""The program that builds llguidance's vocabulary once, and forks a process for each grammar.

Its argument is a socket. It reads a Vocabulary there, and after that a socket for each process that
it is to start. It ends them all when that socket closes.
"""

import contextlib
import json
import os
import resource
import signal
import socket
import sys
import time
from collections.abc import Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, grammar_from

from ritorno.core.request_limits import (
    MAX_GRAMMAR_CPU_SECONDS,
    MAX_GRAMMAR_HEAP_BYTES,
    MAX_GRAMMAR_STACK_BYTES,
)
from ritorno.text.grammars.messages import Answer, Ask, Batch, Vocabulary

_NICENESS = 10  # The engine's threads come first.
_MAX_ERROR_CHARACTERS = 1000
# The defaults refuse a rule with 2,000 alternatives. The limits of the process bound the cost.
_MAX_ITEMS_IN_ROW = 20_000
_MAX_ITEMS_IN_STEP = 500_000
_CAUSES = {
    signal.SIGPROF: f"it took over {MAX_GRAMMAR_CPU_SECONDS} seconds of processor time",
    signal.SIGABRT: f"it took over {MAX_GRAMMAR_HEAP_BYTES >> 20} MiB of memory",
    signal.SIGSEGV: (
        "its rules or references lead too deep, and took over "
        f"{MAX_GRAMMAR_STACK_BYTES >> 20} MiB of stack"
    ),
}


class _Masks:
    """One compiled grammar, and each reply's progress through it."""

    def __init__(self, tokenizer: LLTokenizer, vocabulary: Vocabulary, source: Any) -> None:
        self._eos_tokens, self._mask_bytes = vocabulary.eos_tokens, -(-vocabulary.size // 32) * 4
        limits = LLParserLimits(
            max_items_in_row=_MAX_ITEMS_IN_ROW,
            step_max_items=_MAX_ITEMS_IN_STEP,
            verbose_errors=False,
        )
        self.start = LLMatcher(tokenizer, _grammar(*source), log_level=0, limits=limits)
        self.replies: dict[int, LLMatcher] = {}

    def answer(self, ask: Ask) -> list[bytes]:
        if ask.reply not in self.replies:
            self.replies[ask.reply] = self.start.deep_copy()
        matcher = self.replies[ask.reply]
        for token in ask.tokens:
            _restart_timer()
            if token not in self._eos_tokens:
                matcher.consume_token(token)
        return self._after_drafts(matcher, ask.drafts) if ask.drafts else [self.mask(matcher)]

    def mask(self, matcher: LLMatcher) -> bytes:
        _restart_timer()
        mask = matcher.compute_bitmask()[: self._mask_bytes]
        if matcher.is_error():
            raise ValueError(matcher.get_error().partition("<backtrace>")[0].strip())
        return mask

    def _after_drafts(self, matcher: LLMatcher, drafts: Sequence[int]) -> list[bytes]:
        ahead, masks = matcher.deep_copy(), []
        for token in drafts:
            if token in self._eos_tokens or not ahead.try_consume_tokens([token]):
                break  # The reply cannot go on past this draft, so no later mask matters.
            masks.append(self.mask(ahead))
        return masks + [b"\xff" * self._mask_bytes] * (len(drafts) - len(masks))


def _grammar(form: Any, text: str, outer: str | None) -> str:
    grammar = grammar_from(form, text)
    if outer is None:
        return grammar
    is_json = grammar.startswith("{")
    inner = json.loads(grammar)["grammars"][0] if is_json else {"lark_grammar": grammar}
    return json.dumps({"grammars": [{"lark_grammar": outer}, inner | {"name": "answer"}]})


def _restart_timer() -> None:
    """SIGPROF ends the process. It counts processor time, so a busy machine refuses no more."""
    signal.setitimer(signal.ITIMER_PROF, MAX_GRAMMAR_CPU_SECONDS)


def _set_limit(kind: int, wanted: int) -> None:
    _, hard = resource.getrlimit(kind)
    resource.setrlimit(
        kind, (wanted if hard == resource.RLIM_INFINITY else min(wanted, hard), hard)
    )


def _data_bytes() -> int:
    """What RLIMIT_DATA counts, on Linux."""
    return int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()


def _confine() -> None:
    os.nice(_NICENESS)
    _set_limit(resource.RLIMIT_CORE, 0)
    _set_limit(resource.RLIMIT_STACK, MAX_GRAMMAR_STACK_BYTES)
    with contextlib.suppress(OSError):  # Only Linux has /proc.
        _set_limit(resource.RLIMIT_DATA, _data_bytes() + MAX_GRAMMAR_HEAP_BYTES)
        Path("/proc/self/oom_score_adj").write_text("1000")  # If memory runs out, this goes first.
    with open(os.devnull, "w") as nowhere:  # A panic would print the grammar into the log.
        os.dup2(nowhere.fileno(), 2)
    os.environ["RUST_BACKTRACE"] = "0"


def _serve(connection: Connection, tokenizer: LLTokenizer, vocabulary: Vocabulary) -> None:
    def peak_bytes() -> int:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024

    shared_bytes, source = peak_bytes(), connection.recv()
    _restart_timer()
    grammar = _Masks(tokenizer, vocabulary, source)
    connection.send(Answer((grammar.mask(grammar.start),), 0, peak_bytes() - shared_bytes))
    while True:
        batch: Batch = connection.recv()
        for reply in batch.ended_replies:
            grammar.replies.pop(reply, None)
        for ask in batch.asks:
            started = time.process_time()
            masks = tuple(grammar.answer(ask))
            seconds = (time.process_time() - started) / len(masks)
            connection.send(Answer(masks, seconds, peak_bytes() - shared_bytes))


def _run_child(connection: Connection, tokenizer: LLTokenizer, vocabulary: Vocabulary) -> NoReturn:
    try:
        _confine()
        _serve(connection, tokenizer, vocabulary)
    except MemoryError:
        os.abort()
    except BaseException as problem:  # A panic in Rust is no Exception.
        connection.send(Answer(error=str(problem)[:_MAX_ERROR_CHARACTERS]))
    finally:
        os._exit(0)


def _report_death(connection: Connection, status: int) -> None:
    with connection, contextlib.suppress(OSError):
        if os.WIFSIGNALED(status) and os.WTERMSIG(status) in _CAUSES:
            os.set_blocking(connection.fileno(), False)
            connection.send(Answer(error=_CAUSES[signal.Signals(os.WTERMSIG(status))]))


def main(control: socket.socket) -> None:
    # A server that is told to stop still needs masks for the requests that it lets finish.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    with Connection(os.dup(control.fileno())) as first:
        vocabulary: Vocabulary = first.recv()
        try:
            tokenizer = LLTokenizer(
                vocabulary.tokenizer_json, vocabulary.size, sorted(vocabulary.eos_tokens)
            )
        except ValueError as problem:
            first.send(str(problem))
            return
        first.send(None)
    children: dict[int, Connection] = {}

    def reap(*_: object) -> None:
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                _report_death(children.pop(ended[0]), ended[1])

    signal.signal(signal.SIGCHLD, reap)
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        connection = Connection(descriptors[0])
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])  # Until it is in `children`.
        try:
            if not (pid := os.fork()):
                control.close()
                for inherited in children.values():
                    inherited.close()
                _run_child(connection, tokenizer, vocabulary)
            children[pid] = connection
        except OSError:
            connection.close()
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for pid in children:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)


if __name__ == "__main__":
    with contextlib.suppress(EOFError, ConnectionError):  # The server has gone.
        main(socket.socket(fileno=int(sys.argv[1])))
