"""Collects the rules of a grammar in llguidance's form of Lark."""

import json
from collections.abc import Callable, Iterable

from ritorno.core.errors import RequestError
from ritorno.core.request_limits import MAX_GRAMMAR_CHARACTERS

ANY_TEXT = "/(?s:.*)/"
Splitter = Callable[[str], list[str | int]]
"""Divides a text into the tokenizer's added tokens and the texts between them."""


def either(alternatives: Iterable[str]) -> str:
    return "(" + " | ".join(alternatives) + ")"


class Rules:
    def __init__(self, split: Splitter) -> None:
        self.split = split
        self._lines: list[str] = []
        self._names: dict[tuple[str, str], str] = {}
        self._count = self._characters = 0

    def literal(self, text: str) -> str:
        """An added token can be matched only by its id."""
        parts = self.split(text)
        return " ".join(f"<[{one}]>" if isinstance(one, int) else json.dumps(one) for one in parts)

    def new_name(self) -> str:
        self._count += 1
        return f"r{self._count}"

    def define(self, name: str, body: str) -> None:
        self._characters += len(body)
        if self._characters > MAX_GRAMMAR_CHARACTERS:
            message = f"the grammar of the tools is over {MAX_GRAMMAR_CHARACTERS:,} characters"
            raise RequestError(message, "tools")
        self._lines.append(f"{name}: {body.strip() or json.dumps('')}")

    def rule(self, body: str, attributes: str = "") -> str:
        if (body, attributes) not in self._names:
            name = self._names[body, attributes] = self.new_name()
            self.define(name + attributes, body)
        return self._names[body, attributes]

    def text_before(self, ending: str, text: str = ANY_TEXT) -> str:
        """A terminal, and then the ending. The text stops where the ending first occurs."""
        first, *rest = self.split(ending)
        if isinstance(first, int) or rest:  # No pattern matches an added token.
            return f"{self.rule(text)} {self.literal(ending)}"
        return self.rule(text, f"[suffix={json.dumps(first)}]")

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])
