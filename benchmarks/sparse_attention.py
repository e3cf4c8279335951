"""How much longer a decode step takes after 65,536 tokens than after 4,096, with sparse attention.

The weights are random. So are the cached keys, which lie in shuffled blocks, since a real prefill
would take minutes. Each step has another token, and so picks other keys.
"""

import argparse
import random
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
from harness import alternate, engine_for, print_table, ratio
from random_checkpoint import write_config

from ritorno.core.messages import EngineRequest
from ritorno.core.sampling_params import SamplingParams
from ritorno.core.step import Admission, Chunk, NewBlocks, StateMove, Step
from ritorno.ir.buffers import DType
from ritorno.ir.host_arrays import from_float32
from ritorno.runner.runner import Runner

SHAPES = "glm-5", "deepseek-v4-flash", "minimax-m3", "qwen4-at-0.8b-widths"
SHORT, LONG, STEPS = 4096, 65_536, 16


def fill_caches(runner: Runner) -> None:
    rng = np.random.default_rng(0)
    for buffer in (buffer for kind, buffer in runner.cached() if kind >= 0):
        for first in range(0, buffer.rows, 64):
            values = rng.standard_normal((min(64, buffer.rows - first), buffer.columns), np.float32)
            dtype = DType.FLOAT32 if buffer.dtype is DType.FLOAT32 else DType.BFLOAT16
            runner.backend.write(buffer, from_float32(values, dtype), first)


def step_seconds(runner: Runner, length: int) -> float:
    limits, history = runner.limits, random.choices(range(1000), k=length)
    request = EngineRequest(0, history, SamplingParams(max_tokens=99), 99, frozenset(), 0)
    count, blocks = limits.blocks_for(length + STEPS + 1), []
    for window in limits.windows:
        first = limits.blocks_for(length - window) - 2 if window else 0
        own = random.sample(range(limits.pool_blocks(window)), count - first)
        blocks.append(NewBlocks(window, first, tuple(own)))
    seconds = []
    for at in range(length - 1, length + STEPS):
        first = (tuple(blocks), Admission(request, tuple(history))) if at < length else ((), None)
        chunk = Chunk(0, at, at + 1, False, range(at, at + 1), *first, state=StateMove(0, 0))
        started = time.perf_counter()
        result = runner.submit(Step((chunk,)), {})()
        seconds.append(time.perf_counter() - started)
        assert not result.not_finite
    return median(seconds[1:])


def row(shape: str, rounds: int) -> list[object]:
    with tempfile.TemporaryDirectory() as folder:
        flags = {"max_model_len": LONG + 64, "max_num_seqs": 1, "max_num_batched_tokens": 16}
        flags |= {"num_gpu_blocks_override": LONG // 32 + 2}
        overrides = {"max_position_embeddings": 2 * LONG}
        model = str(write_config(shape, Path(folder)))
        runner = engine_for(model, load_format="dummy", hf_overrides=overrides, **flags).runner
    fill_caches(runner)
    sides = {str(length): partial(step_seconds, runner, length) for length in (SHORT, LONG)}
    short, long = alternate(sides, rounds).values()
    return [shape, *(f"{1000 * median(one):.1f}" for one in (short, long)), ratio(long, short)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", default=SHAPES)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    rows = (row(shape, options.rounds) for shape in options.shapes)
    print_table(["shape", f"ms at {SHORT:,}", f"ms at {LONG:,}", "ratio"], rows)


if __name__ == "__main__":
    main()
