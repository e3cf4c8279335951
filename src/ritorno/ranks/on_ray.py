"""Starts the other ranks as tasks on a running Ray cluster. Each counts as a host of its own."""

import logging
import os
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ritorno.core.config import EngineConfig
from ritorno.core.errors import ConfigError, RitornoError
from ritorno.ranks.placement import Placement, place

logger = logging.getLogger(__name__)

_RESERVING_SECONDS = 60


class Reservation:
    """The devices of all the ranks. The leader stays in this process, so it must be on a node."""

    def __init__(self, config: EngineConfig, on_close: ExitStack) -> None:
        import ray

        nodes = [node for node in ray.nodes() if node["Alive"]]
        self._placement = placement = place(config, 1, [node["Resources"] for node in nodes])
        context = ray.get_runtime_context()
        address = next(
            one["NodeManagerAddress"] for one in nodes if one["NodeID"] == context.get_node_id()
        )
        bundle: dict[str, float] = {"CPU": placement.cpus, **placement.accelerators}
        # A replica of several engines has reserved its own rank's share already.
        own = [] if context.get_actor_id() else [bundle | {f"node:{address}": 0.001}]
        self._group = ray.util.placement_group([*own, *[bundle] * (config.ranks - 1)])
        on_close.callback(_release, self._group)
        if not self._group.wait(_RESERVING_SECONDS):
            raise ConfigError(f"Ray has not found {bundle} free for each of {config.ranks} ranks")
        self._first_bundle, first_device = len(own), 0
        if own and "GPU" in bundle:
            given = str(*ray.get(self._task(lambda: ray.get_gpu_ids(), 0).remote()))
            visible = os.environ.get("CUDA_VISIBLE_DEVICES")
            first_device = visible.split(",").index(given) if visible else int(given)
        model = Path(config.model)
        self._common = replace(
            placement.config,
            model=str(model.resolve()) if model.exists() else config.model,
            nnodes=config.ranks,
            master_addr=address,
            master_port=0,
        )
        leaders = replace(self._common, model=config.model, first_device=first_device)
        self.config = replace(placement, config=leaders).config_on_this_node()

    def start(self, follow: Callable[[EngineConfig], None], port: int) -> None:
        for rank in range(1, self._common.ranks):
            config = replace(self._common, node_rank=rank, master_port=port)
            task = self._task(_follow, self._first_bundle + rank - 1)
            task.remote(follow, replace(self._placement, config=config))

    def _task(self, function: Callable[..., object], bundle: int) -> Any:
        import ray
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

        strategy = PlacementGroupSchedulingStrategy(self._group, bundle)
        options = {"max_calls": 1, "max_retries": 0, "scheduling_strategy": strategy}
        return ray.remote(**self._placement.actor_options, **options)(function)


def reserve(config: EngineConfig, on_close: ExitStack) -> Reservation | None:
    """Return None if no cluster is running. One of this host alone would add nothing."""
    if not find_spec("ray"):
        raise ConfigError("--distributed-executor-backend ray needs `pip install '.[ray,torch]'`")
    import ray

    if not ray.is_initialized():
        try:
            ray.init("auto", logging_level=logging.WARNING)
        except ConnectionError as problem:
            if address := os.environ.get("RAY_ADDRESS"):
                raise ConfigError(f"cannot join Ray at {address}: {problem}") from None
            logger.warning("no Ray cluster is running, so all the ranks start on this host")
            return None
    return Reservation(config, on_close)


def _follow(follow: Callable[[EngineConfig], None], placement: Placement) -> None:
    logging.getLogger("ritorno").setLevel(logging.CRITICAL)
    try:
        follow(placement.config_on_this_node())
    except RitornoError:
        return  # The leader has been told.


def _release(group: Any) -> None:
    import ray

    if ray.is_initialized():
        ray.util.remove_placement_group(group)
