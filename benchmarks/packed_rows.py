"""The products of a step of a few tokens, in packed and FP8 weights against plain ones."""

import argparse
from functools import partial
from statistics import median

from harness import Hardware, alternate, engine_for, print_table, ratio

from ritorno.core.config import DEFAULT_MODEL
from ritorno.graphs.plan import GraphKey, Kind
from ritorno.ir.ops.linear import Linear
from ritorno.runner.inspection import time_launches
from ritorno.runner.runner import Runner

FORMATS = {
    "plain": {"pack_weights": False},
    "packed": {"pack_weights": True},
    "fp8": {"quantization": "fp8"},
}


def product_seconds(runner: Runner, tokens: int) -> float:
    key = GraphKey(Kind.DECODE, tokens)
    timed = zip(runner.executor.graphs[key].launches, time_launches(runner, key, 2), strict=True)
    return sum(seconds for launch, seconds in timed if isinstance(launch, Linear))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 2, 3, 4, 5, 6, 8, 12, 16])
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    small = {"compilation_config": {"cudagraph_capture_sizes": options.tokens}, "max_model_len": 64}
    runners = {
        name: engine_for(options.model, **small, **flags).runner for name, flags in FORMATS.items()
    }

    def row(tokens: int) -> list[object]:
        sides = {name: partial(product_seconds, one, tokens) for name, one in runners.items()}
        plain, *others = alternate(sides, options.rounds).values()
        return [tokens, f"{1e3 * median(plain):.1f}", *(ratio(plain, one) for one in others)]

    print(f"{options.model} on {Hardware().describe()}; {options.rounds} rounds\n")
    print_table(["tokens", "plain, ms", "speed, packed", "speed, fp8"], map(row, options.tokens))


if __name__ == "__main__":
    main()
