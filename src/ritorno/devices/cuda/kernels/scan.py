"""Mamba-2's selective scan for stepped sequences. A program is one head of one sequence.

Layout: a head's part of a slot is its state, [channel][state dimension], and from STASH on a row of
x, B and dt for each draft.
"""

import triton
import triton.language as tl

from ritorno.devices.cuda.kernels.moves import is_chunked, load_move
from ritorno.devices.cuda.kernels.shared import if_valid, kernel, live_count, load_floats, softplus


@triton.jit
def time_step(raw: tl.tensor, MIN_DT: tl.constexpr, MAX_DT: tl.constexpr) -> tl.tensor:
    return tl.minimum(tl.maximum(softplus(raw), MIN_DT), MAX_DT)


@triton.jit
def _take_token(
    state: tl.tensor, x: tl.tensor, b: tl.tensor, dt: tl.tensor, rate: tl.tensor
) -> tl.tensor:
    return state * tl.exp(dt * rate) + (x * dt)[:, None] * b[None, :]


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
    source, target, snapshot, snapshot_tokens, accepted, drafts = load_move(moves, sequence)
    first_row = tl.load(offsets + sequence)
    count = tl.load(offsets + sequence + 1) - first_row
    if is_chunked(count, accepted, drafts):
        return
    xs = inputs + first_row.to(tl.int64) * STRIDE + head * SIZE
    bs = inputs + first_row.to(tl.int64) * STRIDE + HEADS * SIZE + head // (HEADS // GROUPS) * STATE
    raw_dts += first_row.to(tl.int64) * DT_STRIDE + head
    out += (first_row.to(tl.int64) * HEADS + head) * SIZE
    source_head = slots + (source * HEADS + head) * HEAD_FLOATS
    bias = tl.load(dt_bias + head)
    rate = -tl.exp(tl.load(a_log + head))
    skip = tl.load(skip_weights + head)
    dimensions = tl.arange(0, BLOCK_STATE)
    in_state = dimensions < STATE
    STASH: tl.constexpr = SIZE * STATE
    STASH_STRIDE: tl.constexpr = SIZE + STATE + 1

    for first_channel in range(0, SIZE, BLOCK_CHANNELS):
        channels = first_channel + tl.arange(0, BLOCK_CHANNELS)
        in_head = channels < SIZE
        cells = channels[:, None] * STATE + dimensions[None, :]
        inside = in_head[:, None] & in_state[None, :]
        state = load_floats(source_head + cells, if_valid(source, inside))
        seen = -accepted  # Counted from the step's first token.
        # Up to the snapshot, then up to the drafts, then through them.
        for part in range(tl.where(snapshot >= 0, 0, 1), tl.where(drafts > 0, 3, 2)):
            end = tl.where(part == 0, snapshot_tokens, tl.where(part == 1, count - drafts, count))
            for token in range(seen, tl.minimum(end, 0)):
                stashed = source_head + STASH + (token + accepted) * STASH_STRIDE
                state = _take_token(
                    state,
                    load_floats(stashed + channels, in_head),
                    load_floats(stashed + SIZE + dimensions, in_state),
                    time_step(tl.load(stashed + SIZE + STATE) + bias, MIN_DT, MAX_DT),
                    rate,
                )
            for token in range(tl.maximum(seen, 0), end):
                x = load_floats(xs + token * STRIDE + channels, in_head)
                b = load_floats(bs + token * STRIDE + dimensions, in_state)
                c = load_floats(bs + token * STRIDE + GROUPS * STATE + dimensions, in_state)
                raw = tl.load(raw_dts + token * DT_STRIDE).to(tl.float32)
                state = _take_token(state, x, b, time_step(raw + bias, MIN_DT, MAX_DT), rate)
                outputs = tl.sum(state * c[None, :], 1) + skip * x
                tl.store(out + token * HEADS * SIZE + channels, outputs, mask=in_head)
            seen = end
            slot = tl.where(part == 0, snapshot, tl.where(part == 1, target, -1))
            tl.debug_barrier()  # Every thread has read the slot, which may be written now.
            tl.store(
                slots + (slot * HEADS + head) * HEAD_FLOATS + cells,
                state,
                mask=if_valid(slot, inside),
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
