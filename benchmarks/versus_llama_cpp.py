"""Ritorno against llama.cpp on one model with 16-bit weights, in alternating rounds.

Every GGUF runs in every round, and the fastest counts. Both sides get the same threads, fresh
random prompts and fixed output lengths. Engines are compared in process, and servers over HTTP.
"""

import argparse
import asyncio
import json
import subprocess
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median

from harness import Hardware, alternate, engine_for, print_table, ratio, ritorno_command, server

from ritorno import SamplingParams
from ritorno.backends.host import usable_cores
from ritorno.bench.figures import serving_figures
from ritorno.bench.in_process import RandomBatches
from ritorno.bench.load import Load, request_body, send_requests
from ritorno.bench.prompts import RandomPrompts
from ritorno.checkpoint.locate import locate
from ritorno.core.config import DEFAULT_MODEL
from ritorno.frontend.tokenizer import Tokenizer

DECODED_TOKENS = 128
STREAMS, STREAM_TOKENS = 32, 128


@dataclass(frozen=True)
class Work:
    """Each side returns tokens per second."""

    label: str
    ours: Callable[[], float]
    theirs: Callable[[Path], float]


class Sides:
    def __init__(self, options: argparse.Namespace) -> None:
        self._options = options
        self._threads = str(options.threads)
        self._batches = RandomBatches(engine_for(options.model, threads=options.threads))
        self._prompts = RandomPrompts(Tokenizer(locate(options.model)), seed=None)
        self._batches.run(1, 512, SamplingParams(max_tokens=2))  # llama-bench warms up too.

    def works(self) -> dict[str, Work]:
        decode, bench = str(DECODED_TOKENS), self._llama_bench
        return {
            "decode": Work(
                "decode, one stream", partial(self._decode, 1), partial(bench, "0", decode, "0")
            ),
            "long": Work(
                "decode after 4,096 tokens",
                partial(self._decode, 4096),
                partial(bench, "0", decode, "4096"),
            ),
            "prefill": Work("prefill, 512 tokens", self._prefill, partial(bench, "512", "0", "0")),
            "streams": Work(
                "32 streams of 128 in and 128 out, over HTTP", self._our_server, self._their_server
            ),
        }

    def _decode(self, context: int) -> float:
        params = SamplingParams(temperature=0, max_tokens=DECODED_TOKENS + 1)
        return DECODED_TOKENS / self._batches.run(1, context, params).decode_seconds

    def _prefill(self) -> float:
        return 512 / self._batches.run(1, 512, SamplingParams(temperature=0, max_tokens=1)).seconds

    def _llama_bench(self, prompt: str, decoded: str, depth: str, gguf: Path) -> float:
        command = [self._options.llama_bin / "llama-bench", "-m", gguf, "-t", self._threads]
        command += ["-fa", "on", "-p", prompt, "-n", decoded, "-d", depth, "-r", "1", "-o", "json"]
        output = subprocess.run(command, capture_output=True, check=True).stdout
        return float(json.loads(output)[0]["avg_ts"])

    def _our_server(self) -> float:
        return self._streams(ritorno_command(self._options.model, "--threads", self._threads))

    def _their_server(self, gguf: Path) -> float:
        command = [str(self._options.llama_bin / "llama-server"), "-m", str(gguf)]
        command += ["-t", self._threads, "-fa", "on", "-np", str(STREAMS), "--cache-ram", "0"]
        # A context for each stream, with room to spare so that no reply is cut short.
        return self._streams([*command, "-c", str(STREAMS * 4 * STREAM_TOKENS)])

    def _streams(self, command: list[str]) -> float:
        def bodies(count: int, output_len: int) -> list[dict[str, object]]:
            prompts = (self._prompts.text(STREAM_TOKENS) for _ in range(count))
            sampling = {"temperature": 0, "ignore_eos": True}
            model = self._options.model
            return [request_body(model, text, output_len, False, sampling) for text in prompts]

        with server(command) as (url, _):
            load = Load(f"{url}/v1/completions")
            asyncio.run(send_requests(load, bodies(2, 4)))
            timings = asyncio.run(send_requests(load, bodies(STREAMS, STREAM_TOKENS)))
        for timing in timings:
            if timing.error or {timing.input_tokens, timing.output_tokens} != {STREAM_TOKENS}:
                counts = f"{timing.input_tokens} in, {timing.output_tokens} out"
                raise SystemExit(f"{command[0]} did other work: {counts}, error {timing.error}")
        return serving_figures(timings, [])["output_throughput"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-bin", type=Path, required=True, help="holds llama-bench, -server")
    parser.add_argument("--gguf", type=Path, nargs="+", required=True, help="f16 and bf16 files")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--only", nargs="+", choices=["decode", "long", "prefill", "streams"])
    options = parser.parse_args()
    hardware, works = Hardware(options.threads), Sides(options).works()

    def rows() -> Iterator[list[str]]:
        for work in (works[name] for name in options.only or works):
            formats = {str(gguf): partial(work.theirs, gguf) for gguf in options.gguf}
            sides = {
                "ours": work.ours,
                **formats,
                "bandwidth": hardware.bytes_per_second,
                "flops": hardware.flops,
            }
            results = alternate(sides, options.rounds)
            best = max(formats, key=lambda name: median(results[name]))
            yield [
                work.label,
                f"{median(results['ours']):.1f}",
                f"{median(results[best]):.1f} ({Path(best).stem})",
                ratio(results["ours"], results[best]),
                f"{median(results['bandwidth']) / 1e9:.1f}",
                f"{median(results['flops']) / 1e9:.0f}",
            ]

    print(f"{options.model} on {hardware.describe()}; tokens a second, {options.rounds} rounds\n")
    print_table(["work", "Ritorno", "llama.cpp", "ratio", "memory, GB/s", "peak, GFLOP/s"], rows())


if __name__ == "__main__":
    main()
