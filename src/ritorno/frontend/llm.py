"""The Python interface: load a model, then generate or chat."""

import itertools
import json
import os
import threading
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from numbers import Integral
from typing import Any

from ritorno.core.config import DEFAULT_MODEL, EngineConfig
from ritorno.core.errors import RequestError
from ritorno.core.progress import progress_bar
from ritorno.core.sampling_params import SamplingParams
from ritorno.engine.startup import load_engine
from ritorno.frontend.chat_template import given_template
from ritorno.frontend.checkpoints import checked_checkpoint
from ritorno.frontend.conversation import Conversation, Message, Tool
from ritorno.frontend.drive import drive
from ritorno.frontend.outputs import RequestOutput, request_output
from ritorno.frontend.reply import Reply, new_replies
from ritorno.frontend.requests import Prompt
from ritorno.frontend.text_model import TextModel

GivenPrompt = str | Sequence[int] | Mapping[str, Any]
Params = SamplingParams | Sequence[SamplingParams] | None

_PROMPT_KEYS = {
    "prompt",
    "prompt_token_ids",
    "cache_salt",
    "multi_modal_data",
    "mm_processor_kwargs",
}
_DEFAULT_MAX_TOKENS = 16


class LLM:
    """A model in this process. `flags` are the command line's, with underscores."""

    def __init__(self, model: str | os.PathLike[str] = DEFAULT_MODEL, **flags: Any) -> None:
        config = EngineConfig.from_flags(os.fspath(model), **flags)
        checkpoint = checked_checkpoint(config)
        self._text = TextModel(config, checkpoint)
        self._engine = load_engine(config, checkpoint)
        self._builder = self._text.request_builder(self._engine)
        self._one_call_at_a_time = threading.Lock()

    def generate(
        self,
        prompts: GivenPrompt | Sequence[GivenPrompt],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = False,
    ) -> list[RequestOutput]:
        """Continue each prompt: a text, token ids, or a mapping with "prompt" or
        "prompt_token_ids" and perhaps "cache_salt", "multi_modal_data" and "mm_processor_kwargs".
        `use_tqdm` shows a progress bar."""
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
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Answer one conversation, or each of several. An output's `text` is all that the model
        wrote, and its `message` has the reasoning, the content and the tool calls apart."""
        conversations: Any = messages
        if not messages or not isinstance(messages[0], list | tuple):
            conversations = [messages]
        variables = {"add_generation_prompt": add_generation_prompt, **(chat_template_kwargs or {})}
        most = self._builder.max_model_len
        given = [
            Conversation(
                one,
                [*map(Tool.parse, tools or ())],
                variables=variables,
                continues_last_message=continue_final_message,
                image_options=mm_processor_kwargs,
            )
            for one in conversations
        ]
        chat, source = self._text.chat, chat_template and given_template(chat_template)
        prompts = [chat.prompt(one, most, template=source) for one in given]
        return self._run(prompts, sampling_params, use_tqdm, given)

    def graph_report(self) -> dict[str, Any]:
        """What `GET /graphs` gives: the graphs, and how the steps so far have run."""
        with self._one_call_at_a_time:
            report: dict[str, Any] = json.loads(json.dumps(asdict(self._engine.graph_report())))
        return report

    def _encode(self, given: GivenPrompt) -> Prompt:
        fields: Mapping[str, Any] = given if isinstance(given, Mapping) else {"prompt": given}
        if unknown := fields.keys() - _PROMPT_KEYS:
            raise RequestError(f"the prompt key {min(unknown)!r} is not supported", "prompt")
        content = fields.get("prompt_token_ids", fields.get("prompt", ""))
        images = _images_of(fields.get("multi_modal_data") or {})
        if isinstance(content, str):
            most, options = self._builder.max_model_len, fields.get("mm_processor_kwargs")
            prompt = self._text.prompts.of_text(content, most, images=images, image_options=options)
        elif images:
            raise RequestError("a prompt with images must be a text", "prompt")
        elif hasattr(content, "__len__"):
            prompt = Prompt(content)
        else:
            raise RequestError(f"a prompt cannot be {content!r}", "prompt")
        salt = fields.get("cache_salt")
        return replace(prompt, cache_salt=None if salt is None else str(salt))

    def _run(
        self,
        prompts: Sequence[Prompt],
        params: Params,
        show_progress: bool,
        conversations: Sequence[Conversation] = (),
    ) -> list[RequestOutput]:
        if params is None:
            params = self._text.params(
                max_tokens=self._text.default_max_tokens or _DEFAULT_MAX_TOKENS
            )
        if isinstance(params, SamplingParams):
            params = [params] * len(prompts)
        if len(params) != len(prompts):
            raise RequestError(f"there are {len(prompts)} prompts and {len(params)} SamplingParams")
        groups: list[list[Reply]] = []
        # Parameters that a run of prompts shares are checked and prepared once.
        for _, run in itertools.groupby(zip(prompts, params, strict=True), lambda one: id(one[1])):
            own_prompts, (shared, *_) = zip(*run, strict=True)
            requests = self._builder.build(own_prompts, shared)
            choices = new_replies(requests, self._text.tokenizer, own_prompts[0].opens_message)
            groups += (choices[at : at + shared.n] for at in range(0, len(choices), shared.n))
        replies = [reply for group in groups for reply in group]
        with (
            self._one_call_at_a_time,
            progress_bar("Generating", len(replies), show_progress) as tick,
        ):
            drive(self._engine, replies, lambda delta: tick() if delta.finish_reason else None)
        outputs = []
        for prompt, group, conversation in itertools.zip_longest(prompts, groups, conversations):
            read = self._text.chat.message_of
            messages = [
                read(conversation, prompt, reply) if conversation else None for reply in group
            ]
            outputs.append(request_output(prompt.text, group, messages, self._text.tokenizer))
        return outputs


def _images_of(data: Mapping[str, Any]) -> list[object]:
    for kind in data.keys() - {"image"}:
        raise RequestError(f"{kind} is not supported in multi_modal_data, only image", "prompt")
    images = data.get("image", [])
    return list(images) if isinstance(images, list | tuple) else [images]
