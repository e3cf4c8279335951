"""Speculation under load. The engines take turns step by step, which shows differences of a few
percent that whole runs lose in a shared machine's noise."""

import argparse
import math
import random
import time
from functools import partial

from harness import Hardware, alternate, engine_for, print_table

from ritorno import SamplingParams
from ritorno.api.requests import Prompt, RequestBuilder
from ritorno.core.config import DEFAULT_MODEL
from ritorno.engine.engine import Engine

PROMPT_TOKENS = 8


def busy_engine(model: str, method: str | None, streams: int, steps: int) -> Engine:
    named = {"method": method} if method in ("suffix", "self") else None
    engine = engine_for(model, speculate=bool(method), speculative_config=named)
    if engine.late_drafter:
        engine.late_drafter.work(math.inf)
    builder = RequestBuilder(engine.limits, engine.vocab_size, eos_tokens=(), seed=0)
    params = SamplingParams(temperature=0.7, max_tokens=20 * steps)
    for stream in range(streams):
        tokens = random.Random(stream).choices(range(engine.vocab_size), k=PROMPT_TOKENS)
        engine.add(*builder.build(Prompt(tokens), params))
    engine.step()
    return engine


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--streams", type=int, nargs="+", default=[4, 8, 32])
    parser.add_argument("--steps", type=int, default=64)
    options = parser.parse_args()
    methods = None, "default", "suffix", "self"

    def row(streams: int) -> list[object]:
        tokens = dict.fromkeys(methods, 0)

        def step_seconds(method: str | None, engine: Engine) -> float:
            started = time.perf_counter()
            tokens[method] += len(engine.step())
            return time.perf_counter() - started

        sides = {
            one: partial(step_seconds, one, busy_engine(options.model, one, streams, options.steps))
            for one in methods
        }
        seconds = alternate(sides, options.steps)
        plain, *others = (tokens[one] / sum(seconds[one]) for one in methods)
        return [streams, f"{plain:.1f}", *(f"{speed / plain:.2f}x" for speed in others)]

    print(f"{options.model} on {Hardware().describe()}; {options.steps} steps\n")
    print_table(["streams", "plain, tokens a second", *methods[1:]], map(row, options.streams))


if __name__ == "__main__":
    main()
