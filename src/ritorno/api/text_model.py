"""The user's side of a checkpoint: its tokenizer, chat template, media and sampling defaults."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ritorno.api.chat_model import ChatModel
from ritorno.api.guides import Guides
from ritorno.api.pooling import PoolingModel
from ritorno.api.prompts import Prompts
from ritorno.api.requests import RequestBuilder
from ritorno.checkpoint.checkpoint import Checkpoint
from ritorno.checkpoint.locate import texts_of
from ritorno.core.config import EngineConfig
from ritorno.core.errors import CheckpointError, ConfigError, RequestError
from ritorno.core.fields import read_json_object, refuse_unknown
from ritorno.core.request_limits import MAX_STOP_TOKENS
from ritorno.core.sampling_params import SamplingParams
from ritorno.engine.engine import Engine
from ritorno.models.registry import TRANSCRIBERS, family_of, pooling_of
from ritorno.text.tokenizer.tokenizer import Tokenizer

if TYPE_CHECKING:
    from ritorno.api.speech_model import SpeechModel

# The keys of generation_config.json that are defaults, with their names in SamplingParams.
_DEFAULTED = {
    "frequency_penalty": "frequency_penalty",
    "max_new_tokens": "max_tokens",
    "min_p": "min_p",
    "presence_penalty": "presence_penalty",
    "repetition_penalty": "repetition_penalty",
    "skip_special_tokens": "skip_special_tokens",
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
}


class TextModel:
    def __init__(self, config: EngineConfig, checkpoint: Checkpoint) -> None:
        texts = texts_of(config, checkpoint)
        self.tokenizer = Tokenizer(texts)
        self.prompts = Prompts(config, checkpoint, self.tokenizer)
        self.chat = ChatModel(config, texts, self.prompts)
        pooling = pooling_of(config, checkpoint)
        self.pooling = PoolingModel(pooling, self.prompts, self.chat.template) if pooling else None
        self.speech = _speech_model(config, checkpoint, self.prompts)
        self._seed, self._always_reasons = config.seed, config.reasoning_parser is not None
        generation = checkpoint.generation_defaults
        self._defaults, self._config = _defaults(config, checkpoint), config
        try:
            self.params()
        except RequestError as problem:
            raise CheckpointError(
                f"in generation_config.json or its overrides, {problem}"
            ) from None

        eos = generation.token_ids("eos_token_id")
        model = checkpoint.config
        eos += model.token_ids("eos_token_id") or model.text().token_ids("eos_token_id")
        eos = [*eos, *self.chat.ending_tokens()]
        named = self.tokenizer.token_id(self.chat.template.special_tokens.get("eos_token", ""))
        self._eos_tokens = {*eos} if named is None else {*eos, named}
        if len(self._eos_tokens) > MAX_STOP_TOKENS:
            raise CheckpointError(f"the checkpoint has over {MAX_STOP_TOKENS:,} eos tokens")

    def request_builder(self, engine: Engine) -> RequestBuilder:
        eos_tokens = frozenset(
            token for token in self._eos_tokens if 0 <= token < engine.vocab_size
        )
        self.prompts.limit_media(engine.limits)
        guides = Guides(
            self.tokenizer,
            engine.vocab_size,
            eos_tokens,
            self.chat.thinking,
            self._always_reasons,
            self._config.schema_switches,
        )
        return RequestBuilder(
            engine.limits,
            engine.vocab_size,
            eos_tokens,
            self._seed,
            guides.maker,
            self._config.max_logprobs,
            self._config.scheduling_policy == "priority",
        )

    def tokenizer_info(self) -> dict[str, Any]:
        template = self.chat.template
        return {**template.settings, **template.special_tokens, "chat_template": template.source}

    @property
    def default_max_tokens(self) -> int | None:
        return self._defaults.get("max_tokens")

    def params(self, **given: Any) -> SamplingParams:
        """The checkpoint's defaults, under whichever of `given` are not None. A `max_tokens` that
        neither gives is as many as fit."""
        chosen = {key: value for key, value in given.items() if value is not None}
        values = {"max_tokens": None, **self._defaults, **chosen}
        if "max_tokens" not in chosen and "min_tokens" in chosen and self.default_max_tokens:
            values["max_tokens"] = max(self.default_max_tokens, chosen["min_tokens"])
        return SamplingParams(**values)


def _speech_model(
    config: EngineConfig, checkpoint: Checkpoint, prompts: Prompts
) -> "SpeechModel | None":
    family = family_of(checkpoint.config)
    if checkpoint.config.get("model_type", str) not in TRANSCRIBERS or not family.audio:
        return None
    from ritorno.api.speech_model import SpeechModel  # Its libraries would delay any other start.

    processor = family.audio(family.config.parse(checkpoint.config), checkpoint.audio_settings)
    return SpeechModel(config, checkpoint, processor, prompts) if processor else None


def _defaults(config: EngineConfig, checkpoint: Checkpoint) -> dict[str, Any]:
    values: Mapping[str, Any] = {}
    if config.generation_config == "auto":
        values = checkpoint.generation_defaults.values
    elif config.generation_config != "vllm":
        file = Path(config.generation_config).expanduser() / "generation_config.json"
        values = read_json_object(file, ConfigError)
    overrides = config.override_generation_config or {}
    refuse_unknown(overrides, _DEFAULTED, "key of --override-generation-config")
    values = {**values, **overrides}
    return {name: values[key] for key, name in _DEFAULTED.items() if values.get(key) is not None}
