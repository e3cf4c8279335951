"""Walks a list of launches, and lets rules merge each with those that make its inputs."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from ritorno.ir.buffers import Buffer, Storage
from ritorno.ir.launch import Launch, Support

Producer = TypeVar("Producer", bound=Launch)


class Dataflow:
    """What a rule may ask about the launches before the one that it is given."""

    def __init__(self, launches: Sequence[Launch]) -> None:
        self.kept: dict[Launch, None] = {}
        self._reads = Counter(buffer.storage for launch in launches for buffer in launch.inputs())
        self.movable: dict[Storage, Launch] = {}
        """By its output, each launch that no write to lasting state has followed."""

    def producer(self, buffer: Buffer, kind: type[Producer]) -> Producer | None:
        """Return the launch that makes `buffer`, if it is of this kind, could run now instead, and
        has no other reader."""
        launch = self.movable.get(buffer.storage)
        if not isinstance(launch, kind) or launch.out is not buffer:
            return None
        return launch if self._reads[buffer.storage] == 1 else None

    def since(self, earlier: Launch) -> Iterator[Launch]:
        """Yield the launches that follow one that was kept."""
        return itertools.takewhile(lambda launch: launch is not earlier, reversed(self.kept))

    def absorb(self, *launches: Launch) -> None:
        """Drop launches whose work the rule's result does."""
        for launch in launches:
            del self.kept[launch], self.movable[launch.out.storage]


Rule = Callable[[Launch, Dataflow], Launch | None]
"""Returns what replaces the launch, or None to leave it as it is."""


def fuse(launches: Sequence[Launch], rules: Sequence[Rule]) -> list[Launch]:
    flow = Dataflow(launches)
    for launch in launches:
        for rule in rules if launch.support is Support.ALWAYS else ():
            launch = rule(launch, flow) or launch
        if launch.writes_state:
            flow.movable.clear()
        flow.kept[launch] = None
        if launch.support is Support.ALWAYS:  # Fusing any other would hide it from the plan.
            flow.movable[launch.out.storage] = launch
    return list(flow.kept)
