"""The CUDA back end on random weights in bfloat16. `python -m tests.gpu` runs it as a stage."""

import time
from collections.abc import Callable, Iterator
from functools import cache, partial
from statistics import median
from unittest import mock

import host_time
import torch
from attention_lengths import Bench
from gpu_harness import Harness, parser_for, profile_batch
from harness import Table, active_weight_bytes, alternate, encoding_seconds, ratio

from ritorno import SamplingParams
from ritorno.bench.in_process import RandomBatches
from ritorno.core.config import EngineConfig
from ritorno.devices.registry import create_backend
from ritorno.engine.engine import Engine
from ritorno.ir.buffers import CacheShape, DType
from ritorno.runner import image_layout

LLAMA_8B_HEADS = 32, CacheShape(heads=8, key_size=128, value_size=128)
PREFILL_TOKENS = 8192
# Bytes a second, and dense bfloat16 operations a second. Any other GPU's are measured.
_DATA_SHEETS = {
    "NVIDIA H100 80GB HBM3": (3.35e12, 989e12),
    "NVIDIA H200": (4.8e12, 989e12),
}


@cache
def gpu_limits(is_dry: bool) -> tuple[float, float]:
    def per_second(work: Callable[[], object]) -> float:
        work()
        stream.synchronize()
        started = time.perf_counter()
        for _ in range(10):
            work()
        stream.synchronize()
        return 10 / (time.perf_counter() - started)

    stream, side = torch.cuda.Stream(), 64 if is_dry else 8192
    with torch.cuda.stream(stream):
        ones = torch.ones(8 * side * side, device="cuda")
        left, right, out = torch.randn(3, side, side, dtype=torch.bfloat16, device="cuda")
        bandwidth = ones.nbytes * per_second(ones.sum)
        flops = 2 * side**3 * per_second(partial(torch.mm, left, right, out=out))
    name = torch.cuda.get_device_properties(torch.cuda.current_device()).name
    limits = _DATA_SHEETS.get(name, (bandwidth, flops))
    if not is_dry:
        print(f"{name} reads {bandwidth / 1e9:,.0f} GB/s and does {flops / 1e12:.0f} TFLOP/s.")
        print(f"Shares are of {limits[0] / 1e9:,.0f} GB/s and {limits[1] / 1e12:.0f} TFLOP/s.")
    return limits


def graph_figures(engine: Engine) -> list[str]:
    report = engine.graph_report()
    seconds = f"{len(report.graphs)} in {report.capture_seconds:.2f} s"
    return [seconds, f"{report.arena_bytes / 1e6:.0f}"]


def decoding(harness: Harness, shape: str, cases: list[tuple[int, int, int]]) -> Table:
    """A case is a batch size, and each request's tokens in and out."""
    modes = "FULL", "PIECEWISE", "NONE"
    engines = {mode: harness.load(shape, {"cudagraph_mode": mode}) for mode in modes}
    least_seconds = active_weight_bytes(engines["FULL"]) / gpu_limits(harness.is_dry)[0]

    def rows(batch_size: int, input_len: int, output_len: int) -> Iterator[list[object]]:
        prefills: dict[str, list[float]] = {mode: [] for mode in modes}
        output_len = 2 if harness.is_dry else output_len

        def step_seconds(mode: str) -> float:
            params = SamplingParams(temperature=0, max_tokens=output_len)
            timing = RandomBatches(engines[mode]).run(batch_size, input_len, params)
            prefills[mode].append(timing.prefill_seconds)
            return timing.decode_seconds / (output_len - 1)

        results = alternate({mode: partial(step_seconds, mode) for mode in modes}, harness.rounds)
        for mode, seconds in results.items():
            yield [
                f"{batch_size} x {input_len} in, {output_len} out",
                mode,
                f"{median(prefills[mode]):.3f}",
                f"{median(seconds) * 1e3:.2f}",
                ratio(results["NONE"], seconds),
                f"{least_seconds / median(seconds):.0%}",
                *graph_figures(engines[mode]),
            ]

    headings = [shape, "mode", "prefill, s", "decode step, ms", "against eager"]
    headings += ["weights' share of bandwidth", "graphs", "arena, MB"]
    return headings, (row for case in cases for row in rows(*case))


