"""ritorno bench serve, which loads any OpenAI-compatible server."""

import contextlib
import math
import sys
from collections.abc import Mapping
from typing import Annotated, Literal

from typer import Option

from ritorno.cli.bench import InputLen, NumPrompts, OutputLen
from ritorno.cli.remote import ApiKey, profiled
from ritorno.cli.results import OutputJson, print_acceptance, save_figures
from ritorno.core.config import DEFAULT_MODEL
from ritorno.core.errors import ConfigError, RitornoError
from ritorno.core.fields import json_object, refuse_unknown

_DEFAULT_BUCKETS = "{(256, 256, 1): 0.5, (720, 1280, 1): 0.5}"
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


def serve(
    backend: Annotated[
        Literal["openai", "vllm", "openai-chat"], Option(help="Completions, or chat.")
    ] = "openai",
    base_url: Annotated[str | None, Option(help="Replaces --host and --port.")] = None,
    host: str = "127.0.0.1",
    port: int = 8000,
    endpoint: Annotated[str | None, Option(help="By default, the backend's route.")] = None,
    model: Annotated[str, Option(help="Its name in requests, and its tokenizer.")] = DEFAULT_MODEL,
    served_model_name: Annotated[str | None, Option(help="Another name in requests.")] = None,
    tokenizer: Annotated[str | None, Option(help="Another tokenizer's hub name or folder.")] = None,
    api_key: ApiKey = None,
    dataset_name: Annotated[
        Literal["random", "random-mm"], Option(help="Random text, or that and random images.")
    ] = "random",
    random_mm_base_items_per_request: Annotated[
        int | None, Option(min=0, help="Images in a request.  [default: 1]")
    ] = None,
    random_mm_num_mm_items_range_ratio: Annotated[
        float | None, Option(min=0, max=1, help="Their number varies by this share either way.")
    ] = None,
    random_mm_limit_mm_per_prompt: Annotated[
        str | None, Option(help='The most in a request, as {"image": 255}.')
    ] = None,
    random_mm_bucket_config: Annotated[
        str | None, Option(help=f"Shares by height, width and 1.  [default: {_DEFAULT_BUCKETS}]")
    ] = None,
    input_len: InputLen = 1024,
    output_len: OutputLen = 128,
    random_range_ratio: Annotated[
        float, Option(min=0, max=1, help="Lengths vary by this share either way.")
    ] = 0,
    random_prefix_len: Annotated[
        int, Option(min=0, help="Extra tokens that all prompts share.")
    ] = 0,
    num_prompts: NumPrompts = 1000,
    num_warmups: Annotated[int, Option(min=0, help="Requests sent first, and not timed.")] = 0,
    request_rate: Annotated[float, Option(min=1e-6, help="Requests a second.")] = math.inf,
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
) -> None:
    """Send requests to a running server, and time the streamed replies."""
    import asyncio

    from ritorno.bench.figures import METRICS, serving_figures
    from ritorno.bench.images import RandomImages
    from ritorno.bench.load import Load, request_body, send_requests
    from ritorno.bench.prompts import RandomPrompts
    from ritorno.checkpoint.locate import locate
    from ritorno.core.progress import progress_bar
    from ritorno.frontend.tokenizer import Tokenizer

    metrics, percentiles = percentile_metrics.split(","), _percentiles(metric_percentiles)
    refuse_unknown(metrics, METRICS, "metric")
    is_chat = backend == "openai-chat"
    route = endpoint or ("/v1/chat/completions" if is_chat else "/v1/completions")
    server = (base_url or f"http://{host}:{port}").rstrip("/")
    url = server + route
    load = Load(url, request_rate, max_concurrency, api_key, seed)

    images = None
    count, ratio = random_mm_base_items_per_request, random_mm_num_mm_items_range_ratio
    buckets, limits = random_mm_bucket_config, random_mm_limit_mm_per_prompt
    if dataset_name == "random-mm":
        if not is_chat:
            raise ConfigError("--dataset-name random-mm needs --backend openai-chat")
        images = RandomImages(
            buckets or _DEFAULT_BUCKETS,
            1 if count is None else count,
            ratio or 0,
            json_object(limits or {}, "--random-mm-limit-mm-per-prompt"),
            seed,
        )
    elif {count, ratio, buckets, limits} != {None}:
        raise ConfigError("the --random-mm flags need --dataset-name random-mm")

    prompts = RandomPrompts(Tokenizer(locate(tokenizer or model, need_weights=False)), seed)
    prefix = prompts.text(random_prefix_len)
    given = {"ignore_eos": ignore_eos, "temperature": temperature, "top_p": top_p, "top_k": top_k}
    bodies = [
        request_body(
            served_model_name or model,
            prefix + prompts.text(prompts.length(input_len, random_range_ratio)),
            prompts.length(output_len, random_range_ratio),
            is_chat,
            {key: value for key, value in given.items() if value is not None},
            images.urls() if images else (),
        )
        for _ in range(num_warmups + num_prompts)
    ]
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
    save_figures(output_json, figures)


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
