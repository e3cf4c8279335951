"""The user's side of a model that pools: texts and pairs in, and vectors, scores and labels out."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from ritorno.api.prompts import Prompts, max_characters
from ritorno.api.requests import Prompt, RequestBuilder
from ritorno.checkpoint.pooling import Pooling, Task
from ritorno.core.errors import ConfigError, RequestError
from ritorno.core.request_limits import MAX_REQUEST_TOKENS
from ritorno.ir.host_arrays import HostArray
from ritorno.text.chat.conversation import Truncation
from ritorno.text.chat.template import ChatTemplate
from ritorno.text.replies.reply import Reply, new_replies

Text = str | Sequence[int]

_TOKENIZED_AT_ONCE = 32
_PROMPT_NAMES = (
    ("query", "search_query"),
    ("document", "passage", "corpus", "search_document"),
    ("classification",),
    ("clustering",),
)
_TASKS = {
    "embed": "embeds texts",
    "score": "scores pairs of texts",
    "classify": "classifies texts",
    "token_classify": "classifies tokens",
}


@dataclass(frozen=True)
class PoolingParams:
    dimensions: int | None = None
    use_activation: bool | None = None
    """Whether a vector is normalized, and logits become probabilities. By default the checkpoint
    decides."""
    task: Task | None = None


class PoolingModel:
    def __init__(self, pooling: Pooling, prompts: Prompts, template: ChatTemplate) -> None:
        self.task, self.labels = pooling.task, pooling.labels
        self._pooling, self._prompts, self._tokenizer = pooling, prompts, prompts.tokenizer
        # As in vLLM and sentence-transformers, a reranker's template has these two roles.
        has_roles = "query" in template.source and "document" in template.source
        self._given_template, self._template = template, template if has_roles else None

    def with_template(self, source: str) -> "PoolingModel":
        return PoolingModel(self._pooling, self._prompts, self._given_template.with_source(source))

    def require_template(self) -> None:
        """A language model's two logits mean something only after the question that it learnt."""
        if self._pooling.score_tokens and not self._template:
            raise ConfigError(
                "the model scores by its logits, which needs the prompt that it was trained with, "
                "and its chat template has no query and document roles; give one with "
                "--chat-template"
            )

    def checked_task(self, asked: str | None, param: str = "task") -> Task:
        tasks = self._pooling.request_tasks
        if asked is None:
            return self._pooling.default_task or tasks[0]
        if asked not in tasks:
            message = f"the model {_TASKS[self.task]}, so its task cannot be {asked[:100]}"
            raise RequestError(f"{message}, only {' or '.join(tasks)}", param)
        return tasks[tasks.index(asked)]

    def check_dimensions(self, dimensions: int | None, width: int) -> None:
        """Only a Matryoshka model's vectors keep their meaning when they are cut."""
        allowed = self._pooling.matryoshka_dimensions
        if dimensions in (None, width):
            return
        if self.task != "embed":
            raise RequestError("dimensions is for a model that embeds", "dimensions")
        if allowed is None:
            raise RequestError(
                "dimensions needs a model that was trained for it, and this one's config does not "
                """say so; if it was, add --hf-overrides '{"is_matryoshka": true}'""",
                "dimensions",
            )
        if dimensions not in (allowed or range(1, width)):
            choices = f"one of {[*allowed]}" if allowed else f"from 1 to {width}"
            raise RequestError(f"dimensions must be {choices}, not {dimensions}", "dimensions")

    def prompt_for(self, input_type: str | None) -> str | None:
        """Name the checkpoint's prompt for a kind of text. It may have none for a usual kind."""
        if input_type is None or input_type in self._pooling.prompts:
            return input_type
        kind = next((names for names in _PROMPT_NAMES if input_type in names), None)
        if kind is None and self._pooling.prompts:
            return input_type  # It is refused, with the names that there are.
        return next((name for name in kind or () if name in self._pooling.prompts), None)

    def shortened(self, text: str, most: int, max_tokens: int) -> str:
        """Keep a text's first so many tokens, or with 0 all of them."""
        self._prompts.refuse_far_too_long(text, max_tokens, will_be_cut=True)
        return self._tokenizer.shortened(text, most) if most else text

    def describe(self) -> str:
        how = f", pooled by {' and '.join(self._pooling.modes)}" * (self.task != "token_classify")
        return f"it {_TASKS[self.task]}{how}"

    def text_prompts(
        self,
        texts: Sequence[Text],
        max_tokens: int,
        truncation: Truncation | None = None,
        prompt_name: str | None = None,
        add_special_tokens: bool = True,
    ) -> list[Prompt]:
        lead, unpooled = self._lead(prompt_name), 0
        if lead and not self._pooling.pools_prompt:
            own = self._tokenizer.encode(lead)
            unpooled = len(own) - (own[-1] in self._tokenizer.special_tokens)
        most = truncation.kept(max_tokens) if truncation else max_tokens

        def prompts() -> Iterator[Prompt]:
            for at in range(0, len(texts), _TOKENIZED_AT_ONCE):
                some = texts[at : at + _TOKENIZED_AT_ONCE]
                led = {one: self._cased(lead + one) for one in some if isinstance(one, str)}
                known = self._tokenizer.encode_short([*led.values()], add_special_tokens)
                for text in some:
                    if not isinstance(text, str):
                        yield Prompt(text).truncated(truncation, max_tokens, self._tokenizer)
                        continue
                    if (tokens := known.get(led[text])) is None or len(tokens) > most:
                        cut = self._encoded(max_tokens, truncation, add_special_tokens, led[text])
                        tokens = [*cut.tokens]
                    yield Prompt([*tokens], unpooled_tokens=unpooled)

        return _within_limits(prompts(), max_tokens)

    def scoring_prompts(
        self,
        pairs: Sequence[tuple[str, str]],
        max_tokens: int,
        truncation: Truncation | None = None,
        instruction: str | None = None,
    ) -> list[Prompt]:
        """An embedder has a prompt for each distinct query, and then for each distinct document."""
        if self.task == "embed":
            if instruction:
                raise RequestError("an instruction needs a reranker with a template", "instruction")
            prompts = []
            for side, name in enumerate(map(self.prompt_for, ("query", "document"))):
                texts = [*dict.fromkeys(pair[side] for pair in pairs)]
                prompts += self.text_prompts(texts, max_tokens, truncation, name)
            return prompts
        if self.task != "score":
            raise RequestError(f"the model {_TASKS[self.task]}, and gives no scores", "model")
        self.require_template()
        lead = instruction or self._lead(None)
        pair = partial(self._pair, max_tokens, truncation, lead)
        return _within_limits((pair(*one) for one in pairs), max_tokens)

    def replies(
        self, prompts: Sequence[Prompt], builder: RequestBuilder, priority: int = 0, task: str = ""
    ) -> list[Reply]:
        requests = builder.build_pooling(prompts, priority, task.startswith("token_"))
        return new_replies(requests, self._tokenizer)

    def vectors(
        self, replies: Sequence[Reply], dimensions: int | None = None, activate: bool | None = None
    ) -> Iterable[HostArray]:
        """Give each reply's vector or probabilities, which may have a row for each token."""
        if any(reply.request.pools_each_token for reply in replies):
            return (self._finished(reply.vector, dimensions, activate) for reply in replies)
        return self._finished([reply.vector for reply in replies], dimensions, activate)

    def _finished(
        self, rows: Sequence[HostArray], dimensions: int | None, activate: bool | None
    ) -> HostArray:
        values: HostArray = np.array(rows)[:, :dimensions]
        if self._pooling.score_tokens[1:]:
            values = values[:, :1] - values[:, 1:]
        if not (self._pooling.activates if activate is None else activate):
            return values
        problem = self._pooling.problem
        if self.task == "embed":
            values /= np.sqrt((values * values).sum(axis=1, keepdims=True)) + 1e-12
        elif problem == "single_label_classification" and values.shape[1] > 1:
            values = np.exp(values - values.max(axis=1, keepdims=True))
            values /= values.sum(axis=1, keepdims=True)
        elif problem != "regression":
            values = np.exp(-np.logaddexp(0, -values))
        return values

    def scores(
        self,
        pairs: Sequence[tuple[str, str]],
        replies: Sequence[Reply],
        activate: bool | None = None,
    ) -> list[float]:
        """An embedder's score is the cosine of the two vectors."""
        if self.task == "embed":
            rows = (one.astype(np.float64) for one in self.vectors(replies, activate=True))
            queries, documents = (
                {text: next(rows) for text in dict.fromkeys(pair[side] for pair in pairs)}
                for side in (0, 1)
            )
            return [float((queries[one] * documents[other]).sum()) for one, other in pairs]
        logits = [float(reply.vector[0] - sum(reply.vector[1:])) for reply in replies]
        if self._pooling.activates if activate is None else activate:
            return [math.exp(min(logit, 0)) / (1 + math.exp(-abs(logit))) for logit in logits]
        return logits

    def _lead(self, name: str | None) -> str:
        prompts, name = self._pooling.prompts, name or self._pooling.default_prompt
        if name is not None and name not in prompts:
            known = ", ".join(prompts) or "none"
            raise RequestError(
                f"the model has no prompt {name[:100]!r}; it has {known}", "prompt_name"
            )
        return prompts.get(name or "", "")

    def _pair(
        self, max_tokens: int, truncation: Truncation | None, lead: str, query: str, document: str
    ) -> Prompt:
        if not self._template:
            return self._encoded(max_tokens, truncation, True, lead + query, document)
        template = self._template

        def prompt_of(text: str) -> Prompt:
            said = {"system": lead, "query": query, "document": text}
            messages = [{"role": role, "content": one} for role, one in said.items()][not lead :]
            rendered = template.render(messages, {}, max_characters(max_tokens))
            return self._prompts.of_text(rendered, max_tokens, False, only_counts=bool(truncation))

        if truncation:  # Only the document is cut, since the score is read at the template's end.
            self._prompts.refuse_far_too_long(document, max_tokens, will_be_cut=True)
            most = truncation.kept(max_tokens)
            document = self._tokenizer.shortened(document, most, truncation.keeps_start)
        prompt = prompt_of(document)
        if truncation:
            tokens = self._tokenizer.encode(document, add_special_tokens=False)
            while tokens and (excess := len(prompt.tokens) - truncation.kept(max_tokens)) > 0:
                tokens = tokens[:-excess] if truncation.keeps_start else tokens[excess:]
                prompt = prompt_of(self._tokenizer.decode(tokens))
        return prompt

    def _encoded(
        self,
        max_tokens: int,
        truncation: Truncation | None,
        adds_special: bool,
        *texts: str,
    ) -> Prompt:
        for text in texts:
            self._prompts.refuse_far_too_long(text, max_tokens, will_be_cut=bool(truncation))
        lowered = [*map(self._cased, texts)]
        kept = min(truncation.kept(max_tokens), max_tokens + 1) if truncation else None
        keeps_start = not truncation or truncation.keeps_start
        tokens, types = self._tokenizer.encode_together(lowered, adds_special, kept, keeps_start)
        return Prompt(tokens, second_text=types.index(1) if 1 in types else None)

    def _cased(self, text: str) -> str:
        return text.lower() if self._pooling.lower_case else text


def paired(queries: str | Sequence[str], documents: str | Sequence[str]) -> list[tuple[str, str]]:
    """One query goes with every document, and several go with one each."""
    firsts, seconds = ([one] if isinstance(one, str) else [*one] for one in (queries, documents))
    if not all(isinstance(text, str) for text in firsts + seconds):
        raise RequestError("the queries and the documents must be texts", "documents")
    if not seconds or len(firsts) not in (1, len(seconds)):
        raise RequestError(
            f"there are {len(firsts):,} queries and {len(seconds):,} documents; give at least one "
            "document, and one query or as many as there are documents",
            "documents",
        )
    return list(zip(firsts * (len(seconds) // len(firsts)), seconds, strict=True))


def _within_limits(prompts: Iterable[Prompt], max_tokens: int) -> list[Prompt]:
    """Stops tokenizing at the first prompt that will be refused."""
    kept, tokens = [], 0
    for prompt in prompts:
        kept.append(prompt)
        if len(prompt.tokens) > max_tokens:
            break
        if (tokens := tokens + len(prompt.tokens)) > MAX_REQUEST_TOKENS:
            message = f"the texts have over {MAX_REQUEST_TOKENS:,} tokens together, the limit"
            raise RequestError(message, "input")
    return kept
