"""Compiles what a request's `structured_outputs` asks for."""

import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Annotated, Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, grammar_from

from ritorno.core.errors import RequestError
from ritorno.core.fields import convert
from ritorno.core.schema import Bounds
from ritorno.frontend.guide import GrammarGuide, ThinkingTokens
from ritorno.frontend.reply_parts import THINK_END, THINK_START
from ritorno.frontend.tokenizer import Tokenizer

MAX_GRAMMAR_CHARACTERS = 1 << 20

_PARAM = "structured_outputs"
_KINDS: Mapping[str, Any] = {
    "json": dict | str,
    "json_object": bool,
    "regex": str,
    "choice": Annotated[list[str], Bounds(least=1)],
    "grammar": str,
}
# With free whitespace, a model can go on adding it for ever.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def styled_schema(schema: Mapping[str, Any]) -> str:
    return json.dumps({**schema, "x-guidance": _JSON_STYLE | {"coerce_one_of": True}})


class Grammars:
    def __init__(
        self, tokenizer: Tokenizer, vocab_size: int, eos_tokens: frozenset[int], reasons: bool
    ) -> None:
        self._tokenizer, self._vocab_size, self._eos_tokens = tokenizer, vocab_size, eos_tokens
        start, end = tokenizer.token_id(THINK_START), tokenizer.token_id(THINK_END)
        self._thinking = (
            ThinkingTokens(start, end)
            if reasons and start is not None and end is not None
            else None
        )

    def guide(self, options: Mapping[str, Any], prompt: Sequence[int]) -> GrammarGuide:
        if not self._eos_tokens:
            raise RequestError("structured output needs a model with an eos token", _PARAM)
        try:
            limits = LLParserLimits(verbose_errors=False)
            matcher = LLMatcher(self._vocabulary, _grammar(options), log_level=0, limits=limits)
        except RequestError:
            raise
        except (ValueError, RecursionError) as problem:
            raise RequestError(f"the grammar is not valid: {problem}", _PARAM) from None
        matcher.compute_bitmask()  # Most of what is too complex fails here, before any reply.
        if matcher.is_error():
            raise RequestError(f"the grammar is not valid: {matcher.get_error()[:1000]}", _PARAM)
        thinking = self._thinking
        if thinking and thinking.end in prompt[-3:]:
            thinking = None  # The template has switched thinking off.
        is_thinking = thinking is not None and thinking.start in prompt[-3:]
        return GrammarGuide(matcher, self._vocab_size, self._eos_tokens, thinking, is_thinking)

    @cached_property
    def _vocabulary(self) -> LLTokenizer:
        return LLTokenizer(self._tokenizer.definition(), self._vocab_size, sorted(self._eos_tokens))


def _grammar(options: Mapping[str, Any]) -> str:
    given = {
        key: value for key, value in options.items() if value is not None and value is not False
    }
    if len(given) != 1 or not given.keys() <= _KINDS.keys():
        kinds, found = ", ".join(_KINDS), ", ".join(given) or "none"
        raise RequestError(f"{_PARAM} must have just one of {kinds}; it has {found}", _PARAM)
    ((kind, value),) = given.items()
    value = convert(value, _KINDS[kind], kind, RequestError)
    if len(json.dumps(value)) > MAX_GRAMMAR_CHARACTERS:
        raise RequestError(f"the {kind} is over {MAX_GRAMMAR_CHARACTERS:,} characters", _PARAM)
    if kind == "json_object":
        kind, value = "json", {"type": "object"}
    if kind == "json":
        value = styled_schema(
            convert(
                json.loads(value) if isinstance(value, str) else value, dict, kind, RequestError
            )
        )
    elif kind == "choice":
        kind, value = (
            "lark",
            "start: " + " | ".join(json.dumps(one, ensure_ascii=False) for one in value),
        )
    return grammar_from(kind, value)  # type: ignore[arg-type]
