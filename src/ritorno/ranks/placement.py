"""Decides what each engine, or each rank, reserves on a Ray cluster."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ritorno.core.config import EngineConfig
from ritorno.core.errors import ConfigError
from ritorno.devices.base import host
from ritorno.devices.registry import device_named, device_names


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


def place(config: EngineConfig, engines: int, nodes: list[dict[str, float]]) -> Placement:
    """Give each rank an accelerator if there are any, and otherwise as many cores as let all fit.
    Unless Ray starts each rank, an engine reserves for all of its ranks on one node."""

    def room(resource: str | None, each: int = 1) -> int:
        return sum(int(node.get(resource or "", 0) // each) for node in nodes)

    ranks, busy_ranks, count, noun = config.ranks, config.busy_ranks_per_host, engines, "engines"
    if config.distributed_executor_backend == "ray" and ranks > 1:
        ranks, busy_ranks, count, noun = 1, 1, engines * ranks, "ranks"
    name, cores = config.device, room("CPU")
    if name == "auto":
        name = next((one for one in device_names() if room(device_named(one).ray_resource)), "cpu")
    if not (resource := device_named(name).ray_resource):
        raise ConfigError(f"Ray cannot reserve such a device, and --device is {name}")
    if resource != "CPU":
        if room(resource, ranks) < count:
            each = f"{ranks} {resource}s on one node" if ranks > 1 else f"a {resource}"
            raise ConfigError(f"{count} {noun} need {each} each, and Ray has {room(resource)}")
        return Placement(replace(config, device=name), 1, {resource: ranks})
    for threads in [config.threads] if config.threads else range(cores, 0, -1):
        if room("CPU", threads * busy_ranks) >= count:
            return Placement(replace(config, threads=threads, device=name), threads * busy_ranks)
    raise ConfigError(
        f"{count} {noun} of {(config.threads or 1) * busy_ranks} threads do not fit Ray's {cores} "
        f"cores on {len(nodes)} nodes"
    )
