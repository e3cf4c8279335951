"""`ritorno serve --data-parallel-size`: deploys the replicas, and runs the front here."""

import logging
import socket
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from starlette.types import ASGIApp

from ritorno.cluster.connection import connected
from ritorno.cluster.fleet import Fleet
from ritorno.cluster.front import create_front
from ritorno.cluster.replica import Replica
from ritorno.core.config import EngineConfig
from ritorno.core.request_limits import MAX_QUEUED_REQUESTS
from ritorno.ranks.placement import Placement
from ritorno.server.http.listener import Service, serve_http
from ritorno.server.options import ServerOptions
from ritorno.server.startup import bind

_DEFAULT_MOST_SEQUENCES = 256
_SPARE_CALLS = 64  # For the watcher and the operator's routes.


def run_cluster_server(
    config: EngineConfig, options: ServerOptions, engines: int, address: str | None
) -> None:
    options = replace(options, model_names=options.model_names or [config.model])
    with (
        bind(options.host, options.port) as listener,
        connected(config, engines, address) as placement,
    ):
        from ray import serve

        # A front that was killed leaves its replicas. The next on its port replaces them by name.
        prefix = f"ritorno-{socket.gethostname()}-{listener.getsockname()[1]}"
        names = [f"{prefix}-{number}" for number in range(engines)]
        try:
            handles = _deploy(placement, options.behind_front(), names)

            async def start(on_failure: Callable[[], object]) -> tuple[ASGIApp, Service]:
                fleet = Fleet(handles)
                await fleet.wait_until_all_serve()
                return create_front(fleet, options), fleet

            serve_http(start, listener, options)
        finally:
            for name in names if address not in (None, "local") else ():
                serve.delete(name)


def _deploy(placement: Placement, options: ServerOptions, names: list[str]) -> list[Any]:
    """Each replica is a deployment of its own, so that the front can choose among them."""
    from ray import serve

    quiet = {"log_level": "ERROR", "enable_access_log": False}
    serve.start(proxy_location="Disabled", logging_config=quiet)
    sequences = placement.config.max_num_seqs or _DEFAULT_MOST_SEQUENCES
    deployment = serve.deployment(
        Replica,
        ray_actor_options=placement.actor_options,
        # Serve's default is 5. The engine has a queue of its own, and refuses what overflows it.
        max_ongoing_requests=sequences + MAX_QUEUED_REQUESTS + _SPARE_CALLS,
        health_check_period_s=2,
        graceful_shutdown_timeout_s=1,  # The front has drained by then.
        graceful_shutdown_wait_loop_s=0.1,
        logging_config=quiet,
    )
    level = logging.getLogger("ritorno").getEffectiveLevel()
    targets = [
        serve.RunTarget(deployment.bind(placement, options, number, level), name, route_prefix=None)
        for number, name in enumerate(names)
    ]
    return list(serve.run_many(targets))
