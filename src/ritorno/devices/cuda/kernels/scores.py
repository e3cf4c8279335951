"""The sampler's first kernel turns logits into scores and sums them up. A program is one slice of
one row's vocabulary. A barrier stands wherever threads go on to read what others have written."""

import triton
import triton.language as tl

from ritorno.devices.cuda.kernels import sampler_layout as layout
from ritorno.devices.cuda.kernels.sampler_layout import RUN, gaps_of, load_float, noise
from ritorno.devices.cuda.kernels.shared import kernel, live_count

_LIST_BLOCK = tl.constexpr(512)


@triton.jit
def _load_listed(
    tokens: tl.tensor, places: tl.tensor, count: tl.tensor, first: tl.tensor, SLICE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Load part of a list of tokens, and say which of them are in this program's slice."""
    listed = tl.load(tokens, mask=places < count, other=-1)
    return listed, (listed >= first) & (listed < first + SLICE)


@triton.jit
def _adjust(
    scores: tl.tensor,
    tokens: tl.tensor,
    exists: tl.tensor,
    scratch: tl.tensor,
    settings: tl.tensor,
    history: tl.tensor,
    index: tl.tensor,
    SLICE: tl.constexpr,
) -> tl.tensor:
    """Apply the biases, bar the stop tokens, and apply the penalties. Lists of tokens reach the
    registers by way of `scratch`."""
    first = tl.program_id(1) * SLICE
    biases = settings + layout.HEADER_WORDS
    bias_count = tl.load(settings + layout.BIAS_COUNT)
    is_too_short = index < tl.load(settings + layout.MIN_LENGTH)
    stop_count = tl.where(is_too_short, tl.load(settings + layout.STOP_COUNT), 0)
    if bias_count + stop_count > 0:
        tl.store(scratch + tokens, scores, mask=exists)
        tl.debug_barrier()
        for start in range(0, bias_count, _LIST_BLOCK):
            places = start + tl.arange(0, _LIST_BLOCK)
            biased, is_own = _load_listed(biases + 2 * places, places, bias_count, first, SLICE)
            bias = tl.load(biases + 2 * places + 1, mask=is_own, other=0)
            tl.atomic_add(scratch + biased, bias.to(tl.float32, bitcast=True), mask=is_own)
        tl.debug_barrier()
        for start in range(0, stop_count, _LIST_BLOCK):
            places = start + tl.arange(0, _LIST_BLOCK)
            stops = biases + 2 * bias_count + places
            barred, is_own = _load_listed(stops, places, stop_count, first, SLICE)
            tl.store(scratch + barred, float("-inf"), mask=is_own)
        tl.debug_barrier()
        scores = tl.load(scratch + tokens, mask=exists, other=float("-inf"), volatile=True)
        tl.debug_barrier()

    repetition = load_float(settings + layout.REPETITION)
    presence = load_float(settings + layout.PRESENCE)
    frequency = load_float(settings + layout.FREQUENCY)
    if (repetition != 1) | (presence != 0) | (frequency != 0):
        # A token's count is twice its uses in the reply, plus 1 if the prompt has it.
        counts = scratch.to(tl.pointer_type(tl.int32))
        tl.store(counts + tokens, 0, mask=exists)
        tl.debug_barrier()
        prompt_tokens = tl.load(settings + layout.PROMPT_TOKENS)
        for start in range(0, index, _LIST_BLOCK):
            places = start + tl.arange(0, _LIST_BLOCK)
            used, is_own = _load_listed(history + places, places, index, first, SLICE)
            tl.atomic_or(counts + used, 1, mask=is_own & (places < prompt_tokens), sem="relaxed")
            tl.atomic_add(counts + used, 2, mask=is_own & (places >= prompt_tokens), sem="relaxed")
        tl.debug_barrier()
        count = tl.load(counts + tokens, mask=exists, other=0, volatile=True)
        tl.debug_barrier()
        lowered = tl.where(scores > 0, scores / repetition, scores * repetition)
        lowered -= tl.where(count > 1, frequency * (count >> 1) + presence, 0.0)
        scores = tl.where(count > 0, lowered, scores)
    return tl.where(scores == scores, scores, float("-inf"))


@kernel
def score_slices(
    total: tl.tensor,
    skipped: tl.tensor,
    capacity: tl.tensor,
    all_scores: tl.tensor,
    summaries: tl.tensor,
    all_logits: tl.tensor,
    table_rows: tl.tensor,
    indices: tl.tensor,
    all_settings: tl.tensor,
    histories: tl.tensor,
    masks: tl.tensor,
    mask_rows: tl.tensor,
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
    runs = tl.program_id(1) * BLOCK_RUNS + tl.arange(0, BLOCK_RUNS)
    tokens = runs[:, None] * RUN + tl.arange(0, RUN)[None, :]
    exists = tokens < VOCABULARY
    summary = summaries + row * layout.FIGURES * RUNS + runs

    logits = tl.load(all_logits + row * STRIDE + tokens, mask=exists, other=0).to(tl.float32)
    is_finite = tl.min((tl.abs(logits) < float("inf")).to(tl.float32), 1)
    tl.store(summary + layout.IS_ALL_FINITE * RUNS, is_finite, mask=runs < RUNS)
    scores = tl.where(exists & (logits == logits), logits, float("-inf"))
    peaks = tl.max(scores, 1)
    masses = tl.sum(tl.exp(-gaps_of(scores, exists, peaks[:, None], 1.0)), 1)
    tl.store(summary + layout.LOGIT_PEAK * RUNS, peaks, mask=runs < RUNS)
    tl.store(summary + layout.LOGIT_MASS * RUNS, masses, mask=runs < RUNS)
    if index < tl.load(settings + layout.PROMPT_TOKENS):
        return

    own_scores = all_scores + row * VOCABULARY
    history = histories + table_row * HISTORY_STRIDE
    scores = _adjust(scores, tokens, exists, own_scores, settings, history, index, BLOCK_RUNS * RUN)
    if masks is not None:
        mask_row = tl.load(mask_rows + row).to(tl.int64)
        if mask_row >= 0:
            mask = masks + mask_row * ((VOCABULARY + 31) // 32)
            bits = tl.load(mask + tokens // 32, mask=exists, other=0) >> tokens % 32
            # An allowed token outranks every other, even if it is a barred stop token.
            scores = tl.where(bits & 1 != 0, tl.maximum(scores, -1e37), float("-inf"))
    peaks = tl.max(scores, 1)
    temperature = load_float(settings + layout.TEMPERATURE)
    sharpness = 1 / tl.where(temperature > 0, temperature, 1.0)
    draws = -gaps_of(scores, exists, peaks[:, None], sharpness)
    if temperature > 0:
        tl.store(own_scores + tokens, scores, mask=exists)
        tl.store(summary + layout.SCORE_MASS * RUNS, tl.sum(tl.exp(draws), 1), mask=runs < RUNS)
        draws += noise(settings, index, tokens)
    best_draws = tl.max(draws, 1)
    best_tokens = tl.min(tl.where(draws == best_draws[:, None], tokens, VOCABULARY), 1)
    tl.store(summary + layout.SCORE_PEAK * RUNS, peaks, mask=runs < RUNS)
    tl.store(summary + layout.BEST_DRAW * RUNS, best_draws, mask=runs < RUNS)
    best_bits = best_tokens.to(tl.float32, bitcast=True)
    tl.store(summary + layout.BEST_TOKEN * RUNS, best_bits, mask=runs < RUNS)
