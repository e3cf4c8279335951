"""The request bodies. Unknown keys and nulls are tolerated; a constraint is never dropped."""

from typing import Annotated, Any, Literal, TypeVar

import msgspec
from pydantic import BaseModel, Field, StrictInt, ValidationError, model_validator
from starlette.requests import ClientDisconnect, Request

from ritorno.core.errors import RequestError

MAX_BODY_BYTES = 64 << 20
MAX_NESTING = 100
MAX_PROMPTS = 1024

_GUIDED = ("json", "regex", "choice", "grammar")

# Keys that would change the reply and are not built, each with the values that ask for nothing.
_REFUSED: dict[str, tuple[object, ...]] = {
    "allowed_token_ids": (),
    "bad_words": ([],),
    "chat_template": (),
    "continue_final_message": (False,),
    "functions": ([],),
    "logits_processors": ([],),
    "prompt_embeds": (),
    "structural_tag": (),
    "suffix": ("",),
    "truncate_prompt_tokens": (),
    "use_beam_search": (False,),
}


class _Body(BaseModel):
    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, given: Any) -> Any:
        if isinstance(given, dict):
            return {key: value for key, value in given.items() if value is not None}
        return given


class StreamOptions(_Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class ResponseFormat(_Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: dict[str, Any] = Field(default_factory=dict)


class SamplingFields(_Body):
    """Those with the name and the meaning of a field of SamplingParams."""

    n: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    max_tokens: int | None = None
    min_tokens: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    prompt_logprobs: int | None = None


class GenerationBody(SamplingFields):
    model: str | None = None
    max_completion_tokens: int | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    echo: bool = False
    return_token_ids: bool = False
    cache_salt: str | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: dict[str, Any] | None = None
    guided_json: dict[str, Any] | str | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None

    @property
    def token_limit(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens

    def sampling(self) -> dict[str, Any]:
        given = {name: getattr(self, name) for name in SamplingFields.model_fields}
        given["structured_outputs"] = self._constraint()
        return given | {"max_tokens": self.token_limit, "stop": self.stop or None}

    def _constraint(self) -> dict[str, Any] | None:
        guided = {kind: getattr(self, f"guided_{kind}") for kind in _GUIDED}
        asked = [{kind: value} for kind, value in guided.items() if value is not None]
        asked += [self.structured_outputs] if self.structured_outputs else []
        if (form := self.response_format) and form.type == "json_object":
            asked.append({"json_object": True})
        elif form and form.type == "json_schema":
            if form.json_schema.get("schema") is None:
                raise RequestError("response_format has no json_schema.schema", "response_format")
            asked.append({"json": form.json_schema["schema"]})
        if len(asked) > 1:
            raise RequestError(
                "a request may have only one constraint on its output", "structured_outputs"
            )
        return asked[0] if asked else None


class CompletionBody(GenerationBody):
    prompt: (
        str
        | list[StrictInt]
        | Annotated[list[str] | list[list[StrictInt]], Field(max_length=MAX_PROMPTS)]
    )
    logprobs: int | None = None
    add_special_tokens: bool = True


class _TemplateFields(_Body):
    tools: list[dict[str, Any]] | None = None
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    mm_processor_kwargs: dict[str, Any] = Field(default_factory=dict)
    add_generation_prompt: bool = True
    add_special_tokens: bool | None = None

    def variables(self) -> dict[str, Any]:
        own = {"add_generation_prompt": self.add_generation_prompt, "tools": self.tools or None}
        return own | self.chat_template_kwargs


class ChatBody(GenerationBody, _TemplateFields):
    messages: list[dict[str, Any]]
    logprobs: bool = False
    top_logprobs: int = 0
    tool_choice: Literal["none", "auto", "required"] | dict[str, Any] | None = None
    parallel_tool_calls: bool = True


class TokenizeBody(_TemplateFields):
    model: str | None = None
    prompt: str | None = None
    messages: list[dict[str, Any]] | None = None
    return_token_strs: bool = False


class DetokenizeBody(_Body):
    model: str | None = None
    tokens: list[StrictInt]


Body = TypeVar("Body", bound=_Body)


async def read_body(request: Request) -> bytes:
    body = bytearray()
    try:
        async for piece in request.stream():
            body += piece
            if len(body) > MAX_BODY_BYTES:
                raise RequestError(f"the body is over {MAX_BODY_BYTES:,} bytes", status=413)
    except ClientDisconnect:
        raise RequestError("the client left before it had sent the body") from None
    return bytes(body)


def parse_json(data: bytes) -> dict[str, Any]:
    too_deep = f"the body's JSON is nested too deeply; the limit is {MAX_NESTING} levels"
    try:
        value = msgspec.json.decode(data.removeprefix(b"\xef\xbb\xbf"))
    except (msgspec.DecodeError, UnicodeDecodeError) as problem:
        raise RequestError(f"the body is not valid JSON: {problem}") from None
    except RecursionError:
        raise RequestError(too_deep) from None
    if not isinstance(value, dict):
        raise RequestError("the body must be a JSON object")
    level: list[Any] = [value]
    for _ in range(MAX_NESTING):
        members = (
            one for outer in level for one in (outer.values() if type(outer) is dict else outer)
        )
        if not (level := [one for one in members if type(one) in (dict, list)]):
            return value
    raise RequestError(too_deep)


def parse_body(given: dict[str, Any], kind: type[Body]) -> Body:
    for key, value in given.items():
        refused = key in _REFUSED or (
            key.startswith("guided_") and key not in GenerationBody.model_fields
        )
        if refused and value is not None and value not in _REFUSED.get(key, ()):
            raise RequestError(f"{key} is not supported", key)
    if given.get("best_of") not in (None, 1, given.get("n")):
        raise RequestError("best_of is not supported, unless it equals n", "best_of")
    try:
        return kind.model_validate(given)
    except ValidationError as problem:
        first = problem.errors(include_input=False)[0]
        name = str(first["loc"][0])
        if name == "prompt" and first["type"] != "missing":
            message = f"must be a text, token ids, or a list of up to {MAX_PROMPTS:,} of either"
        else:
            message = first["msg"][:1].lower() + first["msg"][1:]
        raise RequestError(f"{name}: {message}", name) from None
