"""How recurrent kernels read a step's sequences. A row of `moves` is a StateMove.

A sequence that decodes is stepped: one kernel takes its tokens one by one in float32. Any other is
chunked: other kernels take its tokens a chunk at a time on tensor cores.
"""

import triton
import triton.language as tl

from ritorno.devices.cuda.kernels.shared import if_valid, load_floats, token_counts

FEW_TOKENS = tl.constexpr(8)
"""A sequence with no more than so many in the step is always stepped."""


@triton.jit
def load_move(moves: tl.tensor, sequence: tl.tensor) -> tuple[tl.tensor, ...]:
    move = moves + sequence * 6
    source = tl.load(move).to(tl.int64)
    target = tl.load(move + 1).to(tl.int64)
    snapshot = tl.load(move + 2).to(tl.int64)
    return source, target, snapshot, tl.load(move + 3), tl.load(move + 4), tl.load(move + 5)


@triton.jit
def is_chunked(count: tl.tensor, accepted: tl.tensor, drafts: tl.tensor) -> tl.tensor:
    return (count > FEW_TOKENS) & (accepted == 0) & (drafts == 0)


@triton.jit
def chunked_counts(
    offsets: tl.tensor, moves: tl.tensor, sequences: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    """Return each sequence's tokens if it is chunked, and otherwise 0."""
    numbers = tl.arange(0, BLOCK)
    counts = token_counts(offsets, sequences, BLOCK)
    accepted = tl.load(moves + numbers * 6 + 4, mask=numbers < sequences, other=0)
    drafts = tl.load(moves + numbers * 6 + 5, mask=numbers < sequences, other=0)
    return tl.where(is_chunked(counts, accepted, drafts), counts, 0)


@triton.jit
def step_through(
    move: tl.tuple,
    count: tl.tensor,
    cells: tl.tensor,
    inside: tl.tensor,
    SLOT_STRIDE: tl.constexpr,
    inputs: tl.tuple,
    take_stashed: tl.constexpr,
    take_new: tl.constexpr,
) -> None:
    """Take a part of a state through the last step's accepted drafts and this step's tokens, and
    store it at the snapshot and before the drafts. `cells` points at that part in slot 0.

    Both functions take the state, `inputs` and the token's number, and return the next state.
    """
    source, target, snapshot, snapshot_tokens, accepted, drafts = move
    state = load_floats(cells + source * SLOT_STRIDE, if_valid(source, inside))
    seen = -accepted  # Counted from the step's first token.
    # Up to the snapshot, then up to the drafts, then through them.
    for part in range(tl.where(snapshot >= 0, 0, 1), tl.where(drafts > 0, 3, 2)):
        end = tl.where(part == 0, snapshot_tokens, tl.where(part == 1, count - drafts, count))
        for token in range(seen, tl.minimum(end, 0)):
            state = take_stashed(state, inputs, token + accepted)
        for token in range(tl.maximum(seen, 0), end):
            state = take_new(state, inputs, token)
        seen = end
        slot = tl.where(part == 0, snapshot, tl.where(part == 1, target, -1))
        tl.debug_barrier()  # Every thread has read the slot, which may be written now.
        tl.store(cells + slot * SLOT_STRIDE, state, mask=if_valid(slot, inside))
