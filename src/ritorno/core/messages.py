"""What goes into the engine and what comes out: plain data, but for a request's guide."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from ritorno.core.errors import RequestError
from ritorno.core.sampling_params import SamplingParams

FinishReason = Literal["stop", "length", "error", "abort"]
PauseMode = Literal["abort", "wait", "keep"]
"""What becomes of the unfinished requests: they end now, they finish first, or they are frozen."""


@dataclass(frozen=True, slots=True)
class Failure:
    """Why a reply ended with the finish reason `error`."""

    message: str
    code: str
    status: int

    def as_error(self) -> RequestError:
        return RequestError(self.message, code=self.code, status=self.status)


class Guide(Protocol):
    """Says which tokens may come next in one reply, as a mask with a bit for each token. The masks
    are made elsewhere, so they are first asked for and then waited for. The first is ready from the
    start. Once the request is added, only the engine's thread uses its guide."""

    @property
    def failure(self) -> Failure | None: ...

    @property
    def is_quick(self) -> bool:
        """Whether its last mask took so little time that a step may wait for the next."""

    def advance(self, token: int) -> None: ...

    def ask(self, drafts: Sequence[int] = ()) -> None:
        """Ask for the next token's mask, and for the mask after each of the drafts."""

    def wait(self, seconds: float) -> bool:
        """Whether what was asked for has come within so long, or the guide has failed."""

    def masks(self) -> list[bytes]:
        """The next token's mask, and those after the drafts if they have come."""

    def close(self) -> None: ...


@dataclass(frozen=True, slots=True)
class MediaItem:
    """What an encoder takes in one piece, such as an image, a tile, a frame or some seconds of
    audio. The scheduler and the language model know it only by its digest and its placeholder
    tokens."""

    start: int
    """Where its placeholder tokens begin in the prompt."""
    rows: int
    columns: int
    """The placeholders form a grid, which has one row if they follow each other in time."""
    encoder_input: bytes = field(repr=False)
    """An image's is each token's patches, in reading order. Audio's is frames of float32."""
    digest: bytes
    is_audio: bool = False
    later_time: int | None = None
    """Set if it shares its rotary rows and columns with the item before it. It is then so many
    positions later than the first that has them."""
    row_gap: int = 0
    """The tokens of text between one of its rows and the next."""

    @property
    def tokens(self) -> int:
        return self.rows * self.columns

    @property
    def end(self) -> int:
        return self.start + self.tokens + (self.rows - 1) * self.row_gap


@dataclass(frozen=True, slots=True, eq=False)
class Adapter:
    name: str
    path: str
    load_id: bytes
    """New for each load."""
    digest: bytes
    """Of its files' contents."""
    rows: Sequence[Any] = field(repr=False)
    """What goes into a slot of each linear layer that takes adapters."""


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
    media: tuple[MediaItem, ...] = ()
    """In the prompt's order."""
    guide: Guide | None = None
    rewrite_positions: tuple[int, ...] = ()
    """Where the conversation's next prompt is likely to part from this one."""
    rewrite_tokens: frozenset[int] = frozenset()
    """The tokens at which it is likely to part from the reply."""
    adapter: Adapter | None = None
    second_text: int | None = None
    """Where the second text of a pair begins, if its tokens have a type of their own."""
    unpooled_tokens: int = 0
    """The first so many are left out of a mean."""
    pools_each_token: bool = False
    """Whether each token has a vector, and not only the whole text."""
    wants_alignment: bool = False


@dataclass(frozen=True, slots=True)
class TokenLogprobs:
    """The model's own log probabilities at one position, before temperature and penalties."""

    token: int
    logprob: float
    rank: int
    top: list[tuple[int, float]]
    """The most probable tokens, best first, or else those that the request named by id."""
    is_ranked: bool = True
    """False if `top` has named tokens."""


@dataclass(frozen=True, slots=True)
class Alignment:
    """What shows where in a clip a speech model heard a token. Each array has the columns of the
    model's alignment heads side by side."""

    query: Any
    keys: Any = None
    """With a reply's first token: a row for each of the clip's positions."""


@dataclass(slots=True)
class TokenEvent:
    """A request's next token. `token` is None if max_tokens is 0 or the request failed."""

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
    failure: Failure | None = None
    vector: Any = None
    """From a model that pools, an array of floats in place of a token, or a list of one for each
    token of the prompt."""
    alignment: Alignment | None = None


@dataclass(frozen=True, slots=True)
class EngineStatistics:
    running: int
    waiting: int
    cache_usage: float
    preemptions: int
    queried_tokens: int
    hit_tokens: int
    drafts: tuple[int, int, int] | None
    """The drafts that were verified, their tokens, and those that were accepted."""
    tier_hits: Mapping[str, int]
    """Of `hit_tokens`, those that each tier gave. `device` needed no other."""
    replays: Mapping[tuple[str, int], int]
    """By a graph's kind and size."""
    eager_steps: Mapping[str, int]
    """By reason."""
