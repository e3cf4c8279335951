"""How a request's tokens are chosen, and when it ends."""

import copy
import math
import reprlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, TypedDict

from ritorno.core.errors import RequestError
from ritorno.core.request_limits import (
    MAX_ALLOWED_TOKENS,
    MAX_BAD_WORD_CHARACTERS,
    MAX_BAD_WORDS,
    MAX_CHOICES,
    MAX_LOGIT_BIASES,
    MAX_LOGPROB_TOKENS,
    MAX_STOP_CHARACTERS,
    MAX_STOP_STRINGS,
    MAX_STOP_TOKENS,
    require_at_most,
)

_ID_LISTS = {
    "allowed_token_ids": MAX_ALLOWED_TOKENS,
    "stop_token_ids": MAX_STOP_TOKENS,
    "logit_bias": MAX_LOGIT_BIASES,
    "logprob_token_ids": MAX_LOGPROB_TOKENS,
}


class StructuredOutputsParams(TypedDict, total=False):
    """One of the first five keys gives the constraint."""

    json: str | Mapping[str, Any] | None
    json_object: bool | None
    regex: str | None
    choice: Sequence[str] | None
    grammar: str | None
    disable_additional_properties: bool
    disable_any_whitespace: bool


@dataclass(kw_only=True)
class SamplingParams:
    """The fields mean what they do in vLLM; docs/api.md lists them. A bad value raises at once."""

    n: int = 1
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] | None = None
    max_tokens: int | None = 16
    min_tokens: int = 0
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    logprob_token_ids: Sequence[int] | None = None
    structured_outputs: Mapping[str, Any] | None = None
    thinking_token_budget: int | None = None
    allowed_token_ids: Sequence[int] | None = None
    bad_words: Sequence[str] | None = None
    priority: int = 0
    detokenize: bool = True

    def __post_init__(self) -> None:
        _check("n", self.n, Integral, 1, MAX_CHOICES)
        _check("temperature", self.temperature, Real, 0, 1e6)
        _check("top_p", self.top_p, Real, 0, 1)
        _check("top_k", self.top_k, Integral, -1, math.inf)
        _check("min_p", self.min_p, Real, 0, 1)
        _check("repetition_penalty", self.repetition_penalty, Real, 1e-6, 1e6)
        _check("presence_penalty", self.presence_penalty, Real, -2, 2)
        _check("frequency_penalty", self.frequency_penalty, Real, -2, 2)
        _check("min_tokens", self.min_tokens, Integral, 0, math.inf)
        _check("priority", self.priority, Integral, -(2**63), 2**63 - 1)
        if self.seed is not None:
            _check("seed", self.seed, Integral, -(2**63), 2**64 - 1)
        for name in ("logprobs", "prompt_logprobs"):
            if getattr(self, name) is not None:
                _check(name, getattr(self, name), Integral, -1, math.inf)
        if self.thinking_token_budget is not None:
            _check("thinking_token_budget", self.thinking_token_budget, Integral, -1, math.inf)
        if self.max_tokens is not None:
            _check("max_tokens", self.max_tokens, Integral, 0, math.inf)
            if self.min_tokens > self.max_tokens:
                raise RequestError(
                    f"min_tokens is {self.min_tokens}, above max_tokens {self.max_tokens}",
                    "min_tokens",
                )
        self._check_lists()
        if self.stop and not self.detokenize:
            raise RequestError("stop strings need detokenize", "stop")

    def clone(self) -> "SamplingParams":
        return copy.deepcopy(self)

    @property
    def stop_strings(self) -> Sequence[str]:
        return (self.stop,) if isinstance(self.stop, str) else self.stop or ()

    @property
    def wants_logprobs(self) -> bool:
        return self.logprobs is not None or bool(self.logprob_token_ids)

    def _check_lists(self) -> None:
        for name in ("stop", "bad_words", *_ID_LISTS, "structured_outputs"):
            is_mapping = name in ("logit_bias", "structured_outputs")
            if not isinstance(getattr(self, name), (Mapping if is_mapping else Collection) | None):
                raise RequestError(f"{name} must be a {'mapping' if is_mapping else 'list'}", name)
        require_at_most("stop", len(self.stop_strings), MAX_STOP_STRINGS, "strings")
        for stop in self.stop_strings:
            if not isinstance(stop, str) or not 1 <= len(stop) <= MAX_STOP_CHARACTERS:
                raise RequestError(
                    f"each stop must be a string of 1 to {MAX_STOP_CHARACTERS:,} characters", "stop"
                )
        require_at_most("bad_words", len(self.bad_words or ()), MAX_BAD_WORDS, "words")
        for word in [None] if isinstance(self.bad_words, str) else self.bad_words or ():
            if not isinstance(word, str) or not 1 <= len(word) <= MAX_BAD_WORD_CHARACTERS:
                limit_text = f"1 to {MAX_BAD_WORD_CHARACTERS} characters"
                raise RequestError(
                    f"bad_words must be a list of texts of {limit_text}", "bad_words"
                )
        if self.allowed_token_ids is not None and not len(self.allowed_token_ids):
            raise RequestError("allowed_token_ids is empty", "allowed_token_ids")
        for name, limit in _ID_LISTS.items():
            tokens = getattr(self, name) or ()
            require_at_most(name, len(tokens), limit, "ids")
            for token in tokens:
                _check(name, token, Integral, 0, math.inf)
        for bias in (self.logit_bias or {}).values():
            _check("logit_bias", bias, Real, -100, 100)


def _check(name: str, value: float, kind: type, lowest: float, highest: float) -> None:
    if isinstance(value, kind) and not isinstance(value, bool) and lowest <= value <= highest:
        return
    noun = "a whole number" if kind is Integral else "a number"
    bounds = f"of at least {lowest}" if highest == math.inf else f"from {lowest} to {highest}"
    raise RequestError(f"{name} must be {noun} {bounds}, not {reprlib.repr(value)}", name)
