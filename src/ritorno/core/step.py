"""What the scheduler hands the runner for one step, and what it gets back.

A step is plain data that never changes, so it could as well be sent to another process.
"""

import math
from bisect import bisect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ritorno.core.messages import Alignment, EngineRequest, MediaItem, TokenLogprobs


class Admission(NamedTuple):
    """What the runner must store when a request takes a row of its tables."""

    request: EngineRequest
    """Without its guide, which stays with the engine."""
    tokens: tuple[int, ...]
    adapter_slot: int = 0


NO_SLOT = -1


class StateMove(NamedTuple):
    """The slots that a chunk's recurrent state comes from and goes to."""

    source: int = NO_SLOT
    """With none it starts from zeros, so a used slot needs no clearing."""
    target: int = NO_SLOT
    snapshot: int = NO_SLOT
    snapshot_tokens: int = 0
    """How many of the chunk's tokens the snapshot is to have seen. Below 1, it ends among the
    accepted drafts."""
    accepted: int = 0
    """Drafts of the previous step, which the state has yet to be taken through."""
    drafts: int = 0
    """The chunk's last tokens, which must not change the state."""


class NewBlocks(NamedTuple):
    """Entries for a request's block table in the cache group that has this window."""

    window: int | None
    first_index: int
    blocks: tuple[int, ...]


class Encoding(NamedTuple):
    """An item for the encoder, and the row of the media cache that each of its tokens goes to."""

    item: MediaItem
    cache_rows: tuple[int, ...]


class Chunk(NamedTuple):
    """One request's part of a step: the positions [start, end)."""

    row: int
    start: int
    end: int
    is_prefill: bool
    logit_positions: range
    """Positions whose logits are needed, each to score or sample the token after it."""
    new_blocks: tuple[NewBlocks, ...] = ()
    admission: Admission | None = None
    state: StateMove = StateMove()
    media_rows: tuple[int, ...] = ()
    """For each position its row of the media cache, or NO_SLOT for text. Empty if all are text."""
    drafts: int = 0
    """How many of its last positions hold drafts."""
    draft_tokens: tuple[int, ...] = ()
    """Empty if a drafter is to sample them."""
    drafter_start: int = 0
    """The first position that the drafter has yet to compute. In a drafter's own pass, the
    position of the last certain token."""
    clip_slot: int = 0
    """Where the cross-attention cache has its clip."""

    @property
    def span(self) -> range:
        return range(self.start, self.end)

    def with_drafts(self, count: int) -> "Chunk":
        """For a decoding chunk."""
        end, state = self.start + 1 + count, self.state._replace(drafts=count)
        logit_positions = range(self.start, end)
        return self._replace(end=end, logit_positions=logit_positions, state=state, drafts=count)


MARGIN_EDGES = 0.125, 0.25, 0.5, 1, 2


class EarlyStop(NamedTuple):
    """When a step's one drafting request stops, since drafts after a close call seldom count."""

    chances: tuple[float, ...]
    """That a draft is accepted, for each range of margins that MARGIN_EDGES marks off."""
    least_chances: tuple[float, ...]
    """After each draft: the chance that all so far are accepted, at which another just pays."""

    def goes_on(self, margins: Sequence[float]) -> bool:
        chance = math.prod(self.chances[bisect(MARGIN_EDGES, margin)] for margin in margins)
        return chance >= self.least_chances[len(margins) - 1]


STATE, MEDIA = -1, -2
"""The kinds of cached item that are not blocks. A block's kind is its group's window, or 0."""
OnCached = Callable[[int, bytes], None]
"""It is told the kind and the digest of each new item."""


class CachedItem(NamedTuple):
    """A block, a snapshot or an encoder's output, as the tiers behind the prefix cache see it."""

    kind: int
    digest: bytes
    rows: tuple[int, ...] = (NO_SLOT,)
    """Of the device's buffers for its kind. Only their number counts while it has no place."""


class Step(NamedTuple):
    chunks: tuple[Chunk, ...]
    encodings: tuple[Encoding, ...] = ()
    """These run first."""
    early_stop: EarlyStop | None = None


@dataclass(slots=True)
class StepResult:
    """An entry for each logit position of each chunk, in order."""

    tokens: list[int]
    logprobs: dict[int, TokenLogprobs]
    """By entry, for those that asked."""
    state_lost: bool = False
    """A faulty graph wrote outside the step, so no cached state can be trusted."""
    drafts: dict[int, list[int]] = field(default_factory=dict)
    """By row, what a drafter sampled. After an early stop, its chunk ran with only these."""
    margins: Sequence[float] = ()
    """Of the drafts that an early stop watched."""
    not_finite: Collection[int] = ()
    """The entries that had a NaN or an infinity among their logits."""
    unmasked_drafts: Collection[int] = ()
    """The rows whose drafts cannot be accepted, since their masks did not come in time."""
    vectors: Any = None
    """From a model that pools, an array with a row for each entry. It then has no tokens."""
    timings: Sequence[tuple[int, float]] = ()
    """The tokens and the host's seconds of each pass of a drafter, and last of the target."""
    alignments: Mapping[int, Alignment] = field(default_factory=dict)
    """By entry, for those that asked."""
