import json

import pytest

from ritorno.bench.figures import serving_figures
from ritorno.bench.load import RequestTiming
from tests.support.command import ritorno, serving


def bench(capsys, url, tiny, *flags):
    shape = "--input-len", 20, "--output-len", 5, "--num-prompts", 6, "--num-warmups", 1
    return ritorno(capsys, "bench", "serve", "--base-url", url, "--model", tiny, *shape, *flags)


@pytest.mark.parametrize("backend", ["openai", "openai-chat"])
def test_bench_serve_sends_the_work_it_was_asked_to(capsys, url, tiny, tmp_path, backend):
    saved = tmp_path / "figures.json"
    flags = "--backend", backend, "--max-concurrency", 2, "--metric-percentiles", "50,99.9"
    outcome = bench(
        capsys, url, tiny, *flags, "--served-model-name", "tiny", "--output-json", saved
    )
    figures = json.loads(saved.read_text())
    assert (figures["completed"], figures["failed"], figures["total_output_tokens"]) == (6, 0, 30)
    assert figures["max_concurrent_requests"] <= 2
    assert figures["total_input_tokens"] == 120 or backend == "openai-chat"
    assert "P99.9 TPOT (ms):" in outcome.out


def test_bench_serve_says_why_every_request_failed(capsys, url, tiny):
    outcome = bench(capsys, url, tiny)
    assert outcome.code == 1
    assert "HTTP 404" in outcome.err


def test_the_figures_of_known_timings():
    timings = [
        RequestTiming(0.0, [0.5, 0.7, 1.5], 10, 3),
        RequestTiming(1.0, [1.1, 2.0], 20, 4),
        RequestTiming(0.2, error="refused"),
    ]
    expected = {
        "completed": 2,
        "failed": 1,
        "output_throughput": 3.5,
        "total_token_throughput": 18.5,
        "max_concurrent_requests": 2,
        "max_output_tokens_per_s": 2,
        "mean_ttft_ms": 300,
        "mean_tpot_ms": 400,
        "median_itl_ms": 800,
        "p100_e2el_ms": 1500,
    }
    figures = serving_figures(timings, [100])
    assert {key: figures[key] for key in expected} == pytest.approx(expected)


def test_acceptance_reaches_the_benchmark_through_usage(capsys, tmp_path, tiny):
    speculation = json.dumps({"model": str(tiny), "num_speculative_tokens": 3, "adaptive": False})
    with serving(tmp_path / "log", tiny, "--speculative-config", speculation) as (url, _):
        sizes = "--input-len", 4, "--output-len", 9, "--num-prompts", 2
        outcome = ritorno(capsys, "bench", "serve", "--base-url", url, "--model", tiny, *sizes)
    assert "Acceptance: 12 of 12 draft tokens (100.0%)" in outcome.out
