"""Ranks on one host: through the commands, and when one of them ends."""

import gc
import json
import os
import signal
import subprocess
import threading

import openai
import psutil
import pytest

from ritorno.core.errors import EngineError
from ritorno.runner.network import Network
from tests.support.batches import replies, request_lines
from tests.support.checkpoints import random_prompt
from tests.support.client import fetch_json
from tests.support.command import PYTHON, ritorno, serving, wait_for
from tests.support.models import exact, fingerprints
from tests.support.ranks import followers_of, on_ranks

FLAGS = "--served-model-name", "tiny", "--hf-overrides.max_position_embeddings", "32768"
BODY = {"prompt": random_prompt(9), "seed": 1, "logprobs": 3}


def have_ended(processes):
    return all(not one.is_running() or one.status() == psutil.STATUS_ZOMBIE for one in processes)


def test_a_server_answers_as_one_process_does_and_listens_only_for_http(tiny, tmp_path):
    answers = []
    for flags in ((), ("-tp", 2, "-pp", 2)):
        with serving(tmp_path / "log", tiny, *flags) as (url, process):
            answer = fetch_json(f"{url}/v1/completions", BODY)[1]
            answers.append((answer["choices"], answer["system_fingerprint"]))
            followers = followers_of(process.pid)
            assert not [one for rank in followers for one in rank.net_connections()]
            process.terminate()
            assert process.wait(30) in (0, -signal.SIGTERM)
    assert answers[0] == answers[1]
    assert len(followers) == 3 and have_ended(followers)


def test_a_rank_that_is_killed_fails_the_requests_and_ends_the_server(tiny, tmp_path):
    with serving(log := tmp_path / "log", tiny, *FLAGS, "-tp", 3) as (url, process):
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)
        long = {"max_tokens": 30000, "extra_body": {"ignore_eos": True}}
        stream = client.completions.create(model="tiny", prompt="a", stream=True, **long)
        next(stream)
        (followers := followers_of(process.pid))[1].kill()
        with pytest.raises(openai.APIError, match="rank 2 was lost: it was killed by signal 9"):
            list(stream)
        assert process.wait(30) == 1, log.read_text()
    assert have_ended(followers)


def test_an_idle_server_notices_too(tiny, tmp_path):
    with serving(log := tmp_path / "log", tiny, "-pp", 2) as (_, process):
        followers_of(process.pid)[0].kill()
        assert process.wait(30) == 1
    assert "rank 1 was lost" in log.read_text()


def test_a_leader_that_is_killed_leaves_nothing(tiny, tmp_path):
    shared = os.listdir("/dev/shm")
    with serving(tmp_path / "log", tiny, "-tp", 2) as (_, process):
        followers = followers_of(process.pid)
    wait_for(lambda: have_ended(followers), 30)
    assert not [name for name in os.listdir("/dev/shm") if "ritorno" in name and name not in shared]


def test_a_rank_that_hangs_is_given_up(tiny, monkeypatch):
    monkeypatch.setattr("ritorno.ranks.leader.SILENT_SECONDS", 2)
    before = followers_of(os.getpid())
    llm = on_ranks(tiny, "tp2")
    (follower,) = {*followers_of(os.getpid())} - {*before}
    follower.suspend()
    for _ in range(2):
        with pytest.raises(EngineError, match=r"rank 1 was lost.* has not answered for 2 seconds"):
            llm.generate(random_prompt(5), exact())
    wait_for(lambda: have_ended([follower]))


def test_a_dropped_model_ends_its_ranks_and_closes_its_files(tiny):
    gc.collect()
    process = psutil.Process()
    before = followers_of(process.pid), process.num_fds(), threading.active_count()
    llm = on_ranks(tiny, "tp2 pp2")
    llm.generate(random_prompt(5), exact())
    del llm
    gc.collect()
    assert (followers_of(process.pid), process.num_fds(), threading.active_count()) == before


def test_ctrl_c_inside_a_step_leaves_the_ranks_in_step(tiny, monkeypatch):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    llm, load = on_ranks(tiny, "tp2"), Network.load
    expected = fingerprints(llm.generate(random_prompt(5), exact()))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(
            Network, "load", lambda *both: signal.raise_signal(signal.SIGINT) or load(*both)
        )
        llm.generate(random_prompt(6), exact())
    assert fingerprints(llm.generate(random_prompt(5), exact())) == expected


def test_a_batch_is_the_same(tiny, tmp_path, capsys):
    (requests := tmp_path / "in").write_text("\n".join(request_lines(6)))
    for name, flags in (("one", ()), ("two", ("-tp", 2))):
        files = "-i", requests, "-o", tmp_path / name
        assert ritorno(capsys, "run-batch", tiny, *FLAGS[:2], *files, *flags).code == 0
    assert replies(tmp_path / "one") == replies(tmp_path / "two")


def test_graphs_show_lists_the_collectives(tiny, capsys):
    outcome = ritorno(capsys, "graphs", "show", tiny, "-tp", 2, "-pp", 2)
    assert outcome.code == 0 and "AllGather" in outcome.out and "Transfer" in outcome.out


def test_graphs_verify_names_the_rank_whose_graph_is_wrong(tiny, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\n"
        "if 'ritorno.engine.follower' in sys.orig_argv:\n"
        "    from ritorno.graphs.recorder import Recorder\n"
        "    import dataclasses\n"
        "    capture = Recorder._capture\n"
        "    def wrong(self, launches):\n"
        "        at = [one.name for one in launches].index('RmsNorm')\n"
        "        changed = dataclasses.replace(launches[at], epsilon=0.5)\n"
        "        return capture(self, [*launches[:at], changed, *launches[at + 1 :]])\n"
        "    Recorder._capture = wrong\n"
    )
    sizes = "-cc", json.dumps({"cudagraph_capture_sizes": [2]}), "--num-gpu-blocks-override", "40"
    command = PYTHON, "-m", "ritorno", "graphs", "verify", tiny, "-tp", "2", *sizes
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    ended = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert ended.returncode == 1
    assert "on rank 1, launch 5 (RmsNorm) is the first whose output differs" in ended.stdout
