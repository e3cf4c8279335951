"""The user's side of a checkpoint: its tokenizer, chat template, images and sampling defaults."""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ritorno.checkpoint.model_config import ModelConfig
from ritorno.core.config import EngineConfig
from ritorno.core.errors import CheckpointError, RequestError
from ritorno.core.messages import EngineRequest
from ritorno.core.sampling_params import MAX_STOP_TOKENS, SamplingParams
from ritorno.engine.engine import Engine
from ritorno.frontend.chat_messages import Message, with_images_apart, with_plain_text
from ritorno.frontend.chat_template import ChatTemplate
from ritorno.frontend.reply import Reply
from ritorno.frontend.reply_parts import CALL_END, CALL_START, THINK_END, THINK_START
from ritorno.frontend.requests import Prompt, RequestBuilder
from ritorno.frontend.stop_strings import StopStrings
from ritorno.frontend.tokenizer import Tokenizer
from ritorno.models.registry import family_of

if TYPE_CHECKING:
    from ritorno.frontend.grammars import Grammars

_DEFAULTED = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


class TextModel:
    def __init__(self, config: EngineConfig, folder: Path) -> None:
        self.tokenizer = Tokenizer(folder)
        self._template = ChatTemplate(folder, config.chat_template)
        self._seed = config.seed
        self.tool_call_parser, self.reasoning_parser = (
            config.tool_call_parser,
            config.reasoning_parser,
        )
        markers = map(self.tokenizer.token_id, (THINK_START, THINK_END, CALL_START, CALL_END))
        self._special_but_markers = self.tokenizer.special_tokens.difference(markers)
        generation = ModelConfig.read_optional(folder / "generation_config.json")
        self._defaults = {key: generation.values[key] for key in _DEFAULTED if generation.has(key)}
        try:
            self.params()
        except RequestError as problem:
            raise CheckpointError(f"in generation_config.json, {problem}") from None

        eos = generation.token_ids("eos_token_id")
        model = ModelConfig.read(folder, config.hf_overrides)
        eos += model.token_ids("eos_token_id") or model.text().token_ids("eos_token_id")
        named = self.tokenizer.token_id(self._template.special_tokens.get("eos_token", ""))
        self._eos_tokens = {*eos} if named is None else {*eos, named}
        if len(self._eos_tokens) > MAX_STOP_TOKENS:
            raise CheckpointError(f"the checkpoint has over {MAX_STOP_TOKENS:,} eos tokens")

        self._images = None
        if model.has("vision_config"):
            family_of(model)  # So that an unknown family is refused as the engine would refuse it.
            # Only here, since importing Pillow would delay every other model's start.
            from ritorno.frontend.images.prompts import ImagePrompts

            self._images = ImagePrompts(config, folder, model, self.tokenizer)

    def request_builder(self, engine: Engine) -> RequestBuilder:
        eos_tokens = frozenset(
            token for token in self._eos_tokens if 0 <= token < engine.vocab_size
        )

        @functools.cache
        def grammars() -> "Grammars":
            from ritorno.frontend.grammars import Grammars  # Only if a request wants one.

            return Grammars(
                self.tokenizer, engine.vocab_size, eos_tokens, bool(self.reasoning_parser)
            )

        return RequestBuilder(
            engine.limits,
            engine.vocab_size,
            eos_tokens,
            self._seed,
            lambda *asked: grammars().guide(*asked),
        )

    def tokenizer_info(self) -> dict[str, Any]:
        template = self._template
        return {**template.settings, **template.special_tokens, "chat_template": template.source}

    def params(self, **given: Any) -> SamplingParams:
        """The checkpoint's defaults, under whichever of `given` are not None. A `max_tokens` that
        is not given is as many as fit."""
        chosen = {key: value for key, value in given.items() if value is not None}
        return SamplingParams(**{"max_tokens": None, **self._defaults, **chosen})

    def chat_prompt(
        self,
        messages: Sequence[Message],
        max_tokens: int,
        variables: Mapping[str, Any] | None = None,
        add_special_tokens: bool = False,
        image_options: Mapping[str, Any] | None = None,
    ) -> Prompt:
        """A template writes its own special tokens, so by default the tokenizer adds none."""
        messages, images = (
            with_images_apart(messages) if self._images else (with_plain_text(messages), [])
        )
        text = self._template.render(messages, variables or {})
        return self.prompt(text, max_tokens, add_special_tokens, images, image_options)

    def prompt(
        self,
        text: str,
        max_tokens: int,
        add_special_tokens: bool = True,
        images: Sequence[object] = (),
        image_options: Mapping[str, Any] | None = None,
    ) -> Prompt:
        """`max_tokens` only spares the work on images that could not fit."""
        if not images:
            return Prompt(self.tokenizer.encode(text, add_special_tokens), text)
        if not self._images:
            raise RequestError("the model takes no images", "prompt")
        tokens, items = self._images.encode(
            text, images, image_options or {}, add_special_tokens, max_tokens
        )
        return Prompt(tokens, text, items)

    def replies(
        self, requests: Sequence[EngineRequest], keeps_markers: bool = False
    ) -> list[Reply]:
        """For requests that share their parameters. `keeps_markers` leaves the tags of reasoning
        and of calls in the text, even if they are special tokens."""
        special = self._special_but_markers if keeps_markers else None
        stops = StopStrings(requests[0].params.stop_strings)
        return [Reply(request, self.tokenizer, stops, special) for request in requests]
