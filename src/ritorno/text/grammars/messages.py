"""What a grammar's process is sent, and what it answers.

It first gets a GrammarSource and answers with the first mask. After that it gets a Batch at a time,
and answers each of its Asks in order. An answer with an error is its last.
"""

from typing import NamedTuple


class Vocabulary(NamedTuple):
    tokenizer_json: str
    size: int
    eos_tokens: frozenset[int]


class Ask(NamedTuple):
    reply: int
    tokens: list[int]
    """Those of the reply that the process has not been sent before."""
    drafts: tuple[int, ...]


class Batch(NamedTuple):
    ended_replies: list[int]
    asks: list[Ask]


class Answer(NamedTuple):
    masks: tuple[bytes, ...] = ()
    """One after each draft, or if there were no drafts, the next token's."""
    cpu_seconds: float = 0
    memory_bytes: int = 0
    """What the process has come to need, beyond what it shares with the others."""
    error: str | None = None
