"""Ritorno against llama.cpp, ik_llama.cpp and OpenVINO GenAI on one model, in alternating rounds.

Every GGUF runs in every round, and the fastest counts. All sides get the same threads, fresh
random prompts and fixed output lengths. Engines are compared in process, and servers over HTTP.
"""

import argparse
import asyncio
import json
import re
import subprocess
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median

from harness import Hardware, alternate, engine_for, print_table, ratio, ritorno_command, server

from ritorno import SamplingParams
from ritorno.bench.figures import serving_figures
from ritorno.bench.in_process import BatchTime, RandomBatches
from ritorno.bench.load import Load, request_body, send_requests
from ritorno.bench.prompts import RandomPrompts
from ritorno.checkpoint.locate import locate
from ritorno.core.config import DEFAULT_MODEL
from ritorno.devices.base.host import usable_cores
from ritorno.text.tokenizer.tokenizer import Tokenizer

Sides = dict[str, Callable[[], float]]
"""Each returns tokens per second."""


@dataclass(frozen=True)
class Work:
    label: str
    streams: int
    input_len: int
    output_len: int

    def rate(self, run: Callable[[int, int, int], BatchTime]) -> float:
        if self.streams > 1:
            seconds = run(self.streams, self.input_len, self.output_len).seconds
            return self.streams * self.output_len / seconds
        time = run(1, self.input_len, self.output_len + 1)
        return (
            self.output_len / time.decode_seconds
            if self.output_len
            else self.input_len / time.seconds
        )


WORKS = {
    "decode": Work("decode, one stream", 1, 1, 128),
    "long": Work("decode after 4,096 tokens", 1, 4096, 128),
    "prefill": Work("prefill, 512 tokens", 1, 512, 0),
    "long-prefill": Work("prefill, 4,096 tokens", 1, 4096, 0),
    "streams": Work("32 streams of 128 in and 128 out", 32, 128, 128),
}


