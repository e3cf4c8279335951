"""Drafts from where a sequence's ending occurred before: in itself, or in an earlier reply.

The idea is that of SuffixDecoding (Oliaro et al., 2024): take the longest match, and go on as most
of its occurrences did. Hash chains over a ring of tokens stand in for its suffix tree, so that
memory is fixed and a step's lookup is bounded.
"""

from array import array
from bisect import bisect_right
from collections import Counter, deque
from collections.abc import Iterator, Sequence

from ritorno.core.speculation import SuffixSettings
from ritorno.scheduler.ngram import continuation, longest_matches

# Acceptance is learnt for each of these, so a match counts as the longest that it reaches.
_LENGTHS = 1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64
# A common pair has too many occurrences to walk, so a longer key finds the long matches.
_KEY_LENGTHS = 6, 2
_WALKED, _OWN_MATCHES = 12, 4
_CAPACITY = 1 << 18  # Tokens.
_KEPT_PROMPT_TOKENS = 16  # So that a reply's first tokens can be matched.
_END = -1


class ReplyIndex:
    """The latest replies. A position counts all tokens ever added, and lies at its remainder."""

    def __init__(self, most_replies: int, capacity: int = _CAPACITY) -> None:
        capacity = capacity if most_replies else 1
        self._capacity, self._end = capacity, 1  # Position 0 stands for none.
        self._starts: deque[int] = deque(maxlen=min(most_replies, capacity))
        self._tokens = array("i", [_END]) * capacity
        self._owners = [b""] * capacity
        self._latest = {length: array("q", [0]) * capacity for length in _KEY_LENGTHS}
        """By a key's hash, the position after its latest occurrence."""
        self._earlier = {length: array("q", [0]) * capacity for length in _KEY_LENGTHS}
        """For such a position, the one before it with the same hash."""

    def add(self, owner: bytes, tokens: Sequence[int]) -> None:
        if not self._starts.maxlen:
            return
        # The engine waits for this, and one reply should not push out all the others.
        tokens, capacity = tokens[-(self._capacity // 16) :], self._capacity
        self._starts.append(start := self._end)
        for position, token in enumerate([*tokens, _END], start):
            self._tokens[position % capacity], self._owners[position % capacity] = token, owner
        self._end += len(tokens) + 1
        for length in _KEY_LENGTHS:
            latest, earlier = self._latest[length], self._earlier[length]
            for end in range(length, len(tokens)):
                slot = hash((owner, *tokens[end - length : end])) % capacity
                earlier[(start + end) % capacity], latest[slot] = latest[slot], start + end

    def forget(self) -> None:
        self._starts.clear()

    def matches(self, owner: bytes, ending: Sequence[int]) -> Iterator[tuple[int, int]]:
        """Yield the length and end of some of the latest matches in this owner's replies."""
        if not self._starts:
            return
        oldest, capacity = max(self._starts[0], self._end - self._capacity), self._capacity
        for key_length in _KEY_LENGTHS:
            end = self._latest[key_length][hash((owner, *ending[-key_length:])) % capacity]
            has_match = False
            for _ in range(_WALKED):
                if end <= oldest:
                    break
                if self._owners[end % capacity] == owner:
                    length, most = 0, min(len(ending), end - oldest)
                    while (
                        length < most
                        and self._tokens[(end - length - 1) % capacity] == ending[~length]
                    ):
                        length += 1
                    if length >= min(key_length, len(ending)):
                        has_match = True
                        yield length, end
                end = self._earlier[key_length][end % capacity]
            if has_match:
                return

    def continuation(self, start: int, count: int) -> list[int]:
        tokens: list[int] = []
        for position in range(start, start + count):
            if (token := self._tokens[position % self._capacity]) == _END:
                break
            tokens.append(token)
        return tokens


class SuffixLookup:
    def __init__(self, settings: SuffixSettings) -> None:
        self._settings = settings
        depth = settings.max_tree_depth
        self._lengths = [*(length for length in _LENGTHS if length < depth), depth]
        self.replies = ReplyIndex(settings.max_cached_requests)

    def remember(self, owner: bytes, tokens: Sequence[int], prompt_tokens: int) -> None:
        if len(tokens) > prompt_tokens:
            self.replies.add(owner, tokens[max(prompt_tokens - _KEPT_PROMPT_TOKENS, 0) :])

    def look_up(
        self, owner: bytes, tokens: Sequence[int], searched: bytearray, count: int
    ) -> tuple[int, list[int]]:
        """Return the length of the longest match, and up to `count` tokens to follow. Only replies
        with the same `owner` are searched."""
        lengths = self._lengths
        own_length, own_ends = longest_matches(tokens, searched, lengths, _OWN_MATCHES)
        others = [
            (lengths[bisect_right(lengths, length) - 1], end)
            for length, end in self.replies.matches(owner, tokens[-lengths[-1] :])
        ]
        best = max([own_length, *(length for length, _ in others)])
        count = min(count, int(best * self._settings.max_spec_factor))
        candidates = [continuation(tokens, end, count) for end in own_ends if own_length == best]
        candidates += [
            self.replies.continuation(end, count) for length, end in others if length == best
        ]
        return best, _vote(candidates, self._settings.min_token_prob)


def _vote(candidates: list[list[int]], least_share: float) -> list[int]:
    """Follow the majority token by token. The first candidate wins a tie."""
    chosen: list[int] = []
    least = least_share * len(candidates)
    while candidates := [one for one in candidates if len(one) > len(chosen)]:
        if len(candidates) == 1 >= least:
            return candidates[0]
        at = len(chosen)
        ((token, votes),) = Counter(one[at] for one in candidates).most_common(1)
        if votes < least:
            break
        chosen.append(token)
        candidates = [one for one in candidates if one[at] == token]
    return chosen
