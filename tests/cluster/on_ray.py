"""Serving and batches on a real Ray. test_cluster.py runs these in a network namespace."""

import contextlib
import operator
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest

from ritorno.cluster.connection import local_environment
from tests.support import ALL_CASES, namespace
from tests.support.adapters import save_adapter
from tests.support.batches import replies, request_lines
from tests.support.checkpoints import random_prompt
from tests.support.client import fetch, fetch_json, metrics
from tests.support.command import after, ritorno, serving, wait_for
from tests.support.ranks import followers_of

assert namespace.has_only_loopback(), "run these through test_cluster.py"

FLAGS = "--served-model-name", "tiny", "--hf-overrides.max_position_embeddings", "32768"
RITORNO = sys.executable, "-m", "ritorno"
# In a process of its own, since Ray reads the environment when it is imported.
TWO_NODES = """
from ray.cluster_utils import Cluster
cluster = Cluster()
for _ in range(2):
    cluster.add_node(num_cpus=1, object_store_memory=100 << 20, include_dashboard=False)
cluster.wait_for_nodes()
print(cluster.address, flush=True)
try:
    input()
except EOFError:
    cluster.shutdown()
"""
FATAL_LINES = """
import os
from ritorno.cluster import batches
class Worker(batches.Worker):
    def __call__(self, row):
        return os._exit(1) if b"fatal" in row["block"] else super().__call__(row)
batches.Worker = Worker
"""


@pytest.fixture(autouse=True)
def nothing_is_sent_elsewhere():
    yield
    assert namespace.packets_for_elsewhere() == 0


