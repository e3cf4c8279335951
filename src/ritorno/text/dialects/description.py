"""The terms in which a dialect is described.

Whitespace in a description is what the model's template writes. A reader takes any in its place.
"""

from dataclasses import dataclass
from enum import Enum, auto


class Slot(Enum):
    """A part of a call that varies."""

    NAME = auto()
    ID = auto()
    """The model's own label for the call, which clients never see."""
    ARGUMENTS = auto()
    OBJECT = auto()
    """A JSON object that holds both the name and the arguments."""


Piece = str | Slot


@dataclass(frozen=True)
class Literals:
    """Arguments written as literals of a language. The defaults are JSON's."""

    opening: str = "{"
    closing: str = "}"
    assign: str = ": "
    """Between an argument's name and its value. Nested objects have `colon`."""
    colon: str = ": "
    comma: str = ", "
    raw_quote: str | None = None
    """What surrounds a string that has no escapes. Keys then have no quotes, and are sorted."""
    true: str = "true"
    false: str = "false"
    null: str = "null"


JSON = Literals()


@dataclass(frozen=True)
class Tags:
    """Each argument between tags. A string is written bare, so its type may need the schema."""

    before_key: str
    before_value: str
    after_value: str
    after_argument: str = ""
    before_literal: str = ""
    """If there is one, it stands for `before_value` where the value is JSON, and not a string."""

    def before(self, is_string: bool) -> str:
        return self.before_value if is_string else self.before_literal or self.before_value


@dataclass(frozen=True)
class Elements:
    """Each argument is an element of its name, and so is each member of an object within it."""

    mark: str
    """It stands before every tag."""
    item: str = "item"
    """The name of a list's elements."""

    @property
    def start(self) -> str:
        return f"{self.mark}<"

    @property
    def end(self) -> str:
        return f"{self.mark}</"

    def opening(self, key: str) -> str:
        return f"{self.start}{key}>"


Syntax = Literals | Tags | Elements


@dataclass(frozen=True)
class CallDialect:
    """A reply holds sections. Each is `opening`, one or more calls, and `closing`."""

    name: str
    signs: tuple[str, ...]
    """A chat template that holds one of these texts speaks the dialect."""
    opening: str
    """If it is empty, the calls are the whole reply, and must be to declared tools."""
    call: tuple[Piece, ...]
    closing: str = ""
    arguments: Syntax = JSON
    between_calls: str | None = None
    """None if each call has a section of its own."""
    between_sections: str = ""
    is_list: bool = False
    """Whether a section's calls stand between square brackets."""
    arguments_key: str = "arguments"
    optional_opening: str = ""
    id_format: str = "call_{random}"
    """It may also name the tool's `name`, and the call's `index` in the conversation."""
    id_pattern: str = "(?s).*"
    """What the template demands of the ids of earlier calls."""
    header: tuple[Piece, ...] = ()
    """With `Channels`, what begins a message that holds a call."""

    @property
    def lead(self) -> str:
        """The first fixed text of a call, or nothing if a call begins with its name."""
        first = next(piece for piece in self.call if isinstance(piece, Slot) or piece.strip())
        return first if isinstance(first, str) else "{" * (first is Slot.OBJECT)


@dataclass(frozen=True)
class ThinkTags:
    """Reasoning between two tags, at the start of the reply."""

    name: str
    signs: tuple[str, ...]
    opening: str = "<think>"
    closing: str = "</think>"
    label: str = ""
    """What follows the opening and is not reasoning."""
    may_omit_opening: bool = False
    answer_tags: tuple[str, str] | None = None


@dataclass(frozen=True)
class Channels:
    """A reply of several messages, each with a header that says whom it is for."""

    name: str
    signs: tuple[str, ...]
    reasoning_header: str
    answer_header: str
    endings: tuple[str, ...]
    """The first ends a message that another follows. The others end the reply."""
    next_message: str = "<|start|>assistant"
    body: str = "<|message|>"


ReasoningDialect = ThinkTags | Channels


@dataclass(frozen=True)
class Dialect:
    calls: CallDialect
    reasoning: ReasoningDialect | None

    def markup(self) -> str:
        """All of its fixed text. A special token that occurs here must reach the readers."""
        parts = self.calls, self.calls.arguments, self.reasoning
        values = [value for part in parts if part for value in vars(part).items()]
        groups = (value for key, value in values if key not in ("name", "signs"))
        texts = (one for group in groups for one in (group if type(group) is tuple else [group]))
        return " ".join(text for text in texts if isinstance(text, str))
