"""A request of the Responses API, as a conversation."""

from typing import Any, Literal

import msgspec
from pydantic import Field

from ritorno.api.chat_model import ChatModel
from ritorno.core.errors import RequestError
from ritorno.core.request_limits import MAX_BODY_TEXT_BYTES, MAX_MESSAGES, require_at_most
from ritorno.core.unused_fields import log_unused
from ritorno.server.answer import Json
from ritorno.server.protocols.bodies import AgentBody, Items, thinking_variables
from ritorno.server.protocols.items import Item, items_of
from ritorno.server.protocols.responses_tools import Toolbox
from ritorno.server.response_store import ResponseStore, StoredResponse, not_stored, place_of_item
from ritorno.text.chat.conversation import FREE_FORM_KEY, Conversation, ToolChoice, Truncation

LOGPROBS = "message.output_text.logprobs"
_ROLES = ("user", "assistant", "system", "developer")


class ResponsesBody(AgentBody):
    refused = AgentBody.refused | {
        "background": (False,),
        "context_management": ([],),
        "conversation": (),
        "prompt": (),
    }

    input: str | Items[Any]
    instructions: str | None = None
    previous_response_id: str | None = None
    max_output_tokens: int | None = None
    tool_choice: ToolChoice | Json = "auto"
    parallel_tool_calls: bool = True
    text: Json = Field(default_factory=dict)
    reasoning: Json = Field(default_factory=dict)
    include: Items[str] = Field(default_factory=list)
    top_logprobs: int = 0
    truncation: Literal["auto", "disabled"] = "disabled"
    store: bool = True
    metadata: Json = Field(default_factory=dict)
    structured_outputs: Json | None = None

    def own_items(self, store: ResponseStore) -> list[Item]:
        """The input, with each reference replaced by the item that it names."""
        if isinstance(self.input, str):
            return [Item({"role": "user", "content": self.input}, "input")]
        require_at_most("input", len(self.input), MAX_MESSAGES, "items")
        items, referred_bytes = items_of(self.input, "input"), 0
        for at, item in enumerate(items):
            if item.kind == "item_reference" or item.fields.keys() == {"id"}:
                response_id, index = place_of_item(named := item.get("id", str))
                body = store.get(response_id, f"{item.path}.id").body
                referred_bytes += len(body)
                require_at_most("input", referred_bytes, MAX_BODY_TEXT_BYTES, "referred bytes")
                if not (found := msgspec.json.decode(body)["output"][index : index + 1]):
                    raise not_stored(named, f"{item.path}.id")
                items[at] = Item(found[0], item.path)
        return items

    def history(self, store: ResponseStore) -> tuple[bytes, ...]:
        previous = self.previous_response_id
        return store.get(previous, "previous_response_id").history if previous else ()

    def conversation(
        self, history: tuple[bytes, ...], own: list[Item], toolbox: Toolbox, chat: ChatModel
    ) -> Conversation:
        items = [Item(one, "input") for turn in history for one in msgspec.json.decode(turn)] + own
        require_at_most("input", len(items), MAX_MESSAGES, "items")
        messages = [{"role": "system", "content": self.instructions}] * bool(self.instructions)
        log_unused((f"include: {one}" for one in self.include if one != LOGPROBS), "it is not kept")
        log_unused(f"text.{key}" for key in self.text if key != "format")
        log_unused(f"reasoning.{key}" for key in self.reasoning if key != "effort")
        effort = Item(self.reasoning, "reasoning").get("effort", str, "") or None
        tools, choice, named = toolbox.chosen(self.tool_choice)
        last = items[-1].fields if items else {}
        return Conversation(
            messages + _messages(items, toolbox),
            tools,
            choice,
            named,
            self.parallel_tool_calls,
            thinking_variables(chat, "reasoning.effort", effort) | self.chat_template_kwargs,
            last.get("role") == "assistant" and last.get("status") in ("in_progress", "incomplete"),
            media_options=self.mm_processor_kwargs,
            cache_salt=self.cache_salt,
            truncation=Truncation(-1) if self.truncation == "auto" else None,
        )

    def sampling(self) -> Json:
        wants_logprobs = LOGPROBS in self.include or self.top_logprobs
        return self.sampling_fields() | {
            "max_tokens": self.max_tokens
            if self.max_output_tokens is None
            else self.max_output_tokens,
            "logprobs": self.top_logprobs if wants_logprobs else None,
            "structured_outputs": self._constraint(),
        }

    def _constraint(self) -> Json | None:
        form = Item(self.text.get("format") or {"type": "text"}, "text.format")
        if form.kind == "text":
            return self.structured_outputs
        if self.structured_outputs:
            raise RequestError("a request may have only one constraint on its output", "text")
        if form.kind == "json_schema":
            return {"json": form.get("schema", dict), "strict": form.get("strict", bool, False)}
        if form.kind != "json_object":
            form.refuse("text, json_object and json_schema are")
        return {"json_object": True}


