"""Learns what a chat template can show, by rendering small conversations with it."""

import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, Literal

from ritorno.core.errors import RequestError
from ritorno.text.chat.conversation import Message
from ritorno.text.chat.own_templates import OWN_TEMPLATES
from ritorno.text.chat.template import ChatTemplate

_MARK = "qzmark"
_ID = "abcdefgh1"


def _tool(name: str) -> dict[str, Any]:
    properties = {"city": {"type": "string", "description": "A city."}}
    parameters = {"type": "object", "properties": properties, "required": ["city"]}
    function = {"name": name, "description": "Finds a city.", "parameters": parameters}
    return {"type": "function", "function": function}


class TemplateTraits:
    """Each trait is found when it is first needed."""

    def __init__(
        self, template: ChatTemplate, prefers_parts: bool, content_format: str = "auto"
    ) -> None:
        self._template, self._prefers_parts = template, prefers_parts
        self._content_format = content_format

    @cached_property
    def takes_parts(self) -> bool:
        """Whether content is given as a list of parts. A template that reads only strings fails on
        a list, or prints it as Python does."""

        def shows(content: object) -> bool:
            text = self._rendered([{"role": "user", "content": content}])
            return _MARK in text and f"'{_MARK}'" not in text

        if self._content_format != "auto":
            return self._content_format == "openai"
        if shows([{"type": "text", "text": _MARK}]):
            return self._prefers_parts or not shows(_MARK)
        return self._prefers_parts and not shows(_MARK)

    def shows_media(self, kind: str) -> bool:
        """Some templates take any part that is not text for an image, or pass over it."""
        return kind == "image" or kind in self._template.source

    @cached_property
    def shows_tools(self) -> bool:
        return _MARK in self._rendered([self._said("user")], [_tool(_MARK)])

    @cached_property
    def needs_descriptions(self) -> bool:
        """Whether it fails on a tool that has no description."""
        del (tool := _tool(_MARK))["function"]["description"]
        return self.shows_tools and not self._rendered([self._said("user")], [tool])

    @cached_property
    def shows_system(self) -> bool:
        return _MARK in self._rendered([self._said("system", _MARK), self._said("user")])

    @cached_property
    def shows_later_system(self) -> bool:
        return self._shows_later("system")

    @cached_property
    def knows_developer(self) -> bool:
        """Some templates print any role, though their models have never seen this one."""
        return "developer" in self._template.source and self._shows_later("developer")

    @cached_property
    def arguments_form(self) -> Literal["object", "text"] | None:
        """None if the template does not show earlier calls."""
        arguments = {"city": _MARK}
        if _MARK in self._tool_loop([arguments]):
            return "object"
        return "text" if _MARK in self._tool_loop([json.dumps(arguments)]) else None

    @cached_property
    def shows_several_calls(self) -> bool:
        arguments = self._arguments(_MARK)
        return _MARK in self._tool_loop([self._arguments("Oslo"), arguments])

    @cached_property
    def shows_results(self) -> bool:
        calls = [self._arguments("Oslo")] * (self.arguments_form is not None)
        knows_tools = self.shows_tools or self._template.source in OWN_TEMPLATES.values()
        return knows_tools and _MARK in self._tool_loop(calls, result=_MARK)

    @cached_property
    def reasoning_form(self) -> Literal["reasoning_content", "thinking", "part"]:
        def shows(**fields: object) -> bool:
            last = {**self._said("assistant"), **fields}
            return _MARK in self._rendered([self._said("user"), last], add_generation_prompt=False)

        if not shows(reasoning_content=_MARK, reasoning=_MARK):
            if shows(thinking=_MARK):
                return "thinking"
            parts = [{"type": "thinking", "thinking": _MARK}, {"type": "text", "text": "Hi"}]
            if "thinking" in self._template.source and not shows(content=[{"a": _MARK}]):
                return "part" if shows(content=parts) else "reasoning_content"
        return "reasoning_content"

    @cached_property
    def takes_content_beside_thinking(self) -> bool:
        """In a message with calls."""
        return bool(self._tool_loop([self._arguments("Oslo")], "Hi", thinking="Hm"))

    @cached_property
    def sample(self) -> str:
        """A short conversation, which shows the tokens between messages."""
        return self._rendered([self._said(role) for role in ("user", "assistant", "user")])

    def _arguments(self, city: str) -> object:
        return json.dumps({"city": city}) if self.arguments_form == "text" else {"city": city}

    def _shows_later(self, role: str) -> bool:
        roles = "system", role, "user", "assistant", role, "user"
        messages = [self._said(one, _MARK if one == role else "Hi") for one in roles]
        return self._rendered(messages).count(_MARK) == roles.count(role)

    def _said(self, role: str, text: str = "Hi") -> Message:
        content = [{"type": "text", "text": text}] if self.takes_parts else text
        return {"role": role, "content": content}

    def _tool_loop(
        self, arguments: Sequence[object], content: str = "", result: str = "Hi", **fields: object
    ) -> str:
        calls = [
            {"id": _ID, "type": "function", "function": {"name": "find", "arguments": one}}
            for one in arguments
        ]
        calling = {**self._said("assistant", content or "Hi" * (not calls)), **fields}
        calling |= {"tool_calls": calls} if calls else {}
        answered = {**self._said("tool", result), "tool_call_id": _ID, "name": "find"}
        return self._rendered([self._said("user"), calling, answered], [_tool("find")])

    def _rendered(
        self,
        messages: Sequence[Message],
        tools: Sequence[Mapping[str, Any]] | None = None,
        **variables: object,
    ) -> str:
        try:
            return self._template.render(messages, {"tools": tools, **variables})
        except RequestError:
            return ""
