"""Divides a reply, as it streams in, into its reasoning and its answer."""

import re
from enum import Enum, auto

from ritorno.text.dialects.cursor import Cursor, Mismatch, Reading
from ritorno.text.dialects.description import (
    JSON,
    CallDialect,
    Channels,
    ReasoningDialect,
    ThinkTags,
)
from ritorno.text.dialects.literals import LiteralReader
from ritorno.text.replies.events import Arguments, CallBegun, Event, Reasoning, Text

_RECIPIENT = re.compile(r"to=(?:functions\.)?([^\s<]+)")
_TAIL_CHARACTERS = 64  # A template that opens or closes the reasoning does so this near its end.


class Start(Enum):
    """Where a prompt leaves the model."""

    BEFORE_REASONING = auto()
    IN_REASONING = auto()
    IN_ANSWER = auto()


def start_after(prompt: str, dialect: ReasoningDialect) -> Start:
    tail = prompt[-_TAIL_CHARACTERS:].rstrip()
    if isinstance(dialect, Channels):
        opened, closed = dialect.reasoning_header + dialect.body, dialect.body
    else:
        opened, closed = (dialect.opening + dialect.label).rstrip(), dialect.closing
    if tail.endswith(opened):
        return Start.IN_REASONING
    return Start.IN_ANSWER if tail.endswith(closed) else Start.BEFORE_REASONING


class ReasoningReader:
    def __init__(
        self,
        dialect: ReasoningDialect,
        start: Start,
        calls: CallDialect | None = None,
        is_constrained: bool = False,
    ) -> None:
        """`calls` is given if the reply may call tools. A reply that a grammar holds always writes
        both tags, so nothing is guessed about it."""
        self.is_reasoning = start is Start.IN_REASONING
        self._calls, self._is_constrained = calls, is_constrained
        self._cursor = Cursor()
        self._events: list[Event] = []
        if isinstance(dialect, Channels):
            self._reading = self._read_messages(dialect, start)
        else:
            self._reading = self._read_tags(dialect, start)

    def feed(self, text: str, is_last: bool) -> list[Event]:
        self._cursor.feed(text, is_last)
        next(self._reading, None)
        events, self._events = self._events, []
        return events

    def _think(self, text: str) -> None:
        self._events.append(Reasoning(text))

    def _answer(self, text: str) -> None:
        self._events.append(Text(text))

    def _read_tags(self, tags: ThinkTags, start: Start) -> Reading[None]:
        cursor = self._cursor
        if start is Start.BEFORE_REASONING and (yield from cursor.accept(tags.opening)):
            self.is_reasoning = True
            if (yield from cursor.ahead(len(tags.label))) == tags.label:
                cursor.take(len(tags.label))
        elif start is Start.BEFORE_REASONING and tags.may_omit_opening and not self._is_constrained:
            held: list[str] = []  # Only a closing tag can show that this is reasoning.
            self.is_reasoning = bool((yield from cursor.until((tags.closing,), held.append)))
            (self._think if self.is_reasoning else self._answer)("".join(held))
        markup: tuple[str, ...] = ()
        if self.is_reasoning:
            if not (yield from self._read_thought(tags)):
                markup = (tags.closing,)
            self.is_reasoning = False
            yield from cursor.skip_space()
        if tags.answer_tags and (yield from cursor.accept(tags.answer_tags[0])):
            markup += (tags.answer_tags[1],)
            yield from cursor.skip_space()
        while found := (yield from cursor.until(markup, self._answer)):
            cursor.take(len(found))

    def _read_thought(self, tags: ThinkTags) -> Reading[bool]:
        """False if it ends with no closing tag, as when the model goes straight on to a call."""
        cursor, calls = self._cursor, None if self._is_constrained else self._calls
        markers = (tags.closing, calls.opening) if calls and calls.opening else (tags.closing,)
        while (found := (yield from cursor.until(markers, self._think))) != tags.closing:
            if not found or not calls:
                return False
            if (yield from cursor.sees(f"{found} {'[' if calls.is_list else calls.lead}")):
                return False
            self._think(cursor.take(len(found)))
        cursor.take(len(tags.closing))
        return True

    def _read_messages(self, channels: Channels, start: Start) -> Reading[None]:
        cursor = self._cursor
        header = channels.reasoning_header if self.is_reasoning else ""
        if start is Start.BEFORE_REASONING:
            header = yield from self._header(channels)
        while True:
            recipient = _RECIPIENT.search(header)
            if recipient and self._calls and self._calls.header and not self._calls.opening:
                self._events.append(CallBegun(recipient[1]))
                yield from self._read_arguments()
                header = ""
            self.is_reasoning = channels.reasoning_header.strip() in re.split(r"\s|(?=<\|)", header)
            sink = self._think if self.is_reasoning else self._answer
            ending = yield from cursor.until(channels.endings, sink)
            if ending != channels.endings[0]:
                return
            cursor.take(len(channels.endings[0]))
            self.is_reasoning = False
            yield from cursor.accept(channels.next_message)
            header = yield from self._header(channels)

    def _header(self, channels: Channels) -> Reading[str]:
        cursor = self._cursor
        pieces: list[str] = []
        if (yield from cursor.sees("<|")) or (yield from cursor.sees("to=")):
            yield from cursor.until((channels.body,), pieces.append)
            cursor.take(len(channels.body))
        return "".join(pieces)

    def _read_arguments(self) -> Reading[None]:
        def write(text: str) -> None:
            self._events.append(Arguments(text))

        try:
            yield from LiteralReader(self._cursor, JSON, write).arguments()
        except Mismatch:
            return
        yield from self._cursor.skip_space()
