"""Servers that share prefixes through a store, with vLLM's handshake."""

import json
import os
import shutil
import subprocess

import pytest

from tests.support.checkpoints import random_prompt
from tests.support.client import fetch, fetch_json
from tests.support.command import serving, wait_for

BODY = {"prompt": random_prompt(200), "seed": 1, "logprobs": 5, "ignore_eos": True}
TO_PREFILL = {"do_remote_decode": True, "do_remote_prefill": False, "remote_host": None}


@pytest.fixture
def redis(tmp_path_factory):
    """Gives its URL and its process. It listens only on a file."""
    if not shutil.which("redis-server"):
        assert not os.environ.get("CI"), "redis-server is missing"
        pytest.skip("redis-server is not installed")
    socket = tmp_path_factory.mktemp("r") / "s"
    command = ["redis-server", "--port", "0", "--unixsocket", socket, "--save", ""]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        try:
            wait_for(socket.exists)
            yield f"unix://{socket}", process
        finally:
            process.kill()


def transfer(role, **store):
    config = {"kv_connector": "NixlConnector", "kv_role": role, "kv_connector_extra_config": store}
    return "--kv-transfer-config", json.dumps(config)


def complete(url, key=None, **fields):
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    status, reply = fetch_json(f"{url}/v1/completions", BODY | fields, headers=headers)
    assert status == 200, reply
    return reply, reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_one_server_prefills_and_another_decodes_or_else_recomputes(tiny_family, tmp_path, redis):
    folder, (store, redis_process) = tiny_family("qwen3_5_text"), redis
    with (
        serving(tmp_path / "p", folder, *transfer("kv_producer", url=store)) as (producer, _),
        serving(tmp_path / "d", folder, *transfer("kv_consumer", url=store)) as (consumer, _),
    ):

        def through_both(prompt):
            first, _ = complete(
                producer, prompt=prompt, max_tokens=1, kv_transfer_params=TO_PREFILL
            )
            reply, cached = complete(
                consumer, prompt=prompt, kv_transfer_params=first["kv_transfer_params"]
            )
            assert reply["choices"] == complete(producer, prompt=prompt)[0]["choices"]
            return cached

        assert through_both(random_prompt(200)) == 192
        text = fetch(f"{consumer}/metrics")[1].decode()
        assert 'tier="shared"} 192.0' in text and "vllm:external_prefix_cache_hits_total" in text
        assert "kv_transfer_params" not in (tmp_path / "d").read_text()
        asked = BODY | {"kv_transfer_params": TO_PREFILL}
        assert fetch(f"{consumer}/v1/completions", asked)[0] == 400

        # What the store has lost is written again, though the producer need not compute it.
        assert fetch(f"{consumer}/reset_prefix_cache?reset_external=true", {})[0] == 200
        assert through_both(random_prompt(200)) == 192
        redis_process.kill()
        assert through_both(random_prompt(150)) == 0
    assert "the shared tier failed" in (tmp_path / "d").read_text()


def test_a_key_keeps_its_own_prefixes_over_a_restart_whatever_its_place(tiny, tmp_path):
    flags = *transfer("kv_both", shared_storage_path=str(tmp_path)), "--api-key"
    with serving(tmp_path / "log", tiny, *flags, "first", "second") as (url, process):
        cold, _ = complete(url, "first")
        process.terminate()
        assert process.wait(30) == 0
    with serving(tmp_path / "log", tiny, *flags, "second", "first") as (url, _):
        assert complete(url, "second")[1] == 0
        reply, cached = complete(url, "first")
    assert (reply["choices"], cached) == (cold["choices"], 192)
