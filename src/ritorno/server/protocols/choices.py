"""What Completions and Chat Completions share: a response with a list of choices."""

import time
import uuid
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import ClassVar

from ritorno.api.outputs import position_logprobs
from ritorno.core.errors import RequestError
from ritorno.core.messages import TokenLogprobs
from ritorno.core.request_limits import MAX_ECHOED_VALUES
from ritorno.server.answer import Answer, Json, data_frame, encoded, finite
from ritorno.server.errors import DONE_FRAME
from ritorno.server.protocols.bodies import GenerationBody
from ritorno.server.protocols.handover import answer_to
from ritorno.server.served_model import ServedModel
from ritorno.text.replies.reply import Delta, Reply, Usage
from ritorno.text.tokenizer.tokenizer import Tokenizer

_KEPT = ("echo", "prompt_logprobs", "return_token_ids", "stream_options")


def listed_logprobs(
    entries: Sequence[TokenLogprobs], tokenizer: Tokenizer, name: Callable[[int], str]
) -> Iterator[Json]:
    def one(token: int, logprob: float) -> Json:
        data = list(tokenizer.token_bytes(token))
        return {"token": name(token), "logprob": finite(logprob), "bytes": data}

    for entry in entries:
        yield one(entry.token, entry.logprob) | {"top_logprobs": [one(*top) for top in entry.top]}


def require_bounded_echo(values: int) -> None:
    """For the tokens and log probabilities of the prompts that a response repeats."""
    if values > MAX_ECHOED_VALUES:
        raise RequestError(
            f"the response would repeat {values:,} tokens and log probabilities of its prompts; "
            f"the limit is {MAX_ECHOED_VALUES:,}; lower n, the prompts or their log probabilities",
            "n",
        )


class ChoicesAnswer(Answer):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, body: GenerationBody, model: ServedModel, replies: Sequence[Reply]) -> None:
        # A request may queue for long, so only what its response needs is kept of its body.
        self.body = GenerationBody.model_construct(**{name: getattr(body, name) for name in _KEPT})
        self.replies, self.streams = replies, body.stream
        self.tokenizer = tokenizer = model.text.tokenizer
        self._sent_tokens, self._shows_cached = 0, model.config.enable_prompt_tokens_details
        # Default drafts depend on the load, and a response should not.
        self._shows_drafts = model.config.speculation is not None
        self.token_name: Callable[[int], str] = tokenizer.token_text
        if body.return_tokens_as_token_ids:
            self.token_name = "token_id:{}".format
        self.repeats_prompt = body.echo or body.return_token_ids or body.prompt_logprobs is not None
        self._prompt_fields: dict[int, Json] = {}  # By the prompt's identity.
        self.envelope = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "object": self.chunk_object if body.stream else self.whole_object,
            "created": int(time.time()),
            "model": model.name(body.model),
            "system_fingerprint": model.fingerprint,
        }
        if handover := answer_to(body.kv_transfer_params, model):
            self.hands_over, self.envelope["kv_transfer_params"] = True, handover

    def whole(self) -> Json:
        wholes = [reply.whole() for reply in self.replies]
        choices = [encoded(self.choice(index, whole, True)) for index, whole in enumerate(wholes)]
        usage = self.usage(sum(len(whole.tokens) for whole in wholes))
        return self.envelope | {"choices": choices, "usage": usage} | self.response_fields()

    def frames(self, index: int, delta: Delta, is_first: bool) -> bytes:
        self._sent_tokens += len(delta.tokens)
        chunk = self.envelope | {"choices": [self.choice(index, delta, is_first)]}
        if index == 0 and is_first:
            chunk |= self.response_fields()
        options = self.body.stream_options
        if options.include_usage and options.continuous_usage_stats:
            chunk["usage"] = self.usage(self._sent_tokens)
        return data_frame(chunk)

    def last_frames(self) -> bytes:
        if not self.body.stream_options.include_usage:
            return DONE_FRAME
        last = {"choices": [], "usage": self.usage(self._sent_tokens)}
        return data_frame(self.envelope | last) + DONE_FRAME

    @abstractmethod
    def choice(self, index: int, delta: Delta, is_first: bool) -> Json:
        """A choice of a chunk, or of the whole response if `delta` is the whole reply."""

    def prompt_fields(self, reply: Reply) -> Json:
        """vLLM's extras about the prompt, which are null unless they were asked for."""
        if (key := id(reply.request.prompt)) in self._prompt_fields:
            return self._prompt_fields[key]
        fields = self._prompt_fields[key] = dict.fromkeys(("prompt_logprobs", "prompt_token_ids"))
        if self.body.return_token_ids:
            fields["prompt_token_ids"] = encoded(reply.request.prompt)
        if self.body.prompt_logprobs is not None:
            positions = (position_logprobs(e, self.tokenizer) for e in reply.prompt_logprobs or ())
            entries = (
                {
                    token: {
                        "logprob": finite(entry.logprob),
                        "rank": entry.rank,
                        "decoded_token": self.token_name(token),
                    }
                    for token, entry in position.items()
                }
                for position in positions
            )
            fields["prompt_logprobs"] = encoded([None, *map(encoded, entries)])
        return fields

    def response_fields(self) -> Json:
        """Extras beside `choices`, in the whole response or the first chunk."""
        return {}

    def ending(self, index: int, delta: Delta) -> Json:
        fields: Json = {
            "index": index,
            "finish_reason": delta.finish_reason,
            "stop_reason": delta.stop_reason,
        }
        fields["token_ids"] = delta.tokens if self.body.return_token_ids else None
        return fields

    def usage(self, completion_tokens: int) -> Json:
        usage = Usage.of(self.replies)
        details = {"reasoning_tokens": min(usage.reasoning_tokens, completion_tokens)}
        if usage.draft_tokens and self._shows_drafts:
            details["accepted_prediction_tokens"] = usage.accepted_tokens
            details["rejected_prediction_tokens"] = usage.draft_tokens - usage.accepted_tokens
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": usage.prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens}
            if self._shows_cached
            else None,
            "completion_tokens_details": details,
        }
