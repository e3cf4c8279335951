"""A request's progress. There are no phases: it is simply computed up to some position."""

import hashlib
import sys
from array import array
from functools import cached_property
from typing import Any

from ritorno.core.messages import EngineRequest, FinishReason, MediaItem, TokenEvent, TokenLogprobs
from ritorno.core.step import NO_SLOT
from ritorno.scheduler.acceptance import Drafting
from ritorno.scheduler.allocators import HeldBlocks


class Sequence:
    def __init__(
        self, request: EngineRequest, prompt_digests: list[bytes], short_length: int | None = None
    ) -> None:
        """The choices of one prompt share `prompt_digests`, so that they hash it once."""
        self.request = request
        self.tokens = request.prompt  # Copied before the first token is appended.
        self.max_length = len(request.prompt) + request.max_tokens
        self.uncollected = 0
        """Tokens that submitted steps are sampling, and that are not in `tokens` yet."""
        self.computed = 0
        """Positions whose keys and values are cached, or will be once submitted steps have run."""
        self.prefill_end = 0
        self.owes_prompt_logprobs = request.params.prompt_logprobs is not None
        needs_all = self.owes_prompt_logprobs or request.pools_each_token
        self.next_logit = 0 if needs_all else len(self.tokens) - 1
        """The first position whose logits are still owed. No prefix hit may skip it."""
        self.row: int | None = None
        self.held: list[HeldBlocks] = []
        """Its blocks in each cache group, while it runs."""
        self.blocks_offered = 0
        """How many of its blocks the prefix cache has been told of."""
        self.state_source = NO_SLOT
        """The slot that holds its recurrent state at `computed`, less any accepted drafts."""
        self.accepted_in_last_step = 0
        self.drafting = Drafting()
        self.snapshot_positions: list[int] = []
        """Where the rest of its prefill is to leave snapshots, in order."""
        self.rolling_snapshot: bytes | None = None
        """The digest of the last snapshot that its decoding left."""
        self.rewrite_tokens = request.rewrite_tokens
        """Those that its reply has yet to pass. Only the first of each keeps a snapshot."""
        self.cached_tokens: int | None = None
        self.prompt_logprobs: list[TokenLogprobs] = []
        self.token_vectors: list[Any] = []
        self.admitted_at = 0.0
        self.finished = False
        self.asks_tiers = self.awaits_tiers = False
        """Whether the tiers are to be asked for its prefix before it starts, and now are."""
        self.device_hit_tokens = 0
        """What it could have skipped when it asked."""
        self.restored_from = "device"
        """The slowest tier that gave it anything."""
        self.awaits_mask = False
        """Whether its guide has yet to say which tokens may come next."""
        self._digests = prompt_digests
        self._has_long_rope = short_length is not None and len(self.tokens) > short_length
        self.furthest = short_length if short_length and not self._has_long_rope else sys.maxsize
        """The length past which what it has cached is of no use to it."""

    def take_long_rope(self) -> None:
        """For one that is not running, and has grown past `furthest`."""
        self._has_long_rope, self.furthest, self._digests = True, sys.maxsize, []

    @property
    def length(self) -> int:
        return len(self.tokens) + self.uncollected

    @property
    def is_prefilling(self) -> bool:
        return self.computed < self.prefill_end

    def can_decode(self) -> bool:
        """Not during prefill, nor before its guide has seen the last token and made a mask, nor if
        a submitted step is sampling its last token."""
        if self.uncollected and (self.computed + 1 >= self.max_length or self.request.guide):
            return False
        return not self.awaits_mask and self.computed >= self.prefill_end

    def digests(self, count: int, block_size: int) -> list[bytes]:
        """For the first `count` blocks at least, a digest of the salt and of all input so far."""
        digests = self._digests
        while len(digests) < count:
            start = len(digests) * block_size
            parent = digests[-1] if digests else self.salt_digest + b"long" * self._has_long_rope
            tokens = array("i", self.tokens[start : start + block_size])
            digest = hashlib.sha256(parent + tokens.tobytes())
            for item in self.media_in(start, start + block_size):
                digest.update(item.digest + item.start.to_bytes(4))
            digests.append(digest.digest())
        return digests

    def media_in(self, start: int, end: int) -> list[MediaItem]:
        return [item for item in self.request.media if item.start < end and start < item.end]

    def digest_at(self, position: int, block_size: int) -> bytes:
        """Of the tokens before a block's boundary."""
        return self.digests(position // block_size, block_size)[position // block_size - 1]

    def append(self, token: int) -> FinishReason | None:
        if self.tokens is self.request.prompt:
            self.tokens, self._digests = list(self.tokens), list(self._digests)
        self.tokens.append(token)
        if guide := self.request.guide:
            guide.advance(token)
        if token in self.request.stop_tokens:
            return "stop"
        return "length" if len(self.tokens) >= self.max_length else None

    def event(
        self, token: int | None, logprobs: TokenLogprobs | None, reason: FinishReason | None
    ) -> TokenEvent:
        drafting = self.drafting
        return TokenEvent(
            self.request.id,
            token,
            logprobs,
            reason,
            self.cached_tokens or 0,
            None,
            drafting.draft_tokens,
            drafting.accepted_tokens,
            self.admitted_at,
        )

    @cached_property
    def salt_digest(self) -> bytes:
        # Another algorithm than the chain's, so that no salt can pose as a prefix.
        salt = (self.request.cache_salt or "").encode(errors="surrogatepass")
        adapter = self.request.adapter
        return hashlib.blake2s(salt, key=adapter.digest if adapter else b"").digest()