def input_items_of(stored: StoredResponse, response_id: str) -> list[Json]:
    """Return the items that a response answered, each in the full form that clients read."""
    items = [one for turn in stored.history for one in msgspec.json.decode(turn)]
    listed = []
    for number, given in enumerate(items[: len(items) - stored.outputs]):
        item: Json = {"id": f"in{number}_{response_id}", "type": "message", "status": "completed"}
        item |= {key: value for key, value in given.items() if value is not None}
        if item["type"] == "message":
            is_output = item["role"] == "assistant"
            text = (
                {"type": "output_text", "annotations": []} if is_output else {"type": "input_text"}
            )
            item["content"] = [
                {**part.fields, **text} if part.kind == "text" else _with_defaults(part)
                for part in Item(item, "input").children("content")
            ]
        listed.append(item)
    return listed


def _with_defaults(part: Item) -> Json:
    defaults: dict[str, Json] = {
        "input_image": {"detail": "auto"},
        "output_text": {"annotations": []},
    }
    return {**defaults.get(part.kind, {}), **part.fields}


def _messages(items: list[Item], toolbox: Toolbox) -> list[Json]:
    """The reasoning, the text and the calls of one reply are items apart, and one message here."""
    messages: list[Json] = []

    def assistant(*later_keys: str) -> Json:
        last = messages[-1] if messages else {}
        if last.get("role") != "assistant" or any(key in last for key in later_keys):
            messages.append({"role": "assistant"})
        return messages[-1]

    for item in items:
        if item.kind in ("", "message"):
            if (role := item.get("role", str)) not in _ROLES:
                message = f"{item.path}.role is {role[:100]!r}, not one of {', '.join(_ROLES)}"
                raise RequestError(message, f"{item.path}.role")
            if item.fields.get("content") is None:
                raise RequestError(f"{item.path} has no content", f"{item.path}.content")
            if role == "assistant":
                assistant("content")["content"] = _parts(item, "content")
            else:
                messages.append({"role": role, "content": _parts(item, "content")})
        elif item.kind == "reasoning":
            parts = item.children("content") or item.children("summary")
            if text := "\n".join(part.get("text", str) for part in parts):
                assistant("reasoning", "content", "tool_calls")["reasoning"] = text
        elif item.kind in ("function_call", "custom_tool_call"):
            function: Json = {"name": toolbox.name_of(item)}
            if item.kind == "function_call":
                function["arguments"] = item.get("arguments", str)
            else:
                function["arguments"] = {FREE_FORM_KEY: item.get("input", str)}
            call = {"id": item.get("call_id", str), "function": function}
            assistant().setdefault("tool_calls", []).append(call)
        elif item.kind in ("function_call_output", "custom_tool_call_output"):
            result = {"tool_call_id": item.get("call_id", str), "content": _parts(item, "output")}
            messages.append({"role": "tool", **result})
        else:
            item.refuse("message, reasoning, function_call, custom_tool_call and their outputs are")
    return messages


def _parts(item: Item, key: str) -> list[object]:
    parts: list[object] = []
    for part in item.children(key):
        if part.kind in ("input_text", "output_text", "text"):
            parts.append(part.get("text", str))
        elif part.kind == "refusal":
            parts.append(part.get("refusal", str))
        elif part.kind == "input_image":
            parts.append({"type": "image_url", "image_url": part.get("image_url", str)})
        else:
            part.refuse("text and images are")
    return parts
