"""The text side of a checkpoint: its tokenizer, chat template and generation defaults."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ritorno.checkpoint.model_config import ModelConfig
from ritorno.core.config import EngineConfig
from ritorno.core.errors import CheckpointError, RequestError
from ritorno.core.messages import EngineRequest
from ritorno.core.sampling_params import MAX_STOP_TOKENS, SamplingParams
from ritorno.engine.engine import Engine
from ritorno.frontend.chat_template import ChatTemplate, Message
from ritorno.frontend.reply import Reply
from ritorno.frontend.requests import RequestBuilder
from ritorno.frontend.stop_strings import StopStrings
from ritorno.frontend.tokenizer import Tokenizer

_DEFAULTED = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


class TextModel:
    def __init__(self, config: EngineConfig, folder: Path) -> None:
        self.tokenizer = Tokenizer(folder)
        self._template = ChatTemplate(folder, config.chat_template)
        self._seed = config.seed
        generation = ModelConfig.read_optional(folder / "generation_config.json")
        self._defaults = {key: generation.values[key] for key in _DEFAULTED if generation.has(key)}
        try:
            self.params()
        except RequestError as problem:
            raise CheckpointError(f"in generation_config.json, {problem}") from None

        eos = generation.token_ids("eos_token_id")
        eos += ModelConfig.read(folder, config.hf_overrides).token_ids("eos_token_id")
        named = self.tokenizer.token_id(self._template.special_tokens.get("eos_token", ""))
        self._eos_tokens = {*eos} if named is None else {*eos, named}
        if len(self._eos_tokens) > MAX_STOP_TOKENS:
            raise CheckpointError(f"the checkpoint has over {MAX_STOP_TOKENS:,} eos tokens")

    def request_builder(self, engine: Engine) -> RequestBuilder:
        return RequestBuilder(engine.limits, engine.vocab_size, self._eos_tokens, self._seed)

    def params(self, **given: Any) -> SamplingParams:
        """The checkpoint's defaults, under whichever of `given` are not None. A `max_tokens` that
        is not given is as many as fit."""
        chosen = {key: value for key, value in given.items() if value is not None}
        return SamplingParams(**{"max_tokens": None, **self._defaults, **chosen})

    def chat_prompt(
        self,
        messages: Sequence[Message],
        variables: Mapping[str, Any] | None = None,
        add_special_tokens: bool = False,
    ) -> tuple[str, list[int]]:
        """A template writes its own special tokens, so by default the tokenizer adds none."""
        text = self._template.render(messages, variables or {})
        return text, self.tokenizer.encode(text, add_special_tokens)

    def replies(self, requests: Sequence[EngineRequest]) -> list[Reply]:
        """For requests that share their parameters."""
        stops = StopStrings(requests[0].params.stop_strings)
        return [Reply(request, self.tokenizer, stops) for request in requests]
