"""The engine's capacities, which follow from the flags, the model and the machine."""

from dataclasses import dataclass

from ritorno.core.config import LogprobsMode


@dataclass(frozen=True)
class MediaLimits:
    """The limits on media items, in tokens as the language model sees them."""

    item_tokens: int
    """The most in one image or tile, or 0 if the model takes none."""
    step_tokens: int
    """The most that one step encodes, unless its first item alone has more."""
    cache_tokens: int
    budgets: tuple[int, ...]
    """The sizes of the vision encoder's graphs, ascending."""
    batch_items: int
    """The most items in one run of the encoder."""
    is_seen_whole: bool = False
    """Whether an image's tokens see each other, so that no chunk may end inside one."""
    audio_budgets: tuple[int, ...] = ()
    """The sizes of the audio encoder's graphs. The last holds any item."""
    is_cross_attended: bool = False
    """If so, a request has one item, a clip, which counts as one token and which all its steps
    read."""


@dataclass(frozen=True)
class Limits:
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    block_size: int
    num_blocks: int
    """In the pool of the layers that keep most of a sequence."""
    state_snapshots: int | None = None
    """None if the model has no recurrent state."""
    media: MediaLimits | None = None
    draft_tokens: int = 0
    windows: tuple[int | None, ...] = (None,)
    """Layers that keep the same window form a cache group, which has its own pool of blocks. The
    widest comes first, and None keeps every token."""
    scored_tokens: int | None = None
    """The most tokens that a step scores for `prompt_logprobs`, beyond one for each request."""
    window_rows: int | None = None
    """Where memory is short, how many requests' windows the narrower groups hold."""
    adapter_slots: int = 0
    chunk_tokens: int | None = None
    """The most tokens of one prompt in a step."""
    vector_size: int | None = None
    """Set for a model that pools, and so never decodes."""
    takes_whole_texts: bool = False
    """Set for an encoder, whose prompts cannot be cut into chunks."""
    short_rope_length: int | None = None
    """For LongRoPE: a sequence that grows past it is computed again, with the long factors."""
    keeps_logits: bool = False
    """Whether a request may list more tokens than the sampler does, which the host then finds."""
    logprobs_mode: LogprobsMode = "raw_logprobs"

    @property
    def sampled_rows(self) -> int:
        """The most rows of logits in a step that scores no prompt."""
        return self.max_num_seqs * (self.draft_tokens + 1)

    def logit_rows(self, tokens: int) -> int:
        """Return the most rows of logits in a step of so many tokens."""
        scored = tokens if self.scored_tokens is None else self.scored_tokens
        return min(tokens, self.sampled_rows + scored)

    @property
    def state_slots(self) -> int:
        """A request's own slot has the number of its row. The snapshots' come after those."""
        return 0 if self.state_snapshots is None else self.max_num_seqs + self.state_snapshots

    @property
    def clip_slots(self) -> int:
        """A clip outlasts its request for a while, in case it must be decoded again."""
        return self.max_num_seqs + self.max_num_seqs // 8 + 1

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def window_blocks(self, window: int, tokens: int) -> int:
        """The most blocks that a chunk of so many tokens can reach through a window."""
        return self.blocks_for(max(window, 2) + tokens - 2) + 1

    def pool_blocks(self, window: int | None) -> int:
        """A narrower group gets what all the rows could hold, and as much again for prefixes,
        unless `window_rows` leaves it less."""
        if window is None or window == self.windows[0]:
            return self.num_blocks
        rows, copies = (self.window_rows, 1) if self.window_rows else (self.max_num_seqs, 2)
        held = rows * self.window_blocks(window, 1 + self.draft_tokens)
        return min(self.num_blocks, copies * (held + self.blocks_for(self.max_num_batched_tokens)))
