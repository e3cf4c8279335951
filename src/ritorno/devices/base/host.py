"""This process on its host: the cores and memory that it may use, inside a container too, and its
garbage collector."""

import contextlib
import gc
import math
import os
import re
import resource
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ritorno.core.errors import ConfigError
from ritorno.core.units import readable_bytes
from ritorno.ir.splits import Split


def usable_cores(root: Path = Path("/")) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limits = [cores or 1]
    for group in _cgroups(root, "cpu"):
        quota = _numbers(group / "cpu.max") or [
            *_numbers(group / "cpu.cfs_quota_us"),
            *_numbers(group / "cpu.cfs_period_us"),
        ]
        if len(quota) == 2 and quota[0] > 0:
            limits.append(math.ceil(quota[0] / quota[1]))
    return min(limits)


def numa_nodes(root: Path = Path("/")) -> list[list[int]]:
    """List the cores that this process may use in each NUMA node that has some."""
    nodes = []
    for folder in sorted(root.glob("sys/devices/system/node/node[0-9]*")):
        spans = re.findall(r"(\d+)(?:-(\d+))?", _text(folder / "cpulist"))
        own = {core for first, last in spans for core in range(int(first), int(last or first) + 1)}
        nodes.append(sorted(own & os.sched_getaffinity(0)))
    return [cores for cores in nodes if cores]


@dataclass(frozen=True)
class Share:
    """One rank's part of a host."""

    rank: int = 0
    ranks: int = 1
    busy_ranks: int = 1
    """Those that compute at the same time."""

    def cores(self) -> int:
        return max(usable_cores() // self.busy_ranks, 1)

    def nodes(self, nodes: list[list[int]]) -> list[list[int]]:
        """Cut the NUMA nodes' cores down to its own. With one node, threads may run anywhere."""
        if len(nodes) < 2:
            return []
        cores = [core for node in nodes for core in node]
        (run,) = Split.evenly(len(cores), self.busy_ranks).runs[self.rank % self.busy_ranks]
        own = {cores[at] for at in run}
        return [sorted(own.intersection(node)) for node in nodes if own.intersection(node)]


EVERYTHING = Share()


def available_memory_bytes(root: Path = Path("/")) -> int:
    kilobytes = _named_number(root / "proc/meminfo", "MemAvailable:")
    limits = [kilobytes * 1024 or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for group in _cgroups(root, "memory"):
        for limit_file, usage_file, prefix in (
            ("memory.max", "memory.current", ""),
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
        ):
            limit, usage = _numbers(group / limit_file), _numbers(group / usage_file)
            if limit and usage:
                # Cached files, such as the checkpoint just read, give way under pressure.
                cached = sum(
                    _named_number(group / "memory.stat", prefix + name)
                    for name in ("active_file", "inactive_file")
                )
                limits.append(max(0, limit[0] - usage[0] + cached))
    for kind, used in ((resource.RLIMIT_AS, "VmSize:"), (resource.RLIMIT_DATA, "VmData:")):
        if (soft := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:  # As `ulimit` sets it.
            limits.append(max(0, soft - 1024 * _named_number(root / "proc/self/status", used)))
    return min(limits)


def out_of_memory(cause: str) -> ConfigError:
    return ConfigError(
        f"there is too little memory: {cause}, and {readable_bytes(available_memory_bytes())} is "
        "available; free some, raise the limit, or lower --kv-cache-memory-bytes"
    )


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup and its ancestors, in version 1 or 2."""
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            relative = Path(path.lstrip("/"))
            for group in (relative, *relative.parents):
                yield root / "sys/fs/cgroup" / controllers / group


def _text(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text()
    return ""


def _numbers(path: Path) -> list[int]:
    """Empty if the file is missing or says "max"."""
    with contextlib.suppress(ValueError):
        return [int(word) for word in _text(path).split()]
    return []


def _named_number(path: Path, name: str) -> int:
    match = re.search(rf"^{name}\s+(\d+)", _text(path), re.MULTILINE)
    return int(match[1]) if match else 0


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
