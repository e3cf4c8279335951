"""Mamba-2's selective scan for stepped sequences. A program is one head of one sequence.

Layout: a head's part of a slot is its state, [channel][state dimension], and from STASH on a row of
x, B and dt for each draft.
"""

import triton
import triton.language as tl

from ritorno.devices.cuda.kernels.moves import is_chunked, load_move, step_through
from ritorno.devices.cuda.kernels.shared import kernel, live_count, load_floats, softplus


@triton.jit
def time_step(raw: tl.tensor, least: tl.tensor, most: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(softplus(raw), least), most)


@triton.jit
def _take_token(
    state: tl.tensor, x: tl.tensor, b: tl.tensor, raw_dt: tl.tensor, head: tl.tuple
) -> tl.tensor:
    bias, rate, min_dt, max_dt = head
    dt = time_step(raw_dt.to(tl.float32) + bias, min_dt, max_dt)
    return state * tl.exp(dt * rate) + (x * dt)[:, None] * b[None, :]


@triton.jit
def _take_stashed(state: tl.tensor, inputs: tl.tuple, draft: tl.tensor) -> tl.tensor:
    head, in_head, in_state, stash, _step = inputs
    xs, bs, raw_dts, stride = stash
    x, b = load_floats(xs + draft * stride, in_head), load_floats(bs + draft * stride, in_state)
    return _take_token(state, x, b, tl.load(raw_dts + draft * stride), head)


@triton.jit
def _take_new(state: tl.tensor, inputs: tl.tuple, token: tl.tensor) -> tl.tensor:
    head, in_head, in_state, _stash, step = inputs
    xs, bs, cs, stride, raw_dts, dt_stride, outs, out_stride, skip = step
    x, b = load_floats(xs + token * stride, in_head), load_floats(bs + token * stride, in_state)
    c = load_floats(cs + token * stride, in_state)
    state = _take_token(state, x, b, tl.load(raw_dts + token * dt_stride), head)
    tl.store(outs + token * out_stride, tl.sum(state * c[None, :], 1) + skip * x, mask=in_head)
    return state


@kernel
def scan_tokens(
    total: tl.tensor,
    skipped: tl.tensor,
    capacity: tl.tensor,
    out: tl.tensor,
    inputs: tl.tensor,
    raw_dts: tl.tensor,
    slots: tl.tensor,
    moves: tl.tensor,
    offsets: tl.tensor,
    dt_bias: tl.tensor,
    a_log: tl.tensor,
    skip_weights: tl.tensor,
    MIN_DT: tl.constexpr,
    MAX_DT: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    STATE: tl.constexpr,
    STRIDE: tl.constexpr,
    DT_STRIDE: tl.constexpr,
    HEAD_FLOATS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    BLOCK_STATE: tl.constexpr,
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
    xs = inputs + first_row.to(tl.int64) * STRIDE + head * SIZE
    bs = inputs + first_row.to(tl.int64) * STRIDE + HEADS * SIZE + head // (HEADS // GROUPS) * STATE
    raw_dts += first_row.to(tl.int64) * DT_STRIDE + head
    out += (first_row.to(tl.int64) * HEADS + head) * SIZE
    bias = tl.load(dt_bias + head)
    rate = -tl.exp(tl.load(a_log + head))
    skip = tl.load(skip_weights + head)
    min_dt, max_dt = tl.full([], MIN_DT, tl.float32), tl.full([], MAX_DT, tl.float32)
    dimensions = tl.arange(0, BLOCK_STATE)
    in_state = dimensions < STATE
    STASH: tl.constexpr = SIZE * STATE
    STASH_STRIDE: tl.constexpr = SIZE + STATE + 1

    for first_channel in range(0, SIZE, BLOCK_CHANNELS):
        channels = first_channel + tl.arange(0, BLOCK_CHANNELS)
        in_head = channels < SIZE
        cells = channels[:, None] * STATE + dimensions[None, :]
        stashed = slots + (source * HEADS + head) * HEAD_FLOATS + STASH
        old = stashed + channels, stashed + SIZE + dimensions, stashed + SIZE + STATE, STASH_STRIDE
        own_bs = bs + dimensions
        step = (
            xs + channels,
            own_bs,
            own_bs + GROUPS * STATE,
            STRIDE,
            raw_dts,
            DT_STRIDE,
            out + channels,
            HEADS * SIZE,
            skip,
        )
        step_through(
            move,
            count,
            slots + head * HEAD_FLOATS + cells,
            in_head[:, None] & in_state[None, :],
            HEADS * HEAD_FLOATS,
            ((bias, rate, min_dt, max_dt), in_head, in_state, old, step),
            _take_stashed,
            _take_new,
        )

    for draft in range(tl.where(target >= 0, drafts, 0)):
        row = count - drafts + draft
        stash = slots + (target * HEADS + head) * HEAD_FLOATS + STASH + draft * STASH_STRIDE
        for first_channel in range(0, SIZE, BLOCK_CHANNELS):
            columns = first_channel + tl.arange(0, BLOCK_CHANNELS)
            tl.store(
                stash + columns,
                load_floats(xs + row * STRIDE + columns, columns < SIZE),
                mask=columns < SIZE,
            )
        tl.store(
            stash + SIZE + dimensions,
            load_floats(bs + row * STRIDE + dimensions, in_state),
            mask=in_state,
        )
        tl.store(stash + SIZE + STATE, tl.load(raw_dts + row * DT_STRIDE).to(tl.float32))
