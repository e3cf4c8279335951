"""The table of routes, which the server, the batch runner and the Ray front all read."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Literal

from starlette.requests import Request
from starlette.responses import Response

from ritorno.core.errors import RequestError
from ritorno.server import handlers, training
from ritorno.server.answer import Answer, Json
from ritorno.server.errors import ANTHROPIC, OPENAI, RESPONSES, ErrorShape
from ritorno.server.protocols import audio, bodies, pooling, tokens
from ritorno.server.protocols.bodies import RequestBody, parse_body
from ritorno.server.protocols.chat import ChatAnswer
from ritorno.server.protocols.completions import CompletionAnswer
from ritorno.server.protocols.messages import MessagesAnswer, count_tokens
from ritorno.server.protocols.messages_input import CountTokensBody, MessagesBody
from ritorno.server.protocols.responses import ResponsesAnswer, count_input_tokens
from ritorno.server.protocols.responses_input import ResponsesBody
from ritorno.server.served_model import ServedModel
from ritorno.server.server import Server


@dataclass(frozen=True)
class ModelRoute:
    """A POST of a body to a model. It needs no HTTP, so a line of a batch file may name it."""

    path: str
    body: type[RequestBody]
    adapter: Callable[[Any, ServedModel], Answer | Json]
    prompt_keys: tuple[str, ...] = ()
    """The keys that make the prompt, in its order. The Ray front finds shared prefixes by them."""
    errors: ErrorShape = OPENAI
    tasks: tuple[str, ...] = ("generate",)
    """What a model must do to answer it."""

    @property
    def takes_forms(self) -> bool:
        return "file" in self.body.model_fields

    def answer(self, given: Json, model: ServedModel) -> Answer | Json:
        """What needs no step of the engine is answered at once."""
        body = parse_body(given, self.body)
        model = model.for_name(body.model)
        if model.task not in self.tasks:
            message = f"the model {model.name(body.model)!r} is served to {model.task}"
            raise RequestError(f"{message}, and {self.path} needs one to {self.tasks[0]}", "model")
        return self.adapter(body, model)


@dataclass(frozen=True)
class ServerRoute:
    method: str
    path: str
    handler: Callable[[Server, Request], Awaitable[Response]]
    merge: Literal["adapters", "first", "metrics", "reports", "sums"] | None = None
    """If the Ray front asks every engine, how it makes one reply of theirs."""


_SCORING = ("score", "embed")
_POOLING = ("embed", "classify", "token_classify", "score")
_ANY_TASK = ("generate", "transcribe", *_POOLING)
_MODEL_ROUTES = (
    ModelRoute("/v1/chat/completions", bodies.ChatBody, ChatAnswer, ("messages",)),
    ModelRoute("/v1/completions", bodies.CompletionBody, CompletionAnswer, ("prompt",)),
    ModelRoute(
        "/v1/responses", ResponsesBody, ResponsesAnswer, ("instructions", "input"), RESPONSES
    ),
    ModelRoute("/v1/responses/input_tokens", ResponsesBody, count_input_tokens),
    ModelRoute("/v1/messages", MessagesBody, MessagesAnswer, ("system", "messages"), ANTHROPIC),
    ModelRoute("/v1/messages/count_tokens", CountTokensBody, count_tokens, errors=ANTHROPIC),
    ModelRoute("/tokenize", bodies.TokenizeBody, tokens.tokenize, tasks=_ANY_TASK),
    ModelRoute("/detokenize", bodies.DetokenizeBody, tokens.detokenize, tasks=_ANY_TASK),
    ModelRoute("/v1/embeddings", pooling.EmbeddingBody, pooling.EmbeddingAnswer, tasks=("embed",)),
    ModelRoute(
        "/classify", pooling.ClassifyBody, pooling.ClassifyAnswer, tasks=("classify", "score")
    ),
    *(
        ModelRoute(f"/v1/audio/{name}", body, audio.TranscriptAnswer, tasks=("transcribe",))
        for name, body in (
            ("transcriptions", audio.TranscriptionBody),
            ("translations", audio.TranslationBody),
        )
    ),
    ModelRoute("/pooling", pooling.PoolingBody, pooling.PoolingAnswer, tasks=_POOLING),
    *(
        ModelRoute(path, pooling.ScoreBody, pooling.ScoreAnswer, tasks=_SCORING)
        for path in ("/score", "/v1/score")
    ),
    *(
        ModelRoute(path, pooling.RerankBody, pooling.RerankAnswer, tasks=_SCORING)
        for path in ("/rerank", "/v1/rerank", "/v2/rerank")
    ),
)
MODEL_ROUTES = {route.path: route for route in _MODEL_ROUTES}

PROBE_PATHS = ("/health", "/ping")
SERVER_ROUTES = (
    ServerRoute("GET", "/v1/models", handlers.list_models),
    ServerRoute("GET", "/v1/models/{name:path}", handlers.get_model),
    ServerRoute("GET", "/v1/responses/{response_id}", handlers.get_response),
    ServerRoute("GET", "/v1/responses/{response_id}/input_items", handlers.list_input_items),
    ServerRoute("DELETE", "/v1/responses/{response_id}", handlers.delete_response),
    ServerRoute("POST", "/v1/load_lora_adapter", handlers.load_adapter, "adapters"),
    ServerRoute("POST", "/v1/unload_lora_adapter", handlers.unload_adapter, "adapters"),
    ServerRoute("GET", "/tokenizer_info", handlers.tokenizer_info),
    ServerRoute("GET", "/health", handlers.health),
    ServerRoute("GET", "/ping", handlers.health),
    ServerRoute("POST", "/ping", handlers.health),
    ServerRoute("GET", "/load", handlers.load, "sums"),
    ServerRoute("GET", "/version", handlers.version),
    ServerRoute("GET", "/metrics", handlers.metrics, "metrics"),
    ServerRoute("POST", "/reset_prefix_cache", handlers.reset_prefix_cache, "first"),
    ServerRoute("GET", "/graphs", handlers.graphs, "reports"),
    ServerRoute("POST", "/graphs/recapture", handlers.recapture, "reports"),
    ServerRoute("POST", "/start_profile", handlers.start_profile, "first"),
    ServerRoute("POST", "/stop_profile", handlers.stop_profile, "first"),
    ServerRoute("POST", "/pause", training.pause, "first"),
    ServerRoute("POST", "/resume", training.resume, "first"),
    ServerRoute("GET", "/is_paused", training.is_paused),
    ServerRoute("POST", "/sleep", training.sleep, "first"),
    ServerRoute("POST", "/wake_up", training.wake_up, "first"),
    ServerRoute("GET", "/is_sleeping", training.is_sleeping),
    ServerRoute("POST", "/collective_rpc", training.collective_rpc),
    ServerRoute("POST", "/load_weights", training.load_weights),
)


def errors_at(path: str) -> ErrorShape:
    return MODEL_ROUTES[path].errors if path in MODEL_ROUTES else OPENAI
