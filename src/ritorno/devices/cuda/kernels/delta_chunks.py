"""The gated delta rule for chunked sequences, in the WY form of Yang and others' "Gated Delta
Networks". All that does not depend on the state is found for every chunk in parallel, so that the
walk along a sequence is five small products for each chunk.

Layout: `matrices` is [token][head][2][CHUNK]: the token's row of the matrix that turns errors into
deltas, and of the one that mixes deltas into outputs. `factors` is [token][head][3]: the log of the
decay since the chunk's start, and what normalises the token's k and its q.
"""

import triton
import triton.language as tl

from ritorno.devices.cuda.kernels.delta import inverse_length
from ritorno.devices.cuda.kernels.moves import chunked_counts, load_move
from ritorno.devices.cuda.kernels.shared import (
    find_owner,
    if_valid,
    kernel,
    live_count,
    load_floats,
    multiply,
    softplus,
)


@triton.jit
def _invert(lower: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """Invert the identity plus a strictly lower triangle. Each round joins the inverses of pairs of
    blocks on the diagonal, and so doubles their size."""
    rows = tl.arange(0, lower.shape[0])[:, None]
    columns = tl.arange(0, lower.shape[0])[None, :]
    apart = rows ^ columns
    inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, -lower, 0.0))
    size = 2
    while size < lower.shape[0]:
        corners = tl.where((apart >= size) & (apart < 2 * size), lower, 0.0)
        joined = tl.dot(inverse, corners, input_precision=PRECISION)
        inverse -= tl.dot(joined, inverse, input_precision=PRECISION)
        size *= 2
    return inverse


@kernel
def prepare_chunks(
    total: tl.tensor,
    skipped: tl.tensor,
    capacity: tl.tensor,
    matrices: tl.tensor,
    factors: tl.tensor,
    inputs: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    moves: tl.tensor,
    offsets: tl.tensor,
    dt_bias: tl.tensor,
    a_log: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    STRIDE: tl.constexpr,
    A_STRIDE: tl.constexpr,
    B_STRIDE: tl.constexpr,
    QUERY_SCALE: tl.constexpr,
    PRECISION: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK_SEQUENCES: tl.constexpr,
    BLOCK_KEY: tl.constexpr,
) -> None:
    head = tl.program_id(0)
    counts = chunked_counts(offsets, moves, live_count(total, skipped, capacity), BLOCK_SEQUENCES)
    chunks = (counts + CHUNK - 1) // CHUNK
    for item in range(tl.program_id(1), tl.sum(chunks), tl.num_programs(1)):
        sequence, chunk = find_owner(chunks, item)
        order = tl.arange(0, CHUNK)
        rows = (tl.load(offsets + sequence) + chunk * CHUNK + order).to(tl.int64)
        live = rows < tl.load(offsets + sequence + 1)
        dimensions = tl.arange(0, BLOCK_KEY)[None, :]
        has_key = live[:, None] & (dimensions < KEY_SIZE)
        key_head = head // (HEADS // KEY_HEADS)
        q_cells = inputs + rows[:, None] * STRIDE + key_head * KEY_SIZE + dimensions
        q = tl.load(q_cells, mask=has_key, other=0)
        k = tl.load(q_cells + KEY_HEADS * KEY_SIZE, mask=has_key, other=0)
        q_scales = inverse_length(q) * QUERY_SCALE
        k_scales = inverse_length(k)
        steps = softplus(load_floats(a + rows * A_STRIDE + head, live) + tl.load(dt_bias + head))
        logs = tl.cumsum(tl.where(live, -tl.exp(tl.load(a_log + head)) * steps, 0.0), 0)
        betas = tl.sigmoid(load_floats(b + rows * B_STRIDE + head, live))
        own = rows * HEADS + head
        tl.store(factors + 3 * own, logs, mask=live)
        tl.store(factors + 3 * own + 1, k_scales, mask=live)
        tl.store(factors + 3 * own + 2, q_scales, mask=live)

        lags = order[:, None] - order[None, :]
        decays = tl.exp(tl.where(lags >= 0, logs[:, None] - logs[None, :], float("-inf")))
        decays *= k_scales[None, :]
        cells = matrices + own[:, None] * 2 * CHUNK + order[None, :]
        mixing = multiply(q, tl.trans(k), None) * decays * q_scales[:, None]
        tl.store(cells + CHUNK, mixing, mask=live[:, None])
        overlaps = multiply(k, tl.trans(k), None) * decays * (k_scales * betas)[:, None]
        solving = _invert(tl.where(lags > 0, overlaps, 0.0), PRECISION) * betas[None, :]
        tl.store(cells, solving, mask=live[:, None])


