"""Turns arguments that are nested elements into JSON as they stream in."""

import re

from ritorno.core.request_limits import MAX_NESTING
from ritorno.text.dialects.cursor import Cursor, Mismatch, Reading, Sink
from ritorno.text.dialects.description import Elements
from ritorno.text.dialects.literals import escaped, quoted, typed_literal
from ritorno.text.grammars.schemas import Schema, allowed_types, item_schema, property_schema

_KEY_END = re.compile("[>\n]")
_EMPTY = {"string": '""', "array": "[]", "object": "{}", "null": "null"}
"""An element with nothing in it is the first of these that its schema allows."""


class ElementReader:
    def __init__(self, cursor: Cursor, syntax: Elements, root: Schema, write: Sink) -> None:
        self._cursor, self._syntax, self._root, self._write = cursor, syntax, root, write

    def arguments(self) -> Reading[None]:
        yield from self._children(self._root, is_list=False, depth=0)

    def _sees_child(self) -> Reading[bool]:
        cursor, syntax = self._cursor, self._syntax
        sees_tag = yield from cursor.sees(syntax.start)
        return bool(sees_tag) and not (yield from cursor.sees(syntax.end))

    def _tag(self, start: str) -> Reading[str]:
        yield from self._cursor.expect(start)
        name = yield from self._cursor.word(_KEY_END)
        yield from self._cursor.expect(">")
        return name

    def _children(self, schema: Schema, is_list: bool, depth: int) -> Reading[None]:
        cursor, syntax, root, separator = self._cursor, self._syntax, self._root, ""
        if depth >= MAX_NESTING:
            raise Mismatch
        self._write("[" if is_list else "{")
        while (yield from self._sees_child()):
            key = yield from self._tag(syntax.start)
            self._write(separator + ("" if is_list else f"{quoted(key)}: "))
            own = item_schema(root, schema) if is_list else property_schema(root, schema, key)
            yield from self._content(own, depth)
            yield from self._tag(syntax.end)
            separator = ", "
        if not (yield from cursor.sees(syntax.end)):
            raise Mismatch
        self._write("]" if is_list else "}")

    def _content(self, schema: Schema, depth: int) -> Reading[None]:
        cursor, syntax, types = self._cursor, self._syntax, allowed_types(self._root, schema)
        if types == frozenset({"string"}):
            self._write('"')
            if (yield from cursor.until((syntax.end,), lambda text: self._write(escaped(text)))):
                self._write('"')
        elif (yield from self._sees_child()):
            sees_item = yield from cursor.sees(syntax.opening(syntax.item))
            is_list = bool(sees_item) and (types is None or "array" in types)
            yield from self._children(schema, is_list, depth + 1)
        elif (yield from cursor.until((syntax.end,), (pieces := list[str]()).append)):
            text = "".join(pieces)
            empty = next((_EMPTY[kind] for kind in _EMPTY if kind in (types or ())), '""')
            is_empty = not text.strip() and empty != '""'
            self._write(empty if is_empty else typed_literal(text, types))
