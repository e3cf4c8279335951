"""The request bodies. Nulls are tolerated, a key that is not known is logged, and a constraint is
never dropped."""

import functools
from collections.abc import Sized
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import AliasChoices, BaseModel, Field, StrictInt, ValidationError, model_validator

from ritorno.api.chat_model import ChatModel
from ritorno.core import request_limits as limits
from ritorno.core.errors import RequestError
from ritorno.core.unused_fields import log_unused
from ritorno.text.chat.conversation import Conversation, Tool, ToolChoice, Truncation, function_name

T = TypeVar("T")
# Without `fail_fast`, pydantic describes every wrong item, at a kilobyte or more for each.
Items = Annotated[list[T], Field(fail_fast=True)]

_MAX_ENTRIES = {
    "allowed_token_ids": limits.MAX_ALLOWED_TOKENS,
    "bad_words": limits.MAX_BAD_WORDS,
    "stop_sequences": limits.MAX_STOP_STRINGS,
    "documents": limits.MAX_DOCUMENTS,
    "logit_bias": limits.MAX_LOGIT_BIASES,
    "logprob_token_ids": limits.MAX_LOGPROB_TOKENS,
    "messages": limits.MAX_MESSAGES,
    "stop": limits.MAX_STOP_STRINGS,
    "stop_token_ids": limits.MAX_STOP_TOKENS,
    "tools": limits.MAX_TOOLS,
}

Refused = dict[str, tuple[object, ...]]
"""Keys that would change the reply and are not built, each with the values that ask for nothing."""

_REFUSED: Refused = {
    "chat_template": (),
    "functions": ([],),
    "logits_processors": ([],),
    "prompt_embeds": (),
    "structural_tag": (),
    "use_beam_search": (False,),
    # The samplers of llama.cpp and transformers. Their other fields only tune these.
    **dict.fromkeys(("dry_multiplier", "dynatemp_range", "mirostat", "mirostat_mode"), (0,)),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "no_repeat_ngram_size", "n_probs"), (0,)),
    **dict.fromkeys(("penalty_alpha", "smoothing_factor", "top_a", "xtc_probability"), (0,)),
    **dict.fromkeys(("encoder_repetition_penalty", "guidance_scale", "length_penalty"), (1,)),
    **dict.fromkeys(("n_cmpl", "num_beams", "repeat_penalty", "tfs_z", "typical_p"), (1,)),
    **dict.fromkeys(("max_new_tokens", "repetition_detection"), ()),
    "do_sample": (True,),
    "lora": ([],),
    "min_keep": (0, 1),
    "samplers": ([],),
    "top_n_sigma": (-1, 0),
}
_NEAREST = {
    "do_sample": "temperature 0",
    "lora": "the adapter's name as the model",
    "max_new_tokens": "max_tokens",
    "n_cmpl": "n",
    "n_probs": "logprobs",
    "repeat_penalty": "repetition_penalty, which covers the whole text",
}
_PENALTIES = {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}


@functools.cache
def _known_keys(kind: type[BaseModel]) -> set[str]:
    keys: set[str] = set()
    for name, field in kind.model_fields.items():
        alias = field.validation_alias
        keys.update(map(str, alias.choices if isinstance(alias, AliasChoices) else [alias or name]))
    return keys


