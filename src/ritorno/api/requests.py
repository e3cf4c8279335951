"""Checks a prompt and its parameters against the engine's limits, so that the engine need not."""

import copy
import dataclasses
import hashlib
import itertools
import operator
import random
from collections.abc import Callable, Collection, Iterable, Sequence

from ritorno.core.errors import RequestError
from ritorno.core.limits import Limits
from ritorno.core.messages import Adapter, EngineRequest, Guide, MediaItem
from ritorno.core.request_limits import (
    MAX_ECHOED_VALUES,
    MAX_SALT_CHARACTERS,
    MAX_TOP_LOGPROBS,
    require_at_most,
)
from ritorno.core.sampling_params import SamplingParams
from ritorno.text.chat.conversation import Truncation
from ritorno.text.dialects.reasoning import Start
from ritorno.text.tokenizer.tokenizer import Tokenizer

GuideMaker = Callable[[SamplingParams, int | None], Callable[["Prompt"], Guide | None]]
"""From a request's parameters and client, a function that makes a prompt's guide, if any."""

_USUAL_PARAMS = SamplingParams()  # Checking new ones would take a fiftieth of a short text's time.


@dataclasses.dataclass(frozen=True)
class Prompt:
    tokens: Sequence[int]
    text: str | None = None
    media: tuple[MediaItem, ...] = ()
    cache_salt: str | None = None
    opens_message: bool = False
    """Whether the reply is a text of its own, and does not go on with the prompt's."""
    start: Start | None = None
    """Known only for a conversation."""
    grammar: str | None = None
    """The markup that the reply must have, in Lark."""
    rewrite_positions: tuple[int, ...] = ()
    rewrite_tokens: frozenset[int] = frozenset()
    second_text: int | None = None
    unpooled_tokens: int = 0
    """These four are as in EngineRequest."""

    def truncated(self, truncation: Truncation | None, room: int, tokenizer: Tokenizer) -> "Prompt":
        """`room` is what the context leaves beside the reply. A BOS and its like stay."""
        if truncation is None:
            return self
        if len(self.tokens) <= (kept := truncation.kept(room)):
            return self
        name = "truncate_prompt_tokens"
        if self.media:
            raise RequestError("a prompt with media cannot be truncated", name)
        tokens, (lead, trail) = self.tokens, tokenizer.added_to(self.tokens)
        if kept <= lead + trail:
            raise RequestError(f"{name} leaves no room beside {lead + trail} special tokens", name)
        first, last = (kept - trail, trail) if truncation.keeps_start else (lead, kept - lead)
        cut = [*tokens[:first], *tokens[len(tokens) - last :]]
        text = None if truncation.keeps_start else self.text  # Only its end is looked at.
        return dataclasses.replace(self, tokens=cut, text=text)


def salt_for(client: int | None, salt: str | None) -> str | None:
    """On a server that has keys every request has a client, so no salt can pose as another's."""
    return salt if client is None else f"{client} {salt or ''}"


def context_error(problem: str, max_model_len: int, param: str = "prompt") -> RequestError:
    """Clients such as LiteLLM know this error by its last sentence."""
    message = f"{problem}. This model's maximum context length is {max_model_len} tokens."
    return RequestError(message, param, code="context_length_exceeded")


