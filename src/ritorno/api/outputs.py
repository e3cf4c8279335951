"""What `LLM` returns, in vLLM's shapes."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from ritorno.core.messages import FinishReason, TokenLogprobs
from ritorno.ir.host_arrays import HostArray
from ritorno.text.replies.events import AssistantMessage
from ritorno.text.replies.reply import Reply
from ritorno.text.tokenizer.tokenizer import Tokenizer

Output = TypeVar("Output")


@dataclass(frozen=True)
class Logprob:
    logprob: float
    rank: int | None
    """None for a token that `logprob_token_ids` named, unless it was the one sampled."""
    decoded_token: str


PositionLogprobs = dict[int, Logprob]
"""By token id: the token at this position first, then the most probable ones."""


@dataclass(frozen=True)
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[PositionLogprobs] | None
    finish_reason: FinishReason | None
    stop_reason: str | int | None
    num_draft_tokens: int = 0
    num_accepted_tokens: int = 0
    message: AssistantMessage | None = field(default=None, compare=False)
    """Only from `LLM.chat`."""


@dataclass(frozen=True)
class RequestMetrics:
    """A request's times, under vLLM's names. Those that end in `_ts` are of `time.monotonic`."""

    num_generation_tokens: int
    arrival_time: float
    queued_ts: float
    scheduled_ts: float
    first_token_ts: float
    last_token_ts: float

    @property
    def first_token_latency(self) -> float:
        return self.first_token_ts - self.queued_ts


@dataclass(frozen=True)
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[PositionLogprobs | None] | None
    outputs: list[CompletionOutput]
    num_cached_tokens: int
    finished: bool = True
    metrics: RequestMetrics | None = field(default=None, compare=False)


def position_logprobs(entry: TokenLogprobs, tokenizer: Tokenizer) -> PositionLogprobs:
    ranked = [
        (token, logprob, rank if entry.is_ranked else None)
        for rank, (token, logprob) in enumerate(entry.top, 1)
        if entry.is_ranked or token != entry.token
    ]
    return {
        token: Logprob(logprob, rank, tokenizer.token_text(token))
        for token, logprob, rank in [(entry.token, entry.logprob, entry.rank), *ranked]
    }


def request_output(
    prompt: str | None,
    replies: Sequence[Reply],
    messages: Sequence[AssistantMessage | None],
    tokenizer: Tokenizer,
) -> RequestOutput:
    """`replies` are the finished choices of one prompt."""
    first = replies[0]
    wants_logprobs = first.request.params.wants_logprobs
    outputs = []
    for index, reply in enumerate(replies):
        whole = reply.whole()
        logprobs = [position_logprobs(entry, tokenizer) for entry in whole.logprobs]
        total = sum(entry.logprob for entry in whole.logprobs)
        outputs.append(
            CompletionOutput(
                index=index,
                text=whole.text,
                token_ids=[*whole.tokens],
                cumulative_logprob=total if wants_logprobs else None,
                logprobs=logprobs if wants_logprobs else None,
                finish_reason=whole.finish_reason,
                stop_reason=whole.stop_reason,
                num_draft_tokens=reply.draft_tokens,
                num_accepted_tokens=reply.accepted_tokens,
                message=messages[index],
            )
        )
    prompt_logprobs: list[PositionLogprobs | None] | None = None
    if first.prompt_logprobs is not None:
        prompt_logprobs = [None, *(position_logprobs(e, tokenizer) for e in first.prompt_logprobs)]
    request = first.request
    metrics = RequestMetrics(
        sum(len(reply.tokens) for reply in replies),
        time.time() - time.monotonic() + first.made_at,
        first.made_at,
        first.admitted_at,
        first.first_event_at,
        max(reply.last_event_at for reply in replies),
    )
    ids = str(request.id), prompt, request.prompt
    return RequestOutput(*ids, prompt_logprobs, outputs, first.cached_tokens, metrics=metrics)


@dataclass(frozen=True)
class EmbeddingOutput:
    embedding: list[float]


@dataclass(frozen=True)
class ScoringOutput:
    score: float


@dataclass(frozen=True)
class ClassificationOutput:
    probs: list[float]
    label: str | None
    """The most probable."""

    @property
    def num_classes(self) -> int:
        return len(self.probs)

    @classmethod
    def of(cls, probs: HostArray, labels: Sequence[str]) -> "ClassificationOutput":
        return cls(probs.tolist(), labels[int(probs.argmax())] if labels else None)


@dataclass(frozen=True)
class PoolingOutput:
    data: HostArray
    """A numpy array. For a task on tokens, it has a row for each."""


@dataclass(frozen=True)
class PoolingRequestOutput(Generic[Output]):
    request_id: str
    outputs: Output
    prompt_token_ids: list[int]
    finished: bool = True
