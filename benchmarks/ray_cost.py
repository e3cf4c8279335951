"""What the Ray path costs: engines behind the front, beside one plain server on the same cores."""

import argparse
import asyncio
import time
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from statistics import median

import psutil
from harness import Hardware, alternate, print_table, ratio, ritorno_command, server

from ritorno.bench.figures import serving_figures
from ritorno.bench.load import Load, request_body, send_requests
from ritorno.bench.prompts import RandomPrompts
from ritorno.checkpoint.locate import locate
from ritorno.core.config import DEFAULT_MODEL
from ritorno.text.tokenizer.tokenizer import Tokenizer

SERVERS = {
    "plain": [],
    "1 engine on Ray": ["--ray-address", "local"],
    "2 engines on Ray": ["--data-parallel-size", "2"],
}


def rows(model: str, rounds: int) -> Iterator[list[str]]:
    prompts = RandomPrompts(Tokenizer(locate(model)), seed=None)

    def throughput(url: str, streams: int) -> float:
        sampling = {"temperature": 0, "ignore_eos": True}
        bodies = [
            request_body(model, prompts.text(32), 64, False, sampling) for _ in range(streams)
        ]
        timings = asyncio.run(send_requests(Load(f"{url}/v1/completions"), bodies))
        if errors := [timing.error for timing in timings if timing.error]:
            raise SystemExit(errors[0])
        return serving_figures(timings, [])["output_throughput"]

    def started(name: str, stack: ExitStack) -> tuple[str, list[str]]:
        start = time.perf_counter()
        url, process = stack.enter_context(server(ritorno_command(model, *SERVERS[name])))
        seconds, first = time.perf_counter() - start, psutil.Process(process.pid)
        memory = sum(one.memory_full_info().pss for one in (first, *first.children(recursive=True)))
        return url, [f"{seconds:.1f}", f"{memory / 1e6:,.0f}"]

    for name in [*SERVERS][1:]:
        with ExitStack() as stack:
            (plain, plain_costs), (url, costs) = started("plain", stack), started(name, stack)
            row = [
                name,
                *(
                    f"{ours} against {theirs}"
                    for ours, theirs in zip(costs, plain_costs, strict=True)
                ),
            ]
            for streams in (1, 32):
                sides = {one: partial(throughput, one, streams) for one in (plain, url)}
                results = alternate(sides, rounds)
                row.append(f"{median(results[url]):.1f}: {ratio(results[url], results[plain])}")
            yield row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print(f"{options.model} on {Hardware().describe()}\n")
    headings = ["", "start, s", "memory, MB", "1 stream, tokens/s", "32 streams"]
    print_table(headings, rows(options.model, options.rounds))


if __name__ == "__main__":
    main()
