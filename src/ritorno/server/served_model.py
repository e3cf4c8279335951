"""The model as requests meet it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ritorno.core.errors import RequestError
from ritorno.frontend.adapters import Adapters
from ritorno.frontend.conversation import Conversation
from ritorno.frontend.reply import Reply
from ritorno.frontend.requests import Prompt, RequestBuilder
from ritorno.frontend.text_model import TextModel
from ritorno.server.answer import Json
from ritorno.server.response_store import ResponseStore


def not_served(asked: str, names: Sequence[str]) -> RequestError:
    served = f"{', '.join(map(repr, names))} {'are' if names[1:] else 'is'}"
    message = f"the model {asked[:200]!r} is not served here; {served}"
    return RequestError(message, "model", "model_not_found", status=404)


@dataclass(frozen=True)
class ServedModel:
    names: Sequence[str]
    root: str
    text: TextModel
    builder: RequestBuilder
    fingerprint: str
    responses: ResponseStore
    adapters: Adapters

    @property
    def task(self) -> str:
        return self.text.pooling.task if self.text.pooling else "generate"

    def serves(self, name: str) -> bool:
        return name in self.names or self.adapters.get(name) is not None

    def name(self, asked: str | None) -> str:
        return asked or self.names[0]

    def for_name(self, asked: str | None) -> "ServedModel":
        """With the adapter that the name may be of."""
        if adapter := self.adapters.get(asked):
            return replace(self, builder=self.builder.with_adapter(adapter))
        if asked and asked not in self.names:
            raise not_served(asked, self.names)
        return self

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
