"""Divides a reply's text, as it comes, into reasoning, content and tool calls.

However the text is cut into pieces, the parts add up to the same. Nothing is lost: what looks like
a call and is none stays in the content.
"""

import json
from dataclasses import dataclass, field
from typing import Protocol

from ritorno.frontend.stop_strings import StopStrings

THINK_START, THINK_END = "<think>", "</think>"
CALL_START, CALL_END = "<tool_call>", "</tool_call>"

_PYTHON_TAG = "<|python_tag|>"
_MARKERS = {marker: StopStrings([marker]) for marker in (THINK_END, CALL_START)}


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str
    """A JSON object."""


@dataclass
class Parts:
    reasoning: str = ""
    content: str = ""
    calls: list[ToolCall] = field(default_factory=list)


class CallParser(Protocol):
    def feed(self, text: str, is_last: bool) -> Parts: ...


def _call_from(value: object) -> ToolCall | None:
    if not isinstance(value, dict) or not isinstance(name := value.get("name"), str):
        return None
    arguments = value.get("arguments", value.get("parameters", {}))
    try:
        text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
        (name + text).encode()  # An escape may have made half a character.
    except (ValueError, RecursionError):
        return None
    return ToolCall(name, text) if isinstance(arguments, dict) else None


def _leading_call(text: str) -> tuple[ToolCall | None, str]:
    """The call that the text begins with, if any, and what follows it."""
    try:
        value, end = json.JSONDecoder().raw_decode(text := text.lstrip())
    except (ValueError, RecursionError):
        return None, text
    return _call_from(value), text[end:]


class HermesCalls:
    """Of Hermes and Qwen: JSON between tags, anywhere in the reply."""

    def __init__(self) -> None:
        self._held = ""
        self._after_call = False

    def feed(self, text: str, is_last: bool) -> Parts:
        parts, held = Parts(), self._held + text
        while True:
            held = held.lstrip() if self._after_call else held
            before, marker, body = held.partition(CALL_START)
            if not marker:
                before = held if is_last else held[: _MARKERS[CALL_START].safe_length(held)]
            parts.content += before
            held = held[len(before) :]
            self._after_call &= not before
            if not marker or not (is_last or CALL_END in body):
                break
            call, rest = _leading_call(body)
            rest = rest.lstrip()
            if call and (rest.startswith(CALL_END) or (is_last and not rest)):
                parts.calls.append(call)
                held, self._after_call = rest.removeprefix(CALL_END), True
            elif is_last:
                parts.content += marker
                held, self._after_call = body, False
            else:
                break  # The closing tag may have been inside a string.
        self._held = held
        return parts


class JsonCalls:
    """Of Llama 3: the whole reply is JSON objects, with semicolons between them."""

    def __init__(self) -> None:
        self._held: str | None = ""  # None once it is known to be plain content.

    def feed(self, text: str, is_last: bool) -> Parts:
        if self._held is None:
            return Parts(content=text)
        held = self._held = self._held + text
        rest = held.lstrip().removeprefix(_PYTHON_TAG).lstrip()
        if not is_last and (rest.startswith("{") or _PYTHON_TAG.startswith(rest)):
            return Parts()
        self._held, calls = None, []
        while rest:
            call, after = _leading_call(rest)
            if not call:
                break
            calls.append(call)
            rest = after.lstrip("; \n\t")
        return Parts(content=rest if calls else held, calls=calls)


CALL_PARSERS: dict[str, type[HermesCalls | JsonCalls]] = {
    "hermes": HermesCalls,
    "llama3_json": JsonCalls,
}


class ReplySplitter:
    def __init__(self, calls: CallParser | None, reasons: bool, is_thinking: bool = False) -> None:
        """`is_thinking` is whether the prompt has opened the reasoning itself."""
        self._calls = calls
        self._may_think, self._is_thinking = reasons and not is_thinking, is_thinking
        self._after_thought = False
        self._held = ""

    def feed(self, text: str, is_last: bool) -> Parts:
        text, self._held, reasoning = self._held + text, "", ""
        if self._may_think:
            opening = text.lstrip()
            if opening.startswith(THINK_START):
                text, self._is_thinking = opening.removeprefix(THINK_START), True
            elif THINK_START.startswith(opening) and not is_last:
                self._held = text
                return Parts()
            self._may_think = False
        if self._is_thinking:
            reasoning, marker, text = text.partition(THINK_END)
            if marker:
                self._is_thinking, self._after_thought = False, True
            elif not is_last:
                safe = _MARKERS[THINK_END].safe_length(reasoning)
                reasoning, self._held = reasoning[:safe], reasoning[safe:]
        if self._after_thought:
            text = text.lstrip()
            self._after_thought = not text
        parts = self._calls.feed(text, is_last) if self._calls else Parts(content=text)
        parts.reasoning = reasoning
        return parts
