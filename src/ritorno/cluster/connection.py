"""Joins a Ray cluster, or starts a local one."""

import logging
import os
import site
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from ritorno.api.checkpoints import check_text_flags
from ritorno.core.config import EngineConfig
from ritorno.core.errors import ConfigError
from ritorno.devices.base import host
from ritorno.ranks.placement import Placement, place

_OBJECT_STORE_BYTES = 256 << 20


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
    if config.nnodes > 1:
        raise ConfigError(
            "engines on Ray cannot use --nnodes; --distributed-executor-backend ray lets each span "
            "several of its nodes"
        )
    check_text_flags(replace(config, allowed_local_media_path=None))  # That folder is the nodes'.
    address = address or "local"
    with ExitStack() as stack:
        if address == "local":
            home = stack.enter_context(tempfile.TemporaryDirectory(prefix="ritorno-ray-"))
            os.environ.update(local_environment(Path(home)))
        import ray

        local = {
            "num_cpus": max(host.usable_cores(), engines * config.ranks * (config.threads or 1)),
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
