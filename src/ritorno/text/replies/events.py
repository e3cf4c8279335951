"""What a reply says, in terms that belong to no protocol and to no model's markup."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby


@dataclass(frozen=True, slots=True)
class Text:
    text: str


@dataclass(frozen=True, slots=True)
class Reasoning:
    text: str


@dataclass(frozen=True, slots=True)
class CallBegun:
    name: str
    id: str = ""


@dataclass(frozen=True, slots=True)
class Arguments:
    """More of the JSON object of the call that was begun last."""

    text: str


Event = Text | Reasoning | CallBegun | Arguments


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str
    """A JSON object, unless the model broke off or left its dialect."""

    @property
    def is_finished(self) -> bool:
        return are_whole(self.arguments)


@dataclass(frozen=True)
class AssistantMessage:
    reasoning: str
    content: str
    calls: list[ToolCall]


def are_whole(arguments: str) -> bool:
    """The readers never close arguments that broke off, so only those of a whole call are JSON."""
    try:
        json.loads(arguments, parse_int=str)
    except (ValueError, RecursionError):
        return False
    return True


def joined(events: Iterable[Event]) -> list[Event]:
    """Join neighbouring pieces of the same kind."""
    whole: list[Event] = []
    for kind, run in groupby(events, type):
        if kind is CallBegun:
            whole += run
        elif text := "".join(one.text for one in run if not isinstance(one, CallBegun)):
            whole.append(kind(text))
    return whole


def message_of(events: Iterable[Event]) -> AssistantMessage:
    reasoning, content = [], []
    calls: list[tuple[CallBegun, list[str]]] = []
    for event in events:
        match event:
            case Reasoning(text):
                reasoning.append(text)
            case Text(text):
                content.append(text)
            case CallBegun():
                calls.append((event, []))
            case Arguments(text):
                calls[-1][1].append(text)
    whole_calls = [ToolCall(call.id, call.name, "".join(pieces)) for call, pieces in calls]
    return AssistantMessage("".join(reasoning), "".join(content), whole_calls)
