"""Routing rows to experts and back. A row of `routing` is their numbers, then their weights.
With no `routing`, a row takes every expert in order, with weights of 1."""

import triton
import triton.language as tl

from ritorno.devices.cuda.kernels.shared import kernel, live_count, load_floats


@triton.jit
def _of_best_groups(
    scores: tl.tensor, SIZE: tl.constexpr, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr
) -> tl.tensor:
    """Give the other groups' experts minus infinity."""
    experts = tl.arange(0, scores.shape[0])
    groups = tl.arange(0, triton.next_power_of_2(GROUPS))
    is_member = groups[:, None] == experts[None, :] // SIZE
    table = tl.where(is_member, scores[None, :], -3e38)
    others = tl.where(experts[None, :] == tl.argmax(table, 1)[:, None], -3e38, table)
    sums = tl.maximum(tl.max(table, 1) + tl.max(others, 1), -3e38)
    kept = tl.full(scores.shape, float("-inf"), tl.float32)
    for _ in range(TOP_GROUPS):
        best = tl.argmax(tl.where(groups < GROUPS, sums, float("-inf")), 0)
        kept = tl.where(experts // SIZE == best, scores, kept)
        sums = tl.where(groups == best, float("-inf"), sums)
    return kept


@kernel
def route(
    total: tl.tensor,
    skipped: tl.tensor,
    capacity: tl.tensor,
    routing: tl.tensor,
    logits: tl.tensor,
    bias: tl.tensor,
    scales: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    MIN_WEIGHT_SUM: tl.constexpr,
    SUM_EPSILON: tl.constexpr,
    IS_SIGMOID: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    STRIDE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    if row >= live_count(total, skipped, capacity):
        return
    experts = tl.arange(0, BLOCK)
    real = experts < EXPERTS
    scores = tl.where(real, load_floats(logits + row * STRIDE + experts, real), float("-inf"))
    if IS_SIGMOID:
        chances = tl.sigmoid(scores)
    else:
        chances = tl.exp(scores - tl.max(scores))
        chances /= tl.sum(chances)
    if bias is not None:
        scores = chances + load_floats(bias + experts, real)
    # An expert with a NaN is never picked, so the weights must carry the NaN on to the logits.
    chances += tl.sum(tl.where(real & (scores != scores), scores, 0.0))
    # Even NaN must choose real experts, so it ranks above the padding and those already taken.
    scores = tl.where(real, tl.where(scores > -3e38, scores, -3e38), float("-inf"))
    if TOP_GROUPS < GROUPS:
        scores = _of_best_groups(scores, EXPERTS // GROUPS, GROUPS, TOP_GROUPS)
    places = tl.full([BLOCK], TOP_K, tl.int32)
    for choice in range(TOP_K):
        is_best = experts == tl.argmax(scores, 0)
        places = tl.where(is_best, choice, places)
        scores = tl.where(is_best, float("-inf"), scores)
    chosen = places < TOP_K
    if RENORMALIZE:
        chances /= tl.maximum(tl.sum(tl.where(chosen, chances, 0.0)) + SUM_EPSILON, MIN_WEIGHT_SUM)
    if scales is not None:
        chances *= load_floats(scales + experts, real)
    own = routing + row * 2 * TOP_K + places
    tl.store(own, experts, mask=chosen)
    tl.store(own + TOP_K, chances.to(tl.int32, bitcast=True), mask=chosen)


@kernel
def list_pairs(
    total: tl.tensor,
    skipped: tl.tensor,
    capacity: tl.tensor,
    pairs: tl.tensor,
    counts: tl.tensor,
    routing: tl.tensor,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One expert's, in order. See products.py."""
    expert = tl.program_id(0)
    end = live_count(total, skipped, capacity) * TOP_K
    count = end * 0
    for first in range(0, end, BLOCK):
        pair = first + tl.arange(0, BLOCK)
        if routing is None:
            chosen = tl.where(pair < end, pair % TOP_K, -1)
        else:
            chosen = tl.load(routing + pair // TOP_K * TOP_K + pair, mask=pair < end, other=-1)
        is_own = (chosen == expert).to(tl.int32)
        places = count + tl.cumsum(is_own, 0) - 1
        tl.store(pairs + expert * capacity + places, pair, mask=chosen == expert)
        count += tl.sum(is_own)
    tl.store(counts + expert, count)


@kernel
def combine(
    total: tl.tensor,
    skipped: tl.tensor,
    capacity: tl.tensor,
    out: tl.tensor,
    source: tl.tensor,
    routing: tl.tensor,
    residual: tl.tensor,
    SCALE: tl.constexpr,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    SOURCE_STRIDE: tl.constexpr,
    RESIDUAL_STRIDE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    if row >= live_count(total, skipped, capacity):
        return
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    sums = tl.zeros([BLOCK], tl.float32)
    for choice in tl.static_range(TOP_K):
        own = load_floats(source + row * SOURCE_STRIDE + choice * WIDTH + columns, inside)
        if routing is not None:
            own *= tl.load(routing + (2 * row + 1) * TOP_K + choice).to(tl.float32, bitcast=True)
        sums += own
    values = sums * SCALE
    if residual is not None:
        values += load_floats(residual + row * RESIDUAL_STRIDE + columns, inside)
    tl.store(out + row * WIDTH + columns, values, mask=inside)
