import os
import time
from unittest import mock

import numpy as np
import pytest

from ritorno.devices.base import host
from ritorno.ir.buffers import DType
from tests.support.device import Device

GIB = 2**30


def lay_out(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 16),
        ({"proc/self/cgroup": "0::/\n", "sys/fs/cgroup/cpu.max": "max 100000\n"}, 16),
        ({"proc/self/cgroup": "0::/a/b\n", "sys/fs/cgroup/a/cpu.max": "250000 100000\n"}, 3),
        (
            {
                "proc/self/cgroup": "3:cpu,cpuacct:/docker/abc\n",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "200000\n",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000\n",
            },
            2,
        ),
    ],
)
def test_cores_honour_affinity_and_the_cgroup_quota(tmp_path, monkeypatch, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)), raising=False)
    assert host.usable_cores(lay_out(tmp_path, files)) == cores


def test_memory_honours_the_cgroup_limit_and_counts_cached_files_as_free(tmp_path):
    files = {
        "proc/meminfo": f"MemTotal: 1 kB\nMemAvailable:   {64 * 2**20} kB\n",
        "proc/self/cgroup": "0::/\n",
        "sys/fs/cgroup/memory.max": "max\n",
        "sys/fs/cgroup/memory.current": f"{3 * GIB}\n",
        "sys/fs/cgroup/memory.stat": f"anon 5\ninactive_file {GIB}\nactive_file 0\n",
    }
    assert host.available_memory_bytes(lay_out(tmp_path, files)) == 64 * GIB
    lay_out(tmp_path, {"sys/fs/cgroup/memory.max": f"{8 * GIB}\n"})
    assert host.available_memory_bytes(tmp_path) == 6 * GIB


def test_numa_nodes_list_the_cores_that_may_be_used(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 4, 5, 9}, raising=False)
    lists = {0: "0-1,8-9\n", 1: "2-3\n", 2: "4,6-7\n", 3: "\n"}
    files = {f"sys/devices/system/node/node{n}/cpulist": text for n, text in lists.items()}
    assert host.numa_nodes(tmp_path) == []
    assert host.numa_nodes(lay_out(tmp_path, files)) == [[0, 1, 9], [4]]


@pytest.mark.parametrize(("rows", "outputs"), [(1, 8192), (32, 2560), (512, 960)])
def test_a_product_has_a_few_tiles_for_each_of_64_threads_and_the_same_bits(normal, rows, outputs):
    source, weight, results = normal(rows, 40), normal(outputs, 40), []
    for threads in (1, 64):
        device = Device(threads=threads)
        operands = device.live(source), device.matrix(weight, DType.FLOAT32)
        replay = device.capture(lambda ops, operands=operands: ops.linear(*operands))
        with mock.patch.object(device.backend, "run", wraps=device.backend.run) as run:
            results.append(replay())
    _, product = device.backend.time_tiles(*run.call_args.args)
    assert len(product.tile_seconds) >= 3 * 64
    assert (results[0] == results[1]).all()


def test_far_more_threads_than_cores_lose_no_tile_asleep_or_awake(normal):
    device = Device(threads=16)
    rows = normal(100, 4)
    source, indices = device.live(rows), device.live(np.roll(np.arange(100), 1), DType.INT32)

    def chain(ops):
        out = source
        for _ in range(37):
            out = ops.gather(out, indices)
        return out

    replay = device.capture(chain)
    for number in range(200):
        time.sleep(number % 4 * 0.001)
        assert (replay() == np.roll(rows, 37, axis=0)).all()
