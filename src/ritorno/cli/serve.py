"""ritorno serve."""

from typing import Annotated

from typer import Option

from ritorno.cli.engine_options import loads_model
from ritorno.core.config import EngineConfig
from ritorno.core.errors import ConfigError

ModelNames = Annotated[list[str] | None, Option(help="The model's names in requests.")]
Engines = Annotated[int, Option("--data-parallel-size", "-dp", min=1, help="Engines, on Ray.")]
RayAddress = Annotated[str | None, Option(help="A Ray cluster to use. By default one is started.")]


@loads_model(log_level="info")
def serve(
    config: EngineConfig,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    served_model_name: ModelNames = None,
    api_key: Annotated[
        str | None,
        Option(envvar=["RITORNO_API_KEY", "VLLM_API_KEY"], help="Require this bearer token."),
    ] = None,
    shutdown_timeout: Annotated[
        int, Option(min=0, help="Seconds that running requests get after SIGTERM.")
    ] = 30,
    profiler_config: Annotated[
        str | None, Option(help='Adds /start_profile, as in {"profiler": "torch"}.', metavar="JSON")
    ] = None,
    data_parallel_size: Engines = 1,
    ray_address: RayAddress = None,
) -> None:
    """Serve a model behind an OpenAI-compatible API."""
    from ritorno.server.startup import ServerOptions, run_server

    if api_key == "":
        raise ConfigError("--api-key is empty")
    options = ServerOptions(
        host, port, served_model_name or [], api_key, shutdown_timeout, profiler_config
    )
    if data_parallel_size > 1 or ray_address:
        from ritorno.cluster.serving import run_cluster_server

        run_cluster_server(config, options, data_parallel_size, ray_address)
    else:
        run_server(config, options)
