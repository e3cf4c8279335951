"""A progress bar on standard error, if that is a terminal."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def progress_bar(
    label: str, total: int | None, wanted: bool = True
) -> Iterator[Callable[..., None]]:
    """Gives a function to call as each of `total` items ends, or with the share of one."""
    if not wanted or not sys.stderr.isatty():
        yield lambda share=1: None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(
        console=Console(stderr=True),
        transient=True,
        refresh_per_second=2,
        redirect_stdout=sys.stdout.isatty(),  # What is printed to a file must reach it.
    ) as progress:
        task = progress.add_task(label, total=total)
        yield lambda share=1: progress.advance(task, share)
