"""Runs a file of requests in OpenAI's batch format, with no HTTP."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ritorno.batch.input import BatchInput
from ritorno.batch.lines import Line, Result, read_lines
from ritorno.batch.output import BatchOutput, error_message
from ritorno.batch.resume import Digests, records_to_keep
from ritorno.core.errors import ConfigError, RitornoError
from ritorno.core.progress import progress_bar
from ritorno.engine.engine import Engine
from ritorno.server.answer import Answer
from ritorno.server.errors import describe
from ritorno.server.options import NamedConfig
from ritorno.server.routes import MODEL_ROUTES
from ritorno.server.served_model import ServedModel, pick_model
from ritorno.server.startup import load_served_models

logger = logging.getLogger(__name__)

_LEAST_LINES = 8  # Run together however many choices they have, so that none waits for one alone.


class Answerer(NamedTuple):
    digests: Digests
    answer: Callable[[Iterator[Line]], Iterator[Result]]


@dataclass
class Tally:
    answered: int = 0
    failed: int = 0
    kept: int = 0
    """From an earlier run, whether answered or failed."""
    has_answer: bool = False
    first_error: str | None = None


def run_batch(
    source_path: Path, target: Path, seed: int | None, answerer: AbstractContextManager[Answerer]
) -> Tally:
    tally = Tally()
    with closing(BatchInput(source_path)) as source:
        if target.exists() and target.samefile(source_path):
            raise ConfigError("the output is the input")
        with closing(BatchOutput(target)) as output, answerer as (digests, answer):
            if output.stored:
                source.make_repeatable()
            entries = read_lines(source, seed) if output.stored else ()
            kept = records_to_keep(output.stored, entries, digests)
            done = set(kept.values())
            tally.kept, tally.has_answer = len(kept), any(one.status == 200 for one in kept)
            tally.first_error = next((one.message for one in kept if one.status != 200), None)
            left = sum(1 for _ in source.lines()) - len(done) if source.can_repeat else None
            request_digests: dict[int, str] = {}

            def record(result: Result) -> None:
                digest = digests.of_record(request_digests.pop(result.number), result.status)
                output.write(*result, digest)
                if result.status == 200:
                    tally.answered, tally.has_answer = tally.answered + 1, True
                else:
                    tally.failed += 1
                    tally.first_error = tally.first_error or error_message(
                        result.number, result.body
                    )
                tick()

            def unanswered() -> Iterator[Line]:
                for entry in read_lines(source, seed):
                    if entry.number not in done:
                        request_digests[entry.number] = digests.of_request(entry)
                        if isinstance(entry, Line):
                            yield entry
                        else:
                            record(entry)

            with progress_bar("Requests", left) as tick:
                output.keep_only(kept)
                if stale := sum(one.status == 200 and one not in kept for one in output.stored):
                    logger.warning(
                        "%d answers are not known to be from this model and these requests; they "
                        "are now in %s, and their requests run again",
                        stale,
                        output.replaced_path,
                    )
                for result in answer(unanswered()):
                    record(result)
    return tally


def answer_lines(
    served: Sequence[tuple[Engine, ServedModel]], lines: Iterator[Line]
) -> Iterator[Result]:
    """Reads only so far ahead as keeps the engines' steps full."""
    models = [model for _, model in served]
    most_choices = 2 * sum(engine.limits.max_num_seqs for engine, _ in served)
    choices: dict[tuple[Engine, int], tuple[Line, Answer, int]] = {}  # By request id.
    unfinished: dict[int, int] = {}  # For each line that is running, how many of its choices are.

    def begin_round(engine: Engine, line: Line, answer: Answer) -> Iterator[Result]:
        if not answer.replies:
            yield Result(line.number, line.custom_id, 200, answer.whole())
            return
        for index, reply in enumerate(answer.replies):
            choices[engine, reply.request.id] = line, answer, index
        unfinished[line.number] = len(answer.replies)
        engine.add(*(reply.request for reply in answer.replies))

    while True:
        while len(choices) < most_choices or len(unfinished) < _LEAST_LINES:
            if not (line := next(lines, None)):
                break
            route = MODEL_ROUTES[line.route]
            try:
                engine, model = served[pick_model(models, line.body.get("model"), route.tasks)]
                answer = route.answer(line.body, model)
            except Exception as problem:  # Even a fault of ours must cost only this line.
                if not isinstance(problem, RitornoError):
                    logger.exception("line %d could not be prepared", line.number)
                yield Result(line.number, line.custom_id, *describe(problem, route.errors))
                continue
            if isinstance(answer, Answer):
                yield from begin_round(engine, line._replace(body={}), answer)
            else:
                yield Result(line.number, line.custom_id, 200, answer)
        if not choices:
            return
        events = ((one, event) for one, _ in served if one.is_busy for event in one.step())
        for engine, event in events:
            if (engine, event.request_id) not in choices:
                continue
            owner, answer, index = choices[engine, event.request_id]
            reply = answer.replies[index]
            if not reply.add(event).finish_reason:
                continue
            for ended in answer.replies if reply.failure else [reply]:
                if choices.pop((engine, ended.request.id), None):
                    engine.abort(ended.request.id)
                    unfinished[owner.number] -= 1
            if not unfinished[owner.number]:
                del unfinished[owner.number]
                if answer.held_bytes and not reply.failure:
                    answer.next_round()
                    yield from begin_round(engine, owner, answer)
                    continue
                errors, failure = MODEL_ROUTES[owner.route].errors, reply.failure
                outcome = describe(failure.as_error(), errors) if failure else (200, answer.whole())
                yield Result(owner.number, owner.custom_id, *outcome)


@contextmanager
def local_answerer(models: Sequence[NamedConfig]) -> Iterator[Answerer]:
    served = load_served_models(models, engine_number=None)
    yield Answerer(Digests(models), partial(answer_lines, served))
