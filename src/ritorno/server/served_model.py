"""The model as requests meet it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from importlib import metadata

from ritorno.api.adapters import Adapters
from ritorno.api.requests import Prompt, RequestBuilder
from ritorno.api.text_model import TextModel
from ritorno.checkpoint.digests import digest
from ritorno.core.config import EngineConfig
from ritorno.core.errors import RequestError
from ritorno.engine.engine import Engine
from ritorno.server.answer import Json
from ritorno.server.response_store import ResponseStore
from ritorno.text.chat.conversation import Conversation
from ritorno.text.replies.reply import Reply


def served_identity(model: bytes, engine: Engine) -> bytes:
    return digest(model, metadata.version("ritorno"), engine.arithmetic)


def not_served(asked: str, names: Sequence[str]) -> RequestError:
    served = f"{', '.join(map(repr, names))} {'are' if names[1:] else 'is'}"
    message = f"the model {asked[:200]!r} is not served here; {served}"
    return RequestError(message, "model", "model_not_found", status=404)


@dataclass(frozen=True)
class ServedModel:
    names: Sequence[str]
    config: EngineConfig
    text: TextModel
    builder: RequestBuilder
    identity: bytes
    """The digest of all that its replies' bits depend on."""
    responses: ResponseStore
    adapters: Adapters
    cache_owner: Callable[[], str]
    """Engines for which it is the same can use each other's caches."""

    def for_client(self, client: int | None) -> "ServedModel":
        """With caches and stored responses that no other API key shares."""
        if client is None:
            return self
        builder, responses = self.builder.for_client(client), self.responses.for_client(client)
        return replace(self, builder=builder, responses=responses)

    @property
    def fingerprint(self) -> str:
        return f"fp_{self.identity.hex()[:10]}"

    @property
    def task(self) -> str:
        if self.text.pooling:
            return self.text.pooling.task
        return "transcribe" if self.text.speech else "generate"

    def serves(self, name: str) -> bool:
        return name in self.names or self.adapters.get(name) is not None

    def name(self, asked: str | None) -> str:
        return asked or self.names[0]

    def for_name(self, asked: str | None) -> "ServedModel":
        """With the adapter that the name may be of."""
        if adapter := self.adapters.get(asked):
            builder = self.builder.with_adapter(adapter)
            return replace(self, builder=builder, identity=digest(self.identity, adapter.digest))
        if asked and asked not in self.names:
            raise not_served(asked, self.names)
        return self

    def reply_to(
        self, conversation: Conversation, sampling: Json, must_fit: bool = False
    ) -> list[Reply]:
        params, chat = self.text.params(**sampling), self.text.chat
        most = self.builder.max_model_len
        room = min(params.max_tokens or 1, most // 2)
        prompt = chat.prompt(conversation, most, room, client=self.builder.client)
        return chat.replies(conversation, prompt, params, self.builder, must_fit)

    def counted(self, conversation: Conversation) -> Prompt:
        most, client = self.builder.max_model_len, self.builder.client
        return self.text.chat.prompt(conversation, most, only_counts=True, client=client)


def pick_model(models: Sequence[ServedModel], name: object, tasks: Sequence[str] = ()) -> int:
    """With no name, pick the first model that does the first of the tasks that any does."""
    if not name or not isinstance(name, str):
        return next((at for task in tasks for at, one in enumerate(models) if one.task == task), 0)
    for at, model in enumerate(models):
        if model.serves(name):
            return at
    raise not_served(name, [model.names[0] for model in models])
