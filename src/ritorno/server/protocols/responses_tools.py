"""The tools of a request of the Responses API, as the plain functions that a model knows."""

from collections import Counter
from typing import Any, NamedTuple

from ritorno.core.errors import RequestError
from ritorno.core.request_limits import MAX_TOOLS, require_at_most
from ritorno.core.unused_fields import log_unused
from ritorno.server.answer import Json
from ritorno.server.protocols.items import Item, items_of
from ritorno.text.chat.conversation import FREE_FORM_KEY, Tool, ToolChoice

_CALLABLE = "function", "custom"
# Tools that OpenAI's servers run, or whose form only OpenAI's models know. A date may follow.
_HOSTED = (
    *("apply_patch", "code_interpreter", "computer", "file_search", "image_generation"),
    *("local_shell", "mcp", "shell", "tool_search", "web_search"),
)
_SUPPORTED = "the server runs no hosted tools, so only function, custom and namespace work"


class Callee(NamedTuple):
    """A tool as the client knows it."""

    name: str
    namespace: str = ""
    is_custom: bool = False


class Toolbox:
    def __init__(self, given: list[Any]) -> None:
        self.offered: list[Any] = []
        """Those of `given` that the model is told of."""
        members: list[tuple[Item, Item | None]] = []
        for tool in items_of(given, "tools"):
            if tool.kind.startswith(_HOSTED):
                log_unused([f"tools: {tool.kind}"], "the server runs no hosted tools")
                continue
            self.offered.append(tool.fields)
            is_group = tool.kind == "namespace"
            members += (
                [(one, tool) for one in tool.children("tools")] if is_group else [(tool, None)]
            )
        require_at_most("tools", len(members), MAX_TOOLS)
        uses = Counter(tool.get("name", str) for tool, _ in members)
        self._tools: dict[str, Tool] = {}
        self._callees: dict[str, Callee] = {}
        for tool, group in members:
            callee = Callee(tool.get("name", str), group.get("name", str) if group else "")
            # Models call short names best, so a namespace is spelt out only to tell two apart.
            is_qualified = group and uses[callee.name] > 1
            name = f"{callee.namespace}__{callee.name}" if is_qualified else callee.name
            if name in self._tools:
                raise RequestError(f"two tools have the name {name[:100]!r}", tool.path)
            self._tools[name] = _tool_of(tool, name, group)
            self._callees[name] = callee._replace(is_custom=tool.kind == "custom")
        self._names = {callee[:2]: name for name, callee in self._callees.items()}

    def callee(self, name: str) -> Callee:
        """Return the tool that the model calls by this name, which it may have made up."""
        return self._callees.get(name, Callee(name))

    def name_of(self, item: Item) -> str:
        """Return the model's name for the tool that a call or a choice names."""
        name = item.get("name", str)
        return self._names.get((name, item.get("namespace", str, "")), name)

    def chosen(self, given: ToolChoice | Json) -> tuple[list[Tool], ToolChoice, str | None]:
        """Return the tools that `tool_choice` allows, its mode, and any tool that it forces."""
        tools = [*self._tools.values()]
        if isinstance(given, str):
            return tools, given, None
        choice = Item(given, "tool_choice")
        if choice.kind in _CALLABLE:
            return tools, "required", self.name_of(choice)
        if choice.kind != "allowed_tools":
            choice.refuse(_SUPPORTED)
        listed = [one for one in choice.children("tools") if not one.kind.startswith(_HOSTED)]
        names = {self.name_of(one) for one in listed if one.kind != "namespace"}
        groups = {one.get("name", str) for one in listed if one.kind == "namespace"}
        allowed = [
            tool
            for tool in tools
            if tool.name in names or self.callee(tool.name).namespace in groups
        ]
        is_required = choice.get("mode", str, "auto") == "required"
        return allowed, "required" if is_required else "auto", None


def _tool_of(tool: Item, name: str, group: Item | None) -> Tool:
    if tool.kind not in _CALLABLE:
        tool.refuse(_SUPPORTED)
    description = tool.get("description", str, "")
    if group:
        description = (
            f"{group.get('name', str)}: {group.get('description', str, '')}\n{description}"
        )
    function = {"name": name, "description": description or None}
    if tool.kind == "function":
        return Tool.of_function(
            function | {key: tool.fields.get(key) for key in ("parameters", "strict")}
        )
    form = Item(tool.fields.get("format") or {"type": "text"}, f"{tool.path}.format")
    text, grammar = {"type": "string"}, None
    if form.kind == "grammar":
        syntax, definition = form.get("syntax", str), form.get("definition", str)
        if syntax == "regex":
            text["pattern"] = f"^(?:{definition})$"
        elif syntax == "lark":
            text["description"], grammar = (
                f"It follows this Lark grammar:\n{definition}",
                definition,
            )
        else:
            raise RequestError(f"{form.path}.syntax must be lark or regex", f"{form.path}.syntax")
    elif form.kind != "text":
        form.refuse("text and grammar are")
    parameters = {
        "type": "object",
        "properties": {FREE_FORM_KEY: text},
        "required": [FREE_FORM_KEY],
    }
    rest = {"parameters": parameters, "strict": form.kind == "grammar" or None}
    return Tool.of_function({**function, **rest}, grammar)
