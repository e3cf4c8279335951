"""Turns a reply's text into events, by its model's dialect."""

import uuid
from collections.abc import Callable

from ritorno.text.chat.template_input import call_id
from ritorno.text.dialects.calls import CallReader
from ritorno.text.dialects.description import CallDialect
from ritorno.text.dialects.reasoning import ReasoningReader
from ritorno.text.replies.events import CallBegun, Event, Text, joined

Release = Callable[[str, bool], tuple[str, bool]]
"""Takes more of the answer and whether that is all. Gives what may be sent, and whether a stop
string has ended the reply."""


class ReplyReader:
    """Reasoning is set apart first, so stop strings and calls are sought only in the answer."""

    def __init__(
        self,
        dialect: CallDialect,
        reasoning: ReasoningReader | None,
        calls: CallReader | None,
        earlier_calls: int = 0,
        one_call_only: bool = False,
    ) -> None:
        self.calls = 0
        self.has_ended = False
        """Set by a stop string, or by a call beyond the one that was allowed."""
        self._dialect, self._reasoning, self._calls = dialect, reasoning, calls
        self._earlier_calls, self._one_call_only = earlier_calls, one_call_only

    @property
    def is_reasoning(self) -> bool:
        return self._reasoning is not None and self._reasoning.is_reasoning

    def feed(self, text: str, is_last: bool, release: Release) -> list[Event]:
        parts = self._reasoning.feed(text, is_last) if self._reasoning else [Text(text)]
        events: list[Event] = []
        for part in joined(parts):
            if not self.has_ended:
                events += self._answer(part.text, False, release) if type(part) is Text else [part]
        if is_last and not self.has_ended:
            events += self._answer("", True, release)
        return self._with_ids(joined(events))

    def _answer(self, text: str, is_last: bool, release: Release) -> list[Event]:
        text, self.has_ended = release(text, is_last)
        return self._calls.feed(text, is_last or self.has_ended) if self._calls else [Text(text)]

    def _with_ids(self, events: list[Event]) -> list[Event]:
        for at, event in enumerate(events):
            if isinstance(event, CallBegun):
                if self.calls and self._one_call_only:
                    self.has_ended = True
                    return events[:at]
                index, self.calls = self._earlier_calls + self.calls, self.calls + 1
                new_id = call_id(self._dialect, uuid.uuid4().hex, event.name, index)
                events[at] = CallBegun(event.name, new_id)
        return events
