"""Writes calls in a dialect, for templates that do not."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from ritorno.text.dialects.description import (
    JSON,
    CallDialect,
    Elements,
    Literals,
    Piece,
    Slot,
    Syntax,
)
from ritorno.text.dialects.literals import quoted

Call = tuple[str, Mapping[str, Any]]


def written_calls(dialect: CallDialect, calls: Sequence[Call]) -> str:
    groups = [[call] for call in calls] if dialect.between_calls is None else [calls]
    sections = []
    for group in groups:
        inside = (dialect.between_calls or "").join(
            _filled(dialect, dialect.call, call, number) for number, call in enumerate(group)
        )
        inside = f"[{inside}]" if dialect.is_list else inside
        header = _filled(dialect, dialect.header, group[0], 0)
        sections.append(header + dialect.opening + inside + dialect.closing)
    return dialect.between_sections.join(sections)


def written_key(key: str, syntax: Literals, is_argument: bool) -> str:
    is_bare = syntax.raw_quote or (is_argument and syntax != JSON)
    return (key if is_bare else quoted(key)) + (syntax.assign if is_argument else syntax.colon)


def written_literal(value: object, syntax: Literals) -> str:
    if isinstance(value, Mapping):
        return "{" + _members(value, syntax, is_argument=False) + "}"
    if isinstance(value, list):
        return "[" + syntax.comma.join(written_literal(item, syntax) for item in value) + "]"
    if isinstance(value, str) and syntax.raw_quote:
        return syntax.raw_quote + value + syntax.raw_quote
    if value is None or isinstance(value, bool):
        return {True: syntax.true, False: syntax.false, None: syntax.null}[value]
    return json.dumps(value, ensure_ascii=False)


def _members(values: Mapping[str, Any], syntax: Literals, is_argument: bool) -> str:
    return syntax.comma.join(
        written_key(key, syntax, is_argument) + written_literal(values[key], syntax)
        for key in (sorted(values) if syntax.raw_quote else values)
    )


def written_content(value: object, syntax: Elements) -> str:
    """Return what stands between the tags of a value's element."""
    if not isinstance(value, Mapping | list):
        return value if isinstance(value, str) else written_literal(value, JSON)
    children = value.items() if isinstance(value, Mapping) else ((syntax.item, v) for v in value)
    return "".join(
        f"{syntax.opening(key)}{written_content(child, syntax)}{syntax.end}{key}>"
        for key, child in children
    )


def _arguments(values: Mapping[str, Any], syntax: Syntax) -> str:
    if isinstance(syntax, Elements):
        return written_content(values, syntax)
    if isinstance(syntax, Literals):
        return syntax.opening + _members(values, syntax, is_argument=True) + syntax.closing
    return "".join(
        f"{syntax.before_key}{key}{syntax.before(isinstance(value, str))}"
        f"{value if isinstance(value, str) else written_literal(value, JSON)}"
        f"{syntax.after_value}{syntax.after_argument}"
        for key, value in values.items()
    )


def _filled(dialect: CallDialect, pieces: Sequence[Piece], call: Call, number: int) -> str:
    name, values = call
    arguments = _arguments(values, dialect.arguments)
    slots: dict[Piece, str] = {
        Slot.NAME: name,
        Slot.ID: str(number),
        Slot.ARGUMENTS: arguments,
        Slot.OBJECT: f'{{"name": {quoted(name)}, "{dialect.arguments_key}": {arguments}}}',
    }
    return "".join(piece if isinstance(piece, str) else slots[piece] for piece in pieces)
