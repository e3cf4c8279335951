"""The CUDA back end on random weights: replay against eager, capture time, graph memory and the
share of memory bandwidth. It needs no network, no server packages and no native core:

    PYTHONPATH=src python benchmarks/gpu.py
"""

import argparse
import gc
import json
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

import torch
from attention_lengths import Bench
from harness import active_weight_bytes, alternate, encoding_seconds, engine_for, print_table, ratio
from random_checkpoint import SHAPES

from ritorno import SamplingParams
from ritorno.backends.buffers import DType
from ritorno.backends.devices import create_backend
from ritorno.bench.in_process import RandomBatches
from ritorno.core.config import EngineConfig
from ritorno.engine.engine import Engine
from ritorno.runner import image_layout

MODES = ("FULL", "PIECEWISE", "NONE")
DECODED_TOKENS = 64


def bytes_per_second() -> float:
    """Of summing 2 GiB."""
    values = torch.ones(2**29, device="cuda")
    values.sum().item()
    started = time.perf_counter()
    for _ in range(10):
        total = values.sum()
    total.item()
    return 10 * values.nbytes / (time.perf_counter() - started)


def load(shape: str, graphs: dict[str, Any], **flags: Any) -> Engine:
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(SHAPES[shape]))
        small = {"kv_cache_memory_bytes": "2G", "enable_prefix_caching": False, "max_num_seqs": 64}
        return engine_for(
            folder, device="cuda", load_format="dummy", compilation_config=graphs, **small | flags
        )


def graph_figures(engine: Engine) -> list[str]:
    report = engine.graph_report()
    return [
        f"{len(report.graphs)} in {report.capture_seconds:.2f} s",
        f"{report.arena_bytes / 1e6:.0f}",
    ]


def decoding(shape: str, cases: list[tuple[int, int, int]], rounds: int) -> None:
    """A case is a batch size, and each request's tokens in and out."""
    engines = {mode: load(shape, {"cudagraph_mode": mode}, max_model_len=32768) for mode in MODES}
    weight_bytes, bandwidth = active_weight_bytes(engines["FULL"]), bytes_per_second()

    def rows(batch_size: int, input_len: int, output_len: int) -> Iterator[list[object]]:
        prefills: dict[str, list[float]] = {mode: [] for mode in MODES}

        def step_seconds(mode: str) -> float:
            params = SamplingParams(temperature=0, max_tokens=output_len)
            timing = RandomBatches(engines[mode]).run(batch_size, input_len, params)
            prefills[mode].append(timing.prefill_seconds)
            return timing.decode_seconds / (output_len - 1)

        results = alternate({mode: partial(step_seconds, mode) for mode in MODES}, rounds)
        for mode, seconds in results.items():
            yield [
                f"{batch_size} x {input_len} in, {output_len} out",
                mode,
                f"{median(prefills[mode]):.3f}",
                f"{median(seconds) * 1e3:.2f}",
                ratio(results["NONE"], seconds),
                f"{weight_bytes / median(seconds) / bandwidth:.0%}",
                *graph_figures(engines[mode]),
            ]

    headings = [
        shape,
        "mode",
        "prefill, s",
        "decode step, ms",
        "against eager",
        "weights' share of bandwidth",
    ]
    print_table([*headings, "graphs", "arena, MB"], (row for case in cases for row in rows(*case)))


def lengths(rounds: int) -> None:
    backend = create_backend(EngineConfig(device="cuda"), DType.BFLOAT16)
    Bench(backend, bytes_per_second, min(backend.available_bytes() // 2, 24 << 30)).print_table(
        rounds
    )


def encoder(rounds: int) -> None:
    qwen = partial(load, "qwen2.5-vl-3b", hf_overrides={"num_hidden_layers": 1}, max_model_len=2048)
    budget = {"encoder_cudagraph_token_budgets": [2048]}
    engines = {"tight window bound": qwen(budget)}
    with mock.patch.object(image_layout, "most_windows", lambda tokens, items, side: tokens):
        engines["a window per token"] = qwen(budget)
    engines["eager"] = qwen({"cudagraph_mm_encoder": False})
    results = alternate(
        {name: partial(encoding_seconds, one, 18) for name, one in engines.items()}, 4 * rounds
    )
    print_table(
        ["a 512 x 512 image", "ms", "against eager", "graphs", "arena, MB"],
        (
            [
                name,
                f"{median(seconds) * 1e3:.2f}",
                ratio(results["eager"], seconds),
                *graph_figures(engines[name]),
            ]
            for name, seconds in results.items()
        ),
    )


def main() -> None:
    works = {
        "dense": partial(decoding, "llama-3.2-1b", [(n, 32, DECODED_TOKENS) for n in (1, 8, 32)]),
        "hybrid": partial(decoding, "granite-4.0-h-350m", [(1, 31_500, 512)]),
        "lengths": lengths,
        "encoder": encoder,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=works, default=works)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("there is no GPU")
    print(f"{torch.cuda.get_device_name()}; memory bandwidth {bytes_per_second() / 1e9:,.0f} GB/s")
    for name in options.only:
        print()
        works[name](options.rounds)
        gc.collect()
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
