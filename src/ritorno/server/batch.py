"""Runs a file of requests in OpenAI's batch format, with no HTTP."""

import random
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ritorno.core.config import EngineConfig
from ritorno.core.errors import ConfigError, RequestError
from ritorno.core.progress import progress_bar
from ritorno.engine.engine import Engine
from ritorno.server.batch_files import BatchOutput, numbered_lines
from ritorno.server.errors import describe
from ritorno.server.protocol import parse_json
from ritorno.server.served_model import CHAT, COMPLETIONS, ServedModel
from ritorno.server.startup import load_served_model
from ritorno.server.wire import Answer, Json


class Line(NamedTuple):
    number: int
    custom_id: str
    route: str
    body: Json


class Result(NamedTuple):
    number: int
    custom_id: str | None
    status: int
    body: Json


Answerer = Callable[[Iterator[Line]], Iterator[Result]]


def run_batch(
    source: Path, target: Path, seed: int | None, answerer: AbstractContextManager[Answerer]
) -> Counter[str]:
    """Returns how many lines were `kept` from an earlier run, `answered` and `failed`."""
    # A pipe can be read only once.
    total = (
        sum(1 for _ in numbered_lines(source)) if source.is_file() or not source.exists() else None
    )
    if target.exists() and target.samefile(source):
        raise ConfigError("the output is the input")
    with closing(BatchOutput(target)) as output, answerer as answer:
        counts = Counter(kept=len(output.finished))
        with progress_bar("Requests", total and total - counts["kept"]) as tick:

            def record(result: Result) -> None:
                output.write(*result)
                counts["answered" if result.status == 200 else "failed"] += 1
                tick()

            for result in answer(_unfinished_lines(source, output.finished, seed, record)):
                record(result)
    return counts


def _unfinished_lines(
    source: Path, finished: dict[int, object], seed: int | None, refuse: Callable[[Result], None]
) -> Iterator[Line]:
    first_lines: dict[str, int] = {}
    for number, text in numbered_lines(source):
        custom_id = None
        outcome: Line | Result
        try:
            given = parse_json(text)
            if not isinstance(given.get("custom_id"), str):
                raise RequestError("custom_id must be a string", "custom_id")
            if (first := first_lines.setdefault(custom_id := given["custom_id"], number)) != number:
                raise RequestError(f"custom_id repeats that of line {first}", "custom_id")
            outcome = _line(number, given, seed)
        except RequestError as refusal:
            outcome = Result(number, custom_id, *describe(refusal))
        if number in finished:
            if finished[number] != custom_id:
                found = f"it has {finished[number]!r} for line {number}"
                raise ConfigError(f"the output is that of another input: {found}")
        elif isinstance(outcome, Line):
            yield outcome
        else:
            refuse(outcome)


def _line(number: int, given: Json, seed: int | None) -> Line:
    if given.get("method", "POST") != "POST" or given.get("url") not in (CHAT, COMPLETIONS):
        raise RequestError(f"a request must be a POST to the url {CHAT} or {COMPLETIONS}", "url")
    if not isinstance(body := given.get("body"), dict):
        raise RequestError("body must be a JSON object", "body")
    if body.get("stream"):
        raise RequestError("a batch cannot stream", "stream")
    if seed is not None and body.get("seed") is None:
        # Its own, so that its reply does not depend on which engine runs it, or when.
        body["seed"] = random.Random(f"{seed} {given['custom_id']}").getrandbits(63)
    return Line(number, given["custom_id"], given["url"], body)


def answer_lines(engine: Engine, model: ServedModel, lines: Iterator[Line]) -> Iterator[Result]:
    """Reads only so far ahead as keeps the engine's steps full."""
    running: dict[int, tuple[Line, Answer, int]] = {}
    while True:
        while len(running) < 2 * engine.limits.max_num_seqs and (line := next(lines, None)):
            try:
                answer = model.answer(line.route, line.body)
            except RequestError as refusal:
                yield Result(line.number, line.custom_id, *describe(refusal))
                continue
            for index, reply in enumerate(answer.replies):
                running[reply.request.id] = line, answer, index
                engine.add(reply.request)
        if not running:
            return
        for event in engine.step():
            if event.request_id not in running:
                continue
            owner, answer, index = running[event.request_id]
            if answer.replies[index].add(event).finish_reason:
                engine.abort(event.request_id)
                del running[event.request_id]
                if all(reply.finish_reason for reply in answer.replies):
                    yield Result(owner.number, owner.custom_id, 200, answer.whole())


@contextmanager
def local_answerer(config: EngineConfig, names: Sequence[str]) -> Iterator[Answerer]:
    yield partial(answer_lines, *load_served_model(config, names))