@triton.jit
def _advance(
    state: tl.tensor,
    k: tl.tensor,
    deltas: tl.tensor,
    k_scales: tl.tensor,
    logs: tl.tensor,
    is_taken: tl.tensor,
) -> tl.tensor:
    """Take the state through the first tokens of a chunk."""
    last = tl.min(tl.where(is_taken, logs, 0.0))
    inflows = deltas * tl.where(is_taken, k_scales * tl.exp(last - logs), 0.0)[:, None]
    return multiply(tl.trans(k), inflows.to(k.dtype), state * tl.exp(last))


@kernel
def walk_chunks(
    total: tl.tensor,
    skipped: tl.tensor,
    capacity: tl.tensor,
    out: tl.tensor,
    matrices: tl.tensor,
    factors: tl.tensor,
    inputs: tl.tensor,
    slots: tl.tensor,
    moves: tl.tensor,
    offsets: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    STRIDE: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    STRIP_FLOATS: tl.constexpr,
    STRIP: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK_SEQUENCES: tl.constexpr,
    BLOCK_KEY: tl.constexpr,
) -> None:
    """A program is one strip of one head, as in delta.py."""
    STRIPS: tl.constexpr = (VALUE_SIZE + STRIP - 1) // STRIP
    KEYS: tl.constexpr = KEY_HEADS * KEY_SIZE
    head = tl.program_id(0) // STRIPS
    lanes = tl.program_id(0) % STRIPS * STRIP + tl.arange(0, STRIP)[None, :]
    dimensions = tl.arange(0, BLOCK_KEY)
    order = tl.arange(0, CHUNK)
    slots += tl.program_id(0) * STRIP_FLOATS
    counts = chunked_counts(offsets, moves, live_count(total, skipped, capacity), BLOCK_SEQUENCES)
    is_wanted = (counts > 0).to(tl.int32)
    for item in range(tl.program_id(1), tl.sum(is_wanted), tl.num_programs(1)):
        sequence = find_owner(is_wanted, item)[0]
        source, target, snapshot, snapshot_tokens, _accepted, _drafts = load_move(moves, sequence)
        begin = tl.load(offsets + sequence)
        end = tl.load(offsets + sequence + 1)
        snapshot_end = begin + snapshot_tokens
        cells = dimensions[:, None] * STRIP + tl.arange(0, STRIP)[None, :]
        inside = (dimensions < KEY_SIZE)[:, None] & (lanes < VALUE_SIZE)
        state = load_floats(slots + source * SLOT_STRIDE + cells, if_valid(source, inside))
        for first in range(begin, end, CHUNK):
            rows = (first + order).to(tl.int64)
            live = rows < end
            has_key = live[:, None] & (dimensions < KEY_SIZE)[None, :]
            has_value = live[:, None] & (lanes < VALUE_SIZE)
            starts = inputs + rows[:, None] * STRIDE
            q_cells = starts + head // (HEADS // KEY_HEADS) * KEY_SIZE + dimensions[None, :]
            q = tl.load(q_cells, mask=has_key, other=0)
            k = tl.load(q_cells + KEYS, mask=has_key, other=0)
            v = load_floats(starts + 2 * KEYS + head * VALUE_SIZE + lanes, has_value)
            own = rows * HEADS + head
            logs = load_floats(factors + 3 * own, live)
            k_scales = load_floats(factors + 3 * own + 1, live)
            q_scales = load_floats(factors + 3 * own + 2, live)
            matrix_cells = matrices + own[:, None] * 2 * CHUNK + order[None, :]
            solving = tl.load(matrix_cells, mask=live[:, None], other=0)
            mixing = tl.load(matrix_cells + CHUNK, mask=live[:, None], other=0)

            narrow_state = state.to(k.dtype)
            errors = v - multiply(k, narrow_state, None) * (k_scales * tl.exp(logs))[:, None]
            deltas = multiply(solving, errors.to(k.dtype), None)
            outputs = multiply(q, narrow_state, None) * (q_scales * tl.exp(logs))[:, None]
            outputs = multiply(mixing, deltas.to(k.dtype), outputs)
            tl.store(out + own[:, None] * VALUE_SIZE + lanes, outputs, mask=has_value)
            if (snapshot >= 0) & (first < snapshot_end) & (snapshot_end <= first + CHUNK):
                kept = _advance(state, k, deltas, k_scales, logs, rows < snapshot_end)
                tl.store(slots + snapshot * SLOT_STRIDE + cells, kept, mask=inside)
            state = _advance(state, k, deltas, k_scales, logs, live)
        tl.store(slots + target * SLOT_STRIDE + cells, state, mask=if_valid(target, inside))
