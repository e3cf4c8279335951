"""/v1/responses."""

import time

import msgspec

from ritorno.core.errors import RitornoError
from ritorno.server.answer import Answer, Json, encoded, event_frame
from ritorno.server.errors import Problem
from ritorno.server.protocols.choices import listed_logprobs
from ritorno.server.protocols.responses_input import ResponsesBody
from ritorno.server.protocols.responses_tools import Toolbox
from ritorno.server.response_store import StoredResponse, item_id
from ritorno.server.served_model import ServedModel
from ritorno.text.chat.conversation import FREE_FORM_KEY
from ritorno.text.chat.messages import arguments_object
from ritorno.text.replies.events import CallBegun, Event, Reasoning, Text, are_whole
from ritorno.text.replies.reply import Delta, Usage

_ECHOED = {
    *("instructions", "max_output_tokens", "metadata", "parallel_tool_calls"),
    *("previous_response_id", "tool_choice", "top_logprobs", "truncation"),
}
# By an item's type: the prefix of its id, and the name of its events.
_KINDS = {
    "reasoning": ("rs", "reasoning_text"),
    "message": ("msg", "output_text"),
    "function_call": ("fc", "function_call_arguments"),
    "custom_tool_call": ("ctc", "custom_tool_call_input"),
}
_CALLS = "function_call", "custom_tool_call"


def count_input_tokens(body: ResponsesBody, model: ServedModel) -> Json:
    items = body.history(model.responses), body.own_items(model.responses)
    prompt = model.counted(body.conversation(*items, Toolbox(body.tools or []), model.text.chat))
    return {"object": "response.input_tokens", "input_tokens": len(prompt.tokens)}


