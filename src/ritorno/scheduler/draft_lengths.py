"""How many tokens each request should draft: a pure function of their odds and the step's load."""

from collections.abc import Sequence
from dataclasses import dataclass

from ritorno.core.speculation import StepCost

_LEAST_GAIN = 1.03  # The costs are estimates, so a smaller gain may well be a loss.
_BEST_RATE = 0.95


@dataclass(frozen=True)
class Offer:
    rate: float
    most: int
    entry_cost: float = 0
    """This step's share of a drafter's catching up."""


def has_slack(step_tokens: int, target: StepCost) -> bool:
    """Whether even a very good draft could pay. Under load, every token costs its full price."""
    return target(step_tokens + 1) * step_tokens < target(step_tokens) * (step_tokens + _BEST_RATE)


def longest_lengths(offers: Sequence[Offer], budget: int) -> list[int]:
    lengths = []
    for offer in offers:
        lengths.append(min(offer.most, budget))
        budget -= lengths[-1]
    return lengths


def choose_lengths(
    offers: Sequence[Offer],
    step_tokens: int,
    budget: int,
    target: StepCost,
    drafter: StepCost | None,
) -> list[int]:
    """The lengths that promise most tokens for their time. Draft tokens are added from the
    likeliest down, and the best point along the way is kept."""
    plain_cost = target(step_tokens)
    chances = [
        (offer.rate**depth, index, depth)
        for index, offer in enumerate(offers)
        if offer.entry_cost < offer.rate * plain_cost / step_tokens
        for depth in range(1, offer.most + 1)
    ]
    chances.sort(key=lambda chance: -chance[0])
    best, best_count = _LEAST_GAIN * step_tokens / plain_cost, 0
    tokens, drafting_cost = float(step_tokens), 0.0
    pass_rows: dict[int, int] = {}
    for count, (chance, index, depth) in enumerate(chances[:budget], 1):
        tokens += chance
        if drafter:
            pass_rows[depth] = rows = pass_rows.get(depth, 0) + 1
            drafting_cost += (
                drafter(rows) - drafter(rows - 1) + offers[index].entry_cost * (depth == 1)
            )
        if (speed := tokens / (target(step_tokens + count) + drafting_cost)) > best:
            best, best_count = speed, count
    lengths = [0] * len(offers)
    for _, index, _ in chances[:best_count]:
        lengths[index] += 1
    return lengths