class _Body(BaseModel):
    path: ClassVar[str] = ""
    """Where it lies in a request."""
    refused: ClassVar[Refused] = {}

    @model_validator(mode="before")
    @classmethod
    def _known_and_not_null(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        known = _known_keys(cls)
        keys = [key for key, value in given.items() if value is not None]
        checked = {*known, *cls.refused, "best_of"}
        log_unused(cls.path + key for key in keys if key not in checked)
        return {key: given[key] for key in keys if key in known}


class RequestBody(_Body):
    refused = _REFUSED

    model: str | None = None


class StreamOptions(_Body):
    path = "stream_options."
    include_usage: bool = False
    continuous_usage_stats: bool = False


class ResponseFormat(_Body):
    path = "response_format."
    type: Literal["text", "json_object", "json_schema"]
    json_schema: dict[str, Any] = Field(default_factory=dict)
    own_schema: dict[str, Any] | None = Field(None, alias="schema")  # As llama.cpp spells it.

    def constraints(self) -> list[dict[str, Any]]:
        schemas = [self.json_schema.get("schema"), self.own_schema]
        strict = {"strict": self.json_schema.get("strict") is True}
        asked: list[dict[str, Any]] = [{"json": one} | strict for one in schemas if one is not None]
        if self.type == "text" and asked:
            raise RequestError("response_format of type text has a schema", "response_format")
        if self.type == "json_schema" and not asked:
            raise RequestError("response_format has no json_schema.schema", "response_format")
        return asked or [{"json_object": True}] * (self.type == "json_object")


class DrawFields(RequestBody):
    """The fields of SamplingParams that a transcription takes too."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    priority: int | None = None


class SamplingFields(DrawFields):
    """Those with the name and the meaning of a field of SamplingParams."""

    logit_bias: dict[int, float] | None = None
    max_tokens: int | None = None
    min_tokens: int | None = None
    stop: str | Items[str] | None = None
    stop_token_ids: Items[int] | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    thinking_token_budget: int | None = None
    allowed_token_ids: Items[int] | None = None
    bad_words: Items[str] | None = None

    def sampling_fields(self) -> dict[str, Any]:
        names = SamplingFields.model_fields.keys() - RequestBody.model_fields.keys()
        return {name: getattr(self, name) for name in names} | {"stop": self.stop or None}


class AgentBody(SamplingFields):
    """What the Responses and Messages APIs share, with vLLM's additions to them."""

    refused = _REFUSED | {"n": (1,)}

    stream: bool = False
    tools: Items[Any] | None = None
    cache_salt: str | None = None
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    mm_processor_kwargs: dict[str, Any] = Field(default_factory=dict)


class TruncationFields(RequestBody):
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] | None = None

    def truncation_rule(self, usual_side: str = "left") -> Truncation | None:
        if self.truncate_prompt_tokens is None:
            return None
        keeps_start = (self.truncation_side or usual_side) == "right"
        return Truncation(self.truncate_prompt_tokens, keeps_start)


class GenerationBody(SamplingFields, TruncationFields):
    n: int | None = None
    prompt_logprobs: int | None = None
    logprob_token_ids: Items[int] | None = None
    max_completion_tokens: int | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    echo: bool = False
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    cache_salt: str | None = None
    kv_transfer_params: dict[str, Any] = Field(default_factory=dict)
    response_format: ResponseFormat | None = None
    structured_outputs: dict[str, Any] | None = None
    # llama.cpp's names. An empty grammar is none, and a negative n_predict is as many as fit.
    grammar: str = ""
    json_schema: dict[str, Any] | None = None
    n_predict: int | None = None

    @property
    def token_limit(self) -> int | None:
        max_tokens = None if self.max_tokens == -1 else self.max_tokens
        n_predict = None if (self.n_predict or 0) < 0 else self.n_predict
        given = self.max_completion_tokens, max_tokens, n_predict
        return next((limit for limit in given if limit is not None), None)

    @property
    def fills_context(self) -> bool:
        return (self.n_predict or 0) < 0 or self.max_tokens == -1

    def sampling(self, max_model_len: int) -> dict[str, Any]:
        given = self.sampling_fields()
        given |= {
            name: getattr(self, name) for name in ("n", "prompt_logprobs", "logprob_token_ids")
        }
        given["structured_outputs"] = self._constraint()
        given["max_tokens"] = self.token_limit
        if self.token_limit is None and self.fills_context:
            given["max_tokens"] = max_model_len
        return given

    def _constraint(self) -> dict[str, Any] | None:
        asked = [self.structured_outputs] if self.structured_outputs else []
        asked += [{"grammar": self.grammar}] if self.grammar else []
        asked += [{"json": self.json_schema}] if self.json_schema is not None else []
        asked += self.response_format.constraints() if self.response_format else []
        if len(asked) > 1:
            raise RequestError(
                "a request may have only one constraint on its output", "structured_outputs"
            )
        return asked[0] if asked else None


class CompletionBody(GenerationBody):
    prompt: str | Items[StrictInt] | Items[str] | Items[Items[StrictInt]]
    logprobs: int | None = None
    add_special_tokens: bool = True
    suffix: str = ""


