import json

import pytest

from ritorno.bench.figures import serving_figures
from ritorno.bench.load import RequestTiming
from tests.support.client import fetch_json
from tests.support.command import ritorno, serving


def template_tokens(url):
    messages = [{"role": "user", "content": " the"}]
    return fetch_json(f"{url}/tokenize", {"messages": messages})[1]["count"] - 1


def bench(capsys, url, tiny, *flags):
    shape = "--input-len", 20, "--output-len", 5, "--num-prompts", 6, "--num-warmups", 1
    return ritorno(capsys, "bench", "serve", "--base-url", url, "--model", tiny, *shape, *flags)


@pytest.mark.parametrize("backend", ["openai", "openai-chat", "openai-responses"])
def test_bench_serve_sends_the_work_it_was_asked_to(capsys, url, tiny, tmp_path, backend):
    saved = tmp_path / "figures.json"
    flags = "--backend", backend, "--max-concurrency", 2, "--metric-percentiles", "50,99.9"
    outcome = bench(
        capsys, url, tiny, *flags, "--served-model-name", "tiny", "--output-json", saved
    )
    figures = json.loads(saved.read_text())
    assert (figures["completed"], figures["failed"], figures["total_output_tokens"]) == (6, 0, 30)
    assert figures["max_concurrent_requests"] <= 2
    assert figures["total_input_tokens"] == 6 * (20 + template_tokens(url) * (backend != "openai"))
    assert "P99.9 TPOT (ms):" in outcome.out


def details(capsys, url, tiny, folder, *flags):
    served = "--base-url", url, "--model", tiny, "--served-model-name", "tiny"
    saved = "--save-result", "--save-detailed", "--result-dir", folder / "results"
    outcome = ritorno(capsys, "bench", "serve", *served, *saved, "--trust-remote-code", *flags)
    if outcome.code:
        return outcome.err
    (file,) = (folder / "results").glob("openai-infqps-*.json")
    figures = json.loads(file.read_text())
    file.unlink()
    return sorted(zip(figures["input_lens"], figures["output_lens"], strict=True))


def test_sharegpt_gives_first_turns_and_the_lengths_of_their_replies(capsys, url, tiny, tmp_path):
    lengths = [(5, 7, 9), (9, 4), (3, 9), (9, 3), (1025, 9), (9,), ()]
    records = [{"conversations": [{"value": " the" * n} for n in turns]} for turns in lengths]
    (file := tmp_path / "sharegpt.json").write_text(json.dumps(records), "utf-8-sig")
    flags = url, tiny, tmp_path, "--dataset-name", "sharegpt", "--dataset-path", file
    assert details(capsys, *flags, "--num-prompt", 4) == [(5, 7), (5, 7), (9, 4), (9, 4)]
    fixed = "--no-oversample", "--sharegpt-output-len", 2
    assert details(capsys, *flags, *fixed) == [(5, 2), (9, 2), (9, 2)]
    assert "--random-prefix-len does not apply" in details(capsys, *flags, "--random-prefix-len", 1)


def test_a_custom_file_is_sent_through_the_chat_template(capsys, url, tiny, tmp_path):
    text = (
        '{"prompt": " the the", "output_tokens": 3}\r\n\r\n{"prompt": " the", "output_tokens": 2}'
    )
    (file := tmp_path / "custom.jsonl").write_text(text, "utf-8-sig", newline="")
    flags = (
        url,
        tiny,
        tmp_path,
        "--dataset-name",
        "custom",
        "--dataset-path",
        file,
        "--no-oversample",
    )
    added = template_tokens(url)
    assert details(capsys, *flags, "--custom-output-len", -1) == [(1 + added, 2), (2 + added, 3)]
    plain = "--custom-output-len", 4, "--skip-chat-template"
    assert details(capsys, *flags, *plain) == [(1, 4), (2, 4)]
    file.write_text('{"prompt": "a"}\n\n{"text": "b"}')
    assert f"line 3 of {file}" in details(capsys, *flags)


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
