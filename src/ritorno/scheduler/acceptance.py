"""How drafts have fared: estimates that forget, and totals for the log."""

import logging
import time
from bisect import bisect
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import repeat

from ritorno.core.step import MARGIN_EDGES

logger = logging.getLogger(__name__)

_LOG_SECONDS = 10
# For each range of margins: how often its drafts miss, as a multiple of how often all do.
_USUAL_MISSES = 3.5, 3, 2, 0.8, 0.2, 0.05
_MARGIN_PRIOR_TOKENS, _MARGIN_MEMORY = 8, 0.99


@dataclass
class AcceptanceRate:
    """The chance that a draft token is accepted, given that those before it were."""

    accepted: float = 0
    tried: float = 0

    def rate(self, prior: float, prior_tokens: int) -> float:
        """The prior counts for so many tokens of evidence."""
        return (self.accepted + prior_tokens * prior) / (self.tried + prior_tokens)

    def add(self, drafted: int, accepted: int, memory: float) -> None:
        self.accepted = self.accepted * memory + accepted
        self.tried = self.tried * memory + accepted + (accepted < drafted)


class AcceptanceByMargin:
    """A draft that its drafter was sure of is accepted far more often than a close call."""

    def __init__(self) -> None:
        self._rates = [AcceptanceRate() for _ in _USUAL_MISSES]

    def chances(self, overall: float) -> tuple[float, ...]:
        priors = (max(1 - share * (1 - overall), overall / 2) for share in _USUAL_MISSES)
        return tuple(map(AcceptanceRate.rate, self._rates, priors, repeat(_MARGIN_PRIOR_TOKENS)))

    def add(self, margins: Sequence[float], accepted: int) -> None:
        for at, margin in enumerate(margins[: accepted + 1]):
            self._rates[bisect(MARGIN_EDGES, margin)].add(1, at < accepted, _MARGIN_MEMORY)


@dataclass
class Drafting:
    """One request's part in speculation."""

    acceptance: defaultdict[int, AcceptanceRate] = field(
        default_factory=lambda: defaultdict(AcceptanceRate)
    )
    """By the length of the match that a guess follows. A drafter's are all under 0."""
    match_length: int = 0
    guess: list[int] = field(default_factory=list)
    """What a lookup expects next, whether or not that is worth verifying."""
    follows_guess: bool = False
    """Whether this step's drafts, if it has any, are the guess and not a drafter's."""
    searched: bytearray = field(default_factory=bytearray)
    """Its tokens, in the form that the lookup searches."""
    drafter_computed: int = 0
    draft_tokens: int = 0
    accepted_tokens: int = 0


class DraftCounts:
    def __init__(self) -> None:
        self.drafts = self.draft_tokens = self.accepted_tokens = 0
        self._logged_drafts, self._logged_at = 0, -float("inf")

    def add(self, drafted: int, accepted: int) -> None:
        self.drafts += 1
        self.draft_tokens += drafted
        self.accepted_tokens += accepted

    def log_now_and_then(self, is_idle: bool) -> None:
        now = time.monotonic()
        if self.drafts > self._logged_drafts and (is_idle or now > self._logged_at + _LOG_SECONDS):
            self._logged_drafts, self._logged_at = self.drafts, now
            logger.info(
                "%d of %d draft tokens accepted (%.1f%%); mean acceptance length %.2f",
                self.accepted_tokens,
                self.draft_tokens,
                100 * self.accepted_tokens / self.draft_tokens,
                1 + self.accepted_tokens / self.drafts,
            )
