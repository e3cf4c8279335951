"""What replaying saves in decode, and what the long-prefill rule costs, in alternating rounds."""

import argparse
from collections.abc import Iterator
from functools import partial
from statistics import median

from harness import Hardware, alternate, engine_for, print_table, ratio

from ritorno import SamplingParams
from ritorno.bench.in_process import RandomBatches
from ritorno.core.config import DEFAULT_MODEL

DECODE_STEPS = 4  # Many short rounds follow a noisy machine better than a few long ones.
LONG_PROMPT_TOKENS = 2048


def decode_rows(model: str, rounds: int) -> Iterator[list[object]]:
    engines = {
        mode: RandomBatches(engine_for(model, compilation_config={"cudagraph_mode": mode}))
        for mode in ("FULL", "PIECEWISE", "NONE")
    }

    def step_ms(batches: RandomBatches, batch_size: int) -> float:
        params = SamplingParams(temperature=0, max_tokens=DECODE_STEPS + 1)
        return batches.run(batch_size, 2, params).decode_seconds / DECODE_STEPS * 1000

    for batch_size in (1, 8, 32):
        sides = {mode: partial(step_ms, batches, batch_size) for mode, batches in engines.items()}
        results = alternate(sides, rounds)
        times = [f"{median(times):.1f}" for times in results.values()]
        yield [batch_size, *times, ratio(results["NONE"], results["FULL"])]


def prefill_row(model: str, rounds: int) -> list[object]:
    def seconds(batches: RandomBatches) -> float:
        return batches.run(1, LONG_PROMPT_TOKENS, SamplingParams(max_tokens=1)).seconds

    always = {"cudagraph_prefill_limit": LONG_PROMPT_TOKENS}
    sides = {
        "rule": partial(seconds, RandomBatches(engine_for(model))),
        "replayed": partial(seconds, RandomBatches(engine_for(model, compilation_config=always))),
    }
    results = alternate(sides, rounds)
    times = [f"{median(times):.2f}" for times in results.values()]
    return [f"{LONG_PROMPT_TOKENS:,}", *times, ratio(results["rule"], results["replayed"])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--decode-rounds", type=int, default=40)
    parser.add_argument("--prefill-rounds", type=int, default=6)
    options = parser.parse_args()
    print(f"{options.model} on {Hardware().describe()}\n")
    print_table(
        ["batch", "full, ms a step", "piecewise", "eager", "eager against full"],
        decode_rows(options.model, options.decode_rounds),
    )
    print()
    print_table(
        ["prompt tokens", "with the rule, s", "all replayed, s", "ratio"],
        [prefill_row(options.model, options.prefill_rounds)],
    )


if __name__ == "__main__":
    main()
