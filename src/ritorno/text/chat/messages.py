"""Checks a conversation's messages, and brings their many spellings into one form."""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ritorno.core.errors import RequestError
from ritorno.core.json_input import JsonAllowance
from ritorno.core.request_limits import MAX_MESSAGES, require_at_most
from ritorno.text.chat.conversation import Message

_PART_TYPES = {
    "image": ("image_url", "input_image", "image", "image_pil"),
    "video": ("video_url", "video"),
    "audio": ("audio_url", "input_audio", "audio"),
}
_TEXT_KEYS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_OWN_KEYS = {"role", "content", "tool_calls", "reasoning", "reasoning_content"}


@dataclass(frozen=True)
class Media:
    kind: str
    """image, video or audio."""
    source: object


@dataclass
class EarlierCall:
    id: str
    name: str
    arguments: Mapping[str, Any]


@dataclass
class Turn:
    role: str
    parts: list[str | Media]
    reasoning: str = ""
    calls: list[EarlierCall] = field(default_factory=list)
    other: dict[str, Any] = field(default_factory=dict)
    """The keys that only a template may know, such as `name`."""


def checked_turns(messages: Sequence[Message], kinds: Collection[str]) -> list[Turn]:
    if not messages:
        raise RequestError("messages is empty", "messages")
    require_at_most("messages", len(messages), MAX_MESSAGES)
    allowance = JsonAllowance()  # For all the calls together, as for a body.
    return [_turn(message, kinds, allowance) for message in messages]


def plain_content(message: Message) -> str:
    return "\n".join(part for part in _content(message, _PART_TYPES)[0] if isinstance(part, str))


def arguments_object(text: str) -> dict[str, Any]:
    """Of arguments that were cut off, as much as there is. Any other text is kept under a key."""
    from pydantic_core import from_json  # Only here, so that the engine runs without pydantic.

    try:
        value = from_json(text or "{}", allow_partial="trailing-strings")
    except (ValueError, TypeError):
        value = None
    return value if isinstance(value, dict) else {"arguments": text}


def _turn(message: Message, kinds: Collection[str], allowance: JsonAllowance) -> Turn:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise RequestError("each message must be an object with a role", "messages")
    parts, thought = _content(message, kinds)
    reasoning = message.get("reasoning") or message.get("reasoning_content") or thought
    if not isinstance(reasoning, str):
        raise RequestError("a message's reasoning must be a string", "messages")
    if isinstance(refusal := message.get("refusal"), str) and not message.get("content"):
        parts = [refusal]
    calls = message.get("tool_calls") or []
    if not isinstance(calls, list | tuple):
        raise RequestError("a message's tool_calls must be a list", "messages")
    other = {key: value for key, value in message.items() if key not in _OWN_KEYS}
    return Turn(message["role"], parts, reasoning, [_call(one, allowance) for one in calls], other)


def _call(given: Any, allowance: JsonAllowance) -> EarlierCall:
    """Clients send a call's arguments as JSON text, and most templates expect an object."""
    function = given.get("function") if isinstance(given, Mapping) else None
    if not isinstance(function, Mapping):
        raise RequestError("each of tool_calls must have a function", "messages")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        allowance.spend(arguments.encode(errors="replace"), "the JSON of tool_calls")
        arguments = arguments_object(arguments)
    elif not isinstance(arguments, Mapping):
        arguments = {"arguments": json.dumps(arguments, default=str)}
    if not isinstance(name := function.get("name"), str):
        raise RequestError("each of tool_calls must have a function with a name", "messages")
    return EarlierCall(str(given.get("id") or ""), name, arguments)


def _content(message: Message, kinds: Collection[str]) -> tuple[list[str | Media], str]:
    """The parts, and the reasoning that was among them."""
    content = message.get("content")
    if content is None or isinstance(content, str):
        return [content or ""], ""
    if not isinstance(content, list):
        raise RequestError("a message's content must be a string or a list of parts", "messages")
    parts: list[str | Media] = []
    thoughts = []
    for part in content:
        kind = str(part.get("type") if isinstance(part, Mapping) else type(part).__name__)
        if isinstance(part, str):
            parts.append(part)
        elif kind in _TEXT_KEYS:
            parts.append(_text_under(part, _TEXT_KEYS[kind]))
        elif kind == "thinking":
            thoughts.append(_text_under(part, "thinking"))
        elif media := next((one for one in kinds if kind in _PART_TYPES[one]), None):
            parts.append(_media_of(part, media))
        else:
            supported = " and ".join(["text", *(_PART_TYPES[one][0] for one in kinds)])
            problem = f"content of type {kind!r} is not supported, only {supported}"
            raise RequestError(problem, "messages")
    return parts, "\n".join(thoughts)


def _text_under(part: Mapping[str, Any], key: str) -> str:
    if not isinstance(text := part.get(key), str):
        raise RequestError(f"a {key} part must have a string under {key!r}", "messages")
    return text


def _media_of(part: Mapping[str, Any], kind: str) -> Media:
    source = next((part[key] for key in (*_PART_TYPES[kind], "url") if key in part), None)
    if isinstance(source, Mapping) and isinstance(data := source.get("data"), str):
        source = f"data:;base64,{data}"  # The file shows its own format.
    source = source.get("url") if isinstance(source, Mapping) else source
    if source is None:
        where = "input_audio.data" if "input_audio" in part else f"{kind}_url.url"
        raise RequestError(f"each {kind} part must have its {kind} under {where}", "messages")
    return Media(kind, source)
