"""The prompts of a serving benchmark that come from a file."""

import itertools
import random
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec

from ritorno.core.errors import ConfigError
from ritorno.core.fields import convert, json_value, read_text
from ritorno.text.tokenizer.tokenizer import Tokenizer

# vLLM keeps the conversations within these lengths, so figures compare only if we do too.
_LEAST_TOKENS, _MOST_PROMPT_TOKENS, _MOST_TOKENS = 4, 1024, 2048


class Sample(NamedTuple):
    prompt: str
    output_tokens: int


class _Turn(msgspec.Struct):
    value: str


class _Conversation(msgspec.Struct):
    conversations: list[_Turn]


class _Custom(msgspec.Struct):
    prompt: str
    output_tokens: Annotated[int, msgspec.Meta(ge=1)] | None = None


def sharegpt(
    path: Path, tokenizer: Tokenizer, output_tokens: int | None, rng: random.Random
) -> Iterator[Sample]:
    """A conversation's first turn is the prompt, and its second gives the reply's length."""
    records = [convert(record, _Conversation, place) for place, record in _records(path)]
    for turns in (one.conversations for one in rng.sample(records, len(records))):
        if len(turns) >= 2:
            asked = len(tokenizer.encode(turns[0].value))
            answered = output_tokens or len(tokenizer.encode(turns[1].value))
            is_long_enough = asked >= _LEAST_TOKENS and (output_tokens or answered >= _LEAST_TOKENS)
            if is_long_enough and asked <= min(_MOST_PROMPT_TOKENS, _MOST_TOKENS - answered):
                yield Sample(turns[0].value, answered)


def custom(path: Path, output_tokens: int, rng: random.Random) -> Iterator[Sample]:
    """With `output_tokens` of -1, each record gives its own."""
    samples = []
    for place, record in _records(path):
        one = convert(record, _Custom, place)
        if not (length := one.output_tokens if output_tokens == -1 else output_tokens):
            raise ConfigError(f"{place} has no output_tokens, and --custom-output-len is -1")
        samples.append(Sample(one.prompt, length))
    return iter(rng.sample(samples, len(samples)))


def take(samples: Iterator[Sample], count: int, may_repeat: bool) -> Sequence[Sample]:
    if not (taken := [*itertools.islice(samples, count)]):
        raise ConfigError("--dataset-path has no prompt that can be used")
    return [*itertools.islice(itertools.cycle(taken), count)] if may_repeat else taken


def _records(path: Path) -> Iterator[tuple[str, object]]:
    """Read a JSON array or JSON Lines. Each record comes with its place, for messages."""
    text = read_text(path, ConfigError)
    if text.lstrip().startswith("["):
        records = json_value(text, str(path))
        assert isinstance(records, list)
        yield from ((f"record {at} of {path}", one) for at, one in enumerate(records, 1))
        return
    for number, line in enumerate(text.replace("\r", "\n").split("\n"), 1):
        if line.strip():
            yield (place := f"line {number} of {path}"), json_value(line, place)
