"""The gated delta rule for stepped sequences. A program is one strip of value dimensions, of one
head of one sequence.

Layout: a strip's part of a slot is its state, [key dimension][value dimension], and then a row of
k, v and the two gates for each draft. A strip has its own copy of k, so programs share no writes.
"""

import triton
import triton.language as tl

from ritorno.devices.cuda.kernels.moves import is_chunked, load_move, step_through
from ritorno.devices.cuda.kernels.shared import kernel, live_count, load_floats, softplus


@triton.jit
def inverse_length(x: tl.tensor) -> tl.tensor:
    """Of each vector along the last axis."""
    return tl.rsqrt(tl.sum(x.to(tl.float32) * x.to(tl.float32), -1) + 1e-6)


@triton.jit
def _unit(x: tl.tensor) -> tl.tensor:
    return x * inverse_length(x)


@triton.jit
def _take_token(state: tl.tensor, inputs: tl.tuple, rows: tl.tuple, token: tl.tensor) -> tl.tensor:
    """`rows` has the first token's k, v and two gates, and the strides from token to token."""
    bias, rate, in_key, in_value, _stash, _step, _outputs = inputs
    ks, vs, stride, a, a_stride, b, b_stride = rows
    k, v = (
        _unit(load_floats(ks + token * stride, in_key)),
        load_floats(vs + token * stride, in_value),
    )
    state *= tl.exp(rate * softplus(tl.load(a + token * a_stride).to(tl.float32) + bias))
    beta = tl.sigmoid(tl.load(b + token * b_stride).to(tl.float32))
    return state + k[:, None] * (beta * (v - tl.sum(state * k[:, None], 0)))[None, :]


@triton.jit
def _take_stashed(state: tl.tensor, inputs: tl.tuple, draft: tl.tensor) -> tl.tensor:
    return _take_token(state, inputs, inputs[4], draft)


@triton.jit
def _take_new(state: tl.tensor, inputs: tl.tuple, token: tl.tensor) -> tl.tensor:
    _bias, _rate, in_key, in_value, _stash, step, outputs = inputs
    qs, stride, scale, outs, out_stride = outputs
    state = _take_token(state, inputs, step, token)
    q = _unit(load_floats(qs + token * stride, in_key))
    tl.store(outs + token * out_stride, tl.sum(state * q[:, None], 0) * scale, mask=in_value)
    return state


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
    move = load_move(moves, sequence)
    source, target, _snapshot, _snapshot_tokens, accepted, drafts = move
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

    stashed = slots + source * SLOT_STRIDE + STASH
    WIDTH: tl.constexpr = GATES + 2
    old_ks, old_vs, old_gates = stashed + dimensions, stashed + KEY_SIZE + lanes, stashed + GATES
    old = old_ks, old_vs, WIDTH, old_gates, WIDTH, old_gates + 1, WIDTH
    new = qs + KEYS, vs, STRIDE, a, A_STRIDE, b, B_STRIDE
    outputs = qs, STRIDE, QUERY_SCALE, outs, HEADS * VALUE_SIZE
    own = bias, rate, in_key, in_value, old, new, outputs
    step_through(move, count, slots + cells, inside, SLOT_STRIDE, own, _take_stashed, _take_new)

    for draft in range(tl.where(target >= 0, drafts, 0)):
        row = count - drafts + draft
        stash = slots + target * SLOT_STRIDE + STASH + draft * WIDTH
        tl.store(stash + dimensions, load_floats(qs + row * STRIDE + KEYS, in_key), mask=in_key)
        tl.store(stash + KEY_SIZE + lanes, load_floats(vs + row * STRIDE, in_value), mask=in_value)
        tl.store(stash + GATES, tl.load(a + row * A_STRIDE).to(tl.float32))
        tl.store(stash + GATES + 1, tl.load(b + row * B_STRIDE).to(tl.float32))
