"""ritorno graphs verify, report, plan and show."""

import json
import sys
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from ritorno.cli.engine_options import loads_model
from ritorno.cli.remote import ApiKey, read_reports
from ritorno.core.config import EngineConfig
from ritorno.core.errors import ConfigError

Source = Annotated[str, Argument(help="A server's URL, or a report saved from its /graphs.")]
Model = Annotated[str | None, Option(help="One of a server's models.")]


@loads_model()
def verify(config: EngineConfig) -> None:
    """Replay every graph against eager execution. Exits 1 if any differs."""
    from ritorno.core.progress import progress_bar
    from ritorno.engine.models import locate_checkpoint
    from ritorno.engine.startup import load_engine
    from ritorno.runner.inspection import verify_graphs

    runner = load_engine(config, locate_checkpoint(config)).finish_loading().runner
    total = len(runner.executor.graphs)
    if not total:
        raise ConfigError(f"there are no graphs to verify: the mode is {runner.executor.plan.mode}")
    mismatches = []
    with progress_bar("Verifying", total) as tick:
        for _, mismatch in verify_graphs(runner):
            mismatches += [mismatch] if mismatch else []
            tick()
    for mismatch in mismatches:
        print(mismatch)
    print(f"{total - len(mismatches)} of {total} graphs match eager execution")
    if mismatches:
        raise typer.Exit(1)


def report(
    source: Source = "http://127.0.0.1:8000", model: Model = None, api_key: ApiKey = None
) -> None:
    """Draw how a server's steps have run: replays and padding, and why any ran eagerly."""
    from ritorno.cli.graph_drawing import print_report

    reports = read_reports(source, api_key, model)
    for at, (name, one) in enumerate(reports.items()):
        if len(reports) > 1:
            print("\n" * bool(at) + f"The model {name!r}")
        print_report(one)


def plan(
    source: Source,
    max_graphs: Annotated[int, Option(min=1, help="How many sizes the list may have.")],
    model: Model = None,
    api_key: ApiKey = None,
) -> None:
    """Print the capture sizes that give a report's traffic the least padding."""
    from ritorno.graphs.fitting import fit_sizes, traffic_of

    reports = read_reports(source, api_key, model)
    if len(reports) > 1:
        raise ConfigError(f"the server has several models; --model picks one of {[*reports]}")
    traffic = traffic_of(*reports.values())
    sizes = fit_sizes(traffic, max_graphs)
    now = sum(kind.padding(kind.sizes) for kind in traffic)
    then = sum(kind.padding(sizes) for kind in traffic)
    sizes_now = len({size for kind in traffic for size in kind.sizes})
    print(json.dumps({"cudagraph_capture_sizes": sizes}))
    print(
        f"padding: {then:,} tokens with these {len(sizes)} sizes, {now:,} with the current "
        f"{sizes_now}; {abs(now - then):,} {'saved' if then <= now else 'more'}",
        file=sys.stderr,
    )


@loads_model()
def show(
    config: EngineConfig,
    size: Annotated[int, Option(min=1, help="The graph that a step of so many tokens takes.")] = 1,
    kind: Annotated[
        Literal["decode", "mixed", "draft", "encoder", "audio"] | None,
        Option(help="By default, decode if it has that size."),
    ] = None,
    dot: Annotated[bool, Option("--dot", help="Write Graphviz instead of a table.")] = False,
) -> None:
    """List a graph's launches, with their time and their place in the arena."""
    from ritorno.cli.graph_drawing import print_dot, print_launches
    from ritorno.engine.models import locate_checkpoint
    from ritorno.engine.startup import load_engine
    from ritorno.graphs.listing import list_launches
    from ritorno.graphs.plan import Kind
    from ritorno.runner.inspection import time_launches

    runner = load_engine(config, locate_checkpoint(config)).finish_loading().runner
    executor = runner.executor
    keys = [key for key in executor.graphs if key.size >= size and kind in (None, key.kind)]
    if not keys:
        raise ConfigError(f"no {kind or 'captured'} graph holds {size} tokens")
    key = min(keys, key=lambda key: (list(Kind).index(key.kind), key.size))
    arena = executor.recorders[key.kind].arena
    launches = list_launches(executor.graphs[key], arena, time_launches(runner, key))
    if dot:
        print_dot(key, launches)
    else:
        print_launches(key, launches, executor.memory.rows)
