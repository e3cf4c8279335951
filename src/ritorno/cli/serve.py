"""ritorno serve."""

import inspect
import json
import logging
import os
from collections.abc import Sequence
from dataclasses import fields
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Option

from ritorno.cli.engine_options import loads_model
from ritorno.core.config import DEFAULT_MODEL, EngineConfig, EngineFlags
from ritorno.core.errors import ConfigError
from ritorno.core.fields import flag_name
from ritorno.core.flag_values import ALIASES

if TYPE_CHECKING:
    from ritorno.server.options import NamedConfig

ModelNames = Annotated[list[str] | None, Option(help="The model's names in requests.")]
Engines = Annotated[int, Option("--data-parallel-size", "-dp", min=1, help="Engines, on Ray.")]
RayAddress = Annotated[str | None, Option(help="A Ray cluster to use. By default one is started.")]
ModelsOfConfig = Annotated[str | None, Option(hidden=True)]
_MODEL_KEYS = {*(flag.name for flag in fields(EngineFlags)), *ALIASES}
_Level = Literal["trace", "debug", "info", "warning", "error", "critical"]


def _text(help: str, metavar: str) -> Any:
    return Option(help=help, metavar=metavar)


@loads_model(log_level="info")
def serve(
    config: EngineConfig,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    root_path: Annotated[str, _text("The path that a proxy serves it under.", "PATH")] = "",
    served_model_name: ModelNames = None,
    api_key: Annotated[
        list[str] | None,
        Option(help="Require one of these bearer tokens, or the one in RITORNO_API_KEY."),
    ] = None,
    public_metrics: Annotated[bool, Option(help="Serve /metrics without an API key.")] = False,
    allowed_hosts: Annotated[
        str | None, _text("Names in Host that it answers to, beside loopback's.", "LIST")
    ] = None,
    allowed_origins: Annotated[
        str | None, _text("Other origins whose web pages may call it.", "LIST")
    ] = None,
    allowed_methods: Annotated[
        str | None, _text("The methods that those pages may use. By default, all.", "LIST")
    ] = None,
    allowed_headers: Annotated[
        str | None, _text("The headers that those pages may send. By default, all.", "LIST")
    ] = None,
    allow_credentials: Annotated[bool, Option(help="Let those pages send cookies.")] = False,
    ssl_certfile: Annotated[
        str | None, _text("Serve HTTPS with this certificate chain.", "FILE")
    ] = None,
    ssl_keyfile: Annotated[str | None, _text("The certificate's private key.", "FILE")] = None,
    ssl_ca_certs: Annotated[
        str | None, _text("The authorities that sign clients' certificates.", "FILE")
    ] = None,
    ssl_cert_reqs: Annotated[
        int, Option(min=0, max=2, help="A client's certificate: 1 is optional, and 2 required.")
    ] = 0,
    ssl_ciphers: Annotated[str | None, _text("The ciphers of TLS 1.2.", "TEXT")] = None,
    shutdown_timeout: Annotated[
        int, Option(min=0, help="Seconds that running requests get after SIGTERM.")
    ] = 30,
    uvicorn_log_level: Annotated[
        _Level, Option(help="Levels above info log no access lines.")
    ] = "info",
    disable_uvicorn_access_log: Annotated[bool, Option(help="Log no access lines.")] = False,
    disable_access_log_for_endpoints: Annotated[
        str | None, _text("Paths that get no access line.", "LIST")
    ] = None,
    disable_log_stats: Annotated[bool, Option(help="Log no throughput lines.")] = False,
    enable_log_requests: Annotated[bool, Option(help="Log each request's body.")] = False,
    max_log_len: Annotated[
        int | None, Option(min=0, help="The most characters of a body to log, 1000 by default.")
    ] = None,
    enable_request_id_headers: Annotated[
        bool, Option(help="Make an X-Request-Id for a request that brings none.")
    ] = False,
    enable_force_include_usage: Annotated[bool, Option(help="Send usage in every chunk.")] = False,
    return_tokens_as_token_ids: Annotated[
        bool, Option(help="Make this field of requests true by default.")
    ] = False,
    disable_fastapi_docs: Annotated[bool, Option(help="Serve no /openapi.json.")] = False,
    profiler_config: Annotated[
        str | None, _text('Adds /start_profile, as in {"profiler": "torch"}.', "JSON")
    ] = None,
    headless: Annotated[bool, Option(help="Only compute, as any --node-rank but 0 does.")] = False,
    data_parallel_size: Engines = 1,
    ray_address: RayAddress = None,
    models_of_config: ModelsOfConfig = None,
) -> None:
    """Serve models behind OpenAI's and Anthropic's APIs. --config FILE reads flags from YAML."""
    is_cluster = bool(data_parallel_size > 1 or ray_address)
    if config.node_rank and not (is_cluster or models_of_config):
        from ritorno.engine.follower import follow

        logging.getLogger(__name__).warning(
            "host 0 serves, so the server's flags have no effect here"
        )
        follow(config)
        return
    if headless:
        raise ConfigError(
            "--headless is for one model's other hosts, with --nnodes and --node-rank"
        )

    from ritorno.server import options as flags
    from ritorno.server.startup import run_server

    # Read here, since the parser would split a variable's value into several keys.
    from_variable = os.environ.get("RITORNO_API_KEY") or os.environ.get("VLLM_API_KEY")
    keys = api_key or ([from_variable] if from_variable else [])
    cors = allowed_origins, allowed_methods, allowed_headers, allow_credentials
    if max_log_len is not None and not enable_log_requests:
        raise ConfigError("--max-log-len needs --enable-log-requests")
    is_verbose = uvicorn_log_level in ("trace", "debug")
    is_quiet = disable_uvicorn_access_log or not (is_verbose or uvicorn_log_level == "info")
    level = "warning" if uvicorn_log_level == "info" else "debug" if is_verbose else None
    logging.getLogger("uvicorn").setLevel((level or uvicorn_log_level).upper())
    logs = flags.Logs(
        has_access_lines=not is_quiet,
        quiet_paths=flags.listed(disable_access_log_for_endpoints, "the list of endpoints"),
        has_throughput_lines=not disable_log_stats,
        body_characters=(1000 if max_log_len is None else max_log_len) * enable_log_requests,
    )
    options = flags.ServerOptions(
        host,
        port,
        served_model_name or [],
        flags.Access.from_flags(keys, public_metrics, host, allowed_hosts, *cors),
        shutdown_timeout,
        profiler_config,
        flags.Tls.from_flags(ssl_certfile, ssl_keyfile, ssl_ca_certs, ssl_cert_reqs, ssl_ciphers),
        root_path=f"/{root_path.strip('/')}".rstrip("/"),
        logs=logs,
        makes_request_ids=enable_request_id_headers,
        has_openapi=not disable_fastapi_docs,
        forces_usage=enable_force_include_usage,
        names_tokens_by_id=return_tokens_as_token_ids,
    )
    models = named_configs(config, options.model_names, models_of_config, is_cluster)
    if is_cluster:
        from ritorno.cluster.serving import run_cluster_server

        run_cluster_server(config, options, data_parallel_size, ray_address)
    else:
        run_server(models, options)


def named_configs(
    defaults: EngineConfig, names: Sequence[str], models_of_config: str | None, is_cluster: bool
) -> list["NamedConfig"]:
    """Return the one model of the command line, or those that its --config file lists."""
    from ritorno.server.options import NamedConfig

    if not models_of_config:
        return [NamedConfig(defaults, names)]
    if defaults.model != DEFAULT_MODEL or names or is_cluster:
        raise ConfigError(
            "with models in --config, each has its own model and served-model-name, and "
            "--data-parallel-size must be 1"
        )
    models = []
    for entry in json.loads(models_of_config):
        if not (model := entry.pop("model", None)):
            raise ConfigError("each entry of models in --config needs a model")
        own_names = [*map(str, entry.pop("served_model_name", ()))]
        try:
            for key in entry.keys() & inspect.signature(serve).parameters.keys() - _MODEL_KEYS:
                raise ConfigError(f"{flag_name(key)[2:]} is the server's; move it out of models")
            config = EngineConfig.from_flags(model, **defaults.given_flags | entry)
        except ConfigError as problem:
            raise ConfigError(f"for the model {model}: {problem}") from None
        models.append(NamedConfig(config, own_names))
    return models
