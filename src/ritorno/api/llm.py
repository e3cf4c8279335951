"""The Python interface: load a model, then generate, chat, embed, classify or transcribe."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any, Literal, TypeVar

from ritorno.api.adapters import LoRARequest
from ritorno.api.drive import drive, drive_transcriptions
from ritorno.api.local_model import GivenPrompt, LocalModel, content_in
from ritorno.api.outputs import (
    ClassificationOutput,
    EmbeddingOutput,
    PoolingOutput,
    PoolingRequestOutput,
    RequestOutput,
    ScoringOutput,
    request_output,
)
from ritorno.api.pooling import PoolingModel, PoolingParams, paired
from ritorno.api.requests import Prompt
from ritorno.core.errors import RequestError
from ritorno.core.progress import progress_bar
from ritorno.core.sampling_params import SamplingParams
from ritorno.text.chat.conversation import Conversation, Message, Tool, Truncation
from ritorno.text.chat.template import given_template
from ritorno.text.replies.reply import Reply, new_replies
from ritorno.text.speech.transcript import Transcript

T = TypeVar("T")
Params = SamplingParams | Sequence[SamplingParams] | None
Lora = LoRARequest | str | Sequence[LoRARequest | str | None] | None
Audio = str | Path | bytes | tuple[Any, float]

_POOLED_AT_ONCE = 256


class LLM(LocalModel):
    """A model in this process. `flags` are the command line's, with underscores."""

    def generate(
        self,
        prompts: GivenPrompt | Sequence[GivenPrompt],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = False,
        lora_request: Lora = None,
    ) -> list[RequestOutput]:
        """Continue each prompt: a text, token ids, or a mapping with "prompt" or
        "prompt_token_ids" and perhaps "cache_salt", "multi_modal_data" and "mm_processor_kwargs".
        `use_tqdm` shows a progress bar."""
        encoded = _each(self._encode, _batch_of(prompts))
        return self._run(encoded, sampling_params, lora_request, use_tqdm)

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = False,
        lora_request: Lora = None,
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
                media_options=mm_processor_kwargs,
            )
            for one in conversations
        ]
        chat, source = self._text.chat, chat_template and given_template(chat_template)
        prompts = _each(lambda one: chat.prompt(one, most, template=source), given)
        return self._run(prompts, sampling_params, lora_request, use_tqdm, given)

    def embed(
        self,
        prompts: GivenPrompt | Sequence[GivenPrompt],
        *,
        truncate_prompt_tokens: int | None = None,
        dimensions: int | None = None,
        pooling_params: PoolingParams | None = None,
        prompt_name: str | None = None,
        use_tqdm: bool = False,
        lora_request: LoRARequest | str | None = None,
    ) -> list[PoolingRequestOutput[EmbeddingOutput]]:
        """Give each text's vector. `prompt_name` picks one of the checkpoint's own prompts."""
        asked = pooling_params or PoolingParams()
        results = self.encode(
            prompts,
            asked if dimensions is None else replace(asked, dimensions=dimensions),
            pooling_task="embed",
            truncate_prompt_tokens=truncate_prompt_tokens,
            prompt_name=prompt_name,
            use_tqdm=use_tqdm,
            lora_request=lora_request,
        )
        return _with_outputs(results, lambda data: EmbeddingOutput(data.tolist()))

    def classify(
        self,
        prompts: GivenPrompt | Sequence[GivenPrompt],
        *,
        pooling_params: PoolingParams | None = None,
        **options: Any,
    ) -> list[PoolingRequestOutput[ClassificationOutput]]:
        """Give the probability of each label for each text. The options are those of `encode`."""
        results = self.encode(prompts, pooling_params, pooling_task="classify", **options)
        labels = self._pooling().labels
        return _with_outputs(results, lambda data: ClassificationOutput.of(data, labels))

    def encode(
        self,
        prompts: GivenPrompt | Sequence[GivenPrompt],
        pooling_params: PoolingParams | None = None,
        *,
        pooling_task: str | None = None,
        truncate_prompt_tokens: int | None = None,
        prompt_name: str | None = None,
        use_tqdm: bool = False,
        lora_request: LoRARequest | str | None = None,
    ) -> list[PoolingRequestOutput[PoolingOutput]]:
        """Give an array for each text. The tasks are embed, classify, token_embed and
        token_classify, and by default the model's own."""
        pooling, most = self._pooling(), self._builder.max_model_len
        asked = pooling_params or PoolingParams()
        if len({pooling_task, asked.task} - {None}) > 1:
            raise RequestError(f"the task is {pooling_task}, and pooling_params has {asked.task}")
        task = pooling.checked_task(pooling_task or asked.task)
        pooling.check_dimensions(asked.dimensions, self._builder.vector_size or 0)
        texts = [*map(_content_of, _batch_of(prompts))]
        cut = _truncation(truncate_prompt_tokens)
        encoded = [
            prompt  # A few at a time, since the limit on one request's tokens is the server's.
            for at in range(0, len(texts), _POOLED_AT_ONCE)
            for prompt in pooling.text_prompts(
                texts[at : at + _POOLED_AT_ONCE], most, cut, prompt_name
            )
        ]
        replies = self._pool(encoded, lora_request, use_tqdm, task)
        arrays = pooling.vectors(replies, asked.dimensions, asked.use_activation) if replies else []
        return [
            PoolingRequestOutput(str(reply.request.id), PoolingOutput(data), reply.request.prompt)
            for reply, data in zip(replies, arrays, strict=True)
        ]

    def score(
        self,
        queries: str | Sequence[str],
        documents: str | Sequence[str],
        /,
        *,
        truncate_prompt_tokens: int | None = None,
        instruction: str | None = None,
        chat_template: str | None = None,
        use_tqdm: bool = False,
        lora_request: LoRARequest | str | None = None,
    ) -> list[PoolingRequestOutput[ScoringOutput]]:
        """Score one query with each document, or each query with its own."""
        pooling, pairs = self._pooling(), paired(queries, documents)
        most, cut = self._builder.max_model_len, _truncation(truncate_prompt_tokens)
        if chat_template:
            pooling = pooling.with_template(given_template(chat_template))
        outputs = []
        for at in range(0, len(pairs), _POOLED_AT_ONCE):
            some = pairs[at : at + _POOLED_AT_ONCE]
            prompts = pooling.scoring_prompts(some, most, cut, instruction)
            replies = self._pool(prompts, lora_request, use_tqdm)
            for number, score in enumerate(pooling.scores(some, replies)):
                tokens = replies[number].request.prompt if pooling.task == "score" else []
                outputs.append(PoolingRequestOutput(str(at + number), ScoringOutput(score), tokens))
        return outputs

    def transcribe(
        self,
        audio: Audio | list[Audio],
        *,
        language: str | None = None,
        task: Literal["transcribe", "translate"] = "transcribe",
        prompt: str = "",
        word_timestamps: bool = False,
        lora_request: LoRARequest | str | None = None,
        **sampling: Any,
    ) -> list[Transcript]:
        """Transcribe each recording: a file's path or bytes, or a pair of samples and their rate.
        `sampling` has `temperature`, `seed` and the like."""
        if not (speech := self._text.speech):
            raise RequestError("the model does not transcribe; Whisper does")
        from ritorno.api.speech_model import SpeechOptions
        from ritorno.api.transcription import Transcription

        options = SpeechOptions(task, language, prompt, word_timestamps, sampling)
        sources = audio if isinstance(audio, list) else [audio]
        builder, numbers, done = self._builder_for(lora_request), {}, {}

        def start(number: int) -> Transcription:
            source = Path(given) if isinstance(given := sources[number], str) else given
            begin = partial(Transcription, speech, builder, options=options)
            numbers[new := _each(begin, [source], number, len(sources))[0]] = number
            return new

        def collect(transcription: Transcription) -> None:
            if transcription.is_done:
                done[numbers.pop(transcription)] = transcription.transcript()

        with self._one_call_at_a_time:
            drive_transcriptions(self._engine, map(start, range(len(sources))), collect)
        return [done[number] for number in range(len(sources))]

    def _pooling(self) -> PoolingModel:
        if not self._text.pooling:
            raise RequestError('the model generates; for its embeddings, give runner="pooling"')
        return self._text.pooling

    def _pool(
        self,
        prompts: Sequence[Prompt],
        lora: LoRARequest | str | None,
        show_progress: bool,
        task: str = "",
    ) -> list[Reply]:
        builder = self._builder_for(lora)
        replies = self._pooling().replies(prompts, builder, task=task) if prompts else []
        self._drive(replies, show_progress)
        for failure in filter(None, (reply.failure for reply in replies)):
            raise failure.as_error()
        return replies

    def _drive(self, replies: Sequence[Reply], show_progress: bool) -> None:
        with self._one_call_at_a_time, progress_bar("Running", len(replies), show_progress) as tick:
            drive(self._engine, replies, lambda delta: tick() if delta.finish_reason else None)

    def _run(
        self,
        prompts: Sequence[Prompt],
        params: Params,
        lora: Lora,
        show_progress: bool,
        conversations: Sequence[Conversation] = (),
    ) -> list[RequestOutput]:
        if params is None:
            params = self.get_default_sampling_params()
        if isinstance(params, SamplingParams):
            params = [params] * len(prompts)
        if len(params) != len(prompts):
            raise RequestError(f"there are {len(prompts)} prompts and {len(params)} SamplingParams")
        groups: list[list[Reply]] = []
        loras = [lora] * len(prompts) if isinstance(lora, LoRARequest | str | None) else lora
        if len(loras) != len(prompts):
            raise RequestError(f"there are {len(prompts)} prompts and {len(loras)} LoRARequests")
        # Parameters that a run of prompts shares are checked and prepared once.
        each = zip(prompts, params, loras, strict=True)
        for _, run in itertools.groupby(each, lambda one: (id(one[1]), one[2])):
            own_prompts, (shared, *_), (own_lora, *_) = zip(*run, strict=True)
            builder = self._builder_for(own_lora)
            _each(partial(builder.check, params=shared), own_prompts, len(groups), len(prompts))
            requests = builder.build(own_prompts, shared)
            choices = new_replies(requests, self._text.tokenizer, own_prompts[0].opens_message)
            groups += (choices[at : at + shared.n] for at in range(0, len(choices), shared.n))
        self._drive([reply for group in groups for reply in group], show_progress)
        outputs = []
        for prompt, group, conversation in itertools.zip_longest(prompts, groups, conversations):
            read = self._text.chat.message_of
            messages = [
                read(conversation, prompt, reply) if conversation else None for reply in group
            ]
            outputs.append(request_output(prompt.text, group, messages, self._text.tokenizer))
        return outputs


