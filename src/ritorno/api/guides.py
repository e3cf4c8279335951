"""Makes a reply's guide from its grammar, its thinking budget and its barred tokens."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ritorno.api.barred_tokens import BarringGuide, Bars
from ritorno.api.requests import Prompt
from ritorno.core.errors import RequestError
from ritorno.core.messages import Failure, Guide
from ritorno.core.sampling_params import SamplingParams
from ritorno.text.dialects.description import ReasoningDialect, ThinkTags
from ritorno.text.dialects.reasoning import Start
from ritorno.text.grammars.cache import GrammarCache
from ritorno.text.grammars.guide import Grammar, GrammarGuide
from ritorno.text.grammars.messages import Vocabulary
from ritorno.text.grammars.source import PARAM, GrammarSource, grammar_source
from ritorno.text.tokenizer.tokenizer import Tokenizer

_OPENING_TOKENS = 3  # A template that opens or closes the thinking does so this near its end.


class ThinkingTokens(NamedTuple):
    start: int
    end: int


def thinking_tokens(
    dialect: ReasoningDialect | None, tokenizer: Tokenizer
) -> ThinkingTokens | None:
    """None unless the reasoning lies between two single tokens."""
    if not isinstance(dialect, ThinkTags):
        return None
    start, end = tokenizer.token_id(dialect.opening), tokenizer.token_id(dialect.closing)
    return None if start is None or end is None else ThinkingTokens(start, end)


@dataclass(frozen=True)
class _Thinking:
    """The tokens between which a reasoning model thinks, and the masks that hold meanwhile."""

    start: int
    end: int
    anything: bytes
    anything_but_eos: bytes
    only_end: bytes


class _Progress(NamedTuple):
    may_start: bool
    thought_tokens: int | None
    """None unless it is thinking."""


class Guides:
    def __init__(
        self,
        tokenizer: Tokenizer,
        vocab_size: int,
        eos_tokens: frozenset[int],
        thinking: ThinkingTokens | None,
        always_reasons: bool,
        schema_switches: frozenset[str] = frozenset(),
    ) -> None:
        """If it `always_reasons`, a grammar waits for the reasoning in a plain completion too."""
        self._tokenizer, self._vocab_size = tokenizer, vocab_size
        self._schema_switches = dict.fromkeys(schema_switches, True)
        self._has_eos, self._always_reasons = bool(eos_tokens), always_reasons
        self._grammars = GrammarCache(
            lambda: Vocabulary(tokenizer.definition(), vocab_size, eos_tokens)
        )
        self._thinking = None
        if thinking and max(thinking) < vocab_size:
            size = -(-vocab_size // 32) * 4
            anything = (1 << 8 * size) - 1
            masks = anything, anything - sum(1 << token for token in eos_tokens), 1 << thinking.end
            self._thinking = _Thinking(*thinking, *(one.to_bytes(size, "little") for one in masks))

    def maker(self, params: SamplingParams, client: int | None) -> Callable[[Prompt], Guide | None]:
        """Compile what the parameters ask for. The function returned makes a guide for a prompt."""
        budget = None if params.thinking_token_budget == -1 else params.thinking_token_budget
        if budget is not None and not self._thinking:
            raise RequestError(
                "thinking_token_budget needs a model that reasons between two single tokens, such "
                "as <think> and </think>; see --reasoning-parser",
                "thinking_token_budget",
            )
        constraint = params.structured_outputs
        source = (
            None if constraint is None else grammar_source({**constraint, **self._schema_switches})
        )
        bars = None
        if params.bad_words or params.allowed_token_ids is not None:
            bars = Bars(params, self._tokenizer, self._vocab_size)

        @functools.cache
        def grammar(outer: str | None) -> Grammar | None:
            if source:
                return self._compiled(source._replace(outer=outer), client)
            return self._compiled(GrammarSource("lark", outer), client) if outer else None

        def make(prompt: Prompt) -> Guide | None:
            compiled = grammar(prompt.grammar)
            guide: Guide | None = GrammarGuide(compiled) if compiled else None
            start = self._start(prompt, budget is not None)
            if self._thinking and start is not Start.IN_ANSWER and (guide or budget is not None):
                guide = _ThinkingGuide(guide, self._thinking, budget, start is Start.IN_REASONING)
            return BarringGuide(guide, bars) if bars else guide

        return make

    def _compiled(self, source: GrammarSource, client: int | None) -> Grammar:
        if not self._has_eos:
            raise RequestError("structured output needs a model with an eos token", PARAM)
        return self._grammars.compiled(source, client)

    def _start(self, prompt: Prompt, has_budget: bool) -> Start:
        if prompt.start:
            return prompt.start
        ending, thinking = list(prompt.tokens[-_OPENING_TOKENS:]), self._thinking
        if not thinking or thinking.end in ending or not (self._always_reasons or has_budget):
            return Start.IN_ANSWER
        return Start.IN_REASONING if thinking.start in ending else Start.BEFORE_REASONING


class _ThinkingGuide:
    """Lets a model think freely within its budget, and applies the grammar to the rest."""

    def __init__(
        self, answer: Guide | None, thinking: _Thinking, budget: int | None, has_started: bool
    ) -> None:
        self._answer, self._thinking, self._budget = answer, thinking, budget
        self._progress = _Progress(not has_started, 0 if has_started else None)
        # After each draft: the progress, and how many of the drafts so far belong to the answer.
        self._ahead: list[tuple[_Progress, int]] = []

    @property
    def failure(self) -> Failure | None:
        return self._answer.failure if self._answer else None

    @property
    def is_quick(self) -> bool:
        return not self._answer or self._answer.is_quick

    def advance(self, token: int) -> None:
        self._progress, is_answer = self._after(self._progress, token)
        self._ahead = []
        if self._answer and is_answer:
            self._answer.advance(token)

    def ask(self, drafts: Sequence[int] = ()) -> None:
        progress, self._ahead = self._progress, []
        answer_drafts: list[int] = []
        for token in drafts:
            progress, is_answer = self._after(progress, token)
            answer_drafts += [token] * is_answer
            self._ahead.append((progress, len(answer_drafts)))
        if self._answer:
            self._answer.ask(answer_drafts)

    def wait(self, seconds: float) -> bool:
        return not self._answer or self._answer.wait(seconds)

    def masks(self) -> list[bytes]:
        places = [(self._progress, 0), *self._ahead]
        answers = self._answer.masks() if self._answer else [self._thinking.anything] * len(places)
        return [self._mask(progress, answers[at]) for progress, at in places if at < len(answers)]

    def close(self) -> None:
        if self._answer:
            self._answer.close()

    def _after(self, progress: _Progress, token: int) -> tuple[_Progress, bool]:
        """The progress after a token, and whether that token is part of the answer."""
        if progress.thought_tokens is not None:
            has_ended = token == self._thinking.end
            return _Progress(False, None if has_ended else progress.thought_tokens + 1), False
        if progress.may_start and token == self._thinking.start:
            return _Progress(False, 0), False
        # Thinking cannot begin inside a grammar. With none, it may follow some whitespace.
        return _Progress(progress.may_start and not self._answer, None), True

    def _mask(self, progress: _Progress, answer_mask: bytes) -> bytes:
        thinking = self._thinking
        if progress.thought_tokens is None:
            if not progress.may_start:
                return answer_mask
            mask = bytearray(answer_mask)
            mask[thinking.start // 8] |= 1 << thinking.start % 8
            return bytes(mask)
        if self._budget is not None and progress.thought_tokens >= self._budget:
            return thinking.only_end
        return thinking.anything_but_eos if self._answer else thinking.anything
