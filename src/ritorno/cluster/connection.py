"""Joins a Ray cluster or starts a local one, and decides what each engine reserves there."""

import logging
import os
import site
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ritorno.api.checkpoints import check_text_flags
from ritorno.core.config import EngineConfig
from ritorno.core.errors import ConfigError
from ritorno.devices.base import host
from ritorno.devices.registry import device_named, device_names

_OBJECT_STORE_BYTES = 256 << 20


@dataclass(frozen=True)
class Placement:
    """What each engine reserves on its node, and the flags that it runs with there."""

    config: EngineConfig
    cpus: int
    accelerators: Mapping[str, int] = field(default_factory=dict)
    """By Ray's name for their kind."""

    @property
    def actor_options(self) -> dict[str, Any]:
        others = dict(self.accelerators)
        return {"num_cpus": self.cpus, "num_gpus": others.pop("GPU", 0), "resources": others}

    def config_on_this_node(self) -> EngineConfig:
        """Engines that share a node share its memory as they share its cores."""
        if self.accelerators:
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
    """Give each an accelerator if there are any, and otherwise as many cores as let all fit."""

    def room(resource: str | None, each: int = 1) -> int:
        return sum(int(node.get(resource or "", 0) // each) for node in nodes)

    name, cores = config.device, room("CPU")
    if name == "auto":
        name = next((one for one in device_names() if room(device_named(one).ray_resource)), "cpu")
    if not (resource := device_named(name).ray_resource):
        raise ConfigError(f"Ray cannot reserve such a device, and --device is {name}")
    if resource != "CPU":
        if room(resource) < engines:
            raise ConfigError(
                f"{engines} engines need a {resource} each, and Ray has {room(resource)}"
            )
        return Placement(replace(config, device=name), 1, {resource: 1})
    for threads in [config.threads] if config.threads else range(cores, 0, -1):
        if room("CPU", threads) >= engines:
            return Placement(replace(config, threads=threads, device=name), threads)
    raise ConfigError(
        f"{engines} engines of {config.threads or 1} threads do not fit Ray's {cores} cores "
        f"on {len(nodes)} nodes"
    )
