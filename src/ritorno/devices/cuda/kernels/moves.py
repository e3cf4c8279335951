"""How recurrent kernels read a step's sequences. A row of `moves` is a StateMove.

A sequence that decodes is stepped: one kernel takes its tokens one by one in float32. Any other is
chunked: other kernels take its tokens a chunk at a time on tensor cores.
"""

import triton
import triton.language as tl

from ritorno.devices.cuda.kernels.shared import token_counts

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
