"""`ritorno run-batch --data-parallel-size`: Ray Data spreads the lines over the engines.

Only this process reads the input and writes the output, so a block that is run again after a worker
has died repeats nothing there. A block that keeps killing its worker is run again line by line, so
that only the lines at fault get error records.
"""

import itertools
import logging
import pickle
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from ritorno.batch.lines import Line, Result
from ritorno.batch.resume import Digests
from ritorno.batch.run import Answerer, answer_lines
from ritorno.cluster.connection import connected
from ritorno.core.config import EngineConfig
from ritorno.core.errors import ConfigError, EngineError, RitornoError
from ritorno.ranks.placement import Placement
from ritorno.server.errors import describe
from ritorno.server.options import NamedConfig
from ritorno.server.routes import errors_at
from ritorno.server.startup import load_served_model

logger = logging.getLogger(__name__)

_DEFAULT_SEQUENCES = 64
_TRIES = 2  # For a block, and then again for each of its lines.


class Worker:
    """A row is one block of lines, or of results, pickled."""

    def __init__(self, placement: Placement, names: Sequence[str]) -> None:
        self._problem = None
        try:
            self._served = load_served_model(
                placement.config_on_this_node(), names, engine_number=None
            )
        except RitornoError as problem:
            self._problem = str(problem)

    def __call__(self, row: dict[str, bytes]) -> dict[str, bytes]:
        outcome = self._problem or [*answer_lines([self._served], iter(pickle.loads(row["block"])))]
        return {"block": pickle.dumps(outcome)}


@contextmanager
def cluster_answerer(
    config: EngineConfig, names: Sequence[str], engines: int, address: str | None
) -> Iterator[Answerer]:
    with connected(config, engines, address) as placement:
        import ray

        names = names or [config.model]
        task = ray.remote(**placement.actor_options)(_digests)
        if isinstance(digests := ray.get(task.remote(NamedConfig(placement.config, names))), str):
            raise ConfigError(digests)
        yield Answerer(digests, lambda lines: _answer(lines, placement, names, engines))


def _digests(model: NamedConfig) -> Digests | str:
    """Runs on a node, since this process may not have the model's files."""
    try:
        return Digests([model])
    except RitornoError as problem:
        return str(problem)


def _answer(
    lines: Iterator[Line], placement: Placement, names: Sequence[str], engines: int
) -> Iterator[Result]:
    sequences = placement.config.max_num_seqs or _DEFAULT_SEQUENCES
    lost = yield from _run(_blocks(lines, sequences, engines), placement, names, engines)
    if lost:
        logger.warning("%d lines were lost with their workers, and run again one by one", len(lost))
        lost = yield from _run(([line] for line in lost), placement, names, engines)
    for line in lost:
        problem = EngineError(f"its worker died on each of {2 * _TRIES} tries")
        yield Result(line.number, line.custom_id, *describe(problem, errors_at(line.route)))


def _run(
    blocks: Iterator[list[Line]], placement: Placement, names: Sequence[str], engines: int
) -> Generator[Result, None, list[Line]]:
    """Returns the lines of the blocks that killed their worker on every try."""
    import pyarrow
    import ray.data

    logging.getLogger("ray.data").setLevel(logging.CRITICAL)
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = False
    context.max_errored_blocks = -1

    def stored(block: list[Line]) -> Any:
        column = pyarrow.array([pickle.dumps(block)], pyarrow.large_binary())
        return ray.put(pyarrow.table({"block": column}))

    # By the number of their first line. They wait in Ray's object store, which spills to disk.
    unanswered = {block[0].number: stored(block) for block in blocks}
    if not unanswered:
        return []
    worker: Any = Worker
    results = ray.data.from_arrow_refs([*unanswered.values()]).map(
        worker,
        fn_constructor_args=(placement, names),
        # A block that queued at a worker would spend a try when another block killed it.
        compute=ray.data.ActorPoolStrategy(
            size=min(engines, len(unanswered)), max_tasks_in_flight_per_actor=1
        ),
        **placement.actor_options,
        max_task_retries=_TRIES - 1,
    )
    try:
        for batch in results.iter_batches(
            batch_size=None, prefetch_batches=0, batch_format="pyarrow"
        ):
            for block in batch["block"].to_pylist():
                if isinstance(outcome := pickle.loads(block), str):
                    raise ConfigError(outcome)
                del unanswered[min(result.number for result in outcome)]
                yield from outcome
    except ray.exceptions.RayError as problem:
        cause = str(problem).strip().splitlines()[-1]
        raise EngineError(f"the workers failed, and the same command resumes: {cause}") from None
    tables = ray.get([*unanswered.values()])
    return [line for table in tables for line in pickle.loads(table["block"][0].as_py())]


def _blocks(lines: Iterator[Line], sequences: int, engines: int) -> Iterator[list[Line]]:
    """Of four full batches, or fewer where the last lines are shared out."""
    while window := list(itertools.islice(lines, 4 * sequences * engines)):
        yield from (window[first::engines] for first in range(min(engines, len(window))))
