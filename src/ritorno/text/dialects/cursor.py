"""Lets a parser of streamed text be written as if it had the whole text.

A parser is a generator that yields whenever it needs more text. It never decides on less than it
would see in the whole, so where the text is cut cannot matter.
"""

import functools
import re
from collections.abc import Callable, Generator
from typing import TypeVar

from ritorno.text.replies.stop_strings import StopStrings

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], object]

_NOT_SPACE = re.compile(r"\S")


class Mismatch(Exception):
    """The text is not what the dialect has at this point."""


@functools.cache
def _finders(markers: tuple[str, ...]) -> tuple[re.Pattern[str], StopStrings]:
    return re.compile("|".join(map(re.escape, markers)) or "(?!)"), StopStrings(markers)


class Cursor:
    def __init__(self) -> None:
        self._text, self._at, self._is_last = "", 0, False
        self.taken: list[str] | None = None
        """While it is a list, it collects what is taken, for a parser that may yet give up."""

    def feed(self, text: str, is_last: bool) -> None:
        self._text, self._at, self._is_last = self._text[self._at :] + text, 0, is_last

    def take(self, count: int) -> str:
        text = self._text[self._at : self._at + count]
        self._at += len(text)
        if self.taken is not None:
            self.taken.append(text)
        return text

    def ahead(self, count: int, offset: int = 0) -> Reading[str]:
        """The next characters, or fewer at the end of the text."""
        while len(self._text) < self._at + offset + count and not self._is_last:
            yield
        return self._text[self._at + offset : self._at + offset + count]

    def distance_to(self, pattern: re.Pattern[str], offset: int = 0) -> Reading[int]:
        """How far the next character that matches is, or the end of the text."""
        while not (match := pattern.search(self._text, self._at + offset)):
            offset = len(self._text) - self._at
            if self._is_last:
                return offset
            yield
        return match.start() - self._at

    def next_mark(self) -> Reading[str]:
        """The next character that is not whitespace, if there is one."""
        return (yield from self.ahead(1, (yield from self.distance_to(_NOT_SPACE))))

    def skip_space(self) -> Reading[None]:
        self.take((yield from self.distance_to(_NOT_SPACE)))

    def sees(self, literal: str) -> Reading[int]:
        """The length of the literal if it is next, with any whitespace before words and tags."""
        offset = 0
        for word in literal.replace("><", "> <").split():
            offset = yield from self.distance_to(_NOT_SPACE, offset)
            for character in word:
                if (yield from self.ahead(1, offset)) != character:
                    return 0
                offset += 1
        return offset

    def accept(self, literal: str) -> Reading[bool]:
        return bool(self.take((yield from self.sees(literal))))

    def expect(self, literal: str) -> Reading[None]:
        if literal.strip() and not (yield from self.accept(literal)):
            raise Mismatch

    def word(self, ends: re.Pattern[str]) -> Reading[str]:
        """Take all up to a character that matches. It must be more than whitespace."""
        yield from self.skip_space()
        if not (word := self.take((yield from self.distance_to(ends))).strip()):
            raise Mismatch
        return word

    def until(self, markers: tuple[str, ...], sink: Sink) -> Reading[str | None]:
        """Pass text on as it comes, up to the first of the markers, which is returned and not
        taken. None at the end of the text."""
        pattern, partial = _finders(markers)
        while not (match := pattern.search(self._text, self._at)):
            rest = self._text[self._at :]
            if text := self.take(len(rest) if self._is_last else partial.safe_length(rest)):
                sink(text)
            if self._is_last:
                return None
            yield
        if text := self.take(match.start() - self._at):
            sink(text)
        return match[0]
