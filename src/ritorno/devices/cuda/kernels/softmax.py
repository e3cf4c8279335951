"""Attention's online softmax, a tile of keys at a time. Scores are in base 2.

Triton's tiles are powers of two, so a head is taken as a main part and a tail: 80 is 64 and 16.
The state is each row's peak score, its total weight, and its weighted sums of both parts.
"""

import triton
import triton.language as tl

from ritorno.devices.cuda.kernels.shared import multiply


@triton.constexpr_function
def tail_width(size: int) -> int:
    """Return 0 if a tail would save nothing."""
    main = 1 << size.bit_length() - 1
    tail = max(16, 1 << (size - main - 1).bit_length())
    return tail if size > main and tail < main else 0


@triton.constexpr_function
def main_width(size: int) -> int:
    width = max(16, 1 << (size - 1).bit_length())
    return width // 2 if tail_width(size) else width


@triton.jit
def _load_part(
    heads: tl.tensor,
    exists: tl.tensor,
    FIRST: tl.constexpr,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
) -> tl.tensor:
    dimensions = FIRST + tl.arange(0, WIDTH)[None, :]
    cells = heads[:, None] + dimensions
    if exists is not None:
        values = tl.load(cells, mask=exists[:, None] & (dimensions < SIZE), other=0.0)
    elif FIRST + WIDTH > SIZE:
        values = tl.load(cells, mask=dimensions < SIZE, other=0.0)
    else:
        values = tl.load(cells)
    return values


@triton.jit
def load_heads(heads: tl.tensor, exists: tl.tensor, SIZE: tl.constexpr) -> tuple[tl.tensor, ...]:
    """`heads` points at each head's start. With no `exists`, all do."""
    main = _load_part(heads, exists, 0, main_width(SIZE), SIZE)
    tail = main
    if tail_width(SIZE):
        tail = _load_part(heads, exists, main_width(SIZE), tail_width(SIZE), SIZE)
    return main, tail


@triton.jit
def load_scales(
    scales: tl.tensor, exists: tl.tensor, IS_LATENT: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Return those of the keys and of the values, each as a row."""
    later = scales + (0 if IS_LATENT else 1)
    if exists is None:
        of_keys, of_values = tl.load(scales), tl.load(later)
    else:
        of_keys = tl.load(scales, mask=exists, other=0)
        of_values = tl.load(later, mask=exists, other=0)
    return of_keys.to(tl.float32)[None, :], of_values.to(tl.float32)[None, :]


@triton.jit
def no_keys(ROWS: tl.constexpr, SIZE: tl.constexpr) -> tuple[tl.tensor, ...]:
    # The peak is finite, so that the difference of two empty ones is 0 and not NaN.
    peaks = tl.full([ROWS], -1e30, tl.float32)
    sums = tl.zeros([ROWS, main_width(SIZE)], tl.float32)
    tail_sums = tl.zeros([ROWS, tail_width(SIZE) if tail_width(SIZE) else 1], tl.float32)
    return peaks, tl.zeros([ROWS], tl.float32), sums, tail_sums


@triton.jit
def _widened(heads: tl.tuple, dtype: tl.constexpr) -> tuple[tl.tensor, ...]:
    return heads[0].to(tl.float32).to(dtype), heads[1].to(tl.float32).to(dtype)


@triton.jit
def add_keys(
    state: tl.tuple,
    queries: tl.tuple,
    keys: tl.tuple,
    values: tl.tuple,
    visible: tl.tensor,
    SCALE: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    SIZE: tl.constexpr,
    scales: tl.tuple = None,
    biases: tl.tensor = None,
    CAP: tl.constexpr = 0,
) -> tuple[tl.tensor, ...]:
    """With no `visible`, every row sees every key. Keys and values of int8 have `scales`."""
    peaks, totals, sums, tail_sums = state
    if keys[0].dtype.primitive_bitwidth == 8:
        keys = _widened(keys, queries[0].dtype)
        values = _widened(values, queries[0].dtype)
    scores = multiply(queries[0], tl.trans(keys[0]), None)
    if tail_width(KEY_SIZE):
        scores = multiply(queries[1], tl.trans(keys[1]), scores)
    scores *= SCALE * 1.4426950408889634
    if scales is not None:
        scores *= scales[0]
    if CAP > 0:
        LIMIT: tl.constexpr = CAP * 1.4426950408889634
        scores = LIMIT * (2 * tl.sigmoid(scores * (2 / LIMIT)) - 1)
    if biases is not None:
        scores += biases * 1.4426950408889634
    if visible is not None:
        scores = tl.where(visible, scores, float("-inf"))
    new_peaks = tl.maximum(peaks, tl.max(scores, 1))
    weights = tl.exp2(scores - new_peaks[:, None])
    rescale = tl.exp2(peaks - new_peaks)
    totals = totals * rescale + tl.sum(weights, 1)
    if scales is not None:
        weights *= scales[1]
    sums = multiply(weights, values[0], sums * rescale[:, None])
    if tail_width(SIZE):
        tail_sums = multiply(weights, values[1], tail_sums * rescale[:, None])
    return new_peaks, totals, sums, tail_sums


@triton.jit
def store_means(heads: tl.tensor, state: tl.tuple, live: tl.tensor, SIZE: tl.constexpr) -> None:
    """A row that saw no key gets zeros."""
    _, totals, sums, tail_sums = state
    factors = 1 / tl.where(totals == 0, 1.0, totals)[:, None]
    dimensions = tl.arange(0, main_width(SIZE))[None, :]
    tl.store(heads[:, None] + dimensions, sums * factors, mask=live[:, None] & (dimensions < SIZE))
    if tail_width(SIZE):
        rest = main_width(SIZE) + tl.arange(0, tail_width(SIZE))[None, :]
        tl.store(heads[:, None] + rest, tail_sums * factors, mask=live[:, None] & (rest < SIZE))