class ResponsesAnswer(Answer):
    """A whole response is built as a stream is, with the events left unsent."""

    def __init__(self, body: ResponsesBody, model: ServedModel) -> None:
        self._store, self._tokenizer = model.responses, model.text.tokenizer
        self._history, own = body.history(self._store), body.own_items(self._store)
        self._toolbox = Toolbox(body.tools or [])
        conversation = body.conversation(self._history, own, self._toolbox, model.text.chat)
        self.replies = model.reply_to(conversation, body.sampling())
        self._shows_cached = model.config.enable_prompt_tokens_details
        self.streams = body.stream
        self._stores = body.store and self._store.max_bytes > 0
        self._input = [encoded(item.fields) for item in own] if self._stores else []
        params = self.replies[0].request.params
        self._response: Json = {
            "id": self._store.new_id(),
            "object": "response",
            "created_at": int(time.time()),
            "model": model.name(body.model),
            "system_fingerprint": model.fingerprint,
            "status": "in_progress",
            **dict.fromkeys(("error", "incomplete_details", "usage")),
            **{name: encoded(getattr(body, name)) for name in sorted(_ECHOED)},
            "background": False,
            "store": self._stores,
            "temperature": params.temperature,
            "top_p": params.top_p,
            "reasoning": encoded({"effort": None, "summary": None} | body.reasoning),
            "text": encoded({"format": {"type": "text"}} | body.text),
            "tools": encoded(self._toolbox.offered),
        }
        self._output: list[Json] = []
        self._item: Json | None = None  # The one that is being written.
        self._pieces: list[str] = []
        self._logprobs: list[Json] = []
        self._sent_logprobs = self._tokens = self._event_count = 0
        self._frames: list[bytes] = []

    def whole(self) -> Json:
        self._take(self.replies[0].whole())
        return self._finish()

    def frames(self, index: int, delta: Delta, is_first: bool) -> bytes:
        for name in ("created", "in_progress") if is_first else ():
            self._emit(name, response=self._response | {"output": []})
        self._take(delta)
        return self._unsent()

    def last_frames(self) -> bytes:
        response = self._finish()
        self._emit(response["status"], response=response)
        return self._unsent()

    def failure_frames(self, problem: RitornoError) -> bytes:
        status, message, *_ = Problem.of(problem)
        error = {"code": "server_error" if status >= 500 else "invalid_prompt", "message": message}
        self._close_item("incomplete")
        ending = {"status": "failed", "error": error, "output": self._output}
        self._emit("failed", response=self._response | ending)
        return self._unsent()

    def _take(self, delta: Delta) -> None:
        unreasoned = delta.logprobs[max(self.replies[0].reasoning_tokens - self._tokens, 0) :]
        self._logprobs += listed_logprobs(unreasoned, self._tokenizer, self._tokenizer.token_text)
        self._tokens += len(delta.tokens)
        for event in delta.events:
            self._add(event)

    def _add(self, event: Event) -> None:
        if isinstance(event, CallBegun):
            name, namespace, is_custom = self._toolbox.callee(event.name)
            call = {"call_id": event.id, "name": name, "input" if is_custom else "arguments": ""}
            call |= {"namespace": namespace} if namespace else {}
            return self._open_item(_CALLS[is_custom], **call)
        current, extra = self._item and self._item["type"], Json()
        if isinstance(event, Reasoning) and current != "reasoning":
            self._open_item("reasoning", summary=[], content=[])
        elif isinstance(event, Text):
            if current != "message":
                self._open_item("message", role="assistant", content=[])
            extra["logprobs"] = self._logprobs[self._sent_logprobs :]
            self._sent_logprobs = len(self._logprobs)
        self._pieces.append(event.text)
        if current != "custom_tool_call" or isinstance(event, Text | Reasoning):
            self._emit_of_item("{}.delta", delta=event.text, **extra)
        return None

    def _open_item(self, kind: str, **fields: object) -> None:
        self._close_item("completed")
        new_id = item_id(_KINDS[kind][0], self._response["id"], len(self._output))
        self._item = {"id": new_id, "type": kind, "status": "in_progress", **fields}
        self._emit("output_item.added", output_index=len(self._output), item=self._item)
        if kind not in _CALLS:
            self._emit_of_item("content_part.added", part=self._part("", []))

    def _close_item(self, status: str) -> None:
        if not (item := self._item):
            return
        text, self._pieces = "".join(self._pieces), []
        if item["type"] in _CALLS and not are_whole(text):
            # Agents run a call when they are told that it is done, whatever its status.
            item |= {"arguments": text} if "arguments" in item else {}
            self._output.append(item | {"status": "incomplete"})
            self._item = None
            return
        if item["type"] == "function_call":
            item["arguments"] = text
            self._emit_of_item("{}.done", arguments=text, name=item["name"])
        elif item["type"] == "custom_tool_call":
            own = arguments_object(text).get(FREE_FORM_KEY)
            item["input"] = own if isinstance(own, str) else text
            self._emit_of_item("{}.delta", delta=item["input"])
            self._emit_of_item("{}.done", input=item["input"])
        else:
            extra = Json()
            if item["type"] == "message":
                extra["logprobs"], self._logprobs, self._sent_logprobs = self._logprobs, [], 0
            item["content"] = [self._part(text, extra.get("logprobs", []))]
            self._emit_of_item("{}.done", text=text, **extra)
            self._emit_of_item("content_part.done", part=item["content"][0])
        item["status"], self._item = status, None
        self._emit("output_item.done", output_index=len(self._output), item=item)
        self._output.append(item)

    def _part(self, text: str, logprobs: list[Json]) -> Json:
        if self._item and self._item["type"] == "reasoning":
            return {"type": "reasoning_text", "text": text}
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}

    def _finish(self) -> Json:
        is_too_long = self.replies[0].finish_reason == "length"
        is_aborted = self.replies[0].finish_reason == "abort"
        is_cut = is_too_long or is_aborted or self.replies[0].has_cut_call
        if not self._item or (self._item["type"] == "reasoning" and not is_cut):
            self._open_item("message", role="assistant", content=[])
        self._close_item(status := "incomplete" if is_cut else "completed")
        usage = Usage.of(self.replies)
        response: Json = self._response | {
            "status": status,
            "incomplete_details": {"reason": "max_output_tokens"} if is_too_long else None,
            "output": self._output,
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": usage.cached_tokens * self._shows_cached,
                    "cache_write_tokens": 0,
                },
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            },
        }
        if self._stores:
            history = (*self._history, msgspec.json.encode([*self._input, *self._output]))
            stored = StoredResponse(msgspec.json.encode(response), history, len(self._output))
            self._store.put(response["id"], stored)
        return response

    def _emit_of_item(self, name: str, /, **fields: object) -> None:
        assert self._item
        kind = self._item["type"]
        place = {"item_id": self._item["id"], "output_index": len(self._output)}
        place |= {} if kind in _CALLS else {"content_index": 0}
        self._emit(name.format(_KINDS[kind][1]), **place, **fields)

    def _emit(self, event: str, /, **fields: object) -> None:
        if self.streams:
            head = {"type": f"response.{event}", "sequence_number": self._event_count}
            self._frames.append(event_frame(head | fields))
            self._event_count += 1

    def _unsent(self) -> bytes:
        frames, self._frames = self._frames, []
        return b"".join(frames)
