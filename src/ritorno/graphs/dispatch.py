"""Which graph a step takes: a pure function of the step's shape and the plan."""

from bisect import bisect_left
from collections.abc import Container
from dataclasses import dataclass

from ritorno.graphs.plan import CapturePlan, Fallback, GraphKey, Kind


@dataclass(frozen=True, slots=True)
class StepShape:
    kind: Kind
    tokens: int
    prefill_context: int = 0
    """Tokens that the step's prefilling requests have cached already, in whole blocks."""


def choose(
    step: StepShape, plan: CapturePlan, retired: Container[GraphKey] = ()
) -> GraphKey | Fallback:
    """Return the smallest graph that holds the step, or why it runs eagerly."""
    if step.kind in plan.without_graphs:
        return plan.without_graphs[step.kind]
    has_prefill = step.kind is Kind.MIXED or step.prefill_context
    if has_prefill and step.tokens + step.prefill_context > plan.prefill_limit:
        return Fallback.LONG_PREFILL
    sizes = plan.sizes[step.kind]
    if step.tokens > sizes[-1]:
        return Fallback.IMAGE_TOO_LARGE if step.kind is Kind.ENCODER else Fallback.TOO_MANY_TOKENS
    key = GraphKey(step.kind, sizes[bisect_left(sizes, step.tokens)])
    return Fallback.RETIRED if key in retired else key
