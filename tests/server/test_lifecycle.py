"""Disconnects, signals, keys, recapture and a failing engine, each on a server of its own."""

import json
import socket
import subprocess
import sys
import time

import pytest

from tests.support.client import begin, fetch, fetch_json, metrics, steps
from tests.support.command import patched, ritorno, serving, wait_for

ENDLESS = {"prompt": [5], "max_tokens": 1000, "ignore_eos": True}


SLOW = patched("time.sleep(0.05)")


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_ends_the_request_and_frees_its_row(tiny, tmp_path, stream):
    with serving(tmp_path / "log", tiny, "--max-num-seqs", 1, program=SLOW) as (url, _):
        connection = begin(url, ENDLESS | {"stream": stream})
        wait_for(lambda: steps(url) > 2)
        connection.close()
        assert fetch(f"{url}/v1/completions", ENDLESS | {"max_tokens": 1})[0] == 200
        after = steps(url)
        time.sleep(0.3)
        assert steps(url) == after < 500
        assert metrics(url)["vllm:kv_cache_usage_perc"] == 0
    assert "Traceback" not in (tmp_path / "log").read_text()


def test_sigterm_lets_running_requests_finish_and_exits_with_0(tiny, tmp_path):
    with serving(tmp_path / "log", tiny, program=SLOW) as (url, process):
        connection = begin(url, ENDLESS | {"max_tokens": 60})
        wait_for(lambda: steps(url))
        process.terminate()
        wait_for(lambda: fetch(f"{url}/health")[0] == 503)
        assert fetch(f"{url}/v1/completions", ENDLESS)[0] == 503
        assert json.load(connection.getresponse())["usage"]["completion_tokens"] == 60
        assert process.wait(60) == 0


def test_a_request_that_outlasts_the_shutdown_timeout_is_told(tiny, tmp_path):
    with serving(tmp_path / "log", tiny, "--shutdown-timeout", 0, program=SLOW) as (url, process):
        connection = begin(url, ENDLESS)
        wait_for(lambda: steps(url))
        process.terminate()
        assert b"shut down before" in connection.getresponse().read()
        assert process.wait(60) == 0


def test_after_sigterm_a_slow_reader_has_the_whole_timeout(tiny, tmp_path):
    wordy = ENDLESS | {"stream": True, "n": 16, "logprobs": 20}  # More than a socket holds.
    with serving(tmp_path / "log", tiny, "--shutdown-timeout", 120) as (url, process):
        unread = begin(url, wordy)
        wait_for(lambda: metrics(url)["vllm:generation_tokens_total"] == 16_000)
        process.terminate()
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(6)
        assert unread.getresponse().read().count(b"data: {") == 16_000
        assert process.wait(60) == 0
    assert "Traceback" not in (tmp_path / "log").read_text()


def test_a_full_queue_gets_a_503_and_then_takes_requests_again(tiny, tmp_path):
    with serving(tmp_path / "log", tiny, "--max-num-seqs", 1, program=SLOW) as (url, _):
        held = [begin(url, ENDLESS | {"prompt": [[5]] * 32, "n": 128}), begin(url, ENDLESS)]
        wait_for(lambda: metrics(url)["vllm:num_requests_waiting"] == 4096)
        refusal = begin(url, ENDLESS).getresponse()
        assert (refusal.status, refusal.getheader("Retry-After")) == (503, "1")
        assert b"queue of 4,096" in refusal.read()
        for connection in held:
            connection.close()
        wait_for(lambda: fetch(f"{url}/v1/completions", ENDLESS | {"max_tokens": 1})[0] == 200)


def test_a_client_that_does_not_read_stalls_nobody_and_loses_nothing(tiny, tmp_path):
    wordy = ENDLESS | {"stream": True, "n": 16, "logprobs": 20}  # More than a socket holds.
    with serving(tmp_path / "log", tiny, "--max-num-seqs", 16) as (url, _):
        unread = begin(url, wordy)
        wait_for(lambda: metrics(url)["vllm:generation_tokens_total"] == 16_000)
        assert fetch(f"{url}/v1/completions", ENDLESS | {"max_tokens": 1})[0] == 200
        assert unread.getresponse().read().count(b"data: {") == 16_000


def test_no_prompt_reaches_the_log(tiny, tmp_path):
    with serving(tmp_path / "log", tiny) as (url, _):
        assert fetch(f"{url}/v1/completions", {"prompt": "private"})[0] == 200
        assert (
            fetch(
                f"{url}/v1/completions",
                {"prompt": "a", "structured_outputs": {"regex": "private("}},
            )[0]
            == 400
        )
        for field, value in (
            ("model", "it's\n'private'"),
            ("bad_words", "private"),
            ("n", "private"),
        ):
            assert fetch(f"{url}/v1/completions", {"prompt": "a", field: value})[0] >= 400
        wait_for(lambda: (tmp_path / "log").read_text().count("POST") == 5)
    assert "private" not in (log := (tmp_path / "log").read_text())
    assert "ms: the model '...' is\n" in log


def test_if_the_engine_fails_every_request_is_told_and_the_process_exits(tiny, tmp_path):
    failing = patched("time.sleep(0.05); assert len(self.scheduler.running) < 2, 'planted'")
    with serving(tmp_path / "log", tiny, program=failing) as (url, process):
        whole, streamed = begin(url, ENDLESS), begin(url, ENDLESS | {"stream": True})
        response = whole.getresponse()
        assert (response.status, b"planted" in response.read()) == (500, True)
        assert b'data: {"error":{"message":"the engine failed' in streamed.getresponse().read()
        assert process.wait(60) == 1


def test_a_list_fitted_to_live_traffic_is_captured_under_a_running_request(capsys, tiny, tmp_path):
    body = {"prompt": [[5] * 7] * 3, "max_tokens": 30, "ignore_eos": True, "seed": 1}
    with serving(tmp_path / "log", tiny, "--no-speculate", program=SLOW) as (url, _):
        _, before = fetch_json(f"{url}/v1/completions", body)
        plan = ritorno(capsys, "graphs", "plan", url, "--max-graphs", 3)
        assert json.loads(plan.out) == {"cudagraph_capture_sizes": [3, 21, 512]}

        running = begin(url, body)
        wait_for(lambda: steps(url) > 32)
        status, report = fetch_json(f"{url}/graphs/recapture", plan.out.encode())
        assert (status, [graph["size"] for graph in report["graphs"]]) == (
            200,
            [3, 21, 64, 3, 21, 512],
        )
        assert json.load(running.getresponse())["choices"] == before["choices"]

        for bad in ({}, {"cudagraph_capture_sizes": [0]}, {"sizes": [1]}):
            assert fetch(f"{url}/graphs/recapture", bad)[0] == 400
        _, report = fetch_json(f"{url}/graphs")
        assert report["graphs"][0]["replays"] > 0
        assert report["steps"] == {"total": 60, "replayed": 60, "eager": {}}


def test_a_port_in_use_is_one_line(tiny):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        command = [sys.executable, "-m", "ritorno", "serve", tiny, "--port", str(port)]
        ended = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert ended.returncode == 1
    assert ended.stderr == f"error: cannot listen on 127.0.0.1:{port}: Address already in use\n"
