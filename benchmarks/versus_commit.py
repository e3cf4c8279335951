"""This checkout's speed over HTTP against another's, to show that a change has lost none."""

import argparse
import asyncio
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from statistics import median

from harness import Hardware, alternate, print_table, ratio, ritorno_command, server

from ritorno.bench.figures import serving_figures
from ritorno.bench.load import Load, request_body, send_requests
from ritorno.bench.prompts import RandomPrompts
from ritorno.checkpoint.locate import locate
from ritorno.core.config import DEFAULT_MODEL
from ritorno.text.tokenizer.tokenizer import Tokenizer

# Streams, tokens in, tokens out, and the figure that counts.
WORK = {
    "decode": (1, 8, 64, "output_throughput"),
    "prefill": (1, 512, 1, "total_token_throughput"),
    "streams": (32, 128, 128, "output_throughput"),
}


def rows(options: argparse.Namespace) -> Iterator[list[str]]:
    prompts = RandomPrompts(Tokenizer(locate(options.model)), seed=None)

    def speed(url: str, streams: int, tokens_in: int, tokens_out: int, figure: str) -> float:
        sampling = {"temperature": 0, "ignore_eos": True}
        bodies = [
            request_body(options.model, prompts.text(tokens_in), tokens_out, False, sampling)
            for _ in range(streams)
        ]
        timings = asyncio.run(send_requests(Load(f"{url}/v1/completions"), bodies))
        if errors := [timing.error for timing in timings if timing.error]:
            raise SystemExit(errors[0])
        return serving_figures(timings, [])[figure]

    command = ritorno_command(options.model)
    with ExitStack() as stack:
        ours, _ = stack.enter_context(server(command))
        theirs, _ = stack.enter_context(
            server([options.python, *(command[1:-1] if options.never_drafts else command[1:])])
        )
        for name in options.work:
            sides = {url: partial(speed, url, *WORK[name]) for url in (ours, theirs)}
            results = alternate(sides, options.rounds)
            speeds = [f"{median(results[url]):.1f}" for url in sides]
            yield [name, *speeds, ratio(results[ours], results[theirs])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="of an environment that has the other commit installed")
    parser.add_argument("--never-drafts", action="store_true", help="if it has no --no-speculate")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--work", nargs="+", choices=WORK, default=[*WORK])
    parser.add_argument("--rounds", type=int, default=6)
    options = parser.parse_args()
    print(f"{options.model} on {Hardware().describe()}\n")
    print_table(["work", "this checkout, tokens/s", "the other", "ratio"], rows(options))


if __name__ == "__main__":
    main()
