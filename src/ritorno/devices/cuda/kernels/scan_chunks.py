"""Mamba-2's selective scan for chunked sequences, in the three stages of Dao and Gu's SSD.

A sequence is cut into spans of a few chunks, which run in parallel. First each span but the last
finds the state that it would leave from zeros. Then `pass_states` turns those into the state that
each span really starts from. Last, each span runs again from there and writes its outputs.

Layout: `span_states` is [span][head][channel][state dimension], and `span_logs` is [span][head],
the log of the decay over the span before. Only sequences of several spans use them. Such a sequence
has at most two spans for each SPAN of its tokens, so it starts at 2 * its first row / SPAN.
"""

import triton
import triton.language as tl

from ritorno.devices.cuda.kernels.moves import chunked_counts, load_move
from ritorno.devices.cuda.kernels.scan import time_step
from ritorno.devices.cuda.kernels.shared import (
    find_owner,
    if_valid,
    kernel,
    live_count,
    load_floats,
    multiply,
)


@triton.jit
def _advance(
    state: tl.tensor,
    x: tl.tensor,
    b: tl.tensor,
    dts: tl.tensor,
    logs: tl.tensor,
    is_taken: tl.tensor,
) -> tl.tensor:
    """Take the state through the first tokens of a chunk. `logs` are of the decay up to each."""
    last = tl.min(tl.where(is_taken, logs, 0.0))
    inflows = x.to(tl.float32) * tl.where(is_taken, dts * tl.exp(last - logs), 0.0)[:, None]
    return multiply(tl.trans(inflows), b, state * tl.exp(last))


@triton.jit
def _outputs(
    state: tl.tensor, x: tl.tensor, b: tl.tensor, c: tl.tensor, dts: tl.tensor, logs: tl.tensor
) -> tl.tensor:
    """Each token sees the state before its chunk, and the earlier tokens within it."""
    order = tl.arange(0, x.shape[0])
    is_seen = order[:, None] >= order[None, :]
    decays = tl.exp(tl.where(is_seen, logs[:, None] - logs[None, :], float("-inf")))
    weights = (multiply(c, tl.trans(b), None) * decays * dts[None, :]).to(x.dtype)
    outputs = multiply(c, tl.trans(state.to(c.dtype)), None) * tl.exp(logs)[:, None]
    return multiply(weights, x, outputs)


