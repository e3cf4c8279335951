"""Runs graphs on made-up steps, to check them or to time them. No request may be running."""

from collections.abc import Iterator

import numpy as np

from ritorno.backends.buffers import DType
from ritorno.backends.interface import HOST_DTYPES, HostArray
from ritorno.core.step import Chunk
from ritorno.graphs.plan import GraphKey
from ritorno.graphs.self_check import Mismatch
from ritorno.runner import layout
from ritorno.runner.rehearsal import random_chunks
from ritorno.runner.runner import Runner


def verify_graphs(runner: Runner) -> Iterator[tuple[GraphKey, Mismatch | None]]:
    """Check each graph at its smallest live size, its largest, and its smallest again, which would
    show anything that the large step left behind."""
    for kind, sizes in runner.executor.plan.sizes.items():
        for below, size in zip((0, *sizes), sizes, strict=False):
            key = GraphKey(kind, size)
            checks = (_check(runner, key, tokens) for tokens in (below + 1, size, below + 1))
            yield key, next(filter(None, checks), None)


def time_launches(runner: Runner, key: GraphKey, repeats: int = 5) -> list[float]:
    """The median seconds of each launch of a graph, with every row live."""
    _load_random_step(runner, key, key.size)
    programs = runner.executor.recorder.programs(runner.executor.graphs[key])
    runs = [runner.backend.time(programs) for _ in range(repeats)]
    seconds: list[float] = np.median(runs, axis=0).tolist()
    return seconds


def _check(runner: Runner, key: GraphKey, tokens: int) -> Mismatch | None:
    chunks = _load_random_step(runner, key, tokens)
    live_tokens = layout.shape_of(chunks, runner.limits).tokens
    return runner.executor.check(key, live_tokens, runner.footprint(chunks))


def _load_random_step(runner: Runner, key: GraphKey, tokens: int) -> list[Chunk]:
    """Its context is random keys and values, which costs far less than computing one."""
    chunks = random_chunks(key.kind, tokens, runner.limits, runner.model.vocab_size)
    blocks = [block for chunk in chunks for block in chunk.blocks]
    rng = np.random.default_rng(tokens)
    for cache in runner.caches:
        buffer = cache.blocks
        values: HostArray = rng.standard_normal(buffer.columns + len(blocks), np.float32)
        if buffer.dtype is DType.BFLOAT16:
            values = values.view(np.uint32) >> 16
        stored = values.astype(HOST_DTYPES[buffer.dtype])
        for shift, block in enumerate(blocks):
            runner.backend.write(buffer, stored[shift : shift + buffer.columns], block)
    runner.load(chunks)
    return chunks
