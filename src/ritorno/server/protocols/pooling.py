"""The routes that embed, classify, score and rerank."""

import base64
import functools
import time
import uuid
from collections.abc import Sequence
from typing import Any, Literal, cast

from pydantic import AliasChoices, Field, StrictInt

from ritorno.api.outputs import ClassificationOutput
from ritorno.api.pooling import PoolingModel, Text, paired
from ritorno.api.requests import Prompt
from ritorno.checkpoint.pooling import Task
from ritorno.core.errors import RequestError
from ritorno.core.request_limits import (
    MAX_BODY_TEXT_BYTES,
    MAX_ECHOED_VALUES,
    MAX_POOLED_TEXTS,
    require_at_most,
)
from ritorno.server.answer import Answer, Json, encoded
from ritorno.server.protocols.bodies import Items, TruncationFields
from ritorno.server.served_model import ServedModel
from ritorno.text.replies.reply import Usage


class _PoolingBody(TruncationFields):
    refused = TruncationFields.refused | {
        "messages": (),
        "embed_dtype": ("float32",),
        "endianness": ("native", "little"),
    }

    priority: int = 0
    use_activation: bool | None = None


class ClassifyBody(_PoolingBody):
    input: str | Items[StrictInt] | Items[str] | Items[Items[StrictInt]]
    add_special_tokens: bool = True


class EmbeddingBody(ClassifyBody):
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    prompt_name: str | None = None
    input_type: str | None = None


class PoolingBody(EmbeddingBody):
    task: Task | None = None


class _PairsBody(_PoolingBody):
    instruction: str | None = None
    max_tokens_per_query: int = Field(0, ge=0)
    max_tokens_per_doc: int = Field(0, ge=0)


class ScoreBody(_PairsBody):
    queries: str | Items[str] = Field(validation_alias=AliasChoices("queries", "text_1", "data_1"))
    documents: str | Items[str] = Field(
        validation_alias=AliasChoices("documents", "items", "text_2", "data_2")
    )


class RerankBody(_PairsBody):
    query: str
    documents: str | Items[Any]
    top_n: int = Field(0, ge=0)
    return_documents: bool = True


def _pooling_of(model: ServedModel) -> PoolingModel:
    assert model.text.pooling, "the table of routes has checked the task"
    return model.text.pooling


class _PoolingAnswer(Answer):
    def __init__(
        self, body: _PoolingBody, model: ServedModel, prompts: Sequence[Prompt], task: str = ""
    ) -> None:
        self._pooling, self._activates = _pooling_of(model), body.use_activation
        self.replies = self._pooling.replies(prompts, model.builder, body.priority, task)
        self._model = model.name(body.model)

    def _envelope(self, prefix: str) -> Json:
        tokens = Usage.of(self.replies).prompt_tokens
        return {
            "id": f"{prefix}-{uuid.uuid4().hex}",
            "object": "list",
            "created": int(time.time()),
            "model": self._model,
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens, "completion_tokens": 0},
        }


def _prompts_of(body: ClassifyBody, model: ServedModel, name: str | None = None) -> list[Prompt]:
    is_one = isinstance(body.input, str) or not body.input or isinstance(body.input[0], int)
    texts = cast(list[Text], [body.input] if is_one else body.input)
    require_at_most("input", len(texts), MAX_POOLED_TEXTS, "texts")
    most, truncation = model.builder.max_model_len, body.truncation_rule("right")
    return _pooling_of(model).text_prompts(texts, most, truncation, name, body.add_special_tokens)


class ClassifyAnswer(_PoolingAnswer):
    def __init__(self, body: ClassifyBody, model: ServedModel) -> None:
        super().__init__(body, model, _prompts_of(body, model))

    def whole(self) -> Json:
        each = self._pooling.vectors(self.replies, activate=self._activates)
        outputs = (ClassificationOutput.of(probs, self._pooling.labels) for probs in each)
        data = [
            {"index": at, "label": one.label, "probs": one.probs, "num_classes": one.num_classes}
            for at, one in enumerate(outputs)
        ]
        return self._envelope("classify") | {"data": data}


class EmbeddingAnswer(_PoolingAnswer):
    _prefix, _kind, _key = "embd", "embedding", "embedding"

    def __init__(self, body: EmbeddingBody, model: ServedModel, task: Task = "embed") -> None:
        pooling, width = _pooling_of(model), model.builder.vector_size or 0
        pooling.check_dimensions(body.dimensions, width)
        prompts = _prompts_of(body, model, body.prompt_name or pooling.prompt_for(body.input_type))
        if task.startswith("token_"):
            values = width * sum(len(prompt.tokens) for prompt in prompts)
            require_at_most("input", values, MAX_ECHOED_VALUES, "values over all its tokens")
        super().__init__(body, model, prompts, task)
        self._dimensions, self._is_base64 = body.dimensions, body.encoding_format == "base64"

    def whole(self) -> Json:
        vectors = self._pooling.vectors(self.replies, self._dimensions, self._activates)
        values = (
            base64.b64encode(one.tobytes()).decode() if self._is_base64 else encoded(one.tolist())
            for one in vectors
        )
        data = [{"object": self._kind, "index": at, self._key: v} for at, v in enumerate(values)]
        return self._envelope(self._prefix) | {"data": data}


class PoolingAnswer(EmbeddingAnswer):
    _prefix, _kind, _key = "pool", "pooling", "data"

    def __init__(self, body: PoolingBody, model: ServedModel) -> None:
        super().__init__(body, model, _pooling_of(model).checked_task(body.task))


class ScoreAnswer(_PoolingAnswer):
    def __init__(self, body: ScoreBody | RerankBody, model: ServedModel) -> None:
        documents = body.documents
        if not isinstance(documents, str):
            require_at_most("documents", len(documents), MAX_POOLED_TEXTS, "texts")
            documents = [one.get("text") if isinstance(one, dict) else one for one in documents]
        self._pairs = paired(body.queries if isinstance(body, ScoreBody) else body.query, documents)
        if sum(len(query) for query, _ in self._pairs) > MAX_BODY_TEXT_BYTES:
            message = f"the queries of all the pairs have over {MAX_BODY_TEXT_BYTES:,} characters"
            raise RequestError(message, "query")
        pooling, most = _pooling_of(model), model.builder.max_model_len
        cut = functools.cache(pooling.shortened)
        self._scored = [
            (cut(query, body.max_tokens_per_query, most), cut(text, body.max_tokens_per_doc, most))
            for query, text in self._pairs
        ]
        truncation = body.truncation_rule("right")
        prompts = pooling.scoring_prompts(self._scored, most, truncation, body.instruction)
        super().__init__(body, model, prompts)

    def scores(self) -> list[tuple[int, float]]:
        return [*enumerate(self._pooling.scores(self._scored, self.replies, self._activates))]

    def whole(self) -> Json:
        data = [{"object": "score", "index": at, "score": score} for at, score in self.scores()]
        return self._envelope("score") | {"data": data}


class RerankAnswer(ScoreAnswer):
    def __init__(self, body: RerankBody, model: ServedModel) -> None:
        super().__init__(body, model)
        self._top_n, self._returns_documents = body.top_n or None, body.return_documents

    def whole(self) -> Json:
        results = []
        for at, score in sorted(self.scores(), key=lambda one: -one[1])[: self._top_n]:
            document = {"document": {"text": self._pairs[at][1]}} if self._returns_documents else {}
            results.append({"index": at, **document, "relevance_score": score})
        return self._envelope("rerank") | {"results": results}
