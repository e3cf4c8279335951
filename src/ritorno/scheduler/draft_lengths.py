"""How many tokens each request should draft: a pure function of acceptance and load."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from ritorno.core.speculation import Cost

_LEAST_GAIN = 1.03  # The costs are estimates, so a smaller gain may well be a loss.
_LEAST_CHANCE = 0.2  # A token always costs a little, even where the model of cost says nothing.
_BEST_RATE = 0.95


@dataclass(frozen=True)
class DraftProposal:
    rate: float
    most: int
    entry_cost: float = 0
    """This step's share of a drafter's catching up."""
    is_free: bool = False
    """Whether its tokens are known without the drafter."""
    in_one_pass: bool = False


def has_slack(step_tokens: int, target: Cost) -> bool:
    """Whether even a very good draft could pay. Under load, every token costs its full price."""
    return target(step_tokens + 1) * step_tokens < target(step_tokens) * (step_tokens + _BEST_RATE)


def speed_alone(proposal: DraftProposal, step_tokens: int, target: Cost, drafter: Cost) -> float:
    """Return the most expected tokens for a step's cost, if only this request drafts."""
    tokens, pass_cost = float(step_tokens), 0 if proposal.is_free else drafter(1)
    best = tokens / target(step_tokens)
    for depth in range(1, proposal.most + 1):
        tokens += proposal.rate**depth
        best = max(best, tokens / (target(step_tokens + depth) + depth * pass_cost))
    return best


def least_chances(
    proposal: DraftProposal, count: int, step_tokens: int, target: Cost, drafter: Cost
) -> tuple[float, ...]:
    """For an early stop. A draft pays if its expected token comes as cheaply as those of a step
    with `count` drafts."""
    tokens = step_tokens + sum(proposal.rate**depth for depth in range(1, count + 1))
    speed = tokens / (target(step_tokens + count) + count * drafter(1))
    costs = [target(step_tokens + depth) for depth in range(1, proposal.most + 2)]
    return tuple(
        speed * (drafter(1) + more - fewer) / proposal.rate for fewer, more in pairwise(costs)
    )


def longest_lengths(proposals: Sequence[DraftProposal], budget: int) -> list[int]:
    lengths = []
    for proposal in proposals:
        lengths.append(min(proposal.most, budget))
        budget -= lengths[-1]
    return lengths


def choose_lengths(
    proposals: Sequence[DraftProposal],
    step_tokens: int,
    budget: int,
    target: Cost,
    drafter: Cost | None,
) -> list[int]:
    """Return the lengths with the most expected tokens a second. Draft tokens are added from the
    likeliest down, and the best point along the way is kept."""
    plain_cost = target(step_tokens)
    chances = [
        (proposal.rate**depth, index, depth)
        for index, proposal in enumerate(proposals)
        if proposal.entry_cost < proposal.rate * plain_cost / step_tokens
        for depth in range(1, proposal.most + 1)
        if proposal.rate**depth >= _LEAST_CHANCE
    ]
    chances.sort(key=lambda chance: -chance[0])
    best, best_count = _LEAST_GAIN * step_tokens / plain_cost, 0
    tokens, drafting_cost = float(step_tokens), 0.0
    pass_rows: dict[int, int] = {}
    for count, (chance, index, depth) in enumerate(chances[:budget], 1):
        tokens += chance
        if drafter and not proposals[index].is_free:
            own_pass = 1 if proposals[index].in_one_pass else depth
            pass_rows[own_pass] = rows = pass_rows.get(own_pass, 0) + 1
            drafting_cost += (
                drafter(rows) - drafter(rows - 1) + proposals[index].entry_cost * (depth == 1)
            )
        if (speed := tokens / (target(step_tokens + count) + drafting_cost)) > best:
            best, best_count = speed, count
    lengths = [0] * len(proposals)
    for _, index, _ in chances[:best_count]:
        lengths[index] += 1
    return lengths
