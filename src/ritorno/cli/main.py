"""The `ritorno` command."""

import io
import os
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from ritorno.cli import (
    bench,
    bench_serve,
    cache,
    chat,
    check,
    generate,
    graphs,
    run_batch,
    serve,
    transcribe,
)
from ritorno.cli.arguments import normalize
from ritorno.cli.help_groups import GroupedCommand
from ritorno.core.errors import RitornoError


def _group(help: str) -> typer.Typer:
    return typer.Typer(
        help=help,
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(version("ritorno"))
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """An LLM inference server that records each model step once and replays it."""


def build_app() -> typer.Typer:
    app = _group(_root.__doc__ or "")
    app.callback()(_root)
    for command in (
        serve.serve,
        check.check,
        chat.chat,
        generate.generate,
        transcribe.transcribe,
        run_batch.run_batch,
    ):
        app.command(cls=GroupedCommand)(command)
    benchmarks = _group("Measure latency and throughput.")
    for command in (bench.latency, bench.throughput, bench_serve.serve):
        benchmarks.command(cls=GroupedCommand)(command)
    app.add_typer(benchmarks, name="bench")
    graph_tools = _group("Check, inspect and fit the graphs.")
    for command in (graphs.verify, graphs.report, graphs.plan, graphs.show):
        graph_tools.command(cls=GroupedCommand)(command)
    app.add_typer(graph_tools, name="graphs")
    cache_tools = _group("List or delete the cached copies of weights.")
    cache_tools.command("list")(cache.list_entries)
    cache_tools.command()(cache.clear)
    app.add_typer(cache_tools, name="cache")
    return app


def main(arguments: Sequence[str] | None = None) -> None:
    # numpy multiplies nothing here, and its BLAS threads would spin beside ours at start-up.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A locale may lack a reply's characters.
    try:
        command = typer.main.get_command(build_app())
        command(normalize(sys.argv[1:] if arguments is None else arguments, command), "ritorno")
    except RitornoError as problem:
        print("error:", " ".join(str(problem).splitlines()), file=sys.stderr)
        sys.exit(1)
    except MemoryError as problem:
        from ritorno.devices.base.host import out_of_memory

        print("error:", out_of_memory(str(problem) or "an allocation failed"), file=sys.stderr)
        sys.exit(1)
