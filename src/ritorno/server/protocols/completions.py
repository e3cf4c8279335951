"""/v1/completions."""

import itertools
from collections.abc import Sequence
from typing import cast

from ritorno.api.requests import Prompt
from ritorno.api.text_model import TextModel
from ritorno.core.errors import RequestError
from ritorno.core.messages import TokenLogprobs
from ritorno.core.request_limits import (
    MAX_PROMPTS,
    MAX_QUEUED_REQUESTS,
    MAX_REQUEST_TOKENS,
    require_at_most,
)
from ritorno.core.sampling_params import SamplingParams
from ritorno.server.answer import Json, encoded, finite
from ritorno.server.protocols.bodies import CompletionBody
from ritorno.server.protocols.choices import ChoicesAnswer, require_bounded_echo
from ritorno.server.served_model import ServedModel
from ritorno.text.replies.reply import Delta, new_replies
from ritorno.text.tokenizer.tokenizer import Tokenizer

_DEFAULT_MAX_TOKENS = 16


class CompletionAnswer(ChoicesAnswer):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, body: CompletionBody, model: ServedModel) -> None:
        text, builder = model.text, model.builder
        if body.suffix and body.echo:
            raise RequestError("echo cannot go with a suffix", "suffix")
        if body.logprob_token_ids and body.logprobs is None:
            raise RequestError("logprob_token_ids needs logprobs", "logprob_token_ids")
        sampling = body.sampling(builder.max_model_len) | {"logprobs": body.logprobs}
        if sampling["max_tokens"] is None:
            usual = min(_DEFAULT_MAX_TOKENS, text.default_max_tokens or _DEFAULT_MAX_TOKENS)
            sampling["max_tokens"] = max(usual, body.min_tokens or 0)
        if body.echo and body.prompt_logprobs is None:
            sampling["prompt_logprobs"] = body.logprobs
        params = text.params(**sampling)

        prompts = _prompts(body, params, text, builder.max_model_len)
        if body.echo or body.return_token_ids or params.prompt_logprobs is not None:
            listed = 1 + max(params.prompt_logprobs or 0, 0)  # The builder bounds whole lists.
            require_bounded_echo(sum(len(one.tokens) for one in prompts) * params.n * listed)
        requests = builder.build(prompts, params, must_fit=body.token_limit is not None)
        self._echoes: list[tuple[str, list[int]]] = []
        """For each choice, its prompt's text, and where each of that prompt's tokens starts."""
        for prompt in prompts if body.echo else ():
            self._echoes += [_echo_of(prompt, body, text.tokenizer)] * params.n
        super().__init__(body, model, new_replies(requests, text.tokenizer))
        self._listed = requests[0].params.logprobs
        self._offsets = [len(echo) for echo, _ in self._echoes] or [0] * len(requests)

    def choice(self, index: int, delta: Delta, is_first: bool) -> Json:
        reply = self.replies[index]
        echoes = is_first and self.body.echo
        fields = self.ending(index, delta)
        fields["text"] = self._echoes[index][0] + delta.text if echoes else delta.text
        fields["logprobs"] = None
        if self._listed is not None:
            entries: list[TokenLogprobs | int] = [*delta.logprobs]
            offsets = []
            for entry in delta.logprobs:
                offsets.append(self._offsets[index])
                if not reply.hides(entry.token):
                    self._offsets[index] += _characters(self.tokenizer, entry.token)
            if echoes:
                entries[:0] = [reply.request.prompt[0], *(reply.prompt_logprobs or ())]
                offsets[:0] = self._echoes[index][1]
            fields["logprobs"] = self._logprobs(entries) | {"text_offset": offsets}
        return fields | self.prompt_fields(reply) if is_first else fields

    def _logprobs(self, entries: Sequence[TokenLogprobs | int]) -> Json:
        """An entry that is a bare token, the prompt's first, has no log probability."""
        name = self.token_name
        lists: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": []}
        for entry in entries:
            token, logprob = entry, None
            top: dict[str, float] | None = None
            if isinstance(entry, TokenLogprobs):
                token, logprob = entry.token, finite(entry.logprob)
                top = {}
                for other, value in entry.top[: self._listed if entry.is_ranked else None]:
                    top.setdefault(name(other), finite(value))  # Of two with one name, the better.
                top[name(token)] = logprob
            assert isinstance(token, int)
            lists["tokens"].append(name(token))
            lists["token_logprobs"].append(logprob)
            lists["top_logprobs"].append(top and encoded(top))
        return lists


def _echo_of(prompt: Prompt, body: CompletionBody, tokenizer: Tokenizer) -> tuple[str, list[int]]:
    """Return a prompt's text, and where its tokens start. Those that were added have no text."""
    if prompt.text:
        wants_offsets = body.logprobs is not None
        return prompt.text, tokenizer.offsets(
            prompt.text, body.add_special_tokens
        ) if wants_offsets else []
    was_text = isinstance(body.prompt, str) or isinstance(body.prompt[0], str)
    lead, trail = (
        tokenizer.added_to(prompt.tokens) if was_text and body.add_special_tokens else (0, 0)
    )
    own = prompt.tokens[lead : len(prompt.tokens) - trail]
    echo, lengths = tokenizer.decode(own), [_characters(tokenizer, token) for token in own]
    first = min(len(echo) - sum(lengths), 0)  # A decoder may drop the first token's space.
    starts = [max(at, 0) for at in itertools.accumulate(lengths, initial=first)][:-1]
    return echo, [0] * lead + starts + [len(echo)] * trail


def _characters(tokenizer: Tokenizer, token: int) -> int:
    """A character counts at its first byte."""
    return sum(byte & 0xC0 != 0x80 for byte in tokenizer.token_bytes(token))


def _prompts(
    body: CompletionBody, params: SamplingParams, text: TextModel, max_model_len: int
) -> list[Prompt]:
    is_single = isinstance(body.prompt, str) or not body.prompt or isinstance(body.prompt[0], int)
    given = cast(list[str | list[int]], [body.prompt] if is_single else body.prompt)
    require_at_most("prompt", len(given), MAX_PROMPTS, "prompts")
    if len(given) * params.n > MAX_QUEUED_REQUESTS:
        raise RequestError(f"prompts times n must be at most {MAX_QUEUED_REQUESTS:,}", "n")
    prompts, all_tokens, truncation = [], 0, body.truncation_rule()
    room, special = max_model_len - (params.max_tokens or 1), body.add_special_tokens
    for one in given:
        if not isinstance(one, str):
            if body.suffix:
                raise RequestError("a prompt with a suffix must be a text", "suffix")
            prompt = Prompt(one).truncated(truncation, room, text.tokenizer)
        else:
            one = text.prompts.filling_in(one, body.suffix) if body.suffix else one
            if truncation:
                prompt = text.prompts.of_cut_text(one, max_model_len, truncation, room, special)
            else:
                prompt = text.prompts.of_text(one, max_model_len, special)
        all_tokens += len(prompt.tokens)
        prompts.append(Prompt(prompt.tokens, prompt.text, cache_salt=body.cache_salt))
        if len(prompts[-1].tokens) > max_model_len:
            break  # The builder refuses it, so the rest need not be tokenized.
        if all_tokens > MAX_REQUEST_TOKENS:
            message = f"the prompts have over {MAX_REQUEST_TOKENS:,} tokens together, the limit"
            raise RequestError(message, "prompt")
    return prompts
