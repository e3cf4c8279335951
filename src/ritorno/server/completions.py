"""/v1/completions."""

from collections.abc import Sequence
from typing import cast

from ritorno.core.errors import RequestError
from ritorno.core.messages import TokenLogprobs
from ritorno.frontend.reply import Delta
from ritorno.frontend.requests import Prompt, RequestBuilder
from ritorno.frontend.text_model import TextModel
from ritorno.server.engine_client import MAX_QUEUED_REQUESTS
from ritorno.server.protocol import CompletionBody
from ritorno.server.wire import Answer, Json, finite

_DEFAULT_MAX_TOKENS = 16


class CompletionAnswer(Answer):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(
        self, body: CompletionBody, model: str, text: TextModel, builder: RequestBuilder
    ) -> None:
        sampling = body.sampling() | {"logprobs": body.logprobs}
        if body.token_limit is None:
            sampling["max_tokens"] = max(_DEFAULT_MAX_TOKENS, body.min_tokens or 0)
        if body.echo and body.prompt_logprobs is None:
            sampling["prompt_logprobs"] = body.logprobs
        params = text.params(**sampling)

        prompts = _prompts(body)
        if len(prompts) * params.n > MAX_QUEUED_REQUESTS:
            raise RequestError(f"prompts times n must be at most {MAX_QUEUED_REQUESTS:,}", "n")
        requests = []
        self._echoes: list[str] = []
        for prompt in prompts:
            if isinstance(prompt, str):
                tokens = text.tokenizer.encode(prompt, body.add_special_tokens)
            else:
                tokens = prompt
            requests += builder.build(
                Prompt(tokens, cache_salt=body.cache_salt), params, body.token_limit is not None
            )
            if body.echo:
                echo = prompt if isinstance(prompt, str) else text.tokenizer.decode(tokens)
                self._echoes += [echo] * params.n
        super().__init__(body, model, text.replies(requests), text.tokenizer)
        self._listed = body.logprobs
        self._offsets = [0] * len(requests)

    def choice(self, index: int, delta: Delta, is_first: bool) -> Json:
        reply = self.replies[index]
        echoes = is_first and self.body.echo
        fields = self.ending(index, delta)
        fields["text"] = self._echoes[index] + delta.text if echoes else delta.text
        fields["logprobs"] = None
        if self._listed is not None:
            entries: list[TokenLogprobs | int] = [*delta.logprobs]
            if echoes:
                entries[:0] = [reply.request.prompt[0], *(reply.prompt_logprobs or ())]
            fields["logprobs"] = self._logprobs(index, entries)
        return fields | self.prompt_fields(reply) if is_first else fields

    def _logprobs(self, index: int, entries: Sequence[TokenLogprobs | int]) -> Json:
        """An entry that is a bare token, the prompt's first, has no log probability."""
        name = self.tokenizer.token_text
        lists: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for entry in entries:
            token, logprob = entry, None
            top: dict[str, float] | None = None
            if isinstance(entry, TokenLogprobs):
                token, logprob = entry.token, finite(entry.logprob)
                top = {}
                for other, value in entry.top[: self._listed]:
                    top.setdefault(name(other), finite(value))  # Of two with one name, the better.
                top[name(token)] = logprob
            assert isinstance(token, int)
            lists["tokens"].append(name(token))
            lists["token_logprobs"].append(logprob)
            lists["top_logprobs"].append(top)
            lists["text_offset"].append(self._offsets[index])
            # A character counts at its first byte.
            data = self.tokenizer.token_bytes(token)
            self._offsets[index] += sum(byte & 0xC0 != 0x80 for byte in data)
        return lists


def _prompts(body: CompletionBody) -> list[str | list[int]]:
    prompt = body.prompt
    is_single = isinstance(prompt, str) or not prompt or isinstance(prompt[0], int)
    return cast(list[str | list[int]], [prompt] if is_single else prompt)
