"""The table of routes, which the server, the batch runner and the Ray front all read."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Literal

from starlette.requests import Request
from starlette.responses import Response

from ritorno.server import handlers
from ritorno.server.answer import Answer, Json
from ritorno.server.errors import ANTHROPIC, OPENAI, RESPONSES, ErrorShape
from ritorno.server.handlers import Server
from ritorno.server.protocols import bodies, tokens
from ritorno.server.protocols.bodies import RequestBody, parse_body
from ritorno.server.protocols.chat import ChatAnswer
from ritorno.server.protocols.completions import CompletionAnswer
from ritorno.server.protocols.messages import MessagesAnswer, count_tokens
from ritorno.server.protocols.messages_input import CountTokensBody, MessagesBody
from ritorno.server.protocols.responses import ResponsesAnswer
from ritorno.server.protocols.responses_input import ResponsesBody
from ritorno.server.served_model import ServedModel


@dataclass(frozen=True)
class ModelRoute:
    """A POST of a body to a model. It needs no HTTP, so a line of a batch file may name it."""

    path: str
    body: type[RequestBody]
    adapter: Callable[[Any, ServedModel], Answer | Json]
    prompt_keys: tuple[str, ...] = ()
    """The keys that make the prompt, in its order. The Ray front finds shared prefixes by them."""
    errors: ErrorShape = OPENAI

    def answer(self, given: Json, model: ServedModel) -> Answer | Json:
        """What needs no step of the engine is answered at once."""
        body = parse_body(given, self.body)
        model.name(body.model)
        return self.adapter(body, model)


@dataclass(frozen=True)
class ServerRoute:
    method: str
    path: str
    handler: Callable[[Server, Request], Awaitable[Response]]
    merge: Literal["first", "metrics", "reports"] | None = None
    """If the Ray front asks every engine, how it makes one reply of theirs."""


_MODEL_ROUTES = (
    ModelRoute("/v1/chat/completions", bodies.ChatBody, ChatAnswer, ("messages",)),
    ModelRoute("/v1/completions", bodies.CompletionBody, CompletionAnswer, ("prompt",)),
    ModelRoute(
        "/v1/responses", ResponsesBody, ResponsesAnswer, ("instructions", "input"), RESPONSES
    ),
    ModelRoute("/v1/messages", MessagesBody, MessagesAnswer, ("system", "messages"), ANTHROPIC),
    ModelRoute("/v1/messages/count_tokens", CountTokensBody, count_tokens, errors=ANTHROPIC),
    ModelRoute("/tokenize", bodies.TokenizeBody, tokens.tokenize),
    ModelRoute("/detokenize", bodies.DetokenizeBody, tokens.detokenize),
)
MODEL_ROUTES = {route.path: route for route in _MODEL_ROUTES}

SERVER_ROUTES = (
    ServerRoute("GET", "/v1/models", handlers.list_models),
    ServerRoute("GET", "/v1/models/{name:path}", handlers.get_model),
    ServerRoute("GET", "/v1/responses/{response_id}", handlers.get_response),
    ServerRoute("DELETE", "/v1/responses/{response_id}", handlers.delete_response),
    ServerRoute("GET", "/tokenizer_info", handlers.tokenizer_info),
    ServerRoute("GET", "/health", handlers.health),
    ServerRoute("GET", "/version", handlers.version),
    ServerRoute("GET", "/metrics", handlers.metrics, "metrics"),
    ServerRoute("POST", "/reset_prefix_cache", handlers.reset_prefix_cache, "first"),
    ServerRoute("GET", "/graphs", handlers.graphs, "reports"),
    ServerRoute("POST", "/graphs/recapture", handlers.recapture, "reports"),
    ServerRoute("POST", "/start_profile", handlers.start_profile, "first"),
    ServerRoute("POST", "/stop_profile", handlers.stop_profile, "first"),
)


def errors_at(path: str) -> ErrorShape:
    return MODEL_ROUTES[path].errors if path in MODEL_ROUTES else OPENAI
