"""The model as requests meet it."""

from collections.abc import Sequence
from dataclasses import dataclass

from ritorno.core.errors import RequestError
from ritorno.frontend.conversation import Conversation
from ritorno.frontend.reply import Reply
from ritorno.frontend.requests import Prompt, RequestBuilder
from ritorno.frontend.text_model import TextModel
from ritorno.server.answer import Json
from ritorno.server.response_store import ResponseStore


@dataclass(frozen=True)
class ServedModel:
    names: Sequence[str]
    root: str
    text: TextModel
    builder: RequestBuilder
    fingerprint: str
    responses: ResponseStore

    def name(self, asked: str | None) -> str:
        if asked and asked not in self.names:
            message = f"the model {asked[:200]!r} is not served here; {self.names[0]!r} is"
            raise RequestError(message, "model", "model_not_found", status=404)
        return asked or self.names[0]

    def reply_to(
        self, conversation: Conversation, sampling: Json, must_fit: bool = False
    ) -> list[Reply]:
        params, chat = self.text.params(**sampling), self.text.chat
        most = self.builder.max_model_len
        room = min(params.max_tokens or 1, most // 2)
        prompt = chat.prompt(conversation, most, room)
        return chat.replies(conversation, prompt, params, self.builder, must_fit)

    def counted(self, conversation: Conversation) -> Prompt:
        return self.text.chat.prompt(conversation, self.builder.max_model_len, only_counts=True)