def thinking_variables(
    chat: ChatModel, field: str, effort: str | None = None, thinks: bool | None = None
) -> dict[str, Any]:
    """For the chat template. As in vLLM, an effort also switches the thinking on or off."""
    variables: dict[str, Any] = {}
    if effort is not None:
        variables["reasoning_effort"], thinks = effort, effort != "none"
    if thinks is not None:
        variables |= {"enable_thinking": thinks, "thinking": thinks}
        if not any(map(chat.template_reads, variables)):
            log_unused([field], "the chat template does not read it")
    return variables


class _TemplateFields(RequestBody):
    tools: Items[dict[str, Any]] | None = None
    documents: Items[dict[str, Any]] | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    mm_processor_kwargs: dict[str, Any] = Field(default_factory=dict)
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool | None = None

    def conversation_of(self, messages: list[dict[str, Any]], chat: ChatModel) -> Conversation:
        if self.continue_final_message and self.add_generation_prompt:
            problem = "continue_final_message and add_generation_prompt cannot both be true"
            raise RequestError(problem, "continue_final_message")
        variables = thinking_variables(chat, "reasoning_effort", self.reasoning_effort)
        variables["add_generation_prompt"] = self.add_generation_prompt is not False
        if self.documents:
            variables["documents"] = self.documents
            if not chat.template_reads("documents"):
                message = "the chat template does not read documents; put them in a message"
                raise RequestError(message, "documents")
        return Conversation(
            messages,
            [*map(Tool.parse, self.tools or ())],
            variables=variables | self.chat_template_kwargs,
            continues_last_message=self.continue_final_message,
            add_special_tokens=bool(self.add_special_tokens),
            media_options=self.mm_processor_kwargs,
        )


class ChatBody(GenerationBody, _TemplateFields):
    messages: Items[dict[str, Any]]
    logprobs: bool = False
    top_logprobs: int = 0
    tool_choice: ToolChoice | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    include_reasoning: bool = True

    def conversation(self, chat: ChatModel) -> Conversation:
        choice = self.tool_choice
        return replace(
            self.conversation_of(self.messages, chat),
            tool_choice=choice if isinstance(choice, str) else "required",
            named_tool=None if isinstance(choice, str) else function_name(choice, "tool_choice"),
            parallel_calls=self.parallel_tool_calls,
            cache_salt=self.cache_salt,
            truncation=self.truncation_rule(),
        )


class TokenizeBody(_TemplateFields):
    prompt: str | None = None
    messages: Items[dict[str, Any]] | None = None
    return_token_strs: bool = False


class DetokenizeBody(RequestBody):
    tokens: Items[StrictInt]


Body = TypeVar("Body", bound=_Body)


def parse_body(given: dict[str, Any], kind: type[Body]) -> Body:
    for key, value in given.items():
        if key.startswith("guided_") and value is not None:
            raise RequestError(f"{key[:100]} is not supported; use structured_outputs", key[:100])
        if key in kind.refused and value is not None and value not in kind.refused[key]:
            hint = f"; use {_NEAREST[key]}" if key in _NEAREST else ""
            raise RequestError(f"{key} is not supported{hint}", key)
        if key in _MAX_ENTRIES and isinstance(value, Sized) and not isinstance(value, str):
            limits.require_at_most(key, len(value), _MAX_ENTRIES[key])
    is_penalized = any(given.get(key) not in (None, none) for key, none in _PENALTIES.items())
    if is_penalized and given.get("repeat_last_n") not in (None, -1):
        raise RequestError(
            "repeat_last_n is not supported; penalties have no window", "repeat_last_n"
        )
    if given.get("best_of") not in (None, 1, given.get("n")):
        raise RequestError("best_of is not supported, unless it equals n", "best_of")
    try:
        return kind.model_validate(given)
    except ValidationError as problem:
        first = problem.errors(include_input=False)[0]
        name = str(first["loc"][0])
        if name == "prompt" and first["type"] != "missing":
            message = (
                f"must be a text, token ids, or a list of up to {limits.MAX_PROMPTS:,} of either"
            )
        elif first["loc"][-1] == "[key]":
            message = f"the key {str(first['loc'][1])[:100]!r} is not a token id"
        elif name == "input" and first["type"] != "missing":
            message = "must be a text, or a list whose items are of one kind"
        else:
            message = first["msg"][:1].lower() + first["msg"][1:]
        raise RequestError(f"{name}: {message}", name) from None
