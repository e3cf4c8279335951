"""A graph's launches as plain facts, for people to look at."""

from collections.abc import Sequence
from dataclasses import dataclass

from ritorno.graphs.arena import Arena, lifetimes
from ritorno.graphs.recorder import Recording


@dataclass(frozen=True)
class LaunchRow:
    name: str
    shape: tuple[int, int]
    seconds: float
    captured: bool
    inputs: list[int]
    """The launches whose outputs it reads."""
    arena_offset: int | None
    output_bytes: int
    last_use: int


def list_launches(graph: Recording, arena: Arena, seconds: Sequence[float]) -> list[LaunchRow]:
    launches = graph.launches
    first_uses, last_uses = lifetimes(launches)
    captured = [piece.program is not None for piece in graph.pieces for _ in piece.launches]
    rows = []
    for at, launch in enumerate(launches):
        out = launch.out
        temporaries = [b for b in launch.buffers() if arena.offset_of(b) is not None]
        rows.append(
            LaunchRow(
                name=launch.name,
                shape=(out.rows, out.columns),
                seconds=seconds[at],
                captured=captured[at],
                inputs=sorted({first_uses[buffer.storage] for buffer in temporaries} - {at}),
                arena_offset=arena.offset_of(out),
                output_bytes=out.rows * out.row_bytes,
                last_use=last_uses[out.storage],
            )
        )
    return rows