class Contestants:
    def __init__(self, options: argparse.Namespace) -> None:
        self._options = options
        self._threads = str(options.threads)
        flags = {"threads": options.threads, "quantization": options.quantization}
        self._batches = RandomBatches(engine_for(options.model, **flags))
        self._prompts = RandomPrompts(Tokenizer(locate(options.model)), seed=None)
        self._ritorno(1, 512, 2)  # llama-bench warms up too.
        if options.openvino:
            python, folder = options.openvino
            command = [
                python,
                Path(__file__).with_name("openvino_worker.py"),
                folder,
                self._threads,
            ]
            pipe = subprocess.PIPE
            self._worker = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True)
            self._openvino(1, 512, 2)

    def sides(self, work: Work) -> Sides:
        options, sides = self._options, Sides()
        if options.openvino or work.streams == 1:
            sides["Ritorno"] = partial(work.rate, self._ritorno)
        if options.openvino:
            sides["OpenVINO"] = partial(work.rate, self._openvino)
        if work.streams > 1:
            flags = ["--quantization", options.quantization] if options.quantization else []
            command = ritorno_command(
                options.model, "--speculate", "--threads", self._threads, *flags
            )
            sides["over HTTP"] = partial(self._serve, work, command)
        if options.ik_bin and work.streams == 1:
            sides |= {f"ik {gguf}": partial(self._ik_bench, work, gguf) for gguf in options.gguf}
        llama = self._llama_server if work.streams > 1 else self._llama_bench
        return sides | {gguf: partial(llama, work, gguf) for gguf in options.gguf}

    def _ritorno(self, streams: int, input_len: int, output_len: int) -> BatchTime:
        params = SamplingParams(temperature=0, max_tokens=output_len)
        return self._batches.run(streams, input_len, params)

    def _openvino(self, *shape: int) -> BatchTime:
        print(*shape, file=self._worker.stdin, flush=True)
        return BatchTime(*map(float, self._worker.stdout.readline().split()))

    def _llama_bench(self, work: Work, gguf: str) -> float:
        prompt, depth = (0, work.input_len - 1) if work.output_len else (work.input_len, 0)
        command = [self._options.llama_bin / "llama-bench", "-m", gguf, "-t", self._threads]
        command += ["-p", str(prompt), "-n", str(work.output_len), "-d", str(depth)]
        command += ["-fa", "on", "-r", "1", "-o", "json"]
        if prompt > 512:
            command.append("--no-warmup")  # It would run the whole prompt twice.
        output = subprocess.run(command, capture_output=True, check=True).stdout
        return float(json.loads(output)[0]["avg_ts"])

    def _ik_bench(self, work: Work, gguf: str) -> float:
        """The better of the file's own layout, and the one that it can repack the weights to."""
        command = [self._options.ik_bin / "llama-bench", "-m", gguf, "-t", self._threads]
        if work.output_len:
            command += ["-p", "0", "-gp", f"{work.input_len},{work.output_len}"]
        else:
            command += ["-p", str(work.input_len)]
        command += ["-n", "0", "-fa", "1", "-r", "1", "-o", "json", "-rtr"]
        runs = (subprocess.run([*command, one], capture_output=True, check=True) for one in "01")
        return max(float(re.findall(rb'"avg_ts": ([\d.]+)', run.stdout)[0]) for run in runs)

    def _llama_server(self, work: Work, gguf: str) -> float:
        command = [str(self._options.llama_bin / "llama-server"), "-m", gguf, "-t", self._threads]
        command += ["-fa", "on", "-np", str(work.streams), "--cache-ram", "0"]
        # A context for each stream, with room to spare so that no reply is cut short.
        return self._serve(work, [*command, "-c", str(work.streams * 4 * work.output_len)])

    def _serve(self, work: Work, command: list[str]) -> float:
        def bodies(count: int, output_len: int) -> list[dict[str, object]]:
            prompts = (self._prompts.text(work.input_len) for _ in range(count))
            sampling = {"temperature": 0, "ignore_eos": True}
            model = self._options.model
            return [request_body(model, text, output_len, False, sampling) for text in prompts]

        with server(command) as (url, _):
            load = Load(f"{url}/v1/completions")
            asyncio.run(send_requests(load, bodies(2, 4)))
            timings = asyncio.run(send_requests(load, bodies(work.streams, work.output_len)))
        for timing in timings:
            counts = timing.input_tokens, timing.output_tokens
            if timing.error or counts != (work.input_len, work.output_len):
                raise SystemExit(f"{command[0]} did other work: {counts}, error {timing.error}")
        return serving_figures(timings, [])["output_throughput"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-bin", type=Path, required=True, help="holds llama-bench, -server")
    parser.add_argument("--ik-bin", type=Path, help="holds ik_llama.cpp's llama-bench")
    parser.add_argument("--gguf", nargs="+", required=True, help="such as f16 and bf16 files")
    parser.add_argument("--openvino", nargs=2, metavar=("PYTHON", "EXPORTED_MODEL"))
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--quantization")
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--only", nargs="+", choices=WORKS, default=[*WORKS])
    options = parser.parse_args()
    hardware, contestants = Hardware(options.threads), Contestants(options)

    def rows() -> Iterator[list[str]]:
        for work in (WORKS[name] for name in options.only):
            limits = {"bandwidth": hardware.bytes_per_second, "flops": hardware.flops}
            results = alternate(contestants.sides(work) | limits, options.rounds)
            best = max(options.gguf, key=lambda name: median(results[name]))
            ours, openvino = results.get("over HTTP") or results["Ritorno"], results.get("OpenVINO")
            ik = max((results.get(f"ik {name}", [0]) for name in options.gguf), key=median)
            yield [
                work.label,
                f"{median(ours):.1f}",
                f"{median(results[best]):.1f} ({Path(best).stem})",
                ratio(ours, results[best]),
                f"{median(ik):.1f}" if any(ik) else "",
                ratio(ours, ik) if any(ik) else "",
                f"{median(openvino):.1f}" if openvino else "",
                ratio(results["Ritorno"], openvino) if openvino else "",
                f"{median(results['bandwidth']) / 1e9:.1f}",
                f"{median(results['flops']) / 1e9:.0f}",
            ]

    print(f"{options.model} on {hardware.describe()}; tokens a second, {options.rounds} rounds\n")
    peers = "llama.cpp", "ratio", "ik_llama.cpp", "ratio", "OpenVINO", "ratio"
    print_table(["work", "Ritorno", *peers, "memory, GB/s", "peak, GFLOP/s"], rows())


if __name__ == "__main__":
    main()
