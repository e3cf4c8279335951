"""What Ritorno costs beside its kernels: start-up, memory, idling, Python, sampling and HTTP."""

import argparse
import asyncio
import json
import re
import time
import urllib.request
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from statistics import median
from unittest import mock

import psutil
from harness import Hardware, alternate, engine_for, print_table, ratio, ritorno_command, server

from ritorno import SamplingParams
from ritorno.bench.figures import serving_figures
from ritorno.bench.in_process import RandomBatches
from ritorno.bench.load import Load, request_body, send_requests
from ritorno.bench.prompts import RandomPrompts
from ritorno.checkpoint.locate import locate
from ritorno.checkpoint.safetensors import weight_files
from ritorno.core.config import DEFAULT_MODEL
from ritorno.engine.engine import Engine
from ritorno.text.tokenizer.tokenizer import Tokenizer

Row = tuple[str, str]

IDLE_SECONDS = 10


def server_rows(model: str, rounds: int) -> Iterator[Row]:
    ready, capture = [], []
    for _ in range(rounds):
        started = time.perf_counter()
        with server(ritorno_command(model)) as (url, _):
            ready.append(time.perf_counter() - started)
            with urllib.request.urlopen(f"{url}/graphs") as response:
                report = json.load(response)
            capture.append(report["capture_seconds"])
    yield "from launch to a healthy server", f"{median(ready):.2f} s"
    yield f"of which capturing {len(report['graphs'])} graphs", f"{median(capture):.3f} s"

    with server(ritorno_command(model)) as (url, process):
        body = request_body(model, " word" * 512, 128, False, {"ignore_eos": True})
        (timing,) = asyncio.run(send_requests(Load(f"{url}/v1/completions"), [body]))
        if timing.error:
            raise SystemExit(timing.error)
        status = Path(f"/proc/{process.pid}/status").read_text()
        peak_bytes = int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) * 1024
        file_bytes = sum(file.stat().st_size for file in weight_files(locate(model).folder))
        yield (
            "peak memory, through 512 tokens in and 128 out",
            f"{peak_bytes / 1e6:.0f} MB, for a weight file of {file_bytes / 1e6:.0f} MB",
        )
        before = sum(psutil.Process(process.pid).cpu_times()[:2])
        time.sleep(IDLE_SECONDS)
        used = sum(psutil.Process(process.pid).cpu_times()[:2]) - before
        yield "processor use when idle", f"{used / IDLE_SECONDS:.1%} of a core"


def python_share(engine: Engine, batch_size: int) -> float:
    """The share of decode steps that is spent outside the native call."""
    backend, native_seconds, step_seconds = engine.runner.backend, [], []
    run, step = backend.run, engine.step

    def timed_run(programs: Sequence[object]) -> None:
        started = time.perf_counter()
        run(programs)
        native_seconds.append(time.perf_counter() - started)

    def timed_step() -> object:
        started = time.perf_counter()
        events = step()
        step_seconds.append(time.perf_counter() - started)
        return events

    with (
        mock.patch.object(backend, "run", timed_run),
        mock.patch.object(engine, "step", timed_step),
    ):
        RandomBatches(engine).run(batch_size, 8, SamplingParams(max_tokens=65))
    return 1 - sum(native_seconds[1:]) / sum(step_seconds[1:])  # The first step is the prefill.


def engine_rows(model: str, rounds: int) -> Iterator[Row]:
    engine = engine_for(model)
    for batch_size in (1, 32):
        share = python_share(engine, batch_size)
        yield f"Python's share of a decode step, batch {batch_size}", f"{share:.1%}"

    def decode_rate(**sampling: float) -> float:
        params = SamplingParams(max_tokens=17, **sampling)
        return 1 / RandomBatches(engine).run(32, 8, params).decode_seconds

    sides = {
        "sampled": partial(decode_rate, temperature=0.8, top_p=0.95),
        "greedy": partial(decode_rate, temperature=0),
    }
    results = alternate(sides, 3 * rounds)
    yield (
        "decode speed at 32 streams, temperature 0.8 and top_p 0.95 against greedy",
        ratio(results["sampled"], results["greedy"]),
    )


def http_rows(model: str, rounds: int) -> Iterator[Row]:
    batches, prompts = (
        RandomBatches(engine_for(model)),
        RandomPrompts(Tokenizer(locate(model)), None),
    )

    def in_process() -> float:
        return 1 / batches.run(32, 128, SamplingParams(temperature=0, max_tokens=128)).seconds

    def over_http() -> float:
        sampling = {"temperature": 0, "ignore_eos": True}
        bodies = [request_body(model, prompts.text(128), 128, False, sampling) for _ in range(32)]
        timings = asyncio.run(send_requests(Load(f"{url}/v1/completions"), bodies))
        return serving_figures(timings, [])["output_throughput"] / (32 * 128)

    with server(ritorno_command(model)) as (url, _):
        results = alternate({"http": over_http, "in process": in_process}, rounds)
    yield "32 streams over HTTP against in process", ratio(results["http"], results["in process"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--rounds", type=int, default=5)
    measures = {"server": server_rows, "engine": engine_rows, "http": http_rows}
    parser.add_argument("--only", nargs="+", choices=measures, default=[*measures])
    options = parser.parse_args()
    print(f"{options.model} on {Hardware().describe()}\n")
    rows = (row for name in options.only for row in measures[name](options.model, options.rounds))
    print_table(["cost", "measured"], rows)


if __name__ == "__main__":
    main()
