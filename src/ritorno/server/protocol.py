"""The request bodies. Unknown keys and nulls are tolerated; a constraint is never dropped."""

from typing import Annotated, Any, TypeVar

import msgspec
from pydantic import BaseModel, Field, StrictInt, ValidationError, model_validator

from ritorno.core.errors import RequestError

MAX_PROMPTS = 1024

# Keys that would change the reply and are not built, each with the values that ask for nothing.
_REFUSED: dict[str, tuple[object, ...]] = {
    "allowed_token_ids": (),
    "bad_words": ([],),
    "chat_template": (),
    "continue_final_message": (False,),
    "functions": ([],),
    "logits_processors": ([],),
    "prompt_embeds": (),
    "response_format": ({"type": "text"},),
    "structural_tag": (),
    "structured_outputs": ({},),
    "suffix": ("",),
    "tool_choice": ("none", "auto"),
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

    @property
    def token_limit(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens

    def sampling(self) -> dict[str, Any]:
        given = {name: getattr(self, name) for name in SamplingFields.model_fields}
        return given | {"max_tokens": self.token_limit, "stop": self.stop or None}


class CompletionBody(GenerationBody):
    prompt: (
        str
        | list[StrictInt]
        | Annotated[list[str] | list[list[StrictInt]], Field(max_length=MAX_PROMPTS)]
    )
    logprobs: int | None = None
    add_special_tokens: bool = True


class ChatBody(GenerationBody):
    messages: list[dict[str, Any]]
    logprobs: bool = False
    top_logprobs: int = 0
    tools: list[dict[str, Any]] | None = None
    tool_choice: str | None = None
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    mm_processor_kwargs: dict[str, Any] = Field(default_factory=dict)
    add_generation_prompt: bool = True
    add_special_tokens: bool = False


Body = TypeVar("Body", bound=GenerationBody)


def parse_json(data: bytes) -> dict[str, Any]:
    try:
        value = msgspec.json.decode(data.removeprefix(b"\xef\xbb\xbf"))
    except (msgspec.DecodeError, UnicodeDecodeError) as problem:
        raise RequestError(f"the body is not valid JSON: {problem}") from None
    except RecursionError:
        raise RequestError("the body's JSON is nested too deeply") from None
    if not isinstance(value, dict):
        raise RequestError("the body must be a JSON object")
    return value


def parse_body(data: bytes, kind: type[Body]) -> Body:
    given = parse_json(data)
    for key, value in given.items():
        refused = key in _REFUSED or key.startswith("guided_")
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