@pytest.fixture(scope="class")
def cluster(tmp_path_factory):
    """The flags that use it, and the process that started it."""
    with pytest.MonkeyPatch.context() as patch:
        for name, value in local_environment(tmp_path_factory.mktemp("home")).items():
            patch.setenv(name, value)
        patch.setenv("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "1")
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([sys.executable, "-c", TWO_NODES], **pipes) as process:
            address = process.stdout.readline().strip()
            yield (
                ("--data-parallel-size", "2", "--ray-address", address),
                psutil.Process(process.pid),
            )


def workers(parent, title):
    found = []
    for child in parent.children(recursive=True):
        with contextlib.suppress(psutil.Error):
            found += [child] * (title in " ".join(child.cmdline()))
    return found


def client_of(url):
    return openai.OpenAI(base_url=f"{url}/v1", api_key="secret", max_retries=0)


def ask(url, seed, max_tokens=20, prompt=None, **options):
    return client_of(url).completions.create(
        model="tiny",
        prompt=prompt or random_prompt(40, seed),
        seed=seed,
        max_tokens=max_tokens,
        extra_body={"ignore_eos": True},
        **options,
    )


def adapted(url, name):
    """Gives an adapter's reply, or the status of its refusal. Idle engines take turns."""
    body = {"model": name, "prompt": "a", "max_tokens": 3, "temperature": 0, "logprobs": 0}
    answers = [fetch_json(f"{url}/v1/completions", body) for _ in range(4)]
    (outcome,) = {str(reply["choices"]) if status == 200 else status for status, reply in answers}
    return outcome


def text_of(stream):
    try:
        return "".join(chunk.choices[0].text for chunk in stream)
    except openai.APIError as error:
        return error


def each_engine(url, name):
    return [metrics(url, engine=number).get(f"vllm:{name}") for number in "01"]


class TestOnTwoNodes:
    def test_serving(self, cluster, tiny, tmp_path):
        flags, ray = cluster
        with serving(tmp_path / "plain", tiny, *FLAGS) as (url, _):
            expected = [ask(url, seed, logprobs=2).choices for seed in range(12)]
            long_texts = [ask(url, seed, 4000).choices[0].text for seed in (20, 21)]
        for seed, name in enumerate(["first", "gone", "new"]):
            save_adapter(tiny, tmp_path / name, seed)
        flags += "--enable-lora", "--lora-modules", f"a={tmp_path}/first", f"b={tmp_path}/gone"
        with serving(tmp_path / "log", tiny, *FLAGS, *flags) as (url, process):
            assert len({one.ppid() for one in workers(ray, "ServeReplica")}) == 2
            with ThreadPoolExecutor(12) as pool:
                assert [
                    *pool.map(lambda seed: ask(url, seed, logprobs=2).choices, range(12))
                ] == expected
            assert text_of(ask(url, 3, stream=True)) == expected[3][0].text
            assert (
                fetch_json(f"{url}/v1/completions", {"prompt": []})[1]["error"]["param"] == "prompt"
            )
            self.check_views_cover_both_engines(url)
            self.check_prefixes_keep_to_an_engine(url)
            self.check_many_streams_run_and_abort(url)
            self.check_stored_responses_are_found_on_either_engine(url)
            body = {"lora_name": "a", "lora_path": f"{tmp_path}/new", "load_inplace": True}
            before = adapted(url, "a")
            assert fetch(f"{url}/v1/load_lora_adapter", body)[0] == 200
            assert fetch(f"{url}/v1/unload_lora_adapter", {"lora_name": "b"})[0] == 200
            shutil.rmtree(tmp_path / "new")
            assert before != (replaced := adapted(url, "a"))

            streams = [ask(url, seed, 4000, stream=True) for seed in (20, 21)]
            workers(ray, "ServeReplica")[0].kill()
            outcomes = [text_of(stream) for stream in streams]
            assert sorted(map(operator.eq, outcomes, long_texts)) == [False, True]
            assert any("was lost" in one.message for one in outcomes if isinstance(one, Exception))
            assert [ask(url, seed, logprobs=2).choices for seed in range(4)] == expected[:4]
            wait_for(lambda: None not in each_engine(url, "generation_tokens_total"), 120)
            assert [ask(url, seed, logprobs=2).choices for seed in range(4, 8)] == expected[4:8]
            assert (adapted(url, "a"), adapted(url, "b")) == (replaced, 404)

            last = ask(url, 20, 4000, stream=True)
            process.terminate()
            assert (text_of(last), process.wait(120)) == (long_texts[0], 0)
        wait_for(lambda: not workers(ray, "ServeReplica"))

    def check_stored_responses_are_found_on_either_engine(self, url):
        responses, short = client_of(url).responses, {"model": "tiny", "max_output_tokens": 2}
        firsts = [responses.create(**short, input="a") for _ in range(2)]
        assert {first.id[:9] for first in firsts} == {"resp_0000", "resp_0001"}
        for first in firsts * 2:
            second = responses.create(**short, input="b", previous_response_id=first.id)
            assert (
                responses.retrieve(second.id).usage.input_tokens > 2 * first.usage.input_tokens - 20
            )
            assert len(responses.input_items.list(second.id, limit=1).data) == 1
            responses.delete(second.id)
        body = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 2}
        assert fetch_json(f"{url}/v1/messages", body)[1]["usage"]["output_tokens"] == 2

    def check_views_cover_both_engines(self, url):
        tokens, report = each_engine(url, "generation_tokens_total"), fetch_json(f"{url}/graphs")[1]
        assert (sum(tokens), min(tokens) > 0, report["replicas"]) == (13 * 20, True, 2)
        assert report["steps"]["replayed"] == metrics(url)["ritorno:graph_replays_total"]
        assert report["steps"]["replayed"] == sum(graph["replays"] for graph in report["graphs"])

    def check_prefixes_keep_to_an_engine(self, url):
        def cached(last):
            usage = ask(url, 0, 1, [*random_prompt(64), last]).usage
            return usage.prompt_tokens_details.cached_tokens

        assert [cached(last) for last in range(4)] == [0, 64, 64, 64]
        assert fetch(f"{url}/reset_prefix_cache", {})[0] == 200
        assert cached(5) == 0

    def check_many_streams_run_and_abort(self, url):
        streams = [ask(url, seed, 30_000, stream=True) for seed in range(40, 56)]
        assert each_engine(url, "num_requests_running") == [8, 8]
        for stream in streams:
            stream.close()
        wait_for(lambda: metrics(url, finished_reason="abort")["vllm:request_success_total"] == 16)
        wait_for(lambda: each_engine(url, "kv_cache_usage_perc") == [0, 0])

    def test_ray_starts_a_models_ranks(self, cluster, tiny, tmp_path, monkeypatch):
        (*_, address), ray = cluster
        monkeypatch.setenv("RAY_ADDRESS", address)
        with serving(tmp_path / "plain", tiny, *FLAGS) as (url, _):
            expected = ask(url, 1, logprobs=2).choices
        ranks = "-tp", 2, "--distributed-executor-backend", "ray"
        with serving(log := tmp_path / "log", tiny, *FLAGS, *ranks) as (url, process):
            assert ask(url, 1, logprobs=2).choices == expected
            assert len(workers(ray, "_follow")) == 1 and not followers_of(process.pid)
            process.terminate()
            assert process.wait(60) == 0, log.read_text()
        wait_for(lambda: not workers(ray, "_follow"))

    @pytest.mark.skipif(not ALL_CASES, reason="Ray Serve must start once more")
    def test_a_replica_has_ray_start_its_ranks(self, cluster, tiny, tmp_path):
        (*_, address), ray = cluster
        ranks = "-pp", 2, "--distributed-executor-backend", "ray", "--ray-address", address
        with serving(tmp_path / "log", tiny, *FLAGS, *ranks) as (url, process):
            assert ask(url, 1).usage.completion_tokens == 20
            assert len(workers(ray, "_follow")) == 1
            process.terminate()
            assert process.wait(120) == 0
        wait_for(lambda: not workers(ray, "_follow"))

    def test_a_batch_survives_a_killed_worker(self, capsys, cluster, tiny, tmp_path):
        flags, ray = cluster
        slow = [
            line.replace('"max_tokens": 5', '"max_tokens": 300').replace('"seed"', '"unused"')
            for line in request_lines(120)
        ]
        (tmp_path / "in").write_text("\n".join(["{", *slow]))
        common = [
            "run-batch",
            "-i",
            tmp_path / "in",
            "--model",
            tiny,
            "--seed",
            "1",
            "--max-num-seqs",
            "2",
        ]
        assert ritorno(capsys, *common, "-o", tmp_path / "one").code == 0
        output = tmp_path / "two"
        with subprocess.Popen([*RITORNO, *common, "-o", output, *flags]) as process:
            wait_for(lambda: output.exists() and output.read_bytes().count(b"\n") > 8, 120)
            workers(ray, "MapWorker")[0].kill()
            assert output.read_bytes().count(b"\n") < 100
        assert process.returncode == 0
        assert replies(output) == replies(tmp_path / "one")

    @pytest.mark.skipif(not ALL_CASES, reason="four workers must die, one after another")
    def test_a_line_that_kills_its_worker_gets_an_error_record(self, cluster, tiny, tmp_path):
        lines = request_lines(6)
        (tmp_path / "in").write_text("\n".join([lines[0].replace("fox", "fatal"), *lines[1:]]))
        files = "-i", tmp_path / "in", "-o", tmp_path / "out"
        command = [*after(FATAL_LINES), "run-batch", *files, "--model", tiny, *cluster[0]]
        subprocess.run(command, check=True, timeout=400)
        (_, error), *others = replies(tmp_path / "out")
        assert error["message"] == "line 1: its worker died on each of 4 tries"
        assert [len(choices) for _, choices in others] == [2] * 5


def test_without_an_address_a_local_ray_starts_and_stops(tiny, tmp_path):
    flags = "-dp", 2, "-pp", 2, "--api-key", "secret"
    with serving(tmp_path / "log", tiny, *FLAGS, *flags) as (url, process):
        assert len(workers(psutil.Process(1), "ritorno.engine.follower")) == 2
        assert ask(url, 0).usage.completion_tokens == 20
        assert [fetch(url + path)[0] for path in ("/", "/health", "/metrics", "/v1/models")] == [
            200,
            200,
            401,
            401,
        ]
        process.terminate()
        assert process.wait(120) == 0
    wait_for(lambda: not workers(psutil.Process(1), "ray::"))
    wait_for(lambda: not workers(psutil.Process(1), "ritorno.engine.follower"))
    assert "Traceback" not in (tmp_path / "log").read_text()


def test_a_bad_checkpoint_is_one_line(tmp_path):
    command = [*RITORNO, "serve", tmp_path, "--data-parallel-size", "2", "--port", "0"]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert (ended.returncode, "Traceback" in ended.stderr) == (1, False)
    assert "config.json" in ended.stderr.splitlines()[-1]
