"""The causal convolution of recurrent layers.

Layout: a slot is the last TAPS - 1 inputs, oldest first, and then those of any drafts. Slots are
written by a second kernel, once every tile has read them.
"""

import triton
import triton.language as tl

from ritorno.devices.cuda.kernels.moves import load_move
from ritorno.devices.cuda.kernels.shared import (
    activate,
    if_valid,
    kernel,
    live_count,
    load_floats,
    locate_tile,
)


@triton.jit
def _inputs_at(
    tokens: tl.tensor,
    channels: tl.tensor,
    inside: tl.tensor,
    inputs: tl.tensor,
    slots: tl.tensor,
    source: tl.tensor,
    accepted: tl.tensor,
    TAPS: tl.constexpr,
    CHANNELS: tl.constexpr,
    STRIDE: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
) -> tl.tensor:
    """Tokens before the step's first come from the slot."""
    fresh = load_floats(inputs + tokens * STRIDE + channels, inside & (tokens >= 0))
    kept = slots + source * SLOT_STRIDE + (tokens + TAPS - 1 + accepted) * CHANNELS + channels
    return fresh + load_floats(kept, if_valid(source, inside & (tokens < 0)))


@kernel
def convolve(
    total: tl.tensor,
    skipped: tl.tensor,
    capacity: tl.tensor,
    out: tl.tensor,
    inputs: tl.tensor,
    slots: tl.tensor,
    moves: tl.tensor,
    offsets: tl.tensor,
    taps: tl.tensor,
    bias: tl.tensor,
    TAPS: tl.constexpr,
    CHANNELS: tl.constexpr,
    STRIDE: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    sequences = live_count(total, skipped, capacity)
    sequence, first = locate_tile(offsets, sequences, tl.program_id(0), BLOCK_TOKENS)
    first_row = tl.load(offsets + sequence).to(tl.int64)
    count = tl.load(offsets + sequence + 1) - first_row
    if (sequences == 0) | (first >= count):
        return
    source, _, _, _, accepted, _ = load_move(moves, sequence)
    tokens = first + tl.arange(0, BLOCK_TOKENS)[:, None]
    channels = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside = (tokens < count) & (channels < CHANNELS)
    sums = tl.zeros([BLOCK_TOKENS, BLOCK], tl.float32)
    if bias is not None:
        sums += load_floats(bias + channels, channels < CHANNELS)
    for tap in tl.static_range(TAPS):
        values = _inputs_at(
            tokens + tap + 1 - TAPS,
            channels,
            inside,
            inputs + first_row * STRIDE,
            slots,
            source,
            accepted,
            TAPS,
            CHANNELS,
            STRIDE,
            SLOT_STRIDE,
        )
        sums += values * load_floats(taps + tap * CHANNELS + channels, channels < CHANNELS)
    tl.store(
        out + (first_row + tokens) * CHANNELS + channels, activate(sums, ACTIVATION), mask=inside
    )


@kernel
def keep_windows(
    total: tl.tensor,
    skipped: tl.tensor,
    capacity: tl.tensor,
    inputs: tl.tensor,
    slots: tl.tensor,
    moves: tl.tensor,
    offsets: tl.tensor,
    TAPS: tl.constexpr,
    CHANNELS: tl.constexpr,
    STRIDE: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    sequence = tl.program_id(0)
    if sequence >= live_count(total, skipped, capacity):
        return
    source, target, snapshot, snapshot_tokens, accepted, drafts = load_move(moves, sequence)
    first_row = tl.load(offsets + sequence)
    committed = tl.load(offsets + sequence + 1) - first_row - drafts
    inputs += first_row.to(tl.int64) * STRIDE
    rows = tl.arange(0, BLOCK_ROWS)[:, None]
    channels = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    in_snapshot = if_valid(snapshot, (rows < TAPS - 1) & (channels < CHANNELS))
    in_target = if_valid(target, (rows < TAPS - 1 + drafts) & (channels < CHANNELS))
    earlier = _inputs_at(
        rows + snapshot_tokens + 1 - TAPS,
        channels,
        in_snapshot,
        inputs,
        slots,
        source,
        accepted,
        TAPS,
        CHANNELS,
        STRIDE,
        SLOT_STRIDE,
    )
    latest = _inputs_at(
        rows + committed + 1 - TAPS,
        channels,
        in_target,
        inputs,
        slots,
        source,
        accepted,
        TAPS,
        CHANNELS,
        STRIDE,
        SLOT_STRIDE,
    )
    tl.debug_barrier()  # The target may be the source.
    tl.store(slots + snapshot * SLOT_STRIDE + rows * CHANNELS + channels, earlier, mask=in_snapshot)
    tl.store(slots + target * SLOT_STRIDE + rows * CHANNELS + channels, latest, mask=in_target)
