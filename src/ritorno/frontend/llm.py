"""The Python interface: load a model, then generate or chat."""

import os
import threading
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import msgspec

from ritorno.core.config import DEFAULT_MODEL, EngineConfig
from ritorno.core.errors import RequestError
from ritorno.core.progress import progress_bar
from ritorno.core.sampling_params import SamplingParams
from ritorno.engine.startup import load_engine, locate_checkpoint
from ritorno.frontend.chat_template import Message
from ritorno.frontend.drive import drive
from ritorno.frontend.outputs import RequestOutput, request_output
from ritorno.frontend.text_model import TextModel

Prompt = str | Sequence[int] | Mapping[str, Any]
Params = SamplingParams | Sequence[SamplingParams] | None

_PROMPT_KEYS = {"prompt", "prompt_token_ids", "cache_salt"}
_DEFAULT_MAX_TOKENS = 16

_Encoded = tuple[str | None, Sequence[int], str | None]  # Text, token ids and cache salt.


class LLM:
    """A model in this process. `flags` are the command line's, with underscores."""

    def __init__(self, model: str | os.PathLike[str] = DEFAULT_MODEL, **flags: Any) -> None:
        config = EngineConfig.from_flags(os.fspath(model), **flags)
        folder = locate_checkpoint(config)
        self._text = TextModel(config, folder)
        self._engine = load_engine(config, folder)
        self._builder = self._text.request_builder(self._engine)
        self._one_call_at_a_time = threading.Lock()

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = False,
    ) -> list[RequestOutput]:
        """Continue each prompt: a text, token ids, or a mapping with "prompt" or
        "prompt_token_ids" and perhaps "cache_salt". `use_tqdm` shows a progress bar."""
        batch: Any = prompts
        if isinstance(batch, str | Mapping) or (len(batch) and isinstance(batch[0], Integral)):
            batch = [batch]
        return self._run([self._encode(prompt) for prompt in batch], sampling_params, use_tqdm)

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = False,
        add_generation_prompt: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Answer one conversation, or each of several."""
        conversations: Any = messages
        if not messages or not isinstance(messages[0], list | tuple):
            conversations = [messages]
        variables = {"add_generation_prompt": add_generation_prompt, **(chat_template_kwargs or {})}
        prompts: list[_Encoded] = [
            (*self._text.chat_prompt(conversation, variables), None)
            for conversation in conversations
        ]
        return self._run(prompts, sampling_params, use_tqdm)

    def graph_report(self) -> dict[str, Any]:
        """What `GET /graphs` gives: the graphs, and how the steps so far have run."""
        with self._one_call_at_a_time:
            report: dict[str, Any] = msgspec.to_builtins(self._engine.graph_report(), str_keys=True)
        return report

    def _encode(self, prompt: Prompt) -> _Encoded:
        if isinstance(prompt, str):
            return prompt, self._text.tokenizer.encode(prompt), None
        if not isinstance(prompt, Mapping):
            if not hasattr(prompt, "__len__"):
                raise RequestError(f"a prompt cannot be {prompt!r}", "prompt")
            return None, prompt, None
        if unknown := prompt.keys() - _PROMPT_KEYS:
            raise RequestError(f"the prompt key {min(unknown)!r} is not supported", "prompt")
        text, tokens, _ = self._encode(prompt.get("prompt_token_ids", prompt.get("prompt", "")))
        salt = prompt.get("cache_salt")
        return text, tokens, None if salt is None else str(salt)

    def _run(
        self, prompts: Sequence[_Encoded], params: Params, show_progress: bool
    ) -> list[RequestOutput]:
        if params is None:
            params = self._text.params(max_tokens=_DEFAULT_MAX_TOKENS)
        if isinstance(params, SamplingParams):
            params = [params] * len(prompts)
        if len(params) != len(prompts):
            raise RequestError(f"there are {len(prompts)} prompts and {len(params)} SamplingParams")
        groups = [
            self._text.replies(self._builder.build(tokens, own_params, salt))
            for (_, tokens, salt), own_params in zip(prompts, params, strict=True)
        ]
        replies = [reply for group in groups for reply in group]
        with (
            self._one_call_at_a_time,
            progress_bar("Generating", len(replies), show_progress) as tick,
        ):
            for delta in drive(self._engine, replies):
                if delta.finish_reason:
                    tick()
        return [
            request_output(text, group, self._text.tokenizer)
            for (text, _, _), group in zip(prompts, groups, strict=True)
        ]
