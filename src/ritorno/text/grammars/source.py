"""Checks what a request's `structured_outputs` asks for."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from ritorno.core.errors import RequestError
from ritorno.core.fields import convert
from ritorno.core.json_input import JsonAllowance
from ritorno.core.request_limits import MAX_GRAMMAR_CHARACTERS
from ritorno.text.grammars.schemas import enforceable, refuse_unenforced, styled_schema

PARAM = "structured_outputs"
ANSWER = "@answer"

_KINDS: Mapping[str, Any] = {
    "json": dict[str, Any] | str,
    "json_object": bool,
    "regex": str,
    "choice": list[str],
    "grammar": str,
}
_SWITCHES = ("disable_additional_properties", "disable_any_whitespace", "strict")


class GrammarSource(NamedTuple):
    format: str
    """As llguidance names it: json, regex, lark, or grammar for either Lark or GBNF."""
    text: str
    outer: str | None = None
    """A Lark grammar for the whole reply, in which ANSWER stands for this one."""


def grammar_source(options: Mapping[str, Any]) -> GrammarSource:
    given = {
        key: value for key, value in options.items() if value is not None and value is not False
    }
    switches = {key for key in _SWITCHES if convert(given.pop(key, False), bool, key, RequestError)}
    if len(given) != 1 or not given.keys() <= _KINDS.keys():
        kinds, found = ", ".join(_KINDS), ", ".join(map(str, given)) or "none"
        raise RequestError(f"{PARAM} must have just one of {kinds}; it has {found}", PARAM)
    ((kind, value),) = given.items()
    try:
        return _source_of(kind, value, switches)
    except RequestError:
        raise
    except (TypeError, ValueError, RecursionError) as problem:
        raise RequestError(f"the grammar is not valid: {problem}", PARAM) from None


def _source_of(kind: str, value: Any, switches: set[str]) -> GrammarSource:
    is_long_text = isinstance(value, str) and len(value) > MAX_GRAMMAR_CHARACTERS
    if is_long_text or len(json.dumps(value, default=list)) > MAX_GRAMMAR_CHARACTERS:
        raise RequestError(f"the {kind} is over {MAX_GRAMMAR_CHARACTERS:,} characters", PARAM)
    value = convert(value, _KINDS[kind], kind, RequestError)
    is_compact = "disable_any_whitespace" in switches
    if kind == "json_object":
        return GrammarSource("json", styled_schema({"type": "object"}, is_compact))
    if kind == "json":
        schema = value
        if isinstance(value, str):
            JsonAllowance().spend(value.encode(), "the schema")
            schema = json.loads(value)
        schema, unenforced = enforceable(
            convert(schema, dict, kind, RequestError), "disable_additional_properties" in switches
        )
        refuse_unenforced(unenforced, "the response format")
        return GrammarSource("json", styled_schema(schema, is_compact))
    if kind == "choice":
        if not value:
            raise RequestError("choice cannot be []: it needs at least one text")
        # One terminal, since the parser limits how many rules may be open at once.
        texts = (json.dumps(text, ensure_ascii=False) for text in value)
        return GrammarSource("lark", "start: CHOICE\nCHOICE: " + " | ".join(texts))
    return GrammarSource(kind, value)
