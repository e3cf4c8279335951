"""Passes over a list of runs of one row's scores. A run's peak shows whether any of its tokens can
matter, so a pass usually reads a few runs and not the whole vocabulary.

`row` is the scores, the list, the peak and the sharpness. A bound is the bits of a gap.
"""

import triton
import triton.language as tl

from ritorno.devices.cuda.kernels.sampler_layout import RUN, gaps_of, load_scores, noise


@triton.jit
def bits_of(gaps: tl.tensor) -> tl.tensor:
    return gaps.to(tl.int32, bitcast=True)


@triton.jit
def list_runs(listed: tl.tensor, is_wanted: tl.tensor) -> tl.tensor:
    """Write the numbers of the wanted runs in order, and return how many there are."""
    ones = is_wanted.to(tl.int32)
    tl.debug_barrier()
    tl.store(listed + tl.cumsum(ones, 0) - 1, tl.arange(0, ones.shape[0]), mask=is_wanted)
    tl.debug_barrier()
    return tl.sum(ones)


@triton.jit
def bound_on_best(run_gaps: tl.tensor, k: tl.tensor) -> tl.tensor:
    """Return a bound that k runs' peaks lie within, and so the k best tokens too."""
    found = k * 0
    for place in range(15):
        tried = found + (2**30 >> place)
        found = tl.where(tl.sum((bits_of(run_gaps) < tried).to(tl.int32)) < k, tried, found)
    return tl.minimum(found, 0x7F800000) + 2**16  # The first is the bits of infinity.


@triton.jit
def load_listed(
    row: tl.tuple,
    first: tl.tensor,
    count: tl.tensor,
    VOCABULARY: tl.constexpr,
    BLOCK_RUNS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Return the tokens of the next few listed runs, which of them exist, scores and gaps."""
    scores, listed, peak, sharpness = row
    places = first + tl.arange(0, BLOCK_RUNS)
    runs = tl.load(listed + places, mask=places < count, other=VOCABULARY // RUN + 1)
    tokens = runs[:, None] * RUN + tl.arange(0, RUN)[None, :]
    exists = tokens < VOCABULARY
    values = load_scores(scores, tokens, exists)
    return tokens, exists, values, gaps_of(values, exists, peak, sharpness)


@triton.jit
def kth_gap(
    row: tl.tuple,
    count: tl.tensor,
    k: tl.tensor,
    VOCABULARY: tl.constexpr,
    BLOCK_RUNS: tl.constexpr,
) -> tl.tensor:
    """Find the bits of the k-th smallest gap, a byte at a time."""
    k = tl.minimum(k, count * RUN)
    found = k * 0
    for place in range(4):
        counts = tl.zeros([256], tl.int32)
        for first in range(0, count, BLOCK_RUNS):
            gaps = load_listed(row, first, count, VOCABULARY, BLOCK_RUNS)[3]
            bits = tl.reshape(bits_of(gaps), [BLOCK_RUNS * RUN]) >> 24 - 8 * place
            counts += tl.histogram(bits & 255, 256, mask=bits >> 8 == found)
        is_below = tl.cumsum(counts, 0) < k
        k -= tl.sum(tl.where(is_below, counts, 0))
        found = found * 256 + tl.sum(is_below.to(tl.int32))
    return found


@triton.jit
def mass_within(
    row: tl.tuple,
    count: tl.tensor,
    bound: tl.tensor,
    VOCABULARY: tl.constexpr,
    BLOCK_RUNS: tl.constexpr,
) -> tl.tensor:
    masses = tl.zeros([BLOCK_RUNS, RUN], tl.float32)
    for first in range(0, count, BLOCK_RUNS):
        gaps = load_listed(row, first, count, VOCABULARY, BLOCK_RUNS)[3]
        masses += tl.where(bits_of(gaps) < bound, tl.exp(-gaps), 0.0)
    return tl.sum(masses)


@triton.jit
def _best_lane(
    values: tl.tensor, winners: tl.tensor, VOCABULARY: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    best = tl.max(values)
    return best, tl.min(tl.where(values == best, winners, VOCABULARY)) % VOCABULARY


@triton.jit
def draw_within(
    row: tl.tuple,
    count: tl.tensor,
    bound: tl.tensor,
    settings: tl.tensor,
    index: tl.tensor,
    VOCABULARY: tl.constexpr,
    BLOCK_RUNS: tl.constexpr,
) -> tl.tensor:
    """Return the token with the best draw."""
    best = tl.full([BLOCK_RUNS, RUN], float("-inf"), tl.float32)
    winners = tl.full([BLOCK_RUNS, RUN], VOCABULARY, tl.int32)
    for first in range(0, count, BLOCK_RUNS):
        tokens, _exists, _scores, gaps = load_listed(row, first, count, VOCABULARY, BLOCK_RUNS)
        draws = noise(settings, index, tokens) - gaps
        wins = (bits_of(gaps) < bound) & (draws > best)
        best = tl.where(wins, draws, best)
        winners = tl.where(wins, tokens, winners)
    return _best_lane(best, winners, VOCABULARY)[1]


@triton.jit
def best_after(
    row: tl.tuple,
    count: tl.tensor,
    last_score: tl.tensor,
    last_token: tl.tensor,
    VOCABULARY: tl.constexpr,
    BLOCK_RUNS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return the score and the token that rank next after the last. The lower id wins a tie."""
    best = tl.full([BLOCK_RUNS, RUN], float("-inf"), tl.float32)
    winners = tl.full([BLOCK_RUNS, RUN], VOCABULARY, tl.int32)
    for first in range(0, count, BLOCK_RUNS):
        tokens, exists, scores, _gaps = load_listed(row, first, count, VOCABULARY, BLOCK_RUNS)
        is_later = (scores < last_score) | ((scores == last_score) & (tokens > last_token))
        wins = is_later & exists & ((scores > best) | (winners == VOCABULARY))
        best = tl.where(wins, scores, best)
        winners = tl.where(wins, tokens, winners)
    return _best_lane(best, winners, VOCABULARY)
