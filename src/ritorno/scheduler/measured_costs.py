"""Corrects the estimated costs of steps by the times that they really take.

Only ratios matter, and the machine's speed and the contexts' lengths drift. So a step is compared
only with the one just before it, and the two costs are moved towards the ratio of their times.
"""

import math
from collections import defaultdict

from ritorno.core.speculation import Cost

_LEARNING_RATE = 0.1
_MOST_ERROR = math.log(1.5)  # A step that was interrupted says little.


class MeasuredCost:
    """It has a correction at each power of two, so that it stays smooth between them."""

    def __init__(self, estimate: Cost) -> None:
        self._estimate = estimate
        self._log_factors: defaultdict[int, float] = defaultdict(float)

    def __call__(self, tokens: int) -> float:
        if not tokens:
            return 0
        correction = sum(self._log_factors[power] * share for power, share in _neighbours(tokens))
        return self._estimate(tokens) * math.exp(correction)

    def adjust(self, tokens: int, log_factor: float) -> None:
        for power, share in _neighbours(tokens):
            self._log_factors[power] += share * log_factor


class CostMeter:
    def __init__(self) -> None:
        self._last: tuple[MeasuredCost, int, float] | None = None

    def add(self, cost: MeasuredCost, tokens: int, seconds: float) -> None:
        """Take the time of a pass that followed the last one at once."""
        last, self._last = self._last, (cost, tokens, seconds)
        if not last or not (seconds > 0 < last[2]):
            return
        last_cost, last_tokens, last_seconds = last
        error = math.log(seconds / cost(tokens) * last_cost(last_tokens) / last_seconds)
        change = _LEARNING_RATE * max(min(error, _MOST_ERROR), -_MOST_ERROR)
        cost.adjust(tokens, change)
        last_cost.adjust(last_tokens, -change)

    def pause(self) -> None:
        self._last = None


def _neighbours(tokens: int) -> tuple[tuple[int, float], tuple[int, float]]:
    power = tokens.bit_length() - 1
    share = tokens / (1 << power) - 1
    return (power, 1 - share), (power + 1, share)
