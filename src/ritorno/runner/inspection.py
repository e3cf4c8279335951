"""Runs graphs on made-up steps, to check them or to time them. No request may be running."""

from collections.abc import Iterator

import numpy as np

from ritorno.graphs.plan import ENCODER_KINDS, GraphKey
from ritorno.graphs.self_check import Footprint, Mismatch
from ritorno.ir.buffers import DType
from ritorno.ir.host_arrays import HOST_DTYPES, HostArray
from ritorno.runner.components.states import state_slots
from ritorno.runner.orders import Check, Time
from ritorno.runner.runner import Runner, shape_of
from ritorno.runner.synthetic import random_chunks


def verify_graphs(runner: Runner) -> Iterator[tuple[GraphKey, Mismatch | None]]:
    """Check each graph at its smallest live size, its largest, and its smallest again, which would
    show anything that the large step left behind."""
    for kind, sizes in runner.executor.plan.sizes.items():
        for below, size in zip((0, *sizes), sizes, strict=False):
            key = GraphKey(kind, size)
            checks = (check_graph(runner, key, tokens) for tokens in (below + 1, size, below + 1))
            yield key, next(filter(None, checks), None)


def time_launches(runner: Runner, key: GraphKey, repeats: int = 5) -> list[float]:
    """The median seconds of each launch of a graph, with every row live."""
    with runner.team.together(Time(key, repeats)):
        _load_random_step(runner, key, key.size)
        programs = runner.executor.recorders[key.kind].programs(runner.executor.graphs[key])
        runs = [runner.backend.time(programs) for _ in range(repeats)]
    seconds: list[float] = np.median(runs, axis=0).tolist()
    return seconds


def check_graph(runner: Runner, key: GraphKey, tokens: int) -> Mismatch | None:
    with runner.team.together(Check(key, tokens)):
        return runner.executor.check(key, *_load_random_step(runner, key, tokens))


def _load_random_step(runner: Runner, key: GraphKey, tokens: int) -> tuple[int, Footprint]:
    """Returns its live tokens too. Its context is random keys, values and states, which costs far
    less than computing one."""
    if runner.encoders and key.kind in ENCODER_KINDS:
        return runner.encoders.by_kind[key.kind].load_random(tokens, key.size)
    network, limits = runner.network(key.kind), runner.limits
    slots = state_slots(network.built, limits)
    chunks = random_chunks(key.kind, tokens, limits, network.model.vocab_size, slots)
    runner.load(chunks, network)
    targets = network.context_rows(chunks)
    longest = max(buffer.columns + len(rows) for buffer, rows in targets) if targets else 0
    noise = np.random.default_rng(tokens).standard_normal(longest, np.float32)
    for buffer, rows in targets:
        values: HostArray = noise.view(np.uint32) >> 16 if buffer.dtype is DType.BFLOAT16 else noise
        stored = values.astype(HOST_DTYPES[buffer.dtype], copy=False)
        for shift, row in enumerate(rows):
            runner.backend.write(buffer, stored[shift : shift + buffer.columns], row)
    return shape_of(chunks, limits).tokens, network.footprint(chunks)
