"""ritorno bench serve, which loads any OpenAI-compatible server."""

import contextlib
import inspect
import math
import sys
import time
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from ritorno.cli.bench import NumPrompts
from ritorno.cli.bench_workload import ROUTES, Workload
from ritorno.cli.engine_options import Command, standing_for
from ritorno.cli.remote import ApiKey, ModelCard, model_cards, profiled
from ritorno.cli.results import OutputJson, print_acceptance, save_figures
from ritorno.core.errors import ConfigError, RitornoError
from ritorno.core.fields import refuse_unknown
from ritorno.core.vllm_flags import FOREIGN_FLAGS

_LABELS = {
    "completed": "Successful requests",
    "failed": "Failed requests",
    "duration": "Benchmark duration (s)",
    "total_input_tokens": "Total input tokens",
    "total_output_tokens": "Total generated tokens",
    "request_throughput": "Request throughput (req/s)",
    "output_throughput": "Output token throughput (tok/s)",
    "max_output_tokens_per_s": "Peak output token throughput (tok/s)",
    "max_concurrent_requests": "Peak concurrent requests",
    "total_token_throughput": "Total token throughput (tok/s)",
}


def _takes_workload(command: Command) -> Command:
    """The command's first parameter receives a Workload, whose fields become flags."""
    _, *own = inspect.signature(command).parameters.values()

    def run(**given: Any) -> None:
        command(Workload(**{one.name: given.pop(one.name) for one in fields(Workload)}), **given)

    return standing_for(command, run, [*own, *inspect.signature(Workload).parameters.values()])


