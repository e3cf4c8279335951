"""A request of Anthropic's Messages API, as a conversation."""

from typing import Any

from pydantic import Field

from ritorno.api.chat_model import ChatModel
from ritorno.core.errors import RequestError
from ritorno.core.unused_fields import log_unused
from ritorno.server.answer import Json
from ritorno.server.protocols.bodies import AgentBody, Items, thinking_variables
from ritorno.server.protocols.items import Item, items_of
from ritorno.text.chat.conversation import Conversation, Tool, ToolChoice

_CHOICES: dict[str, ToolChoice] = {
    "auto": "auto",
    "any": "required",
    "tool": "required",
    "none": "none",
}
# Some agents begin the system prompt with this line. It changes with every request, so no prefix
# would ever be found in the cache.
_BILLING_LINE = "x-anthropic-billing-header:"


class CountTokensBody(AgentBody):
    refused = AgentBody.refused | {"container": (), "mcp_servers": ([],)}

    messages: Items[Any]
    system: str | Items[Any] = ""
    tool_choice: Json = Field(default_factory=dict)
    thinking: Json = Field(default_factory=dict)
    output_config: Json = Field(default_factory=dict)
    output_format: Json | None = None
    cache_control: Json | None = None  # Every prefix is cached.

    def conversation(self, chat: ChatModel) -> Conversation:
        texts = (block.get("text", str) for block in items_of(self.system, "system"))
        system = [text for text in texts if text and not text.startswith(_BILLING_LINE)]
        messages: list[Json] = [{"role": "system", "content": system}] * bool(system)
        for message in items_of(self.messages, "messages"):
            messages += _translated(message)
        if not self.messages:
            raise RequestError("messages is empty", "messages")
        choice = Item({"type": "auto"} | self.tool_choice, "tool_choice")
        if choice.kind not in _CHOICES:
            choice.refuse(f"{', '.join(_CHOICES)} are")
        last = messages[-1]
        return Conversation(
            messages,
            [*map(_tool, items_of(self.tools or [], "tools"))],
            _CHOICES[choice.kind],
            choice.get("name", str) if choice.kind == "tool" else None,
            not choice.get("disable_parallel_tool_use", bool, False),
            self._variables(chat) | self.chat_template_kwargs,
            continues_last_message=last["role"] == "assistant" and not last["tool_calls"],
            media_options=self.mm_processor_kwargs,
            cache_salt=self.cache_salt,
        )

    def _variables(self, chat: ChatModel) -> Json:
        effort = Item(self.output_config, "output_config").get("effort", str, "") or None
        variables = thinking_variables(chat, "output_config.effort", effort)
        if self.thinking:
            thinking = Item(self.thinking, "thinking")
            if thinking.kind not in ("enabled", "adaptive", "disabled"):
                thinking.refuse("enabled, adaptive and disabled are")
            variables |= thinking_variables(chat, "thinking", thinks=thinking.kind != "disabled")
        return variables


class MessagesBody(CountTokensBody):
    max_tokens: int
    stop_sequences: Items[str] | None = None

    def sampling(self, chat: ChatModel) -> Json:
        log_unused(
            f"output_config.{key}" for key in self.output_config.keys() - {"effort", "format"}
        )
        sampling = self.sampling_fields() | {"stop": self.stop_sequences or self.stop or None}
        if given := self.output_config.get("format") or self.output_format:
            form = Item(given, "output_config.format")
            if form.kind != "json_schema":
                form.refuse("only json_schema is")
            sampling["structured_outputs"] = {"json": form.get("schema", dict)}
        if (budget := self.thinking.get("budget_tokens")) is not None:
            if chat.thinking:
                sampling["thinking_token_budget"] = budget
            else:
                log_unused(["thinking.budget_tokens"], "the model has no token that ends reasoning")
        return sampling


def _tool(tool: Item) -> Tool:
    if tool.kind not in ("", "custom"):
        tool.refuse("the server runs no hosted tools, so only those with an input_schema work")
    function = {
        "name": tool.get("name", str),
        "description": tool.get("description", str, ""),
        "parameters": tool.get("input_schema", dict),
    }
    return Tool.of_function(function | {"strict": tool.fields.get("strict")})


def _translated(message: Item) -> list[Json]:
    """Each tool result is a message of its own, ahead of whatever else the user says."""
    role = message.get("role", str)
    if role not in ("user", "assistant", "system") or "content" not in message.fields:
        problem = f"{message.path} must have content, and the role user, assistant or system"
        raise RequestError(problem, message.path)
    parts, thoughts, calls, results = [], [], [], []
    for block in message.children("content"):
        if block.kind == "tool_result" and role == "user":
            content = ["Error:"] * block.get("is_error", bool, False)
            result = {"content": [*content, *map(_part, block.children("content"))]}
            results.append(
                {"role": "tool", "tool_call_id": block.get("tool_use_id", str), **result}
            )
        elif block.kind == "tool_use" and role == "assistant":
            function = {"name": block.get("name", str), "arguments": block.get("input", dict)}
            calls.append({"id": block.get("id", str), "function": function})
        elif block.kind == "thinking":
            thoughts.append(block.get("thinking", str))
        elif block.kind == "redacted_thinking":
            log_unused(["redacted_thinking"], "only its maker can read it")
        else:
            parts.append(_part(block))
    own = {"role": role, "content": parts, "reasoning": "\n".join(thoughts), "tool_calls": calls}
    return [*results, own] if parts or not results else results


def _part(block: Item) -> object:
    if block.kind == "text":
        return block.get("text", str)
    if block.kind == "tool_reference":  # Every tool is in the prompt already.
        return f"The tool {block.get('tool_name', str)} can now be called."
    if block.kind == "search_result":
        texts = (one.get("text", str) for one in block.children("content"))
        return "\n".join([f"{block.get('title', str)} ({block.get('source', str)})", *texts])
    if block.kind not in ("image", "document"):
        block.refuse(
            "text, image, document, search_result, thinking, tool_reference, tool_use and "
            "tool_result are"
        )
    source = block.child("source")
    if block.kind == "document":
        if source.kind != "text":
            source.refuse("a document must be plain text")
        return source.get("data", str)
    if source.kind == "url":
        return {"type": "image_url", "image_url": source.get("url", str)}
    if source.kind != "base64":
        source.refuse("base64 and url are")
    url = f"data:{source.get('media_type', str)};base64,{source.get('data', str)}"
    return {"type": "image_url", "image_url": url}
