"""/v1/chat/completions."""

from collections.abc import Sequence

from ritorno.core.errors import RequestError
from ritorno.server.answer import Json, encoded
from ritorno.server.protocols.bodies import ChatBody
from ritorno.server.protocols.choices import ChoicesAnswer, listed_logprobs, require_bounded_echo
from ritorno.server.served_model import ServedModel
from ritorno.text.chat.messages import plain_content
from ritorno.text.replies.events import Arguments, CallBegun, Event, Reasoning, Text
from ritorno.text.replies.reply import Delta


class ChatAnswer(ChoicesAnswer):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, body: ChatBody, model: ServedModel) -> None:
        if not -1 <= body.top_logprobs <= model.builder.max_logprobs:
            most = model.builder.max_logprobs
            raise RequestError(f"top_logprobs must be from 0 to {most:,}", "top_logprobs")
        for name in ("top_logprobs", "logprob_token_ids"):
            if getattr(body, name) and not body.logprobs:
                raise RequestError(f"{name} needs logprobs to be true", name)
        conversation = body.conversation(model.text.chat)
        sampling = body.sampling(model.builder.max_model_len) | {
            "logprobs": body.top_logprobs if body.logprobs else None
        }
        if body.echo and body.prompt_logprobs is None and body.logprobs:
            sampling["prompt_logprobs"] = body.prompt_logprobs = body.top_logprobs
        replies = model.reply_to(conversation, sampling, must_fit=body.token_limit is not None)
        prompt_tokens = len(replies[0].request.prompt)
        if body.prompt_logprobs is not None:
            require_bounded_echo(prompt_tokens * (body.prompt_logprobs + 1))
        super().__init__(body, model, replies)

        self._calls_sent = [0] * len(replies)
        # As with OpenAI, a call that the request has named ends with an ordinary stop.
        self._reason_after_calls = "stop" if conversation.named_tool else "tool_calls"
        self._wants_logprobs, self._includes_reasoning = body.logprobs, body.include_reasoning
        last = body.messages[-1]
        # As in vLLM, echo repeats the last message if the reply continues in its role.
        self._echo = plain_content(last) if body.echo and last["role"] == "assistant" else ""
        if self._echo:
            require_bounded_echo(prompt_tokens * len(replies))

    def choice(self, index: int, delta: Delta, is_first: bool) -> Json:
        message = self._message(index, delta.events)
        if is_first:
            message |= {"role": "assistant", "content": self._echo + message["content"]}
        if "tool_calls" in message:
            message["content"] = message["content"] or None
        fields = self.ending(index, delta)
        if delta.finish_reason == "stop" and self._calls_sent[index]:
            # Clients run the calls of a reply that has stopped, and not of one that was cut.
            is_cut = self.replies[index].has_cut_call
            fields["finish_reason"] = "length" if is_cut else self._reason_after_calls
        fields["delta" if self.streams else "message"] = message
        fields["logprobs"] = None
        if self._wants_logprobs:
            entries = listed_logprobs(delta.logprobs, self.tokenizer, self.token_name)
            fields["logprobs"] = {"content": [*map(encoded, entries)]}
        return fields

    def response_fields(self) -> Json:
        return self.prompt_fields(self.replies[0])

    def _message(self, index: int, events: Sequence[Event]) -> Json:
        message: Json = {"content": ""}
        calls: list[Json] = []
        for event in events:
            match event:
                case Text(text):
                    message["content"] += text
                case Reasoning(text) if self._includes_reasoning:
                    text = message.get("reasoning", "") + text
                    message["reasoning"] = message["reasoning_content"] = text
                case CallBegun(name, call_id):
                    self._calls_sent[index] += 1
                    call = {"id": call_id, "type": "function"}
                    calls.append(self._call(index, name=name, arguments="") | call)
                case Arguments(text):
                    calls = calls or [self._call(index, arguments="")]
                    calls[-1]["function"]["arguments"] += text
        return message | {"tool_calls": calls} if calls else message

    def _call(self, index: int, **function: str) -> Json:
        place: Json = {"index": self._calls_sent[index] - 1} if self.streams else {}
        return place | {"function": function}
