"""/v1/messages and /v1/messages/count_tokens."""

import uuid

from ritorno.server.answer import Answer, Json, event_frame
from ritorno.server.protocols.messages_input import CountTokensBody, MessagesBody
from ritorno.server.served_model import ServedModel
from ritorno.text.chat.messages import arguments_object
from ritorno.text.replies.events import CallBegun, Event, Reasoning, Text, are_whole
from ritorno.text.replies.reply import Delta, Usage

# By a block's type: the type of its deltas, and the key of their text.
_DELTAS = {
    "text": ("text_delta", "text"),
    "thinking": ("thinking_delta", "thinking"),
    "tool_use": ("input_json_delta", "partial_json"),
}


def count_tokens(body: CountTokensBody, model: ServedModel) -> Json:
    return {"input_tokens": len(model.counted(body.conversation(model.text.chat)).tokens)}


class MessagesAnswer(Answer):
    """A whole message is built as a stream is, with the events left unsent."""

    def __init__(self, body: MessagesBody, model: ServedModel) -> None:
        chat = model.text.chat
        self.replies = model.reply_to(body.conversation(chat), body.sampling(chat))
        self.streams, self._max_tokens = body.stream, body.max_tokens
        self._shows_cached = model.config.enable_prompt_tokens_details
        self._shows_thinking = body.thinking.get("display") != "omitted"
        self._message = {
            "id": f"msg_{uuid.uuid4().hex}",
            "type": "message",
            "role": "assistant",
            "model": model.name(body.model),
        }
        self._content: list[Json] = []
        self._block: Json | None = None  # The one that is being written.
        self._pieces: list[str] = []
        self._frames: list[bytes] = []

    def whole(self) -> Json:
        for event in self.replies[0].whole().events:
            self._add(event)
        self._close_block()
        return self._message | self._ending() | {"content": self._content, "usage": self._usage()}

    def frames(self, index: int, delta: Delta, is_first: bool) -> bytes:
        if is_first:
            unknown: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
            usage = self._usage() | {"output_tokens": 0}
            self._emit("message_start", message=self._message | unknown | {"usage": usage})
        for event in delta.events:
            self._add(event)
        return self._unsent()

    def last_frames(self) -> bytes:
        self._close_block()
        self._emit("message_delta", delta=self._ending(), usage=self._usage())
        self._emit("message_stop")
        return self._unsent()

    def _add(self, event: Event) -> None:
        if isinstance(event, CallBegun):
            return self._open_block("tool_use", id=event.id, name=event.name, input={})
        current = self._block and self._block["type"]
        if isinstance(event, Text) and current != "text":
            self._open_block("text", text="")
        elif isinstance(event, Reasoning) and current != "thinking":
            self._open_block("thinking", thinking="", signature="")
        assert self._block
        if self._shows_thinking or not isinstance(event, Reasoning):
            self._pieces.append(event.text)
            kind, key = _DELTAS[self._block["type"]]
            self._emit_delta({"type": kind, key: event.text})
        return None

    def _open_block(self, kind: str, **fields: object) -> None:
        self._close_block()
        self._block = {"type": kind, **fields}
        self._emit("content_block_start", index=len(self._content), content_block=self._block)

    def _close_block(self) -> None:
        if not (block := self._block):
            return
        text, self._pieces, self._block = "".join(self._pieces), [], None
        if block["type"] == "tool_use":
            if not self.streams and not are_whole(text):
                return  # As an object, its input would look whole.
            block["input"] = arguments_object(text)
        else:
            block[block["type"]] = text
        if block["type"] == "thinking":
            # Clients send a thinking block back only if it has a signature. None is ever checked.
            block["signature"] = "unsigned"
            self._emit_delta({"type": "signature_delta", "signature": block["signature"]})
        self._emit("content_block_stop", index=len(self._content))
        self._content.append(block)

    def _ending(self) -> Json:
        reply = self.replies[0]
        stop = reply.stop_reason if isinstance(reply.stop_reason, str) else None
        reason = "tool_use" if reply.has_calls else "stop_sequence" if stop else "end_turn"
        if reply.has_cut_call or reply.finish_reason == "abort":
            reason = "stop_sequence" if stop else "max_tokens"
        if reply.finish_reason == "length":
            is_full = len(reply.tokens) < self._max_tokens
            reason = "model_context_window_exceeded" if is_full else "max_tokens"
        return {"stop_reason": reason, "stop_sequence": stop}

    def _usage(self) -> Json:
        usage = Usage.of(self.replies)
        cached_tokens = usage.cached_tokens * self._shows_cached
        return {
            "input_tokens": usage.prompt_tokens - cached_tokens,
            "cache_read_input_tokens": cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion_tokens,
        }

    def _emit_delta(self, delta: Json) -> None:
        self._emit("content_block_delta", index=len(self._content), delta=delta)

    def _emit(self, kind: str, **fields: object) -> None:
        if self.streams:
            self._frames.append(event_frame({"type": kind, **fields}))

    def _unsent(self) -> bytes:
        frames, self._frames = self._frames, []
        return b"".join(frames)
