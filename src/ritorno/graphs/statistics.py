"""Counts of how steps ran, and the report that is made of them."""

from collections import Counter, defaultdict
from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from typing import Annotated

from msgspec import Meta

from ritorno.graphs.dispatch import StepShape
from ritorno.graphs.plan import Fallback, GraphKey, Kind


@dataclass(frozen=True)
class GraphRow:
    kind: str
    size: Annotated[int, Meta(ge=1)]
    piecewise: bool
    replays: int
    live_tokens: int
    retired: bool = False


@dataclass(frozen=True)
class StepCounts:
    total: int
    replayed: int
    eager: dict[str, int]


@dataclass(frozen=True)
class GraphReport:
    """The body of `GET /graphs`. Users save these, so a new field needs a default."""

    mode: str
    capture_seconds: float
    arena_bytes: int
    graphs: list[GraphRow]
    steps: StepCounts
    histogram: dict[str, dict[int, Annotated[int, Meta(ge=0, le=2**53 - 1)]]]
    draft_steps: StepCounts | None = None
    encoder_steps: StepCounts | None = None
    kernel_notes: list[str] = field(default_factory=list)


@dataclass
class Statistics:
    replays: Counter[GraphKey] = field(default_factory=Counter)
    live_tokens: Counter[GraphKey] = field(default_factory=Counter)
    eager: Counter[tuple[Kind, Fallback]] = field(default_factory=Counter)
    histogram: defaultdict[Kind, Counter[int]] = field(default_factory=lambda: defaultdict(Counter))

    def count(self, step: StepShape, choice: GraphKey | Fallback) -> None:
        if isinstance(choice, GraphKey):
            self.replays[choice] += 1
            self.live_tokens[choice] += step.tokens
        else:
            self.eager[step.kind, choice] += 1
        # The histogram is for choosing sizes, and no size would make a long prefill replay.
        if choice is not Fallback.LONG_PREFILL:
            self.histogram[step.kind][step.tokens] += 1

    def steps(self, kinds: Container[Kind]) -> StepCounts:
        replayed = sum(count for key, count in self.replays.items() if key.kind in kinds)
        eager: Counter[str] = Counter()
        for (kind, reason), count in self.eager.items():
            if kind in kinds:
                eager[str(reason)] += count
        return StepCounts(replayed + eager.total(), replayed, dict(eager))

    def sorted_histogram(self, kinds: Iterable[Kind]) -> dict[str, dict[int, int]]:
        return {str(kind): dict(sorted(self.histogram[kind].items())) for kind in kinds}
