"""What goes into the engine and what comes out: plain data, but for a request's guide."""

from dataclasses import dataclass, field
from typing import Literal, Protocol

from ritorno.core.sampling_params import SamplingParams

FinishReason = Literal["stop", "length", "error"]


class Guide(Protocol):
    """One reply's progress through a grammar. Once the request is added, it is the engine's."""

    eos_tokens: frozenset[int]

    @property
    def failed(self) -> bool:
        """Whether the grammar has proved too complex to follow."""

    def copy(self) -> "Guide": ...

    def advance(self, token: int) -> None: ...

    def masks(self, drafts: list[int]) -> list[bytes]:
        """A bit for each token that may come next, and the same after each of the drafts."""


@dataclass(frozen=True, slots=True)
class ImageItem:
    """What the encoder takes in one piece: a whole image, or one tile of it."""

    start: int
    """Where its tokens begin in the prompt."""
    rows: int
    columns: int
    pixels: bytes = field(repr=False)
    """For each token in reading order, its patches in reading order."""
    digest: bytes

    @property
    def tokens(self) -> int:
        return self.rows * self.columns

    @property
    def end(self) -> int:
        return self.start + self.tokens


@dataclass(frozen=True, slots=True)
class EngineRequest:
    """One choice of one prompt, checked, and with every default filled in."""

    id: int
    prompt: list[int]
    params: SamplingParams
    max_tokens: int
    stop_tokens: frozenset[int]
    noise_key: int
    """64 bits that fix all of this choice's sampling noise."""
    cache_salt: str | None = None
    images: tuple[ImageItem, ...] = ()
    """In the prompt's order."""
    guide: Guide | None = None


@dataclass(frozen=True, slots=True)
class TokenLogprobs:
    """The model's own log probabilities at one position, before temperature and penalties."""

    token: int
    logprob: float
    rank: int
    top: list[tuple[int, float]]


@dataclass(slots=True)
class TokenEvent:
    """A request's next token. `token` is None only when max_tokens is 0."""

    request_id: int
    token: int | None
    logprobs: TokenLogprobs | None
    finish_reason: FinishReason | None
    cached_tokens: int
    prompt_logprobs: list[TokenLogprobs] | None = None
    """On the first event: an entry for each prompt token but the first."""
    draft_tokens: int = 0
    accepted_tokens: int = 0
    """Both are the request's totals so far."""
    admitted_at: float = 0
    """When it first left the queue, by `time.monotonic`."""
