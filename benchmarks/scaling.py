"""How time and memory grow with the model and the prompt, and what crowded cores cost."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from harness import Hardware, alternate, engine_for, print_table, ratio

from ritorno import SamplingParams
from ritorno.bench.in_process import RandomBatches
from ritorno.core.config import DEFAULT_MODEL
from ritorno.devices.base.host import usable_cores

LLAMA_3B = {
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "num_hidden_layers": 28,
    "num_attention_heads": 24,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 128256,
}
DECODED_TOKENS = 32


def latency(input_len: int, *flags: str) -> list[str]:
    """In a process of its own, whose peak memory is then known."""
    with tempfile.NamedTemporaryFile() as output:
        command = [sys.executable, "-m", "ritorno", "bench", "latency", "--device", "cpu", *flags]
        command += ["--load-format", "dummy", "--batch-size", "1", "--input-len", str(input_len)]
        command += ["--output-len", str(DECODED_TOKENS + 1), "--output-json", output.name]
        command += ["--num-iters-warmup", "0", "--num-iters", "1"]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
            peak_kilobytes = os.wait4(process.pid, 0)[2].ru_maxrss
        figures = json.load(output)
    return [
        f"{figures['avg_prefill_seconds']:.1f}",
        f"{1000 * figures['avg_decode_seconds'] / DECODED_TOKENS:.0f}",
        f"{peak_kilobytes * 1024 / 1e6:,.0f}",
    ]


def growth() -> Iterator[list[str]]:
    large = "--hf-overrides", json.dumps(LLAMA_3B)
    yield ["360M", "512", *latency(512)]
    yield ["360M", "5,120", *latency(5120)]
    yield ["3.2B", "512", *latency(512, *large)]
    yield ["3.2B in `int4`", "512", *latency(512, *large, "--quantization", "int4")]


@contextmanager
def busy_neighbour() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-S", "-c", "while True: pass"]) as process:
        try:
            os.sched_setaffinity(process.pid, {min(os.sched_getaffinity(0))})
            yield
        finally:
            process.kill()


def crowding(rounds: int) -> Iterator[list[str]]:
    usual, doubled = (
        RandomBatches(engine_for(DEFAULT_MODEL, threads=times * usable_cores())) for times in (1, 2)
    )

    def seconds(batches: RandomBatches, input_len: int, output_len: int) -> float:
        return batches.run(1, input_len, SamplingParams(max_tokens=output_len)).seconds

    for label, *shape in (("decode", 1, 64), ("prefill", 512, 1)):
        sides = {
            "alone": partial(seconds, usual, *shape),
            "neighbour": busy_neighbour()(partial(seconds, usual, *shape)),
            "doubled": partial(seconds, doubled, *shape),
        }
        results = alternate(sides, rounds)
        yield [
            label,
            *(ratio(results[name], results["alone"]) for name in ("neighbour", "doubled")),
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=4)
    options = parser.parse_args()
    print_table(["shape", "prompt", "prefill, s", "decode, ms a token", "peak, MB"], growth())
    print(f"\n{Hardware().describe()}\n")
    print_table(
        ["time of", "with one core busy", "with twice the threads"], crowding(options.rounds)
    )


if __name__ == "__main__":
    main()
