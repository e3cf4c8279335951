"""/metrics and the profiler's routes."""

import json
from pathlib import Path

import pytest

from tests.support.client import fetch, fetch_json, metrics
from tests.support.command import ritorno, serving

NAME = 'a "name"\\\nof two lines'


def test_the_metrics_of_vllm_count_what_happened(tiny, tmp_path):
    drafts = json.dumps({"method": "ngram", "num_speculative_tokens": 2, "adaptive": False})
    flags = "--served-model-name", NAME, "--speculative-config", drafts
    body = {"prompt": [5] * 70, "max_tokens": 7, "logit_bias": {"5": 100}}
    with serving(tmp_path / "log", tiny, *flags) as (url, _):
        assert [fetch(f"{url}/v1/completions", body)[0] for _ in range(2)] == [200, 200]
        counted = metrics(url, model_name=NAME, engine="0")
        assert metrics(url, finished_reason="length")["vllm:request_success_total"] == 2
        assert metrics(url)["ritorno:graph_replays_total"] == 6
        assert metrics(url)["ritorno:eager_steps_total"] == 0
        assert fetch(f"{url}/start_profile", {})[0] == 404
    expected = {
        "num_requests_running": 0,
        "num_requests_waiting": 0,
        "kv_cache_usage_perc": 0,
        "prompt_tokens_total": 140,
        "generation_tokens_total": 14,
        "num_preemptions_total": 0,
        "prefix_cache_queries_total": 140,
        "prefix_cache_hits_total": 64,
        "time_to_first_token_seconds_count": 2,
        "inter_token_latency_seconds_count": 12,
        "e2e_request_latency_seconds_count": 2,
        "request_queue_time_seconds_count": 2,
        "request_prefill_time_seconds_count": 2,
        "request_decode_time_seconds_count": 2,
        "request_time_per_output_token_seconds_count": 2,
        "request_prompt_tokens_sum": 140,
        "request_generation_tokens_sum": 14,
        "request_max_num_generation_tokens_sum": 14,
        "iteration_tokens_total_count": 6,
        "iteration_tokens_total_sum": 140 - 64 + 14,
        "spec_decode_num_drafts_total": 4,
        "spec_decode_num_draft_tokens_total": 8,
        "spec_decode_num_accepted_tokens_total": 8,
    }
    assert {name: counted[f"vllm:{name}"] for name in expected} == expected
    parts = (
        counted[f"vllm:request_{part}_time_seconds_sum"] for part in ("queue", "prefill", "decode")
    )
    assert sum(parts) == pytest.approx(counted["vllm:e2e_request_latency_seconds_sum"])


def test_a_profile_is_a_trace_of_the_steps(capsys, tiny, tmp_path):
    flags = "--profiler-config.profiler", "cuda", "--profiler-config.torch_profiler_dir", tmp_path
    with serving(tmp_path / "log", tiny, *flags) as (url, _):
        assert fetch(f"{url}/stop_profile", {})[0] == 409
        assert [fetch(f"{url}/start_profile", {})[0] for _ in range(2)] == [200, 409]
        fetch(f"{url}/v1/completions", {"prompt": [5], "max_tokens": 3, "ignore_eos": True})
        trace = json.loads(Path(fetch_json(f"{url}/stop_profile", {})[1]["trace"]).read_text())
        load = "--model", tiny, "--input-len", 5, "--output-len", 2, "--num-prompts", 2
        assert ritorno(capsys, "bench", "serve", "--base-url", url, "--profile", *load).code == 0
    assert [event["dur"] > 0 for event in trace["traceEvents"]] == [True] * 3
    assert len([*tmp_path.glob("*.trace.json")]) == 2
