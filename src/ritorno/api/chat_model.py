"""Turns a conversation into a prompt, and into replies that are read by the model's dialect."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from ritorno.api.guides import ThinkingTokens, thinking_tokens
from ritorno.api.prompts import Prompts, max_characters
from ritorno.api.requests import Prompt, RequestBuilder, salt_for
from ritorno.checkpoint.checkpoint import Checkpoint
from ritorno.core.config import EngineConfig
from ritorno.core.errors import RequestError
from ritorno.core.messages import FinishReason, TokenEvent
from ritorno.core.sampling_params import SamplingParams
from ritorno.text.chat.conversation import Conversation, Message
from ritorno.text.chat.messages import Media, Turn, checked_turns
from ritorno.text.chat.template import ChatTemplate
from ritorno.text.chat.template_input import TemplateInput
from ritorno.text.chat.template_traits import TemplateTraits
from ritorno.text.dialects.calls import CallReader
from ritorno.text.dialects.catalog import choose_dialect
from ritorno.text.dialects.description import Channels
from ritorno.text.dialects.reasoning import ReasoningReader, Start, start_after
from ritorno.text.dialects.reply_grammar import Answer, reply_grammar
from ritorno.text.replies.events import AssistantMessage, message_of
from ritorno.text.replies.reader import ReplyReader
from ritorno.text.replies.reply import Reply, new_replies
from ritorno.text.tokenizer.cache import TokenCache

_CONTINUATION_MARK = "qzcontinueqz"


class _Form:
    """One of the checkpoint's templates, and how a conversation is put to it."""

    def __init__(self, template: ChatTemplate, prompts: Prompts, config: EngineConfig) -> None:
        self.template = template
        self.traits = TemplateTraits(
            template, bool(prompts.markers), config.chat_template_content_format
        )
        # Earlier calls must suit the template, whatever a flag says about new ones.
        dialect = choose_dialect(template.source, None, None).calls
        if not dialect.signs and (own := config.tool_call_parser):
            dialect = choose_dialect("", own, None).calls
        self.input = TemplateInput(self.traits, dialect, prompts.markers)


