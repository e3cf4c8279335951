"""What `LLM` and `LLMEngine` share: a model that runs on its caller's thread."""

import json
import os
import threading
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from ritorno.api.adapters import Adapters, LoRARequest
from ritorno.api.checkpoints import checked_checkpoint
from ritorno.api.requests import Prompt, RequestBuilder
from ritorno.api.text_model import TextModel
from ritorno.api.tokenizer_view import TokenizerView
from ritorno.api.training import GivenWeights, folder_of
from ritorno.core.config import DEFAULT_MODEL, EngineConfig
from ritorno.core.errors import ConfigError, RequestError
from ritorno.core.sampling_params import SamplingParams
from ritorno.engine.profiling import Profiler
from ritorno.engine.startup import load_engine
from ritorno.text.chat.messages import Media

GivenPrompt = str | Sequence[int] | Mapping[str, Any]

_OPTIONAL_PROMPT_KEYS = ("cache_salt", "multi_modal_data", "mm_processor_kwargs")
_DEFAULT_MAX_TOKENS = 16


class LocalModel:
    def __init__(self, model: str | os.PathLike[str] = DEFAULT_MODEL, **flags: Any) -> None:
        profiler = flags.pop("profiler_config", None)
        self._profiler = None if profiler is None else Profiler.parse(profiler)
        config = EngineConfig.from_flags(os.fspath(model), **flags)
        checkpoint = checked_checkpoint(config)
        self._text = TextModel(config, checkpoint)
        self._engine = load_engine(config, checkpoint)
        self._builder = self._text.request_builder(self._engine)
        self._adapters = Adapters(config, checkpoint, self._engine)
        self._one_call_at_a_time = threading.Lock()

    def get_tokenizer(self) -> TokenizerView:
        return TokenizerView(self._text.tokenizer, self._text.chat.template)

    def get_default_sampling_params(self) -> SamplingParams:
        """Return the checkpoint's defaults, which a call without parameters uses."""
        return self._text.params(max_tokens=self._text.default_max_tokens or _DEFAULT_MAX_TOKENS)

    def reset_prefix_cache(
        self, reset_running_requests: bool = False, reset_connector: bool = False
    ) -> bool:
        """With `reset_connector`, the tiers behind it lose this model's prefixes too."""
        with self._one_call_at_a_time:
            self._engine.start_over() if reset_running_requests else self._engine.forget_prefixes()
            if done := self._engine.flush_tiers(clears=reset_connector):
                done.result()
        return True

    def update_weights(self, weights: GivenWeights) -> None:
        """Take all the weights anew, from a folder or from named tensors such as a `state_dict()`.
        If they do not fit the model, it keeps its old ones."""
        with folder_of(weights) as folder, self._one_call_at_a_time:
            self._engine.update_weights(folder)

    def sleep(self, level: int = 1) -> None:
        """Give back the memory of the weights and the caches. After level 2, only `update_weights`
        brings the weights back."""
        with self._one_call_at_a_time:
            self._engine.sleep(level)

    def wake_up(self, tags: Sequence[str] | None = None) -> None:
        with self._one_call_at_a_time:
            self._engine.wake_up(tags)

    def is_sleeping(self) -> bool:
        return self._engine.is_sleeping

    def start_profile(self) -> None:
        with self._one_call_at_a_time:
            self._required_profiler().start(self._engine)

    def stop_profile(self) -> Path:
        """Write the trace, and return its file."""
        with self._one_call_at_a_time:
            profiler = self._required_profiler()
            return profiler.write(profiler.stop(self._engine))

    def graph_report(self) -> dict[str, Any]:
        """What `GET /graphs` gives: the graphs, and how the steps so far have run."""
        with self._one_call_at_a_time:
            report: dict[str, Any] = json.loads(json.dumps(asdict(self._engine.graph_report())))
        return report

    def _required_profiler(self) -> Profiler:
        if not self._profiler:
            raise ConfigError("profiling needs a model that was loaded with profiler_config")
        return self._profiler

    def _builder_for(self, lora: LoRARequest | str | None) -> RequestBuilder:
        """A name is of one of `lora_modules`."""
        if lora is None:
            return self._builder
        if isinstance(lora, str):
            if not (adapter := self._adapters.get(lora)):
                raise RequestError(f"the adapter {lora!r} is not among lora_modules")
            return self._builder.with_adapter(adapter)
        return self._builder.with_adapter(self._adapters.requested(lora))

    def _encode(self, given: GivenPrompt) -> Prompt:
        fields: Mapping[str, Any] = given if isinstance(given, Mapping) else {"prompt": given}
        content = content_in(fields, *_OPTIONAL_PROMPT_KEYS)
        media = _media_of(fields.get("multi_modal_data") or {})
        if isinstance(content, str):
            most, options = self._builder.max_model_len, fields.get("mm_processor_kwargs")
            if speech := self._text.speech:
                prompt = speech.plain_prompt(content, media, most, options)
            else:
                prompt = self._text.prompts.of_text(content, most, True, media, options)
        elif media:
            raise RequestError("a prompt with media must be a text", "prompt")
        elif hasattr(content, "__len__"):
            prompt = Prompt(content)
        else:
            raise RequestError(f"a prompt cannot be {content!r}", "prompt")
        salt = fields.get("cache_salt")
        return replace(prompt, cache_salt=None if salt is None else str(salt))


def content_in(fields: Mapping[str, Any], *other_keys: str) -> Any:
    """Return a prompt's text or token ids, and refuse any key but those and `other_keys`."""
    if unknown := fields.keys() - {"prompt", "prompt_token_ids", *other_keys}:
        raise RequestError(f"the prompt key {min(unknown)!r} is not supported", "prompt")
    return fields.get("prompt_token_ids", fields.get("prompt", ""))


def _media_of(data: Mapping[str, Any]) -> list[Media]:
    """A tuple is several images, but one piece of audio or one video with its rate."""
    media = []
    for kind, given in data.items():
        if kind not in ("image", "video", "audio"):
            raise RequestError(
                f"multi_modal_data has {kind!r}, not image, video or audio", "prompt"
            )
        is_several = isinstance(given, list) or (kind == "image" and isinstance(given, tuple))
        media += [Media(kind, one) for one in (given if is_several else [given])]
    return media
