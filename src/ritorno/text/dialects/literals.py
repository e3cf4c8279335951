"""Turns a literal into JSON as it streams in, whether it is JSON, Python or in Gemma's form."""

import json
import re

from ritorno.core.request_limits import MAX_NESTING
from ritorno.text.dialects.cursor import Cursor, Mismatch, Reading, Sink
from ritorno.text.dialects.description import JSON, Literals

_WORDS = {"True": "true", "False": "false", "None": "null"}
_JSON_WORD = re.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_KEY_ENDS, _WORD_ENDS = re.compile(r"[:=,{}()\[\]<\n]"), re.compile(r"[,})\]<\n]")
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}
_LAST_CODE_POINT = 0x10FFFF
_TYPE_BY_FIRST_CHARACTER = {"{": "object", "[": "array", '"': "string", "n": "null"}
_TYPE_BY_FIRST_CHARACTER |= {"t": "boolean", "f": "boolean"}


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def escaped(text: str) -> str:
    return quoted(text)[1:-1]


def whole_literal(text: str) -> str | None:
    """The JSON of a text that is one literal and nothing more."""
    pieces: list[str] = []

    def read() -> Reading[None]:
        yield from LiteralReader(cursor, JSON, pieces.append).value()
        if (yield from cursor.next_mark()):
            raise Mismatch

    (cursor := Cursor()).feed(text, is_last=True)
    try:
        next(read(), None)
    except Mismatch:
        return None
    return "".join(pieces)


def typed_literal(text: str, types: frozenset[str] | None) -> str:
    """A bare value is a string, unless it is a literal of a type that the schema allows."""
    literal = whole_literal(text)
    kind = _TYPE_BY_FIRST_CHARACTER.get(literal[0], "number") if literal else "string"
    is_meant = types is None or kind in types or "string" not in types
    return literal if literal and kind != "string" and is_meant else quoted(text)


class LiteralReader:
    def __init__(self, cursor: Cursor, syntax: Literals, write: Sink) -> None:
        self._cursor, self._syntax, self._write = cursor, syntax, write

    def arguments(self) -> Reading[None]:
        syntax = self._syntax
        yield from self._cursor.expect(syntax.opening)
        yield from self._items(syntax.closing, syntax.assign, 1)

    def value(self, depth: int = 0) -> Reading[None]:
        cursor = self._cursor
        if depth >= MAX_NESTING:
            raise Mismatch
        if (yield from cursor.accept("{")):
            yield from self._items("}", ":", depth + 1)
        elif (yield from cursor.accept("[")):
            yield from self._items("]", None, depth + 1)
        elif (yield from cursor.accept("(")):
            yield from self._items(")", None, depth + 1)
        elif not (yield from self._string()):
            word = yield from cursor.word(_WORD_ENDS)
            if not (yield from cursor.ahead(1)) and depth:
                self._write(word)
                raise Mismatch  # The reply broke off inside it.
            word = _WORDS.get(word, word)
            self._write(word if _JSON_WORD.fullmatch(word) else quoted(word))

    def _items(self, closing: str, assign: str | None, depth: int) -> Reading[None]:
        """The rest of an object, or with no `assign`, of an array."""
        cursor, is_first = self._cursor, True
        self._write("{" if assign else "[")
        while not (yield from cursor.accept(closing)):
            self._write("" if is_first else ", ")
            is_first = False
            if assign:
                if not (yield from self._string()):
                    self._write(quoted((yield from cursor.word(_KEY_ENDS))))
                yield from cursor.expect(assign)
                self._write(": ")
            yield from self.value(depth)
            if not (yield from cursor.accept(",")) and not (yield from cursor.sees(closing)):
                raise Mismatch
        self._write("}" if assign else "]")

    def _string(self) -> Reading[bool]:
        cursor, raw_quote = self._cursor, self._syntax.raw_quote
        for quote in (raw_quote, '"', "'"):
            if quote and (yield from cursor.accept(quote)):
                break
        else:
            return False
        self._write('"')
        is_python = quote == "'" or self._syntax.assign == "="
        markers = (quote,) if quote == raw_quote else (quote, "\\")
        while marker := (yield from cursor.until(markers, lambda text: self._write(escaped(text)))):
            cursor.take(len(marker))
            if marker != quote:
                self._write((yield from self._escape()))
            # Templates write Python strings without escaping the quotes inside them.
            elif is_python and (yield from cursor.next_mark()) not in ",:)]}":
                self._write(escaped(quote))
            else:
                self._write('"')
                return True
        raise Mismatch

    def _escape(self) -> Reading[str]:
        cursor = self._cursor
        letter = yield from cursor.ahead(1)
        if count := _HEX_DIGITS.get(letter):
            digits = yield from cursor.ahead(count, 1)
            if re.fullmatch("[0-9a-fA-F]" * count, digits) and int(digits, 16) <= _LAST_CODE_POINT:
                cursor.take(1 + count)
                return json.dumps(chr(int(digits, 16)))[1:-1]
        elif letter == "'":
            return cursor.take(1)
        elif letter and letter in '"\\/bfnrt':
            return "\\" + cursor.take(1)
        return "\\\\"  # As in Python, a backslash that escapes nothing stands for itself.
