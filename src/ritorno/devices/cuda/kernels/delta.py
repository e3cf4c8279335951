"""The gated delta rule for stepped sequences. A program is one strip of value dimensions, of one
head of one sequence.

Layout: a strip's part of a slot is its state, [key dimension][value dimension], and then a row of
k, v and the two gates for each draft. A strip has its own copy of k, so programs share no writes.
"""

import triton
import triton.language as tl

from ritorno.devices.cuda.kernels.moves import is_chunked, load_move
from ritorno.devices.cuda.kernels.shared import if_valid, kernel, live_count, load_floats, softplus


@triton.jit
def inverse_length(x: tl.tensor) -> tl.tensor:
    """Of each vector along the last axis."""
    return tl.rsqrt(tl.sum(x.to(tl.float32) * x.to(tl.float32), -1) + 1e-6)


@triton.jit
def _unit(x: tl.tensor) -> tl.tensor:
    return x * inverse_length(x)


@triton.jit
def _take_token(
    state: tl.tensor, k: tl.tensor, v: tl.tensor, log_decay: tl.tensor, beta: tl.tensor
) -> tl.tensor:
    state *= tl.exp(log_decay)
    return state + k[:, None] * (beta * (v - tl.sum(state * k[:, None], 0)))[None, :]


@kernel
def delta_tokens(
    total: tl.tensor,
    skipped: tl.tensor,
    capacity: tl.tensor,
    out: tl.tensor,
    inputs: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    slots: tl.tensor,
    moves: tl.tensor,
    offsets: tl.tensor,
    dt_bias: tl.tensor,
    a_log: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    STRIDE: tl.constexpr,
    A_STRIDE: tl.constexpr,
    B_STRIDE: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    STRIP_FLOATS: tl.constexpr,
    QUERY_SCALE: tl.constexpr,
    STRIP: tl.constexpr,
    BLOCK_KEY: tl.constexpr,
) -> None:
    sequence = tl.program_id(0)
    if sequence >= live_count(total, skipped, capacity):
        return
    head = tl.program_id(1)
    source, target, snapshot, snapshot_tokens, accepted, drafts = load_move(moves, sequence)
    first_row = tl.load(offsets + sequence)
    count = tl.load(offsets + sequence + 1) - first_row
    if is_chunked(count, accepted, drafts):
        return
    first_row = first_row.to(tl.int64)
    dimensions = tl.arange(0, BLOCK_KEY)
    lanes = tl.arange(0, STRIP)
    in_key = dimensions < KEY_SIZE
    in_value = tl.program_id(2) * STRIP + lanes < VALUE_SIZE
    columns = head * VALUE_SIZE + tl.program_id(2) * STRIP + lanes
    KEYS: tl.constexpr = KEY_HEADS * KEY_SIZE
    qs = inputs + first_row * STRIDE + head // (HEADS // KEY_HEADS) * KEY_SIZE + dimensions
    vs = inputs + first_row * STRIDE + 2 * KEYS + columns
    outs = out + first_row * HEADS * VALUE_SIZE + columns
    a += first_row * A_STRIDE + head
    b += first_row * B_STRIDE + head
    bias = tl.load(dt_bias + head)
    rate = -tl.exp(tl.load(a_log + head))
    slots += (head * tl.num_programs(2) + tl.program_id(2)) * STRIP_FLOATS
    cells = dimensions[:, None] * STRIP + lanes[None, :]
    inside = in_key[:, None] & in_value[None, :]
    STASH: tl.constexpr = KEY_SIZE * STRIP
    GATES: tl.constexpr = KEY_SIZE + STRIP

    state = load_floats(slots + source * SLOT_STRIDE + cells, if_valid(source, inside))
    seen = -accepted  # Counted from the step's first token.
    # Up to the snapshot, then up to the drafts, then through them.
    for part in range(tl.where(snapshot >= 0, 0, 1), tl.where(drafts > 0, 3, 2)):
        end = tl.where(part == 0, snapshot_tokens, tl.where(part == 1, count - drafts, count))
        for token in range(seen, tl.minimum(end, 0)):
            stashed = slots + source * SLOT_STRIDE + STASH + (token + accepted) * (GATES + 2)
            state = _take_token(
                state,
                _unit(load_floats(stashed + dimensions, in_key)),
                load_floats(stashed + KEY_SIZE + lanes, in_value),
                rate * softplus(tl.load(stashed + GATES) + bias),
                tl.sigmoid(tl.load(stashed + GATES + 1)),
            )
        for token in range(tl.maximum(seen, 0), end):
            state = _take_token(
                state,
                _unit(load_floats(qs + token * STRIDE + KEYS, in_key)),
                load_floats(vs + token * STRIDE, in_value),
                rate * softplus(tl.load(a + token * A_STRIDE).to(tl.float32) + bias),
                tl.sigmoid(tl.load(b + token * B_STRIDE).to(tl.float32)),
            )
            q = _unit(load_floats(qs + token * STRIDE, in_key))
            output = tl.sum(state * q[:, None], 0) * QUERY_SCALE
            tl.store(outs + token * HEADS * VALUE_SIZE, output, mask=in_value)
        seen = end
        slot = tl.where(part == 0, snapshot, tl.where(part == 1, target, -1))
        tl.debug_barrier()  # Every thread has read the slot, which may be written now.
        tl.store(slots + slot * SLOT_STRIDE + cells, state, mask=if_valid(slot, inside))

    for draft in range(tl.where(target >= 0, drafts, 0)):
        row = count - drafts + draft
        stash = slots + target * SLOT_STRIDE + STASH + draft * (GATES + 2)
        tl.store(stash + dimensions, load_floats(qs + row * STRIDE + KEYS, in_key), mask=in_key)
        tl.store(stash + KEY_SIZE + lanes, load_floats(vs + row * STRIDE, in_value), mask=in_value)
        tl.store(stash + GATES, tl.load(a + row * A_STRIDE).to(tl.float32))
        tl.store(stash + GATES + 1, tl.load(b + row * B_STRIDE).to(tl.float32))