@_takes_workload
def serve(
    workload: Workload,
    backend: Annotated[str, Option(help=f"{', '.join(ROUTES)}.")] = "openai",
    base_url: Annotated[str | None, Option(help="Replaces --host and --port.")] = None,
    host: str = "127.0.0.1",
    port: int = 8000,
    endpoint: Annotated[str | None, Option(help="By default, the backend's route.")] = None,
    model: Annotated[
        str | None, Option(help="Its name in requests, and its tokenizer. By default the server's.")
    ] = None,
    served_model_name: Annotated[str | None, Option(help="Another name in requests.")] = None,
    tokenizer: Annotated[str | None, Option(help="Another tokenizer's hub name or folder.")] = None,
    api_key: ApiKey = None,
    trust_remote_code: Annotated[bool, Option(hidden=True)] = False,
    num_prompts: NumPrompts = 1000,
    num_warmups: Annotated[int, Option(min=0, help="Requests sent first, and not timed.")] = 0,
    request_rate: Annotated[float, Option(min=1e-6, help="Requests a second.")] = math.inf,
    burstiness: Annotated[
        float, Option(min=1e-6, help="1 is a Poisson process, and less is burstier.")
    ] = 1,
    ready_check_timeout_sec: Annotated[
        int, Option(min=0, help="First wait so long for one request to succeed.")
    ] = 0,
    max_concurrency: Annotated[int | None, Option(min=1, help="Most requests at a time.")] = None,
    ignore_eos: Annotated[bool, Option(help="Generate the whole output length.")] = True,
    temperature: float | None = None,
    top_p: float | None = None,
    top_k: int | None = None,
    seed: Annotated[int | None, Option(help="By default, prompts are fresh each run.")] = None,
    percentile_metrics: Annotated[str, Option(help="Of ttft, tpot, itl, e2el.")] = "ttft,tpot,itl",
    metric_percentiles: Annotated[str, Option(help="Such as 50,90,99.")] = "99",
    profile: Annotated[bool, Option("--profile", help="Have the server profile the run.")] = False,
    output_json: OutputJson = None,
    save_result: Annotated[bool, Option(help="Save the figures under vLLM's file name.")] = False,
    save_detailed: Annotated[bool, Option(help="Save each request's figures too.")] = False,
    result_dir: Annotated[Path | None, Option(help="The folder of that file.")] = None,
    result_filename: Annotated[str | None, Option(help="Another name for it.")] = None,
) -> None:
    """Send requests to a running server, and time the streamed replies."""
    import asyncio

    from ritorno.bench.figures import METRICS, detailed_figures, serving_figures
    from ritorno.bench.load import Load, send_requests, wait_until_ready
    from ritorno.checkpoint.locate import Hub, locate_tokenizer
    from ritorno.core.progress import progress_bar

    metrics, percentiles = percentile_metrics.split(","), _percentiles(metric_percentiles)
    refuse_unknown(metrics, METRICS, "metric")
    if backend not in ROUTES:
        raise ConfigError(f"--backend {backend} is not supported, only {', '.join(ROUTES)}")
    workload.check(backend)
    if trust_remote_code:
        FOREIGN_FLAGS["trust_remote_code"].check("--trust-remote-code", True)
    server = (base_url or f"http://{host}:{port}").rstrip("/")
    if not model:
        task = "embed" if "embed" in backend else None if "rerank" in backend else "generate"
        card = _asked_model(server, api_key, task, served_model_name, ready_check_timeout_sec)
        model, served_model_name = card.root or card.id, card.id
    date, files = time.strftime("%Y%m%d-%H%M%S"), [output_json] if output_json else []
    if save_result or result_dir or result_filename:
        usual_name = f"{backend}-{request_rate}qps-{Path(model).name}-{date}.json"
        files.append(_result_file(result_dir, result_filename or usual_name))
    if save_detailed and not files:
        raise ConfigError("--save-detailed needs --save-result")
    url = server + (endpoint or ROUTES[backend])
    load = Load(url, request_rate, max_concurrency, api_key, seed, burstiness)

    given = {"ignore_eos": ignore_eos, "temperature": temperature, "top_p": top_p, "top_k": top_k}
    given = {key: value for key, value in given.items() if value is not None}
    texts, count = locate_tokenizer(tokenizer or model, Hub()), num_warmups + num_prompts
    bodies = [
        *workload.bodies(backend, texts, count, seed, model=served_model_name or model, **given)
    ]
    if len(bodies) <= num_warmups:
        raise ConfigError("--num-warmups takes all the prompts of --dataset-path")
    seconds = ready_check_timeout_sec
    if seconds and (error := asyncio.run(wait_until_ready(load, bodies[0], seconds))):
        raise RitornoError(f"{url} was not ready in {seconds} seconds: {error}")
    with progress_bar("Requests", len(bodies)) as tick:
        asyncio.run(send_requests(load, bodies[:num_warmups], tick))
        with profiled(server, api_key) if profile else contextlib.nullcontext():
            timings = asyncio.run(send_requests(load, bodies[num_warmups:], tick))

    errors = [timing.error for timing in timings if timing.error]
    if len(errors) == len(timings):
        raise RitornoError(f"every request to {url} failed; the first: {errors[0]}")
    if errors:
        print(f"{len(errors)} requests failed; the first: {errors[0]}", file=sys.stderr)
    figures = serving_figures(timings, percentiles)
    _print_figures(figures, metrics)
    print_acceptance(figures)
    settings = {
        "date": date,
        "backend": backend,
        "model_id": model,
        "num_prompts": len(timings),
        "request_rate": request_rate if math.isfinite(request_rate) else "inf",
        "max_concurrency": max_concurrency,
    }
    for file in files:
        save_figures(
            file, settings | figures | (detailed_figures(timings) if save_detailed else {})
        )


def _asked_model(
    server: str, api_key: str | None, task: str | None, name: str | None, seconds: int
) -> ModelCard:
    """The card's root is where the model came from, and so has its tokenizer."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            cards = model_cards(server, api_key, task)
            break
        except ConfigError:
            if time.monotonic() >= deadline:
                raise
            time.sleep(1)
    card = next((card for card in cards if card.id == name), cards[0])
    return ModelCard(name or card.id, card.root)


def _result_file(folder: Path | None, name: str) -> Path:
    file = (folder or Path()) / name
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
    except OSError as problem:
        raise ConfigError(f"cannot make {file.parent}: {problem.strerror}") from None
    return file


def _percentiles(text: str) -> list[float]:
    try:
        percentiles = [float(part) for part in text.split(",")]
    except ValueError:
        percentiles = []
    if not percentiles or not all(0 <= percentile <= 100 for percentile in percentiles):
        raise ConfigError(f"--metric-percentiles must be numbers from 0 to 100, not {text!r}")
    return percentiles


def _print_figures(figures: Mapping[str, float], metrics: list[str]) -> None:
    labels = dict(_LABELS)
    for metric in metrics:
        for key in figures:
            if key.endswith(f"_{metric}_ms"):
                labels[key] = f"{key.split('_')[0].capitalize()} {metric.upper()} (ms)"
    for key, label in labels.items():
        value = figures[key]
        print(f"{label + ':':<40} {value if isinstance(value, int) else f'{value:.2f}'}")