class ChatModel:
    def __init__(self, config: EngineConfig, checkpoint: Checkpoint, prompts: Prompts) -> None:
        self._prompts, self._tokenizer = prompts, prompts.tokenizer
        self._default_variables = config.default_chat_template_kwargs or {}
        self._config = config
        self.template = ChatTemplate(checkpoint, config.chat_template)
        self._plain = self._for_tools = _Form(self.template, prompts, config)
        if not config.chat_template and (source := checkpoint.chat_templates.get("tool_use")):
            self._for_tools = _Form(self.template.with_source(source), prompts, config)
        self.dialect = choose_dialect(
            self._for_tools.template.source, config.tool_call_parser, config.reasoning_parser
        )
        self.thinking: ThinkingTokens | None = thinking_tokens(
            self.dialect.reasoning, self._tokenizer
        )
        markup = self._tokenizer.split_at_added(self.dialect.markup())
        self._hidden_tokens = self._tokenizer.special_tokens.difference(markup)

    def describe(self) -> str:
        """For the log at start-up."""
        if not self.template.source:
            return "there is no chat template, so only completions work"
        reasoning = self.dialect.reasoning.name if self.dialect.reasoning else "none"
        shown = ", described in the system prompt"
        if self._for_tools.traits.shows_tools:
            shown = ""
        calls = self.dialect.calls.name + shown
        if not self._knows_dialect(self._for_tools):
            calls = "refused, until --tool-call-parser names the template's form"
        return f"tool calls: {calls}; reasoning: {reasoning}"

    def ending_tokens(self) -> list[int]:
        """Those that end a reply in the dialect, whether or not the checkpoint lists them."""
        reasoning = self.dialect.reasoning
        endings = reasoning.endings[1:] if isinstance(reasoning, Channels) else ()
        return [token for one in endings if (token := self._tokenizer.token_id(one)) is not None]

    def template_reads(self, variable: str) -> bool:
        return variable in self.template.source or variable in self._for_tools.template.source

    def prompt(
        self,
        conversation: Conversation,
        max_model_len: int,
        reply_tokens: int = 1,
        only_counts: bool = False,
        template: str | None = None,
        client: int | None = None,
    ) -> Prompt:
        """`reply_tokens` is the room that truncation leaves. A `template` replaces the model's."""
        turns = checked_turns(conversation.messages, self._prompts.markers)
        media = [part for turn in turns for part in turn.parts if isinstance(part, Media)]
        form = self._for_tools if conversation.tools else self._plain
        if template:
            form = _Form(self.template.with_source(template), self._prompts, self._config)
        if conversation.callable_tools and not only_counts:
            self._require_tool_calls(form, conversation)
        text = self._render(form, conversation, turns, max_characters(max_model_len))
        prompt = self._prompts.of_text(
            text,
            max_model_len,
            conversation.add_special_tokens,
            media,
            conversation.media_options,
            only_counts or conversation.truncation is not None,
            self._token_cache,
            salt_for(client, conversation.cache_salt),
        )
        is_new = not conversation.continues_last_message
        prompt = replace(prompt, opens_message=is_new, cache_salt=conversation.cache_salt)
        return prompt.truncated(
            conversation.truncation, max_model_len - reply_tokens, self._tokenizer
        )

    def replies(
        self,
        conversation: Conversation,
        prompt: Prompt,
        params: SamplingParams,
        builder: RequestBuilder,
        must_fit: bool = False,
    ) -> list[Reply]:
        """One for each choice, whose deltas carry events."""
        start = self._start(conversation, prompt)
        if conversation.tool_choice == "required" and params.structured_outputs is not None:
            raise RequestError(
                "tool_choice requires a call, which leaves no answer for response_format or "
                "structured_outputs to hold; drop one, or make tool_choice auto",
                "tool_choice",
            )
        grammar = self._grammar(conversation, params, start)
        prompt = replace(prompt, grammar=grammar, start=start, **self._rewrites(prompt.tokens))
        requests = builder.build(prompt, params, must_fit)
        is_constrained = grammar is not None or params.structured_outputs is not None
        new_reader, hidden = self._readers(conversation, start, is_constrained)
        return new_replies(requests, self._tokenizer, prompt.opens_message, hidden, new_reader)

    def message_of(
        self, conversation: Conversation, prompt: Prompt, raw: Reply
    ) -> AssistantMessage:
        """Read a finished reply that was generated as plain text."""
        new_reader, hidden = self._readers(conversation, self._start(conversation, prompt), False)
        (reply,) = new_replies([raw.request], self._tokenizer, True, hidden, new_reader)
        for count, token in enumerate(raw.tokens, 1):
            last: FinishReason = "stop" if token in raw.request.stop_tokens else "length"
            reason = last if count == len(raw.tokens) else None
            if reply.add(TokenEvent(raw.request.id, token, None, reason, 0)).finish_reason:
                break
        return message_of(reply.whole().events)

    def _knows_dialect(self, form: _Form) -> bool:
        """A template that shows no tools gets them in a system prompt, which states the dialect."""
        is_named = self.dialect.calls.signs or self._config.tool_call_parser
        return bool(is_named or not form.traits.shows_tools)

    def _require_tool_calls(self, form: _Form, conversation: Conversation) -> None:
        if not self._knows_dialect(form):
            raise RequestError(
                "the chat template takes tools, but the form of its calls is not one that is "
                "known; name it with --tool-call-parser",
                "tools",
            )
        if conversation.tool_choice == "auto" and not self._config.enable_auto_tool_choice:
            message = (
                "tool_choice cannot be auto, since the server has --no-enable-auto-tool-choice"
            )
            raise RequestError(message, "tool_choice")

    def _start(self, conversation: Conversation, prompt: Prompt) -> Start:
        if not self.dialect.reasoning:
            return Start.IN_ANSWER
        start = start_after(prompt.text or "", self.dialect.reasoning)
        is_past = conversation.continues_last_message and start is Start.BEFORE_REASONING
        return Start.IN_ANSWER if is_past else start

    def _readers(
        self, conversation: Conversation, start: Start, is_constrained: bool
    ) -> tuple[Callable[[], ReplyReader], frozenset[int] | None]:
        """A maker of readers, and the special tokens that are no markup to them."""
        calls, reasoning = self.dialect.calls, self.dialect.reasoning
        schemas = {tool.name: tool.parameters for tool in conversation.callable_tools}
        earlier_calls = sum(len(one.get("tool_calls") or ()) for one in conversation.messages)

        def new_reader() -> ReplyReader:
            return ReplyReader(
                calls,
                ReasoningReader(reasoning, start, calls if schemas else None, is_constrained)
                if reasoning
                else None,
                CallReader(calls, schemas) if schemas else None,
                earlier_calls,
                one_call_only=not conversation.parallel_calls,
            )

        return new_reader, self._hidden_tokens if schemas or reasoning else None

    @cached_property
    def _token_cache(self) -> TokenCache:
        return TokenCache(self._tokenizer, self._plain.traits.sample)

    def _render(
        self, form: _Form, conversation: Conversation, turns: list[Turn], characters: int
    ) -> str:
        tools = [tool.definition for tool in conversation.tools]
        if form.traits.needs_descriptions:
            tools = [{**one, "function": _described(one["function"])} for one in tools]
        is_described = bool(tools) and not form.traits.shows_tools
        variables = {"tools": tools or None, **self._default_variables, **conversation.variables}
        if conversation.continues_last_message:
            turns[-1].parts = _marked(turns[-1].parts)
            variables["add_generation_prompt"] = False
        described = conversation.tools if is_described and conversation.callable_tools else ()
        messages: Sequence[Message] = form.input.messages(turns, described)
        text = form.template.render(messages, variables, characters)
        if not conversation.continues_last_message:
            return text
        if _CONTINUATION_MARK not in text:
            raise RequestError("the chat template does not show the last message", "messages")
        return text[: text.rindex(_CONTINUATION_MARK)]

    def _grammar(
        self, conversation: Conversation, params: SamplingParams, start: Start
    ) -> str | None:
        tools, constraint = conversation.callable_tools, params.structured_outputs
        has_channels = isinstance(self.dialect.reasoning, Channels)
        if self.thinking or (start is Start.BEFORE_REASONING and not has_channels):
            start = Start.IN_ANSWER  # The guide lets the model think, and not the grammar.
        answer: Answer = "constrained"
        if conversation.tool_choice == "required":
            answer = "none"
        elif constraint is not None:
            tools = tools if constraint.get("json") or constraint.get("json_object") else []
            if not tools and start is Start.IN_ANSWER:
                return None
        elif not any(tool.is_strict for tool in tools):
            return None
        else:
            answer = "free"
        repeats = conversation.parallel_calls and conversation.named_tool is None
        split = self._tokenizer.split_at_added
        return reply_grammar(self.dialect, split, tools, repeats, answer, start)

    def _rewrites(self, tokens: Sequence[int]) -> Mapping[str, Any]:
        """Templates drop earlier reasoning, and write earlier calls in their own way."""
        markers = [self.thinking.start] if self.thinking else []
        points: set[int] = set()
        if markers and markers[0] in tokens:
            points = {tokens.index(markers[0]), len(tokens) - 1 - tokens[::-1].index(markers[0])}
        if (opening := self._tokenizer.token_id(self.dialect.calls.opening)) is not None:
            markers.append(opening)
        if self.thinking:
            markers.append(self.thinking.end)
        return {"rewrite_positions": tuple(points), "rewrite_tokens": frozenset(markers)}


def _marked(parts: Sequence[str | Media]) -> list[str | Media]:
    if parts and isinstance(parts[-1], str):
        return [*parts[:-1], parts[-1] + _CONTINUATION_MARK]
    return [*parts, _CONTINUATION_MARK]


def _described(function: Mapping[str, Any]) -> Mapping[str, Any]:
    return function if function.get("description") else {**function, "description": ""}
