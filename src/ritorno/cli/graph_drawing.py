"""Prints graph reports and launch lists."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from ritorno.graphs.listing import LaunchRow
from ritorno.graphs.plan import GraphKey
from ritorno.graphs.statistics import GraphReport

_BAR_WIDTH = 24


def print_report(report: GraphReport) -> None:
    print(
        f"mode {report.mode}: {len(report.graphs)} graphs captured in "
        f"{report.capture_seconds:.3f} s, arena {report.arena_bytes:,} bytes"
    )
    counts = {"": report.steps, "draft ": report.draft_steps, "encoder ": report.encoder_steps}
    for label, steps in counts.items():
        if steps:
            print(f"{steps.replayed:,} of {steps.total:,} {label}steps replayed")
            for reason, count in steps.eager.items():
                print(f"{count:,} ran eagerly: {reason}")
    for note in report.kernel_notes:
        print(note)
    used = [graph for graph in report.graphs if graph.replays or graph.retired]
    most = max((graph.replays for graph in used), default=0) or 1
    rows = [
        (
            graph.kind + " (piecewise)" * graph.piecewise + " (retired)" * graph.retired,
            str(graph.size),
            f"{graph.replays:,}",
            f"{1 - graph.live_tokens / (graph.replays * graph.size):.0%}" if graph.replays else "",
            "#" * -(-graph.replays * _BAR_WIDTH // most),
        )
        for graph in used
    ]
    if rows:
        _print_table(("kind", "size", "replays", "padding", ""), rows)
    print(f"{len(report.graphs) - len(used)} graphs were never replayed")


def print_launches(key: GraphKey, launches: Sequence[LaunchRow], arena_bytes: int) -> None:
    rows = [
        (
            f"{at} {launch.name}" + ("" if launch.captured else " (eager)"),
            "{} x {}".format(*launch.shape),
            f"{launch.seconds * 1e6:,.1f}",
            "-" if launch.arena_offset is None else f"{launch.arena_offset:,}",
            f"{launch.output_bytes:,}",
            "-" if launch.arena_offset is None else str(launch.last_use),
        )
        for at, launch in enumerate(launches)
    ]
    _print_table(("launch", "output", "µs", "arena offset", "bytes", "last use"), rows)
    total = sum(launch.seconds for launch in launches)
    print(f"{key}: {len(launches)} launches, {total * 1e3:.3f} ms, arena {arena_bytes:,} bytes")
    shares: defaultdict[str, float] = defaultdict(float)
    for launch in launches:
        shares[launch.name] += launch.seconds / total
    ranked = sorted(shares, key=shares.__getitem__, reverse=True)
    print(", ".join(f"{name} {shares[name]:.1%}" for name in ranked))


def print_dot(key: GraphKey, launches: Sequence[LaunchRow]) -> None:
    print(f'digraph "{key}" {{\n  node [shape=box];')
    for at, launch in enumerate(launches):
        rows, columns = launch.shape
        label = rf"{at} {launch.name}\n{rows} x {columns}\n{launch.seconds * 1e6:.1f} us"
        print(f'  n{at} [label="{label}", style={"solid" if launch.captured else "dashed"}];')
        for source in launch.inputs:
            print(f"  n{source} -> n{at};")
    print("}")


def _print_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(box=None, pad_edge=False)
    for at, heading in enumerate(headings):
        table.add_column(heading, justify="right" if at and heading else "left", no_wrap=True)
    for row in rows:
        table.add_row(*map(Text, row))  # As Text, so that nothing in a report is read as markup.
    Console().print(table)
