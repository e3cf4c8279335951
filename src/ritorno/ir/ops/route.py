"""Picks and weighs each row's experts."""

import math
from dataclasses import dataclass

from ritorno.ir.buffers import Buffer, DType
from ritorno.ir.launch import RowWise
from ritorno.ir.reference import Frame, Tensor, torch
from ritorno.ir.trace import Trace, expect, expect_groups

_LOWEST = -1e38


MAX_EXPERTS = 2**16


@dataclass(frozen=True)
class RouterSpec:
    """Experts are weighed by a softmax over all of them, or else by a sigmoid each."""

    top_k: int
    renormalize: bool = True
    """Whether the chosen experts' weights are divided by their sum."""
    min_weight_sum: float = 0
    sum_epsilon: float = 0
    is_sigmoid: bool = False
    takes_weights: bool = False
    """Whether the logits are the weights already."""
    groups: int = 1
    top_groups: int = 1
    """A group of experts scores the sum of its best two, and only so many groups compete."""


@dataclass(eq=False)
class Route(RowWise):
    """A row of `out` is the chosen experts' numbers, best first, then their float32 weights."""

    spec: RouterSpec
    bias: Buffer | None
    scales: Buffer | None
    table: Buffer | None = None
    tokens: Buffer | None = None

    def reference(self, frame: Frame) -> Tensor:
        spec, scores = self.spec, frame.floats(self.source)
        chances = scores.sigmoid() if spec.is_sigmoid else scores.softmax(1)
        chances = scores if spec.takes_weights else chances
        if self.bias:
            scores = chances + frame(self.bias)
        # An expert with a NaN is never picked, so the weights must carry the NaN on.
        chances = chances + torch.where(scores.isnan(), scores, 0).sum(1, keepdim=True)
        scores = scores.nan_to_num(_LOWEST).clamp(min=_LOWEST)
        if spec.top_groups < spec.groups:
            grouped = scores.unflatten(1, (spec.groups, -1))
            sums = grouped.topk(min(2, grouped.shape[2])).values.sum(2)
            is_kept = best_first(sums).argsort(1) < spec.top_groups
            scores = torch.where(is_kept[..., None], grouped, -math.inf).flatten(1)
        experts = best_first(scores)[:, : spec.top_k]
        if self.table and self.tokens:
            experts = frame(self.table)[frame.indices(self.tokens, self.table.rows)].long()
        weights = chances.gather(1, experts)
        if spec.renormalize:
            total = weights.sum(1, keepdim=True) + spec.sum_epsilon
            weights = weights / total.clamp(min=spec.min_weight_sum)
        if self.scales:
            weights = weights * frame(self.scales)[0][experts]
        return torch.cat([experts.int(), weights.view(torch.int32)], 1)


def best_first(scores: Tensor) -> Tensor:
    """Return each row's order, in which the earlier of two that tie comes first."""
    return scores.argsort(dim=1, descending=True, stable=True)


def route(
    ops: Trace,
    logits: Buffer,
    spec: RouterSpec,
    bias: Buffer | None = None,
    scales: Buffer | None = None,
    table: Buffer | None = None,
    tokens: Buffer | None = None,
) -> Buffer:
    """Pick and weigh each row's best experts. A `bias` is added to their weights for picking
    only, and `scales` multiply the final weights. With a `table`, a row's token id has its experts
    there."""
    if table and tokens:
        expect(table, table.rows, spec.top_k, DType.INT32)
        expect(tokens, logits.rows, 1, DType.INT32)
    for vector in filter(None, (bias, scales)):
        expect(vector, 1, logits.columns, DType.FLOAT32)
    expect(logits, logits.rows, logits.columns, ops.dtype)
    expect_groups(logits, spec.groups)
    competing = logits.columns // spec.groups * spec.top_groups
    if not 0 < spec.top_k <= competing <= logits.columns <= MAX_EXPERTS:
        raise ValueError(f"cannot choose {spec.top_k} of {competing} experts")
    out = ops.temporary(logits, 2 * spec.top_k, DType.INT32)
    return ops.emit(Route(out, logits, spec, bias, scales, table, tokens))