def large_model(harness: Harness, quantization: str | None) -> Table:
    engine = harness.load("llama-3.1-8b", quantization=quantization)
    bandwidth, peak = gpu_limits(harness.is_dry)
    # A prompt's tokens skip the LM head and the last layer's MLP, so neither is counted.
    flops = 0
    for launch in engine.runner.target.recorder.eager(PREFILL_TOKENS).launches:
        if launch.name == "Linear" and launch.out.rows == PREFILL_TOKENS:
            flops += 2 * PREFILL_TOKENS * launch.weight.stored_rows * launch.weight.inputs
        elif launch.name == "PagedAttention":
            flops += 2 * PREFILL_TOKENS**2 * launch.out.columns

    def row(batch_size: int, input_len: int, output_len: int) -> list[object]:
        params = SamplingParams(temperature=0, max_tokens=output_len)
        run = partial(RandomBatches(engine).run, batch_size, input_len, params)
        times = [run() for _ in range(harness.rounds + 1)][1:]
        if output_len == 1:
            seconds = median(one.seconds for one in times)
            work, share = f"prefill of {input_len:,}", f"{flops / seconds / peak:.0%} of peak"
        else:
            seconds = median(one.decode_seconds for one in times) / (output_len - 1)
            read = active_weight_bytes(engine) / seconds / bandwidth
            work, share = f"decode of {batch_size}", f"{read:.0%} of bandwidth"
        ops = profile_batch(engine, batch_size, input_len, min(output_len, 2)).most_common(5)
        costs = ", ".join(f"{name} {own * 1e3:.2f}" for name, own in ops)
        return [work, f"{seconds * 1e3:.2f}", share, costs, *graph_figures(engine)]

    cases = [(1, 32, 64), (32, 32, 64), (256, 32, 64), (1, PREFILL_TOKENS, 1)]
    headings = ["work", "ms a step", "share", "costliest ops, ms", "graphs", "arena, MB"]
    return headings, (row(*case) for case in cases)


def flashinfer(harness: Harness) -> Table:
    """Where FlashInfer cannot run, its rows say why, and time Triton's kernels."""
    layers = {"hf_overrides": {"num_hidden_layers": 4}}
    load = partial(harness.load, "llama-3.2-1b", {"cudagraph_capture_sizes": [1, 32]}, **layers)
    engines = {
        "Triton": load(),
        "FlashInfer": load(attention_backend="FLASHINFER"),
        "FlashInfer, FP8 cache": load(attention_backend="FLASHINFER", kv_cache_dtype="fp8"),
    }
    params = SamplingParams(temperature=0, max_tokens=2 if harness.is_dry else 64)

    def rows(batch_size: int, input_len: int) -> Iterator[list[object]]:
        def step_seconds(engine: Engine) -> float:
            timing = RandomBatches(engine).run(batch_size, input_len, params)
            return timing.decode_seconds / (params.max_tokens - 1)

        sides = {name: partial(step_seconds, engine) for name, engine in engines.items()}
        results = alternate(sides, harness.rounds)
        for name, own in results.items():
            notes = "; ".join(engines[name].graph_report().kernel_notes)
            speed = f"{median(own) * 1e3:.3f}", ratio(results["Triton"], own)
            yield [f"{batch_size} x {input_len:,}", name, *speed, notes]

    headings = ["four layers", "attention", "decode step, ms", "against Triton", "kernels"]
    return headings, (row for case in ((1, 30_000), (32, 256)) for row in rows(*case))


def lengths(harness: Harness) -> Table:
    backend = create_backend(EngineConfig(device="cuda"), DType.BFLOAT16)
    bandwidth, cache_bytes = gpu_limits(harness.is_dry)[0], 2**27 if harness.is_dry else 2**34
    bench = Bench(backend, lambda: bandwidth, cache_bytes, LLAMA_8B_HEADS, cache_bytes // 2)
    return bench.table(harness.rounds, (16_384, 65_536, 131_072, 131_073, 262_144, 1_048_576))


def encoder(harness: Harness) -> Table:
    qwen = partial(harness.load, "qwen2.5-vl-3b", hf_overrides={"num_hidden_layers": 1})
    budget = {"encoder_cudagraph_token_budgets": [384]}  # The image has 324 tokens.
    engines = {"tight window bound": qwen(budget)}
    with mock.patch.object(image_layout, "most_windows", lambda tokens, items, side: tokens):
        engines["a window per token"] = qwen(budget)
    engines["eager"] = qwen(budget | {"cudagraph_mm_encoder": False})
    sides = {name: partial(encoding_seconds, one, 18) for name, one in engines.items()}
    results = alternate(sides, 4 * harness.rounds)
    return ["a 512 x 512 image", "ms", "against eager", "graphs", "arena, MB"], (
        [name, f"{median(own) * 1e3:.2f}", ratio(results["eager"], own), *graph_figures(engine)]
        for (name, own), engine in zip(results.items(), engines.values(), strict=True)
    )


def main() -> None:
    works: dict[str, Callable[[Harness], Table]] = {
        "1b": partial(decoding, shape="llama-3.2-1b", cases=[(n, 32, 64) for n in (1, 8, 32)]),
        "8b": partial(large_model, quantization=None),
        "lengths": lengths,
        "hybrid": partial(decoding, shape="granite-4.0-h-350m", cases=[(1, 31_500, 512)]),
        "host": lambda harness: host_time.table(2, 1) if harness.is_dry else host_time.table(),
        "8b-fp8": partial(large_model, quantization="fp8"),
        "delta": partial(decoding, shape="qwen3.5-0.8b", cases=[(1, 8192, 64)]),
        "encoder": encoder,
        "flashinfer": flashinfer,
    }
    parser = parser_for(__doc__, [*works])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    harness = Harness(options.dry_run, options.rounds)
    create_backend(EngineConfig(device="cuda"), DType.BFLOAT16)  # It says if there is no GPU.
    gpu_limits(harness.is_dry)
    harness.run({name: partial(works[name], harness) for name in options.only})


if __name__ == "__main__":
    main()
