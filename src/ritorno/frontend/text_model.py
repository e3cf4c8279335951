"""The user's side of a checkpoint: its tokenizer, chat template, images and sampling defaults."""

from typing import Any

from ritorno.checkpoint.checkpoint import Checkpoint
from ritorno.core.config import EngineConfig
from ritorno.core.errors import CheckpointError, RequestError
from ritorno.core.request_limits import MAX_STOP_TOKENS
from ritorno.core.sampling_params import SamplingParams
from ritorno.engine.engine import Engine
from ritorno.frontend.chat_model import ChatModel
from ritorno.frontend.guides import Guides
from ritorno.frontend.prompts import Prompts
from ritorno.frontend.requests import RequestBuilder
from ritorno.frontend.tokenizer import Tokenizer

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
        self.tokenizer = Tokenizer(checkpoint)
        self.prompts = Prompts(config, checkpoint, self.tokenizer)
        self.chat = ChatModel(config, checkpoint, self.prompts)
        self._seed, self._always_reasons = config.seed, config.reasoning_parser is not None
        generation = checkpoint.generation_defaults
        self._defaults = {
            name: generation.values[key] for key, name in _DEFAULTED.items() if generation.has(key)
        }
        try:
            self.params()
        except RequestError as problem:
            raise CheckpointError(f"in generation_config.json, {problem}") from None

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
        self.prompts.limit_images(engine.limits)
        guides = Guides(
            self.tokenizer, engine.vocab_size, eos_tokens, self.chat.thinking, self._always_reasons
        )
        return RequestBuilder(
            engine.limits, engine.vocab_size, eos_tokens, self._seed, guides.maker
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
