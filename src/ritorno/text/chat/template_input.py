"""Rewrites a conversation into what its model's template can show, so that nothing is dropped."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ritorno.core.errors import RequestError
from ritorno.text.chat.conversation import Message, Tool
from ritorno.text.chat.messages import EarlierCall, Media, Turn
from ritorno.text.chat.template_traits import TemplateTraits
from ritorno.text.dialects.description import CallDialect
from ritorno.text.dialects.writing import written_calls

_RESULT = "The function returned:"  # In tags, a small model repeats the result and does not use it.
_INSTRUCTING = ("system", "developer")


def call_id(dialect: CallDialect, random: str, name: str, index: int) -> str:
    return dialect.id_format.format(random=random[:24], name=name, index=index)


class TemplateInput:
    def __init__(
        self, traits: TemplateTraits, dialect: CallDialect, markers: Mapping[str, str]
    ) -> None:
        """`markers` has what stands for each kind of media in a text."""
        self._traits, self._dialect, self._markers = traits, dialect, markers

    def messages(self, turns: list[Turn], described_tools: Sequence[Tool]) -> list[Message]:
        """It changes the turns. The tools are those that the system prompt must describe."""
        self._match_calls_and_results(turns)
        if described_tools:
            at = next((at for at, one in enumerate(turns) if one.role not in _INSTRUCTING), None)
            turns.insert(len(turns) if at is None else at, self._description(described_tools))
            if at != 0:
                _merge_at(turns, len(turns) - 1 if at is None else at)
        return [self._message(turn) for turn in self._with_known_roles(turns)]

    def _match_calls_and_results(self, turns: Sequence[Turn]) -> None:
        """Give each call an id that the template takes, and each result the name of its tool."""
        by_id: dict[str, EarlierCall] = {}
        count = 0
        for turn in turns:
            for call in turn.calls:
                by_id[call.id] = call
                call.id = self._accepted_id(call.id, call.name, count)
                count += 1
            if turn.role == "tool" and (given := turn.other.get("tool_call_id")) is not None:
                if called := by_id.get(str(given)):
                    turn.other = {"name": called.name, **turn.other, "tool_call_id": called.id}
                else:
                    turn.other["tool_call_id"] = self._accepted_id(str(given), "unknown", count)

    def _accepted_id(self, given: str, name: str, index: int) -> str:
        if re.fullmatch(self._dialect.id_pattern, given):
            return given
        digest = hashlib.sha256(given.encode(errors="replace")).hexdigest()
        return call_id(self._dialect, digest, name, index)

    def _description(self, tools: Sequence[Tool]) -> Turn:
        try:
            listed = json.dumps([tool.definition for tool in tools], ensure_ascii=False)
        except (TypeError, ValueError) as problem:
            raise RequestError(f"the tools are not JSON: {problem}", "tools") from None
        example = written_calls(self._dialect, [("function_name", {"argument_name": "value"})])
        text = (
            f"You can call these functions:\n<tools>{listed}</tools>\n\n"
            f"When a function helps with the request, reply only with the call, in this format:\n"
            f"{example}\n"
            "Once you have its result, answer the user in plain text."
        )
        return Turn("system", [text])

    def _with_known_roles(self, turns: Sequence[Turn]) -> list[Turn]:
        """What the template has no place for is said by the user. It is merged with the user's
        turns beside it, since many templates demand that the roles alternate."""
        traits, kept, was_moved = self._traits, list[Turn](), False
        for turn in turns:
            if turn.role == "developer" and not traits.knows_developer:
                turn = replace(turn, role="system")
            is_moved = False
            if turn.role == "system" and kept and not traits.shows_later_system:
                is_moved = True
                turn = replace(turn, role="system" if kept[-1].role == "system" else "user")
            elif turn.role == "system" and not traits.shows_system:
                turn, is_moved = replace(turn, role="user"), True
            elif turn.role == "tool" and not traits.shows_results:
                turn, is_moved = Turn("user", _with_joined_texts([_RESULT, *turn.parts])), True
            kept.append(turn)
            if (is_moved or was_moved) and len(kept) > 1 and kept[-2].role == turn.role:
                _merge_at(kept, len(kept) - 1)
            was_moved = is_moved
        return kept

    def _message(self, turn: Turn) -> Message:
        traits, parts, reasoning = self._traits, turn.parts, turn.reasoning
        message: dict[str, Any] = {**turn.other, "role": turn.role}
        if turn.calls and (
            traits.arguments_form is None or (turn.calls[1:] and not traits.shows_several_calls)
        ):
            calls = [(call.name, call.arguments) for call in turn.calls]
            parts = [*filter(None, parts), written_calls(self._dialect, calls)]
        elif turn.calls:
            message["tool_calls"] = [*map(self._call, turn.calls)]
        form = traits.reasoning_form if reasoning else None
        if form == "thinking":
            if turn.calls and any(parts) and not traits.takes_content_beside_thinking:
                reasoning, parts = f"{reasoning}\n{self._text(parts)}", [""]
            message["thinking"] = reasoning
        if reasoning:
            message["reasoning"] = message["reasoning_content"] = reasoning
        if not traits.takes_parts and form != "part":
            return message | {"content": self._text(parts)}
        content = [{"type": "thinking", "thinking": reasoning}] * (form == "part")
        return message | {"content": [*content, *map(self._part, parts)]}

    def _part(self, part: str | Media) -> dict[str, Any]:
        if isinstance(part, Media) and self._traits.shows_media(part.kind):
            return {"type": part.kind}
        return {"type": "text", "text": self._text([part])}

    def _call(self, call: EarlierCall) -> dict[str, Any]:
        arguments: object = call.arguments
        if self._traits.arguments_form == "text":
            arguments = json.dumps(arguments, ensure_ascii=False, default=str)
        function = {"name": call.name, "arguments": arguments}
        return {"id": call.id, "type": "function", "function": function}

    def _text(self, parts: Sequence[str | Media]) -> str:
        return "\n".join(
            part if isinstance(part, str) else self._markers[part.kind] for part in parts
        )


def _merge_at(turns: list[Turn], at: int) -> None:
    """Move a turn into the one before it, as a paragraph of its own."""
    first, second = turns[at - 1], turns.pop(at)
    if first.parts and isinstance(first.parts[-1], str):
        first.parts[-1] += "\n"
    first.parts += second.parts


def _with_joined_texts(parts: Sequence[str | Media]) -> list[str | Media]:
    if all(isinstance(part, str) for part in parts):
        return ["\n".join(map(str, parts))]
    return [*parts]
