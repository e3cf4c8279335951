"""Finds the tool calls in an answer as it streams in.

Text that begins like a call stays text if it goes wrong before the arguments. From there on the
call has been announced, so arguments that go wrong are left unfinished, and the rest is text.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

from ritorno.text.dialects.cursor import Cursor, Mismatch, Reading
from ritorno.text.dialects.description import JSON, CallDialect, Elements, Literals, Slot, Tags
from ritorno.text.dialects.elements import ElementReader
from ritorno.text.dialects.literals import (
    LiteralReader,
    escaped,
    quoted,
    typed_literal,
    whole_literal,
)
from ritorno.text.grammars.schemas import allowed_types, property_schema
from ritorno.text.replies.events import Arguments, CallBegun, Event, Text

_NAME = re.compile(r"[\w.:/@ -]{1,256}")


class CallReader:
    def __init__(self, dialect: CallDialect, schemas: Mapping[str, Mapping[str, Any]]) -> None:
        """`schemas` has the parameters of each declared tool, by its name."""
        self._dialect, self._schemas = dialect, schemas
        self._cursor = Cursor()
        self._events: list[Event] = []
        self._space: list[str] = []  # Held back, since the space before a call is markup.
        self._has_called = False
        self._reading = self._read()

    def feed(self, text: str, is_last: bool) -> list[Event]:
        self._cursor.feed(text, is_last)
        next(self._reading, None)
        events, self._events = self._events, []
        return events

    def _read(self) -> Reading[None]:
        opening = self._dialect.opening
        if not opening and not self._dialect.header:
            yield from self._section()
        while (yield from self._cursor.until((opening,) if opening else (), self._say)):
            yield from self._section()
        if not self._has_called:
            self._events.append(Text("".join(self._space)))

    def _say(self, text: str) -> None:
        if visible := text.rstrip():
            self._events.append(Text("".join(self._space) + visible))
            self._space.clear()
        self._space.append(text[len(visible) :])

    def _write(self, text: str) -> None:
        self._events.append(Arguments(text))

    def _section(self) -> Reading[None]:
        cursor, dialect = self._cursor, self._dialect
        cursor.taken = []
        try:
            cursor.take(len(dialect.opening))
            yield from cursor.accept(dialect.optional_opening)
            is_list = False
            if dialect.is_list or Slot.OBJECT in dialect.call:
                is_list = yield from cursor.accept("[")
            if dialect.is_list and not is_list and not dialect.lead:
                raise Mismatch
            while True:
                yield from self._call()
                cursor.taken = []
                separator = "," if is_list else dialect.between_calls or ""
                has_more = yield from cursor.accept(separator)
                if separator.isspace() and not dialect.lead:  # A name is next, or else a tag.
                    has_more = (yield from cursor.next_mark()) not in "<"
                if not ((yield from cursor.sees(dialect.lead)) if dialect.lead else has_more):
                    break
            yield from cursor.accept("]" * is_list)
            yield from cursor.accept(dialect.closing)
            yield from cursor.skip_space()
        except Mismatch:
            self._say("".join(cursor.taken or ()))
        cursor.taken = None

    def _call(self) -> Reading[None]:
        cursor, dialect, name = self._cursor, self._dialect, ""
        for at, piece in enumerate(dialect.call):
            if isinstance(piece, str):
                yield from cursor.expect(piece)
            elif piece is Slot.OBJECT:
                yield from self._object()
            elif piece is not Slot.ARGUMENTS:
                word = yield from cursor.word(_end_of_word(dialect, at))
                name = word if piece is Slot.NAME else name
            elif isinstance(syntax := dialect.arguments, Tags):
                if (yield from cursor.next_mark()) != "<":
                    raise Mismatch
                self._begin(name)
                yield from self._tagged(syntax, self._schemas.get(name, {}))
            elif isinstance(syntax, Elements):
                if not (yield from cursor.sees(syntax.mark)):
                    raise Mismatch
                self._begin(name)
                schema = self._schemas.get(name, {})
                yield from ElementReader(cursor, syntax, schema, self._write).arguments()
            else:
                if not (yield from cursor.sees(syntax.opening)):
                    raise Mismatch
                self._begin(name)
                yield from LiteralReader(cursor, syntax, self._write).arguments()

    def _begin(self, name: str) -> None:
        may_be_unknown = self._dialect.opening and _NAME.fullmatch(name)
        if name not in self._schemas and not may_be_unknown:
            raise Mismatch
        self._events.append(CallBegun(name))
        self._has_called, self._cursor.taken = True, None

    def _object(self) -> Reading[None]:
        """The name and the arguments may come in either order."""
        cursor, name, early, has_begun = self._cursor, None, "{}", False
        yield from cursor.expect("{")
        while not (yield from cursor.accept("}")):
            if has_begun and (yield from cursor.next_mark()) != '"':
                return  # The call is whole, and only its last brace is missing.
            key = yield from self._text()
            yield from cursor.expect(":")
            if key == "name":
                name = yield from self._text()
            elif key in ("arguments", "parameters") and not has_begun:
                if (yield from cursor.next_mark()) != "{":
                    early = yield from self._literal()
                    early = "{}" if early == "null" else _object_in(early)
                elif name is None:
                    early = yield from self._literal()
                else:
                    self._begin(name)
                    has_begun = True
                    yield from LiteralReader(cursor, JSON, self._write).arguments()
            elif key in ("id", "type") or has_begun:
                yield from self._literal()
            else:
                raise Mismatch
            yield from cursor.accept(",")
        if not has_begun:
            self._begin(name or "")
            self._write(early)

    def _literal(self) -> Reading[str]:
        pieces: list[str] = []
        yield from LiteralReader(self._cursor, JSON, pieces.append).value()
        return "".join(pieces)

    def _text(self) -> Reading[str]:
        if (yield from self._cursor.next_mark()) not in ('"', "'"):
            raise Mismatch
        return str(json.loads((yield from self._literal())))

    def _tagged(self, tags: Tags, schema: Mapping[str, Any]) -> Reading[None]:
        cursor, separator = self._cursor, ""
        key_end = re.compile(f"[\n{re.escape(tags.before_value[0])}]")
        self._write("{")
        while (yield from cursor.accept(tags.before_key)):
            key = yield from cursor.word(key_end)
            types = allowed_types(schema, property_schema(schema, schema, key))
            if tags.before_literal and (yield from cursor.accept(tags.before_literal)):
                types = None
            else:
                yield from cursor.expect(tags.before_value)
                types = frozenset({"string"}) if tags.before_literal else types
            if tags.before_value.endswith("\n") and (yield from cursor.ahead(1)) == "\n":
                cursor.take(1)
            self._write(f"{separator}{quoted(key)}: ")
            separator = ", "
            yield from self._tagged_value(tags, types)
        mark = yield from cursor.next_mark()
        # Anything but a closing tag may be the start of an argument that was cut off.
        if mark != "<" or not (yield from cursor.sees("</")):
            raise Mismatch
        self._write("}")

    def _tagged_value(self, tags: Tags, types: frozenset[str] | None) -> Reading[None]:
        cursor, is_string = self._cursor, types == frozenset({"string"})
        pieces: list[str] = []
        sink = (lambda text: self._write(escaped(text))) if is_string else pieces.append
        self._write('"' * is_string)
        while ending := (
            yield from cursor.until((tags.after_value, tags.after_value.strip()), sink)
        ):
            cursor.take(len(ending))
            if (yield from cursor.next_mark()) in "<":
                self._write('"' if is_string else typed_literal("".join(pieces), types))
                return
            sink(ending)  # No tag follows, so it is part of the value.
        self._write("" if is_string else quoted("".join(pieces))[:-1])
        raise Mismatch


def _end_of_word(dialect: CallDialect, at: int) -> re.Pattern[str]:
    following = dialect.call[at + 1]
    if not isinstance(following, str):
        syntax = dialect.arguments
        following = syntax.opening if isinstance(syntax, Literals) else "<"
    return re.compile(f"[<\n{re.escape(following[0])}]")


def _object_in(string: str) -> str:
    """Some models write the arguments as a string that holds their JSON."""
    found = whole_literal(json.loads(string)) if string.startswith('"') else None
    if not found or not found.startswith("{"):
        raise Mismatch
    return found.encode(errors="backslashreplace").decode()
