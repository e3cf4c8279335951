"""Placement and routing. What needs a running Ray is in on_ray.py, which the last test runs."""

import json
from pathlib import Path

import pytest

from ritorno.cluster.affinity import Affinity, wishes_of
from ritorno.core.config import EngineConfig
from ritorno.core.errors import ConfigError
from ritorno.ranks.placement import place
from tests.support import namespace

NODES = [{"CPU": 8}, {"CPU": 5}]


@pytest.mark.parametrize(("engines", "threads"), [(1, 8), (2, 5), (3, 4), (13, 1)])
def test_engines_get_as_many_threads_as_fit(engines, threads):
    placement = place(EngineConfig(), engines, NODES)
    assert (placement.cpus, placement.config.threads, placement.accelerators) == (
        threads,
        threads,
        {},
    )


def test_engines_get_a_gpu_each_or_a_clear_refusal():
    assert place(EngineConfig(), 2, [{"CPU": 8, "GPU": 2}]).actor_options["num_gpus"] == 1
    with pytest.raises(ConfigError, match="3 engines need a GPU each, and Ray has 2"):
        place(EngineConfig(), 3, [{"CPU": 8, "GPU": 2}])
    with pytest.raises(ConfigError, match="--device is hpu"):
        place(EngineConfig(device="hpu"), 2, NODES)
    with pytest.raises(ConfigError, match="2 engines of 6 threads do not fit"):
        place(EngineConfig(threads=6), 2, NODES)


def test_an_engine_reserves_for_its_ranks_unless_ray_starts_them():
    two = EngineConfig(tensor_parallel_size=2)
    assert (place(two, 2, NODES).cpus, place(two, 2, NODES).config.threads) == (4, 2)
    assert place(two, 1, [{"CPU": 8, "GPU": 2}]).actor_options["num_gpus"] == 2
    with pytest.raises(ConfigError, match="need 2 GPUs on one node each"):
        place(two, 1, [{"CPU": 8, "GPU": 1}] * 2)
    spread = EngineConfig(tensor_parallel_size=2, distributed_executor_backend="ray")
    assert place(spread, 1, [{"CPU": 8, "GPU": 1}] * 2).actor_options["num_gpus"] == 1


def test_a_prefix_keeps_to_its_replica_unless_that_is_overloaded_or_down():
    affinity = Affinity()

    def choose(text, loads, **more):
        body = json.dumps({"messages": [{"role": "user", "content": text}], **more})
        return affinity.choose(
            wishes_of("/v1/chat/completions", body.encode()).prefixes, loads, slack=4
        )

    assert choose("a" * 500, {0: 1, 1: 0}) == 1
    assert choose("a" * 300 + "b" * 300, {0: 0, 1: 3}) == 1
    assert choose("b" * 500, {0: 0, 1: 3}) == 0
    assert choose("a" * 500, {0: 0, 1: 3}, cache_salt="mine") == 0
    assert choose("a" * 500, {0: 0, 1: 4}) == 0
    assert choose("a" * 500, {1: 9}) == 1
    assert {choose("short", {0: 0, 1: 0}) for _ in range(2)} == {0, 1}


def test_on_a_real_ray():
    namespace.run_tests(Path(__file__).with_name("on_ray.py"))
