"""Follows one reply through its grammar, and says which tokens may come next."""

import copy
from dataclasses import dataclass

import numpy as np
from llguidance import LLMatcher


@dataclass(frozen=True)
class ThinkingTokens:
    """A reasoning model thinks freely between these two, and the grammar applies after them."""

    start: int
    end: int


class GrammarGuide:
    def __init__(
        self,
        matcher: LLMatcher,
        vocab_size: int,
        eos_tokens: frozenset[int],
        thinking: ThinkingTokens | None = None,
        is_thinking: bool = False,
    ) -> None:
        self.eos_tokens = eos_tokens
        self._matcher = matcher
        self._words = -(-vocab_size // 32)
        self._thinking = thinking
        self._is_thinking = is_thinking
        self._may_think = thinking is not None and not is_thinking

    @property
    def failed(self) -> bool:
        return self._matcher.is_error()

    def copy(self) -> "GrammarGuide":
        twin = copy.copy(self)
        twin._matcher = self._matcher.deep_copy()
        return twin

    def advance(self, token: int) -> None:
        may_think, self._may_think = self._may_think, False
        if self._thinking and (self._is_thinking or (may_think and token == self._thinking.start)):
            self._is_thinking = token != self._thinking.end
        elif token not in self.eos_tokens:
            self._matcher.consume_token(token)

    def masks(self, drafts: list[int]) -> list[bytes]:
        masks = [self._mask()]
        ahead = self.copy() if drafts else self
        for token in drafts:
            # After a draft that the grammar bars, no mask matters: that draft cannot be accepted.
            ahead.advance(token)
            masks.append(ahead._mask())
        return masks

    def _mask(self) -> bytes:
        if self._is_thinking:
            words = np.full(self._words, 0xFFFFFFFF, np.uint32)
            for token in self.eos_tokens:
                words[token // 32] ^= 1 << token % 32
            return words.tobytes()
        words = np.frombuffer(self._matcher.compute_bitmask(), np.uint32)[: self._words].copy()
        if self._thinking and self._may_think:
            words[self._thinking.start // 32] |= 1 << self._thinking.start % 32
        return words.tobytes()
