"""The sampler's second kernel picks each row's token from its summary, by the CPU's rules.

It also appends the token to the history. Only the first kernel reads that for the penalties, which
must count the drafts that other rows replace here.
"""

import triton
import triton.language as tl

from ritorno.devices.cuda.kernels import sampler_layout as layout
from ritorno.devices.cuda.kernels.runs import (
    best_after,
    bits_of,
    bound_on_best,
    draw_within,
    kth_gap,
    list_runs,
    load_listed,
    mass_within,
)
from ritorno.devices.cuda.kernels.sampler_layout import RUN, gaps_of, load_float
from ritorno.devices.cuda.kernels.shared import kernel, live_count


@triton.jit
def _figure(
    summary: tl.tensor, FIGURE: tl.constexpr, RUNS: tl.constexpr, OTHER: tl.constexpr
) -> tl.tensor:
    runs = tl.arange(0, triton.next_power_of_2(RUNS))
    return tl.load(summary + FIGURE * RUNS + runs, mask=runs < RUNS, other=OTHER)


@triton.jit
def _gap_bits(row: tl.tuple, token: tl.tensor) -> tl.tensor:
    return bits_of(gaps_of(tl.load(row[0] + token), token >= 0, row[2], row[3]))


@triton.jit
def _draw(
    scores: tl.tensor,
    summary: tl.tensor,
    listed: tl.tensor,
    settings: tl.tensor,
    index: tl.tensor,
    VOCABULARY: tl.constexpr,
    BLOCK_RUNS: tl.constexpr,
) -> tl.tensor:
    """Take the best draw among the tokens that min_p, top_k and top_p keep."""
    RUNS: tl.constexpr = (VOCABULARY + RUN - 1) // RUN
    temperature = load_float(settings + layout.TEMPERATURE)
    sharpness = 1 / tl.where(temperature > 0, temperature, 1.0)
    peaks = _figure(summary, layout.SCORE_PEAK, RUNS, float("-inf"))
    peak = tl.max(peaks)
    run_gaps = gaps_of(peaks, tl.arange(0, peaks.shape[0]) < RUNS, peak, sharpness)
    best_run = tl.argmax(_figure(summary, layout.BEST_DRAW, RUNS, 0.0) - run_gaps, 0)
    token = bits_of(tl.load(summary + layout.BEST_TOKEN * RUNS + best_run))
    if temperature > 0:
        row = scores, listed, peak, sharpness
        mass = tl.sum(_figure(summary, layout.SCORE_MASS, RUNS, 0.0) * tl.exp(-run_gaps))
        top_k = tl.load(settings + layout.TOP_K)
        min_p = load_float(settings + layout.MIN_P)
        if (top_k > 0) | (min_p > 0):
            # It is a little more than min_p allows, since a token that reaches it exactly stays.
            kept = bits_of(1e-6 - tl.log(min_p))
            if top_k > 0:
                kept = tl.minimum(kept, bound_on_best(run_gaps, top_k))
            kept_runs = list_runs(listed, bits_of(run_gaps) < kept)
            if top_k > 0:
                kept = tl.minimum(kept, kth_gap(row, kept_runs, top_k, VOCABULARY, BLOCK_RUNS) + 1)
            token = draw_within(row, kept_runs, kept, settings, index, VOCABULARY, BLOCK_RUNS)
            mass = mass_within(row, kept_runs, kept, VOCABULARY, BLOCK_RUNS)
        top_p = load_float(settings + layout.TOP_P)
        if top_p < 1:
            # A winner outside the nucleus shows that the nucleus lies above it, so the choice is
            # made again among those, under the same noise.
            bound = _gap_bits(row, token)
            while bound > 0:
                count = list_runs(listed, bits_of(run_gaps) < bound)
                if mass_within(row, count, bound, VOCABULARY, BLOCK_RUNS) >= top_p * mass:
                    token = draw_within(row, count, bound, settings, index, VOCABULARY, BLOCK_RUNS)
                    bound = tl.minimum(_gap_bits(row, token), bound - 1)
                else:
                    bound *= 0
    return token