class RequestBuilder:
    def __init__(
        self,
        limits: Limits,
        vocab_size: int,
        eos_tokens: Collection[int],
        seed: int | None,
        guide_maker: GuideMaker | None = None,
        max_logprobs: int = MAX_TOP_LOGPROBS,
        takes_priorities: bool = True,
    ) -> None:
        self._guide_maker, self._takes_priorities = guide_maker, takes_priorities
        self.max_logprobs = vocab_size if max_logprobs < 0 else max_logprobs
        self.client: int | None = None
        """The number of the API key that the requests came with."""
        self.max_model_len, self.max_num_seqs = limits.max_model_len, limits.max_num_seqs
        self._vocab_size = vocab_size
        self._eos_tokens = frozenset(eos_tokens)
        self._seeds = random.Random(seed)
        self._ids = itertools.count()
        self.vector_size = limits.vector_size
        self._needs_clips = bool(limits.media and limits.media.is_cross_attended)
        self._adapter: Adapter | None = None

    def with_adapter(self, adapter: Adapter | None) -> "RequestBuilder":
        """It shares this one's request ids and seeds."""
        builder = copy.copy(self)
        builder._adapter = adapter
        return builder

    def for_client(self, client: int) -> "RequestBuilder":
        """Its requests share no cache with another client's."""
        builder = copy.copy(self)
        builder.client = client
        return builder

    def build_pooling(
        self, prompts: Sequence[Prompt], priority: int = 0, pools_each_token: bool = False
    ) -> list[EngineRequest]:
        """A request for each prompt's vector, or for those of its tokens."""
        params, requests = SamplingParams(priority=priority) if priority else _USUAL_PARAMS, []
        self._check_priority(priority)
        for number, prompt in enumerate(prompts):
            if not (count := len(prompt.tokens)):
                raise RequestError(f"text {number} is empty", "input")
            if count > self.max_model_len:
                raise context_error(
                    f"text {number} has {count:,} tokens; --max-model-len is "
                    f"{self.max_model_len:,}; truncate_prompt_tokens -1 cuts it",
                    self.max_model_len,
                    "input",
                )
            requests.append(
                EngineRequest(
                    next(self._ids),
                    self._tokens(prompt),
                    params,
                    max_tokens=1,
                    stop_tokens=frozenset(),
                    noise_key=0,
                    cache_salt=salt_for(self.client, None),
                    adapter=self._adapter,
                    second_text=prompt.second_text,
                    unpooled_tokens=prompt.unpooled_tokens,
                    pools_each_token=pools_each_token,
                )
            )
        return requests

    def build(
        self, prompts: Prompt | Sequence[Prompt], params: SamplingParams, must_fit: bool = False
    ) -> list[EngineRequest]:
        """A request for each choice of each prompt. A `max_tokens` that overruns the context is
        refused if `must_fit`, and otherwise cut to it."""
        if self.vector_size is not None:
            raise RequestError("the model embeds or classifies, and cannot generate", "model")
        params = dataclasses.replace(params)  # Its owner may have changed it, or may yet.
        self._check_priority(params.priority)
        for name in ("logprobs", "prompt_logprobs"):
            if (count := getattr(params, name) or 0) < 0:
                setattr(params, name, count := self._vocab_size)
            if count > self.max_logprobs:
                message = f"{name} asks for {count:,}; --max-logprobs is {self.max_logprobs:,}"
                raise RequestError(message, name)
        checked = [
            (prompt, self._max_tokens(len(prompt.tokens), params, must_fit), self._tokens(prompt))
            for prompt in ([prompts] if isinstance(prompts, Prompt) else prompts)
        ]
        self._check_listed(checked, params)
        self.checked_ids(params.logit_bias or (), "logit_bias")
        self.checked_ids(params.logprob_token_ids or (), "logprob_token_ids")
        self.checked_ids(params.allowed_token_ids or (), "allowed_token_ids")
        stop_tokens = frozenset(self.checked_ids(params.stop_token_ids or (), "stop_token_ids"))
        # Nothing may follow a grammar's end.
        has_grammar = any(prompt.grammar for prompt, *_ in checked)
        if not params.ignore_eos or params.structured_outputs is not None or has_grammar:
            stop_tokens |= self._eos_tokens
        make_guide = self._guide_maker(params, self.client) if self._guide_maker else lambda _: None
        # A prompt's first choice scores it for all of them.
        unscored = dataclasses.replace(params, prompt_logprobs=None) if params.n > 1 else params
        requests = []
        for prompt, max_tokens, tokens in checked:
            seed = self._seeds.getrandbits(64) if params.seed is None else params.seed
            requests += [
                EngineRequest(
                    id=next(self._ids),
                    prompt=tokens,
                    params=unscored if choice else params,
                    max_tokens=max_tokens,
                    stop_tokens=stop_tokens,
                    noise_key=_noise_key(seed, choice),
                    cache_salt=salt_for(self.client, prompt.cache_salt),
                    media=prompt.media,
                    guide=make_guide(prompt),
                    adapter=self._adapter,
                    rewrite_positions=prompt.rewrite_positions,
                    rewrite_tokens=prompt.rewrite_tokens,
                )
                for choice in range(params.n)
            ]
        return requests

    def check(self, prompt: Prompt, params: SamplingParams) -> None:
        """Refuse what `build` would of one prompt."""
        self._max_tokens(len(prompt.tokens), params, must_fit=False)
        self._tokens(prompt)

    def _check_priority(self, priority: int) -> None:
        if priority and not self._takes_priorities:
            raise RequestError("priority must be 0, since --scheduling-policy is fcfs", "priority")

    def _check_listed(
        self, checked: Sequence[tuple[Prompt, int, list[int]]], params: SamplingParams
    ) -> None:
        """Long lists of log probabilities could otherwise fill the memory."""
        own, of_prompt = params.logprobs or 0, params.prompt_logprobs or 0
        if max(own, of_prompt) > MAX_TOP_LOGPROBS:
            each = (own * most * params.n + of_prompt * len(ids) for _, most, ids in checked)
            name = "logprobs" if own > of_prompt else "prompt_logprobs"
            require_at_most(name, sum(each), MAX_ECHOED_VALUES, "values in all, with max_tokens")

    def _tokens(self, prompt: Prompt) -> list[int]:
        if self._needs_clips and not prompt.media:
            raise RequestError("the model transcribes, so each prompt needs audio", "prompt")
        salt = prompt.cache_salt or ""
        require_at_most("cache_salt", len(salt), MAX_SALT_CHARACTERS, "characters")
        return self.checked_ids(prompt.tokens, "prompt")

    def _max_tokens(self, prompt_tokens: int, params: SamplingParams, must_fit: bool) -> int:
        if prompt_tokens == 0:
            raise RequestError("the prompt is empty", "prompt")
        room = self.max_model_len - prompt_tokens
        wanted = params.max_tokens
        if room < (0 if wanted == 0 else 1):
            problem, param = " and leaves no room for a reply" if room == 0 else "", "prompt"
        elif must_fit and wanted is not None and wanted > room:
            problem, param = f" and max_tokens is {wanted:,}", "max_tokens"
        elif params.min_tokens > room:
            problem, param = f" and min_tokens is {params.min_tokens:,}", "min_tokens"
        else:
            return room if wanted is None else min(int(wanted), room)
        limit = f"--max-model-len is {self.max_model_len:,}"
        message = f"prompt has {prompt_tokens:,} tokens{problem}; {limit}"
        raise context_error(message, self.max_model_len, param)

    def checked_ids(self, ids: Iterable[int], name: str) -> list[int]:
        try:
            tokens = list(map(operator.index, ids))
        except TypeError:
            raise RequestError(f"the token ids of {name} must be whole numbers", name) from None
        for token in (min(tokens), max(tokens)) if tokens else ():
            if not 0 <= token < self._vocab_size:
                raise RequestError(
                    f"{name} has the token id {token}, outside the vocabulary of "
                    f"{self._vocab_size:,}",
                    name,
                )
        return tokens


def _noise_key(seed: int, choice: int) -> int:
    digest = hashlib.blake2b(f"{seed} {choice}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little")
