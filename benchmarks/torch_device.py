"""`--device torch:cpu` against transformers' `generate`, and what skipping long prefills saves."""

import argparse
import time
from collections.abc import Iterator
from functools import partial
from statistics import median

import psutil
import torch
import transformers
from harness import alternate, engine_for, print_table, ratio

from ritorno import SamplingParams
from ritorno.bench.in_process import RandomBatches

TOKENS_IN, TOKENS_OUT = 32, 64


def decoding(model: str, dtype: str, rounds: int) -> Iterator[list[object]]:
    flags = {"device": "torch:cpu", "dtype": dtype, "max_model_len": 1024, "max_num_seqs": 1}
    graphs = {"cudagraph_capture_sizes": [1], "cudagraph_mode": "FULL_DECODE_ONLY"}
    engines = {
        "with graphs": engine_for(model, compilation_config=graphs, **flags),
        "eagerly": engine_for(model, enforce_eager=True, **flags),
    }
    theirs = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=getattr(torch, dtype))

    def ours(name: str) -> float:
        params = SamplingParams(temperature=0, max_tokens=TOKENS_OUT)
        return (TOKENS_OUT - 1) / RandomBatches(engines[name]).run(
            1, TOKENS_IN, params
        ).decode_seconds

    def generate() -> float:
        prompt, seconds = torch.randint(100, 1000, (1, TOKENS_IN)), []
        for count in (1, TOKENS_OUT):
            started = time.perf_counter()
            theirs.generate(prompt, do_sample=False, min_new_tokens=count, max_new_tokens=count)
            seconds.append(time.perf_counter() - started)
        return (TOKENS_OUT - 1) / (seconds[1] - seconds[0])

    sides = {name: partial(ours, name) for name in engines} | {"transformers": generate}
    results = alternate(sides, rounds)
    for name, speeds in results.items():
        yield [dtype, name, f"{median(speeds):.1f}", ratio(speeds, results["transformers"])]


def start_up(model: str, limit: int | None) -> list[object]:
    flags = {"device": "torch:cpu", "max_model_len": 8192, "num_gpu_blocks_override": 256}
    engine = engine_for(model, enforce_eager=True, **flags)
    eager_bytes = psutil.Process().memory_info().rss
    del engine
    engine = engine_for(model, compilation_config={"cudagraph_prefill_limit": limit}, **flags)
    megabytes = (psutil.Process().memory_info().rss - eager_bytes) / 1e6
    seconds = engine.graph_report().capture_seconds
    compilations = engine.runner.backend.programs.compilations
    return [limit or "default", compilations, f"{seconds:.0f}", f"{megabytes:.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", choices=["decode", "start-up"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--prefill-limit", type=int, help="for start-up")
    options = parser.parse_args()
    if options.work == "decode":
        rows = decoding(options.model, options.dtype, options.rounds)
        print_table(["dtype", "decoding", "tokens/s", "against transformers"], rows)
    else:
        row = start_up(options.model, options.prefill_limit)
        print_table(["prefill limit", "programs", "seconds", "MB beyond eager"], [row])


if __name__ == "__main__":
    main()
