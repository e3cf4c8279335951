"""/v1/chat/completions."""

from dataclasses import replace

from ritorno.core.errors import RequestError
from ritorno.core.sampling_params import MAX_TOP_LOGPROBS
from ritorno.frontend.chat_messages import plain_content
from ritorno.frontend.reply import Delta
from ritorno.frontend.requests import RequestBuilder
from ritorno.frontend.text_model import TextModel
from ritorno.server.protocol import ChatBody
from ritorno.server.wire import Answer, Json, finite


class ChatAnswer(Answer):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, body: ChatBody, text: TextModel, builder: RequestBuilder) -> None:
        if body.tools and body.tool_choice != "none":
            raise RequestError("tools are not supported, unless tool_choice is none", "tools")
        if not 0 <= body.top_logprobs <= MAX_TOP_LOGPROBS:
            raise RequestError(f"top_logprobs must be from 0 to {MAX_TOP_LOGPROBS}", "top_logprobs")
        if body.top_logprobs and not body.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
        params = text.params(
            **body.sampling(), logprobs=body.top_logprobs if body.logprobs else None
        )
        variables = {
            "add_generation_prompt": body.add_generation_prompt,
            "tools": body.tools or None,
            **body.chat_template_kwargs,
        }
        prompt = text.chat_prompt(
            body.messages,
            builder.max_model_len,
            variables,
            body.add_special_tokens,
            body.mm_processor_kwargs,
        )
        requests = builder.build(replace(prompt, cache_salt=body.cache_salt), params, must_fit=True)
        super().__init__(body, text.replies(requests), text.tokenizer)
        self._wants_logprobs = body.logprobs
        last = body.messages[-1]
        # As in vLLM, echo repeats the last message if the reply continues in its role.
        self._echo = plain_content(last) if body.echo and last["role"] == "assistant" else ""
        body.messages.clear()  # The request may queue for long, and its images' text is large.

    def choice(self, index: int, delta: Delta, is_first: bool) -> Json:
        message = {"content": delta.text}
        if is_first:
            message = {"role": "assistant", "content": self._echo + delta.text}
        fields = self.ending(index, delta)
        fields["delta" if self.body.stream else "message"] = message
        fields["logprobs"] = None
        if self._wants_logprobs:
            content = [
                self._entry(entry.token, entry.logprob)
                | {"top_logprobs": [self._entry(*other) for other in entry.top]}
                for entry in delta.logprobs
            ]
            fields["logprobs"] = {"content": content}
        return fields

    def response_fields(self) -> Json:
        return self.prompt_fields(self.replies[0])

    def _entry(self, token: int, logprob: float) -> Json:
        return {
            "token": self.tokenizer.token_text(token),
            "logprob": finite(logprob),
            "bytes": list(self.tokenizer.token_bytes(token)),
        }
