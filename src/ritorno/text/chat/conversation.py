"""A conversation, as every protocol and `LLM.chat` hand it over."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from ritorno.core.errors import RequestError
from ritorno.core.request_limits import MAX_TOOLS, require_at_most

Message = Mapping[str, Any]
"""In the form of OpenAI's Chat Completions, which is what chat templates are written for."""
ToolChoice = Literal["none", "auto", "required"]
FREE_FORM_KEY = "input"
"""A tool that takes free text is shown to the model as a function of this one argument."""


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: Mapping[str, Any]
    is_strict: bool
    definition: Mapping[str, Any]
    """As the chat template gets it."""
    grammar: str | None = None
    """A Lark grammar for the text of its one argument, FREE_FORM_KEY."""

    @classmethod
    def of_function(cls, function: Mapping[str, Any], grammar: str | None = None) -> "Tool":
        given = {key: value for key, value in function.items() if value is not None}
        return replace(cls.parse({"type": "function", "function": given}), grammar=grammar)

    @classmethod
    def parse(cls, given: object) -> "Tool":
        """Read a tool in the form of Chat Completions."""
        name = function_name(given, "tools")
        assert isinstance(given, Mapping)
        parameters = given["function"].get("parameters") or {}
        if not isinstance(parameters, Mapping):
            raise RequestError(f"the parameters of {name!r} must be a JSON schema", "tools")
        return cls(name, parameters, given["function"].get("strict") is True, given)


def function_name(given: object, param: str) -> str:
    fields = given if isinstance(given, Mapping) else {}
    if (kind := fields.get("type") or "function") != "function":
        raise RequestError(f"{param} of type {kind!r} are not supported, only functions", param)
    function = fields.get("function")
    if not isinstance(function, Mapping) or not isinstance(name := function.get("name"), str):
        raise RequestError(f"{param} must have a function with a name", param)
    return name


@dataclass(frozen=True)
class Truncation:
    """Keeps so many of a prompt's last tokens, or with -1, as many as leave room for the reply."""

    tokens: int
    keeps_start: bool = False

    def kept(self, room: int) -> int:
        if self.tokens < 1 and self.tokens != -1:
            name = "truncate_prompt_tokens"
            raise RequestError(f"{name} must be -1 or at least 1, not {self.tokens}", name)
        return max(room, 1) if self.tokens == -1 else self.tokens


@dataclass(frozen=True)
class Conversation:
    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    tool_choice: ToolChoice = "auto"
    named_tool: str | None = None
    """The one that a required call must be to."""
    parallel_calls: bool = True
    variables: Mapping[str, Any] = field(default_factory=dict)
    """For the chat template."""
    continues_last_message: bool = False
    add_special_tokens: bool = False
    """A template writes its own, so by default the tokenizer adds none."""
    media_options: Mapping[str, Any] | None = None
    cache_salt: str | None = None
    truncation: Truncation | None = None

    def __post_init__(self) -> None:
        require_at_most("tools", len(self.tools), MAX_TOOLS)
        if self.named_tool is not None and all(one.name != self.named_tool for one in self.tools):
            message = f"tool_choice names {self.named_tool!r}, which is not among the tools"
            raise RequestError(message, "tool_choice")
        if self.tool_choice == "required" and not self.tools:
            raise RequestError("tool_choice is required, and there are no tools", "tool_choice")

    @property
    def callable_tools(self) -> list[Tool]:
        if self.tool_choice == "none":
            return []
        return [tool for tool in self.tools if self.named_tool in (None, tool.name)]
