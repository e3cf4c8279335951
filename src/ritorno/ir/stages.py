"""Cuts a recorded step into the stages of a pipeline, between its layers.

The stages form a ring. The first has the embedding and the head, so sampled tokens never leave it,
and the last sends it the final hidden states.
"""

import itertools
from bisect import bisect_right
from collections.abc import Collection, Iterable, Sequence

from ritorno.ir.buffers import Buffer, Matrix, Storage, unplaced
from ritorno.ir.launch import Launch
from ritorno.ir.nested_buffers import parts_of
from ritorno.ir.ops.transfer import Transfer
from ritorno.ir.splits import Channel, Place, Split


class LayeredStep:
    """A cut is the number of layers that come before it."""

    def __init__(
        self, launches: Sequence[Launch], layer_outputs: Iterable[Buffer], head_input: Buffer
    ) -> None:
        self.launches = launches
        ends = {launch.out.storage: at + 1 for at, launch in enumerate(launches)}
        self._ends = [0, *(ends[buffer.storage] for buffer in layer_outputs)]
        self._head_start = ends[head_input.storage]

    def possible_cuts(
        self, lasting: Collection[Storage], first_stages: Collection[Storage]
    ) -> list[int]:
        """All the uses of memory that outlives a step must be in one stage. That of `first_stages`
        is written there by other steps."""
        uses: dict[Storage, list[int]] = {storage: [] for storage in lasting}
        uses |= {storage: [0] for storage in first_stages}
        for at, launch in enumerate(self.launches):
            for buffer in launch.buffers():
                uses.get(buffer.storage, []).append(at if at < self._head_start else 0)
        spans = [(min(places), max(places)) for places in uses.values() if places]
        return [
            cut
            for cut, end in enumerate(self._ends[:-1])
            if cut and not any(first < end <= last for first, last in spans)
        ]

    def even_cuts(
        self, possible: Sequence[int], stages: int, others: Iterable[Launch]
    ) -> list[int]:
        """Give each stage about as many weights. The first also runs the `others`."""
        always = _matrices([*others, *self.launches[self._head_start :]])
        held = {
            cut: sum((always | _matrices(self.launches[: self._ends[cut]])).values())
            for cut in (*possible, -1)
        }
        cuts: list[int] = []
        for stage in range(1, stages):
            left = possible[possible.index(cuts[-1]) + 1 if cuts else 0 :]
            choices = left[: len(left) - (stages - 1 - stage)]
            cuts.append(min(choices, key=lambda cut: abs(held[cut] - held[-1] * stage / stages)))
        return cuts

    def stage(self, cuts: Sequence[int], place: Place) -> list[Launch]:
        bounds = [0, *(self._ends[cut] for cut in cuts), self._head_start]
        crossing, (inward, outward) = self._crossing(bounds), place.ring
        own = self.launches[bounds[place.stage] : bounds[place.stage + 1]]
        sends = [_transfer(one, outward) for one in crossing[place.stage]]
        receipts = [_transfer(one, inward) for one in crossing[place.stage - 1]]
        if place.stage:
            return [*receipts, *own, *sends]
        return [*own, *sends, *receipts, *self.launches[self._head_start :]]

    def _crossing(self, bounds: Sequence[int]) -> list[list[Buffer]]:
        """List the temporaries that leave each stage."""
        head = len(bounds) - 1
        born: dict[Storage, tuple[int, Buffer]] = {}
        last_uses: dict[Storage, int] = {}
        for at, launch in enumerate(self.launches):
            stage = bisect_right(bounds, at) - 1
            for storage in (buffer.storage for buffer in launch.inputs()):
                # The head finds what the first stage made where that left it.
                if storage in born and (stage < head or born[storage][0]):
                    last_uses[storage] = stage
            if launch.out.storage.owner is None:
                born[launch.out.storage] = stage, launch.out
        return [
            [out for first, out in born.values() if first <= stage < last_uses.get(out.storage, 0)]
            for stage in range(head)
        ]


def _transfer(buffer: Buffer, channel: Channel) -> Transfer:
    split = Split(buffer.columns, [[range(buffer.columns)], []])
    if channel.rank:
        return Transfer(buffer, None, split, channel)
    return Transfer(unplaced(buffer.rows, 0, buffer.dtype, buffer.live), buffer, split, channel)


def _matrices(launches: Iterable[Launch]) -> dict[Storage, int]:
    """Count each one's weights on all ranks, so that every rank chooses the same cuts."""
    parts = itertools.chain.from_iterable(parts_of(launch).values() for launch in launches)
    return {part.data.storage: part.whole_values for part in parts if isinstance(part, Matrix)}