@triton.jit
def _report(
    result: tl.tensor,
    logits: tl.tensor,
    summary: tl.tensor,
    listed: tl.tensor,
    settings: tl.tensor,
    token: tl.tensor,
    wanted: tl.tensor,
    VOCABULARY: tl.constexpr,
    BLOCK_RUNS: tl.constexpr,
) -> None:
    """Write the token's rank, and the log probabilities of it, the best and the named tokens."""
    RUNS: tl.constexpr = (VOCABULARY + RUN - 1) // RUN
    peaks = _figure(summary, layout.LOGIT_PEAK, RUNS, float("-inf"))
    peak = tl.max(peaks)
    exists = tl.arange(0, peaks.shape[0]) < RUNS
    run_gaps = gaps_of(peaks, exists, peak, 1.0)
    log_mass = tl.log(tl.sum(_figure(summary, layout.LOGIT_MASS, RUNS, 0.0) * tl.exp(-run_gaps)))
    row = logits, listed, peak, tl.full([], 1.0, tl.float32)

    own = tl.load(logits + token).to(tl.float32)
    count = list_runs(listed, peaks > own)
    above = tl.zeros([BLOCK_RUNS, RUN], tl.int32)
    for first in range(0, count, BLOCK_RUNS):
        above += (load_listed(row, first, count, VOCABULARY, BLOCK_RUNS)[2] > own).to(tl.int32)
    tl.store(result + 1, tl.sum(above) + 1)
    tl.store(result + 2, bits_of(own - peak - log_mass))

    count = list_runs(listed, exists & (bits_of(run_gaps) < bound_on_best(run_gaps, wanted)))
    score = tl.full([], float("inf"), tl.float32)
    best = token * 0 - 1
    for place in range(wanted):
        score, best = best_after(row, count, score, best, VOCABULARY, BLOCK_RUNS)
        tl.store(result + layout.TOP_TOKENS + place, best)
        tl.store(result + layout.TOP_LOGPROBS + place, bits_of(score - peak - log_mass))

    places = tl.arange(0, layout.RESULT_LANES)
    is_named = places < tl.load(settings + layout.NAMED_COUNT)
    lists_before = 2 * tl.load(settings + layout.BIAS_COUNT) + tl.load(settings + layout.STOP_COUNT)
    named = tl.load(settings + layout.HEADER_WORDS + lists_before + places, mask=is_named, other=0)
    logprobs = tl.load(logits + named).to(tl.float32) - peak - log_mass
    tl.store(result + layout.NAMED_LOGPROBS + places, bits_of(logprobs), mask=is_named)


@kernel
def pick_tokens(
    total: tl.tensor,
    skipped: tl.tensor,
    capacity: tl.tensor,
    results: tl.tensor,
    all_scores: tl.tensor,
    summaries: tl.tensor,
    lists: tl.tensor,
    all_logits: tl.tensor,
    table_rows: tl.tensor,
    indices: tl.tensor,
    all_settings: tl.tensor,
    histories: tl.tensor,
    VOCABULARY: tl.constexpr,
    STRIDE: tl.constexpr,
    HISTORY_STRIDE: tl.constexpr,
    BLOCK_RUNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    if row >= live_count(total, skipped, capacity):
        return
    RUNS: tl.constexpr = (VOCABULARY + RUN - 1) // RUN
    table_row = tl.load(table_rows + row).to(tl.int64)
    index = tl.load(indices + row)
    settings = all_settings + table_row * layout.SETTINGS_WORDS
    place = histories + table_row * HISTORY_STRIDE + index
    summary = summaries + row * layout.FIGURES * RUNS
    listed = lists + row * RUNS
    result = results + row * layout.RESULT_WORDS
    words = tl.arange(0, layout.RESULT_LANES)
    tl.store(result + words, 0, mask=words < layout.RESULT_WORDS)

    if index < tl.load(settings + layout.PROMPT_TOKENS):
        wanted = tl.load(settings + layout.PROMPT_LOGPROBS)
        token = tl.load(place)
    else:
        wanted = tl.load(settings + layout.LOGPROBS)
        scores = all_scores + row * VOCABULARY
        token = _draw(scores, summary, listed, settings, index, VOCABULARY, BLOCK_RUNS)
        tl.store(place, token)
    tl.debug_barrier()
    tl.store(result, token)
    is_finite = tl.min(_figure(summary, layout.IS_ALL_FINITE, RUNS, 1.0))
    tl.store(result + layout.IS_FINITE, is_finite.to(tl.int32))
    if wanted >= 0:
        logits = all_logits + row * STRIDE
        _report(result, logits, summary, listed, settings, token, wanted, VOCABULARY, BLOCK_RUNS)
