"""The host's time for one decode step on the CUDA back end: all but its wait for the GPU.

With no GPU, run it on the stand-in driver, whose own checks then count as the host's time:

    python -m tests.gpu.on_stand_in benchmarks/host_time.py
"""

import json
import random
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from unittest import mock

from gpu_harness import shrunk
from harness import Table, engine_for, print_table

from ritorno import SamplingParams
from ritorno.api.requests import Prompt, RequestBuilder
from ritorno.engine.engine import Engine

STEPS = 128


def step_seconds(engine: Engine, requests: int, steps: int) -> list[float]:
    """Prompts differ in length, so that some requests take a new block in each step."""
    builder = RequestBuilder(engine.limits, engine.vocab_size, eos_tokens=(), seed=0)
    for number in range(requests):
        prompt = Prompt(random.choices(range(engine.vocab_size), k=1 + number % 32))
        engine.add(*builder.build(prompt, SamplingParams(max_tokens=steps + 4, top_p=0.95)))
    backend, seconds, waited = engine.runner.backend, [], [0.0]
    read = backend.read

    def timed_read(buffer: object) -> Callable[[], object]:
        wait = read(buffer)

        def timed_wait() -> object:
            started, values = time.perf_counter(), wait()
            waited[0] += time.perf_counter() - started
            return values

        return timed_wait

    with mock.patch.object(backend, "read", timed_read):
        while engine.is_busy:
            started, waited[0] = time.perf_counter(), 0
            engine.step()
            seconds.append(time.perf_counter() - started - waited[0])
    return seconds[2:-2]


def table(steps: int = STEPS, rounds: int = 15) -> Table:
    """Under graphs the host does the same for a model of any size, so a small one serves."""
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(shrunk("llama-3.2-1b")))
        graphs = {"cudagraph_capture_sizes": [1, 64, 256]}
        flags = {"max_model_len": 1024, "num_gpu_blocks_override": 4096}
        engine = engine_for(
            folder, device="cuda", load_format="dummy", compilation_config=graphs, **flags
        )

    def row(requests: int) -> list[object]:
        each = [median(step_seconds(engine, requests, steps)) * 1e3 for _ in range(rounds)]
        return [requests, f"{median(each):.2f} ({min(each):.2f} to {max(each):.2f})"]

    return ["requests", "the host's ms a step"], map(row, (1, 64, 256))


if __name__ == "__main__":
    print_table(*table())
