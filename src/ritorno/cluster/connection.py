"""Joins a Ray cluster or starts a local one, and decides what each engine reserves there."""

import logging
import os
import site
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

from ritorno.api.checkpoints import check_text_flags
from ritorno.core.config import EngineConfig
from ritorno.core.errors import ConfigError
from ritorno.devices.base import host

_OBJECT_STORE_BYTES = 256 << 20


@dataclass(frozen=True)
class Placement:
    """Of each engine."""

    config: EngineConfig
    cpus: int
    gpus: int

    def config_on_this_node(self) -> EngineConfig:
        """Engines that share a node share its memory as they share its cores."""
        if self.gpus:
            return self.config
        return replace(self.config, memory_share=min(1, self.cpus / host.usable_cores()))


def local_environment(home: Path) -> dict[str, str]:
    """Keeps a Ray that starts under it on loopback. Even with usage statistics off, Ray asks the
    clouds' metadata addresses about its host, unless the home folder describes a cluster."""
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return {
        "HOME": str(home),
        "XDG_CACHE_HOME": str(cache),  # Models and packages stay where they are.
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "",  # A head node would report that it reports nothing.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }


@contextmanager
def connected(config: EngineConfig, engines: int, address: str | None) -> Iterator[Placement]:
    """Ray reads some of its settings on import, so nothing may import it before this."""
    if not find_spec("ray"):
        raise ConfigError("--data-parallel-size needs Ray, from `pip install '.[ray]'`")
    check_text_flags(replace(config, allowed_local_media_path=None))  # That folder is the nodes'.
    address = address or "local"
    with ExitStack() as stack:
        if address == "local":
            home = stack.enter_context(tempfile.TemporaryDirectory(prefix="ritorno-ray-"))
            os.environ.update(local_environment(Path(home)))
        import ray

        local = {
            "num_cpus": max(host.usable_cores(), engines * (config.threads or 1)),
            "object_store_memory": _OBJECT_STORE_BYTES,
            "include_dashboard": False,
        }
        try:
            ray.init(address, logging_level=logging.WARNING, **local if address == "local" else {})
        except (ConnectionError, ValueError) as problem:
            raise ConfigError(f"cannot join Ray at {address}: {problem}") from None
        stack.callback(ray.shutdown)
        if Path(config.model).exists():
            config = replace(config, model=str(Path(config.model).resolve()))
        yield place(config, engines, [node["Resources"] for node in ray.nodes() if node["Alive"]])


def place(config: EngineConfig, engines: int, nodes: list[dict[str, float]]) -> Placement:
    """A GPU each if there are any, and otherwise as many cores as let them all fit."""

    def room(resource: str, each: int) -> int:
        return sum(int(node.get(resource, 0) // each) for node in nodes)

    gpus, cores = room("GPU", 1), room("CPU", 1)
    if config.device not in ("auto", "cpu", "cuda"):
        raise ConfigError(f"Ray can reserve only cores and GPUs, and --device is {config.device}")
    if config.device == "cuda" or (config.device == "auto" and gpus):
        if gpus < engines:
            raise ConfigError(f"{engines} engines need a GPU each, and Ray has {gpus}")
        return Placement(config, 1, 1)
    for threads in [config.threads] if config.threads else range(cores, 0, -1):
        if room("CPU", threads) >= engines:
            return Placement(replace(config, threads=threads, device="cpu"), threads, 0)
    raise ConfigError(
        f"{engines} engines of {config.threads or 1} threads do not fit Ray's {cores} cores "
        f"on {len(nodes)} nodes"
    )