@kernel
def scan_spans(
    total: tl.tensor,
    skipped: tl.tensor,
    capacity: tl.tensor,
    out: tl.tensor,
    span_states: tl.tensor,
    span_logs: tl.tensor,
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
    SPAN: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK_SEQUENCES: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    BLOCK_STATE: tl.constexpr,
) -> None:
    """With no `out` it is the first stage, and otherwise the last."""
    head = tl.program_id(0) % HEADS
    channels = tl.program_id(0) // HEADS * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)
    dimensions = tl.arange(0, BLOCK_STATE)
    counts = chunked_counts(offsets, moves, live_count(total, skipped, capacity), BLOCK_SEQUENCES)
    spans = (counts + SPAN - 1) // SPAN
    if out is None:
        spans = tl.maximum(spans - 1, 0)
    for item in range(tl.program_id(1), tl.sum(spans), tl.num_programs(1)):
        sequence, span = find_owner(spans, item)
        source, target, snapshot, snapshot_tokens, _accepted, _drafts = load_move(moves, sequence)
        first_row = tl.load(offsets + sequence)
        count = tl.load(offsets + sequence + 1) - first_row
        own = (2 * first_row // SPAN + span).to(tl.int64) * HEADS + head
        cells = channels[:, None] * STATE + dimensions[None, :]
        inside = (channels < SIZE)[:, None] & (dimensions < STATE)[None, :]
        if out is None:
            state = tl.zeros([BLOCK_CHANNELS, BLOCK_STATE], tl.float32)
        else:
            start = span_states + own * SIZE * STATE
            if count <= SPAN:
                start = slots + (source * HEADS + head) * HEAD_FLOATS
            state = load_floats(start + cells, if_valid(tl.where(count > SPAN, 0, source), inside))

        rows = inputs + first_row.to(tl.int64) * STRIDE
        x_cells = rows + head * SIZE + channels[None, :]
        b_cells = rows + HEADS * SIZE + head // (HEADS // GROUPS) * STATE + dimensions[None, :]
        rate = -tl.exp(tl.load(a_log + head))
        bias = tl.load(dt_bias + head)
        skip = tl.load(skip_weights + head)
        span_log = tl.zeros([], tl.float32)
        end = tl.minimum(span * SPAN + SPAN, count)
        for first in range(span * SPAN, end, CHUNK):
            tokens = first + tl.arange(0, CHUNK)
            steps = tokens.to(tl.int64)[:, None] * STRIDE
            has_x = (tokens < end)[:, None] & (channels < SIZE)[None, :]
            has_b = (tokens < end)[:, None] & (dimensions < STATE)[None, :]
            x = tl.load(x_cells + steps, mask=has_x, other=0)
            b = tl.load(b_cells + steps, mask=has_b, other=0)
            own_rows = (first_row + tokens).to(tl.int64)
            raws = load_floats(raw_dts + own_rows * DT_STRIDE + head, tokens < end)
            dts = tl.where(tokens < end, time_step(raws + bias, MIN_DT, MAX_DT), 0.0)
            logs = tl.cumsum(dts * rate, 0)
            if out is None:
                span_log += tl.min(logs)
            else:
                c = tl.load(b_cells + GROUPS * STATE + steps, mask=has_b, other=0)
                outputs = _outputs(state, x, b, c, dts, logs) + skip * x.to(tl.float32)
                out_cells = out + (own_rows[:, None] * HEADS + head) * SIZE + channels[None, :]
                tl.store(out_cells, outputs, mask=has_x)
                if (snapshot >= 0) & (first < snapshot_tokens) & (snapshot_tokens <= first + CHUNK):
                    kept = _advance(state, x, b, dts, logs, tokens < snapshot_tokens)
                    tl.store(slots + (snapshot * HEADS + head) * HEAD_FLOATS + cells, kept, inside)
            state = _advance(state, x, b, dts, logs, tokens < end)

        if out is None:
            tl.store(span_states + (own + HEADS) * SIZE * STATE + cells, state, mask=inside)
            if tl.program_id(0) < HEADS:
                tl.store(span_logs + own + HEADS, span_log)
        elif (end == count) & (target >= 0):
            tl.store(slots + (target * HEADS + head) * HEAD_FLOATS + cells, state, mask=inside)


@kernel
def pass_states(
    total: tl.tensor,
    skipped: tl.tensor,
    capacity: tl.tensor,
    span_states: tl.tensor,
    span_logs: tl.tensor,
    slots: tl.tensor,
    moves: tl.tensor,
    offsets: tl.tensor,
    HEADS: tl.constexpr,
    STATE_FLOATS: tl.constexpr,
    HEAD_FLOATS: tl.constexpr,
    SPAN: tl.constexpr,
    BLOCK_SEQUENCES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    head = tl.program_id(0) % HEADS
    cells = tl.program_id(0) // HEADS * BLOCK + tl.arange(0, BLOCK)
    inside = cells < STATE_FLOATS
    counts = chunked_counts(offsets, moves, live_count(total, skipped, capacity), BLOCK_SEQUENCES)
    has_spans = (counts > SPAN).to(tl.int32)
    for item in range(tl.program_id(1), tl.sum(has_spans), tl.num_programs(1)):
        sequence = find_owner(has_spans, item)[0]
        source = load_move(moves, sequence)[0]
        first_row = tl.load(offsets + sequence)
        own = (2 * first_row // SPAN).to(tl.int64) * HEADS + head
        start = slots + (source * HEADS + head) * HEAD_FLOATS
        state = load_floats(start + cells, if_valid(source, inside))
        tl.store(span_states + own * STATE_FLOATS + cells, state, mask=inside)
        for span in range(1, tl.cdiv(tl.load(offsets + sequence + 1) - first_row, SPAN)):
            later = span_states + (own + span * HEADS) * STATE_FLOATS + cells
            state *= tl.exp(tl.load(span_logs + own + span * HEADS))
            state += load_floats(later, inside)
            tl.store(later, state, mask=inside)