def _each(
    work: Callable[[Any], T], items: Sequence[Any], first: int = 0, total: int = 0
) -> list[T]:
    """Do the work on each prompt. Where there are several, an error says which it is about."""
    results = []
    for number, item in enumerate(items, first):
        try:
            results.append(work(item))
        except RequestError as problem:
            if (total or len(items)) == 1:
                raise
            raise RequestError(f"prompt {number}: {problem}", problem.param, problem.code) from None
    return results


def _with_outputs(
    results: Sequence[PoolingRequestOutput[PoolingOutput]], make: Callable[[Any], T]
) -> list[PoolingRequestOutput[T]]:
    return [
        PoolingRequestOutput(one.request_id, make(one.outputs.data), one.prompt_token_ids)
        for one in results
    ]


def _batch_of(prompts: Any) -> Sequence[GivenPrompt]:
    is_one = isinstance(prompts, str | Mapping) or (
        len(prompts) and isinstance(prompts[0], Integral)
    )
    return [prompts] if is_one else [*prompts]


def _content_of(given: GivenPrompt) -> str | Sequence[int]:
    content = content_in(given) if isinstance(given, Mapping) else given
    if not hasattr(content, "__len__"):
        raise RequestError(f"a prompt cannot be {content!r}", "prompt")
    return content if isinstance(content, str) else [*content]


def _truncation(tokens: int | None) -> Truncation | None:
    return None if tokens is None else Truncation(tokens, keeps_start=True)
