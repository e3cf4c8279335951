"""Turns one choice's tokens into text, piece by piece."""

import codecs
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ritorno.core.messages import (
    Alignment,
    EngineRequest,
    Failure,
    FinishReason,
    TokenEvent,
    TokenLogprobs,
)
from ritorno.text.replies.events import Event, joined, message_of
from ritorno.text.replies.reader import ReplyReader
from ritorno.text.replies.stop_strings import StopStrings
from ritorno.text.tokenizer.tokenizer import Tokenizer


@dataclass(slots=True)
class Delta:
    """What one event adds to a reply. A whole reply is the sum of its deltas."""

    text: str
    tokens: list[int]
    logprobs: list[TokenLogprobs]
    finish_reason: FinishReason | None
    stop_reason: str | int | None
    """The stop string or the requested stop token that ended it, or the cause of its error."""
    events: Sequence[Event] = ()
    """Of a reply in a conversation. `text` is then its answer, with the markup of any calls."""


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    reasoning_tokens: int
    draft_tokens: int
    accepted_tokens: int

    @classmethod
    def of(cls, replies: Sequence["Reply"]) -> "Usage":
        """Of one request's replies so far. A prompt counts once, however many choices it has."""
        prompts = replies[:: replies[0].request.params.n]
        return cls(
            sum(len(reply.request.prompt) for reply in prompts),
            sum(reply.cached_tokens for reply in prompts),
            sum(len(reply.tokens) for reply in replies),
            sum(reply.reasoning_tokens for reply in replies),
            sum(reply.draft_tokens for reply in replies),
            sum(reply.accepted_tokens for reply in replies),
        )


class Reply:
    """Holds back half a character, and whatever may yet become a stop string."""

    def __init__(
        self,
        request: EngineRequest,
        tokenizer: Tokenizer,
        stops: StopStrings,
        special_tokens: frozenset[int] | None = None,
        first_choice: "Reply | None" = None,
        opens_message: bool = False,
        reader: ReplyReader | None = None,
    ) -> None:
        """`first_choice` is the reply that scores the prompt for this one too."""
        self.request = request
        self.made_at = time.monotonic()
        self.admitted_at = self.first_event_at = self.last_event_at = 0.0
        self.cached_tokens = self.draft_tokens = self.accepted_tokens = self.reasoning_tokens = 0
        self.prompt_logprobs: list[TokenLogprobs] | None = None
        self.tokens: list[int] = []
        self.vector: Any = None
        """What a model that pools gives in place of tokens."""
        self.alignments: list[Alignment] = []
        self.finish_reason: FinishReason | None = None
        self.failure: Failure | None = None
        self._first_choice = first_choice
        self._tokenizer = tokenizer
        self._special_tokens = (
            tokenizer.special_tokens if special_tokens is None else special_tokens
        )
        self._stops, self._reader = stops, reader
        self._stop_markers: set[str] = set()  # Hidden tokens that are kept only to find a stop.
        self._events: list[Event] = []
        self._starts_text = opens_message and not request.guide  # A grammar has seen every byte.
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""
        self._sent: list[str] = []
        self._logprobs: list[TokenLogprobs] = []
        self.stop_reason: str | int | None = None

    def add(self, event: TokenEvent) -> Delta:
        """If this finishes the reply and the event did not, the caller must abort the request."""
        self.last_event_at = time.monotonic()
        if not self.tokens:
            self.admitted_at, self.first_event_at = event.admitted_at, self.last_event_at
            self.cached_tokens = event.cached_tokens
            self.prompt_logprobs = (self._first_choice or event).prompt_logprobs
        self.vector = event.vector
        if event.alignment:
            self.alignments.append(event.alignment)
        self.draft_tokens, self.accepted_tokens = event.draft_tokens, event.accepted_tokens
        tokens = [] if event.token is None else [event.token]
        logprobs = [event.logprobs] if event.logprobs else []
        self.tokens += tokens
        self._logprobs += logprobs
        self.finish_reason = event.finish_reason
        if event.finish_reason == "stop" and event.token in (
            self.request.params.stop_token_ids or ()
        ):
            self.stop_reason = event.token
        sent, events = len(self._sent), self._read(self._decode(event))
        text = "".join(self._sent[sent:])
        self._events += events
        if event.failure:
            self.failure = event.failure
            self.finish_reason, self.stop_reason = "error", event.failure.message
        return Delta(text, tokens, logprobs, self.finish_reason, self.stop_reason, events)

    def whole(self) -> Delta:
        text = "".join(self._sent)
        ending = self.finish_reason, self.stop_reason
        return Delta(text, self.tokens, self._logprobs, *ending, joined(self._events))

    @property
    def has_calls(self) -> bool:
        return bool(self._reader and self._reader.calls)

    @property
    def has_cut_call(self) -> bool:
        return self.has_calls and not all(one.is_finished for one in message_of(self._events).calls)

    def hides(self, token: int | None) -> bool:
        return self.request.params.skip_special_tokens and token in self._special_tokens

    def _read(self, text: str) -> list[Event]:
        is_last = self.finish_reason is not None
        if not (reader := self._reader):
            self._release(text, is_last)
            return []
        was_reasoning = reader.is_reasoning
        events = reader.feed(text, is_last, self._release)
        self.reasoning_tokens += was_reasoning or reader.is_reasoning
        if reader.has_ended:
            self.finish_reason = "stop"
        return events

    def _decode(self, event: TokenEvent) -> str:
        params, token = self.request.params, event.token
        hidden = self.hides(token) or not params.detokenize
        if token is not None and hidden and params.stop:
            name = self._tokenizer.token_text(token)
            if self._stops.any_holds(name) and not (self._reader and self._reader.is_reasoning):
                self._stop_markers.add(name)
                hidden = False
        hidden |= event.finish_reason == "stop" and not params.include_stop_str_in_output
        data = b"" if token is None or hidden else self._tokenizer.token_bytes(token)
        if token is not None and data and self._starts_text:
            self._starts_text = False
            # SentencePiece writes a space before the first word too, which its decoder drops.
            if not self._tokenizer.decode([token]).startswith(" "):
                data = data.removeprefix(b" ")
        return self._decoder.decode(data, final=event.finish_reason is not None)

    def _release(self, new_text: str, is_last: bool) -> tuple[str, bool]:
        """Give the text that may be sent, and whether a stop string has ended the reply."""
        params, text, found = self.request.params, self._held + new_text, None
        if len(self.tokens) > params.min_tokens:
            found = self._stops.find(text, len(self._held))
        safe = found[0] if found else len(text) if is_last else self._stops.safe_length(text)
        text, self._held = text[:safe], text[safe:]
        for marker in self._stop_markers:
            text = text.replace(marker, "")
        if found:
            self.finish_reason, self.stop_reason = "stop", found[1]
            text += found[1] * params.include_stop_str_in_output
        self._sent.append(text)
        return text, found is not None


def new_replies(
    requests: Sequence[EngineRequest],
    tokenizer: Tokenizer,
    opens_message: bool = False,
    hidden_tokens: frozenset[int] | None = None,
    new_reader: Callable[[], ReplyReader | None] = lambda: None,
) -> list[Reply]:
    """For the requests of one call to `RequestBuilder.build`. By default, all the special tokens
    are hidden."""
    params = requests[0].params
    stops = StopStrings(params.stop_strings)
    replies: list[Reply] = []
    for index, request in enumerate(requests):
        first = replies[-(index % params.n)] if index % params.n else None
        replies.append(
            Reply(request, tokenizer, stops, hidden_tokens, first, opens_message, new_reader())
        )
    return replies
