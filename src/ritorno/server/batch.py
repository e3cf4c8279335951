"""Runs a file of requests in OpenAI's batch format, with no HTTP."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from ritorno.core.errors import ConfigError, RequestError
from ritorno.core.progress import progress_bar
from ritorno.engine.engine import Engine
from ritorno.server.batch_files import BatchOutput, numbered_lines
from ritorno.server.errors import describe
from ritorno.server.protocol import parse_json
from ritorno.server.served_model import CHAT, COMPLETIONS, ServedModel
from ritorno.server.wire import Answer, Json


@dataclass(frozen=True)
class _Job:
    line: int
    custom_id: str
    answer: Answer


Record = Callable[[int, object, int, Json], None]


def run_batch(
    source: Path, target: Path, load: Callable[[], tuple[Engine, ServedModel]]
) -> Counter[str]:
    """Returns how many lines were `kept` from an earlier run, `answered` and `failed`."""
    # A pipe can be read only once.
    total = (
        sum(1 for _ in numbered_lines(source)) if source.is_file() or not source.exists() else None
    )
    if target.exists() and target.samefile(source):
        raise ConfigError("the output is the input")
    with closing(BatchOutput(target)) as output:
        counts = Counter(kept=len(output.finished))
        engine, model = load()
        with progress_bar("Requests", total and total - counts["kept"]) as tick:

            def record(line: int, custom_id: object, status: int, body: Json) -> None:
                output.write(line, custom_id, status, body)
                counts["answered" if status == 200 else "failed"] += 1
                tick()

            _run(engine, _jobs(source, output.finished, model, record), record)
    return counts


def _jobs(
    source: Path, finished: dict[int, object], model: ServedModel, record: Record
) -> Iterator[_Job]:
    first_lines: dict[str, int] = {}
    for line, text in numbered_lines(source):
        custom_id, given, problem = None, {}, None
        try:
            given = parse_json(text)
            if not isinstance(given.get("custom_id"), str):
                raise RequestError("custom_id must be a string", "custom_id")
            if (first := first_lines.setdefault(custom_id := given["custom_id"], line)) != line:
                raise RequestError(f"custom_id repeats that of line {first}", "custom_id")
        except RequestError as refusal:
            problem = refusal
        if line in finished:
            if finished[line] != custom_id:
                found = f"it has {finished[line]!r} for line {line}"
                raise ConfigError(f"the output is that of another input: {found}")
            continue
        try:
            if problem:
                raise problem
            yield _Job(line, given["custom_id"], _answer(given, model))
        except RequestError as refusal:
            record(line, custom_id, *describe(refusal))


def _answer(given: Json, model: ServedModel) -> Answer:
    if given.get("method", "POST") != "POST" or given.get("url") not in (CHAT, COMPLETIONS):
        raise RequestError(f"a request must be a POST to the url {CHAT} or {COMPLETIONS}", "url")
    if not isinstance(body := given.get("body"), dict):
        raise RequestError("body must be a JSON object", "body")
    if body.get("stream"):
        raise RequestError("a batch cannot stream", "stream")
    return model.answer(given["url"], body)


def _run(engine: Engine, jobs: Iterator[_Job], record: Record) -> None:
    """Reads only so far ahead as keeps the engine's steps full."""
    running: dict[int, tuple[_Job, int]] = {}
    while True:
        while len(running) < 2 * engine.limits.max_num_seqs and (job := next(jobs, None)):
            for index, reply in enumerate(job.answer.replies):
                running[reply.request.id] = job, index
                engine.add(reply.request)
        if not running:
            return
        for event in engine.step():
            if event.request_id not in running:
                continue
            owner, index = running[event.request_id]
            if owner.answer.replies[index].add(event).finish_reason:
                engine.abort(event.request_id)
                del running[event.request_id]
                if all(reply.finish_reason for reply in owner.answer.replies):
                    record(owner.line, owner.custom_id, 200, owner.answer.whole())
