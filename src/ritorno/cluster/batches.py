"""`ritorno run-batch --data-parallel-size`: Ray Data spreads the lines over the engines.

Only this process reads the input and writes the output, so a block that is run again after a worker
has died repeats nothing there.
"""

import itertools
import logging
import pickle
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from ritorno.cluster.connection import Placement, connected
from ritorno.core.config import EngineConfig
from ritorno.core.errors import ConfigError, EngineError, RitornoError
from ritorno.server.batch import Answerer, Line, Result, answer_lines
from ritorno.server.startup import load_served_model

_DEFAULT_SEQUENCES = 64


class Worker:
    """A row is one block of lines, or of results, pickled."""

    def __init__(self, placement: Placement, names: Sequence[str]) -> None:
        self._problem = None
        try:
            self._served = load_served_model(placement.config_on_this_node(), names)
        except RitornoError as problem:
            self._problem = str(problem)

    def __call__(self, row: dict[str, bytes]) -> dict[str, bytes]:
        outcome = self._problem or [*answer_lines(*self._served, iter(pickle.loads(row["block"])))]
        return {"block": pickle.dumps(outcome)}


@contextmanager
def cluster_answerer(
    config: EngineConfig, names: Sequence[str], engines: int, address: str | None
) -> Iterator[Answerer]:
    with connected(config, engines, address) as placement:
        yield lambda lines: _answer(lines, placement, names or [config.model], engines)


def _answer(
    lines: Iterator[Line], placement: Placement, names: Sequence[str], engines: int
) -> Iterator[Result]:
    import pyarrow
    import ray.data

    logging.getLogger("ray.data").setLevel(logging.ERROR)
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = False
    # They wait in Ray's object store, which spills to disk.
    blocks = [
        ray.put(
            pyarrow.table({"block": pyarrow.array([pickle.dumps(block)], pyarrow.large_binary())})
        )
        for block in _blocks(lines, placement.config.max_num_seqs or _DEFAULT_SEQUENCES, engines)
    ]
    if not blocks:
        return
    worker: Any = Worker
    results = ray.data.from_arrow_refs(blocks).map(
        worker,
        fn_constructor_args=(placement, names),
        compute=ray.data.ActorPoolStrategy(size=min(engines, len(blocks))),
        num_cpus=placement.cpus,
        num_gpus=placement.gpus,
    )
    try:
        for batch in results.iter_batches(
            batch_size=None, prefetch_batches=0, batch_format="pyarrow"
        ):
            for block in batch["block"].to_pylist():
                if isinstance(outcome := pickle.loads(block), str):
                    raise ConfigError(outcome)
                yield from outcome
    except ray.exceptions.RayError as problem:
        cause = str(problem).strip().splitlines()[-1]
        raise EngineError(f"the workers failed, and the same command resumes: {cause}") from None


def _blocks(lines: Iterator[Line], sequences: int, engines: int) -> Iterator[list[Line]]:
    """Of four full batches, or fewer where the last lines are shared out."""
    while window := list(itertools.islice(lines, 4 * sequences * engines)):
        yield from (window[first::engines] for first in range(min(engines, len(window))))
