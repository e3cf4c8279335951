"""Fits a list of capture sizes to the traffic in a report."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ritorno.core.errors import ConfigError
from ritorno.graphs.plan import TARGET_KINDS
from ritorno.graphs.statistics import GraphReport


@dataclass(frozen=True)
class Traffic:
    """The steps of one kind that its graphs can hold."""

    sizes: Sequence[int]
    """Captured now, ascending. A larger size is clipped to the last."""
    steps: Mapping[int, int]
    """By live tokens."""

    def padding(self, sizes: Sequence[int]) -> int:
        """The padded tokens that these steps would have under an ascending list of sizes."""
        return sum(
            count * (min(sizes[bisect_left(sizes, tokens)], self.sizes[-1]) - tokens)
            for tokens, count in self.steps.items()
        )


def traffic_of(report: GraphReport) -> list[Traffic]:
    traffic = []
    for kind in TARGET_KINDS:
        if sizes := sorted(graph.size for graph in report.graphs if graph.kind == kind):
            steps = report.histogram.get(kind, {})
            held = {tokens: count for tokens, count in steps.items() if 0 < tokens <= sizes[-1]}
            traffic.append(Traffic(sizes, held))
    if not traffic:
        raise ConfigError(f"the report has no graphs to fit: its mode is {report.mode}")
    return traffic


def fit_sizes(traffic: Sequence[Traffic], max_graphs: int) -> list[int]:
    """The list of at most `max_graphs` sizes with the least padding, the largest one kept.

    A best list holds only sizes that steps had, since any other could shrink at no cost. So
    least[n, j], the fewest rows that the steps up to candidate j take under n sizes ending in j,
    follows from the best choice of the size before j.
    """
    largest = max(kind.sizes[-1] for kind in traffic)
    candidates = sorted({0, largest, *(tokens for kind in traffic for tokens in kind.steps)})
    count = min(max_graphs, len(candidates) - 1)
    steps_up_to = [np.cumsum([kind.steps.get(size, 0) for size in candidates]) for kind in traffic]

    least = np.full((count + 1, len(candidates)), np.inf)
    least[0, 0] = 0
    previous = np.zeros(least.shape, int)
    for last in range(1, len(candidates)):
        rows = sum(
            (steps[last] - steps[:last]) * min(candidates[last], kind.sizes[-1])
            for kind, steps in zip(traffic, steps_up_to, strict=True)
        )
        options = least[:-1, :last] + rows
        least[1:, last], previous[1:, last] = options.min(axis=1), options.argmin(axis=1)

    sizes, last = [], len(candidates) - 1
    for remaining in range(count, 0, -1):
        sizes.append(candidates[last])
        last = previous[remaining, last]
    return sizes[::-1]
