"""Ranks that use the network. test_hosts.py runs these in a network namespace."""

import itertools
import os
import signal
import subprocess
from contextlib import contextmanager

import numpy as np
import psutil
import pytest

from ritorno.core.errors import ConfigError, EngineError
from tests.support import namespace
from tests.support.checkpoints import random_prompt, with_tensor_value
from tests.support.client import fetch_json
from tests.support.command import PYTHON, after, serving
from tests.support.hosts import HERE, other_host
from tests.support.models import exact, fingerprints, small_llm
from tests.support.ranks import flags_of, followers_of, on_ranks

assert namespace.has_only_loopback(), "run these through test_hosts.py"

PROMPTS = [random_prompt(40), random_prompt(3)]
PORTS = itertools.count(29600)


@pytest.fixture(scope="module")
def there():
    with other_host() as prefix:
        yield prefix


def words_of(flags):
    words = (f"--{name.replace('_', '-')}={value}" for name, value in flags.items())
    return [word.removesuffix("=True") for word in words]


@contextmanager
def headless(there, folder, flags, program=(PYTHON, "-m", "ritorno")):
    """Gives the flags that say where to meet, and the process of host 1."""
    meeting = {"nnodes": 2, "master_addr": HERE, "master_port": next(PORTS)}
    words = words_of({"num_gpu_blocks_override": 128, "threads": 1} | flags | meeting)
    command = [*there, *program, "serve", folder, "--headless", "--node-rank=1", *words]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield meeting, process
        finally:
            process.kill()


def test_a_server_on_two_hosts_answers_as_one_process_does(there, tiny_family, tmp_path):
    folder, sizes = tiny_family("qwen3_moe"), flags_of("tp2 pp2")
    body = {"prompt": PROMPTS, "seed": 1, "logprobs": 3}
    with serving(tmp_path / "plain", folder) as (url, _):
        expected = fetch_json(f"{url}/v1/completions", body)[1]["choices"]
    with headless(there, folder, sizes) as (meeting, other):
        flags = words_of(sizes | meeting | {"num_gpu_blocks_override": 128})
        with serving(tmp_path / "log", folder, *flags) as (url, process):
            assert fetch_json(f"{url}/v1/completions", body)[1]["choices"] == expected
            sockets = psutil.Process(process.pid).net_connections()
            assert {one.laddr.ip for one in sockets if one.status == "LISTEN"} == {
                "127.0.0.1",
                HERE,
            }
            (child,) = followers_of(other.pid)
            process.terminate()
            assert process.wait(30) in (0, -signal.SIGTERM), (tmp_path / "log").read_text()
        assert other.wait(30) == 0, other.stderr.read()
        assert not child.is_running()


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=str)
def test_experts_keep_their_bits_until_the_other_host_is_lost(
    there, tiny_family, monkeypatch, fault
):
    monkeypatch.setattr("ritorno.ranks.leader.SILENT_SECONDS", 2)
    folder = tiny_family("qwen3_moe")
    expected = fingerprints(small_llm(folder).generate(PROMPTS, exact()))
    with headless(there, folder, flags_of("tp2 ep") | {"no_speculate": True}) as (meeting, other):
        llm = on_ranks(folder, "tp2 ep", **meeting)
        assert fingerprints(llm.generate(PROMPTS, exact())) == expected
        llm.update_weights(folder)
        assert fingerprints(llm.generate(PROMPTS, exact())) == expected
        other.send_signal(fault)
        with pytest.raises(EngineError, match="lost"):
            llm.generate(PROMPTS, exact())
        other.send_signal(signal.SIGCONT)
        assert other.wait(30) in (1, -signal.SIGKILL)


@pytest.mark.parametrize("what", ["the model", "--dtype", "the version", "the instruction set"])
def test_a_host_that_differs_cannot_join(there, tiny, tmp_path, what):
    folder, flags, statement = tiny, flags_of("tp2") | {"no_speculate": True}, ""
    if what == "the model":
        folder = with_tensor_value(tiny, tmp_path / "other", "model.norm.weight", 0, 0.5)
    elif what == "--dtype":
        flags["dtype"] = "float16"
    elif what == "the version":
        statement = "import ritorno.ranks.terms as t; t.metadata.version = lambda name: '9.0'"
    else:
        statement = "import os; os.environ['RITORNO_ISA'] = 'portable'"
    with headless(there, folder, flags, after(statement)) as (meeting, other):
        with pytest.raises(ConfigError, match=f"rank 1 cannot join, since {what}"):
            on_ranks(tiny, "tp2", **meeting)
        assert other.wait(30) == 1
        assert f"cannot join, since {what}" in other.stderr.read()


def test_a_host_that_never_comes_is_named(tiny):
    with pytest.raises(EngineError, match="rank 1 was lost, or never joined"):
        on_ranks(tiny, "tp2", nnodes=2, distributed_timeout_seconds=1)


def test_the_cuda_back_end_under_the_interpreter(tiny_family, cuda_llm):
    """Gloo stands in for NCCL. Its kernels' sums depend on a matrix's shape, so bits may differ."""
    params, before = exact(2, temperature=0, logprobs=1), followers_of(os.getpid())
    llm = cuda_llm("qwen3_moe", dtype="float32", **flags_of("tp2 pp2 ep"))
    ours, expected = (
        [[one.logprob for step in result.outputs[0].logprobs for one in step.values()]]
        for model in (llm, small_llm(tiny_family("qwen3_moe")))
        for result in model.generate(PROMPTS[1:], params)
    )
    np.testing.assert_allclose(ours, expected, atol=1e-3)
    assert llm.graph_report()["steps"]["replayed"] == 2
    ranks = [psutil.Process(), *({*followers_of(os.getpid())} - {*before})]
    sockets = [one for rank in ranks for one in rank.net_connections() if one.status == "LISTEN"]
    assert {one.laddr.ip for one in sockets} == {"127.0.0.1"}
