"""Reading named values that a user typed: keyword arguments, JSON flags and JSON files."""

import difflib
import json
import os
import re
import reprlib
import typing
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, Literal

import msgspec

from ritorno.core.errors import ConfigError, RitornoError

_MOST_LISTED = 12


def flag_name(field: str) -> str:
    return "--" + field.replace("_", "-")


def refuse_unknown(
    keys: Iterable[str], known: Collection[str], what: str, suggested: Collection[str] | None = None
) -> None:
    for key in keys:
        if key not in known:
            hint = f"; it can be {', '.join(known)}" if len(known) <= _MOST_LISTED else ""
            if nearest := near_miss(str(key), known if suggested is None else suggested):
                hint = f"; did you mean {nearest!r}?"
            raise ConfigError(f"unknown {what} {str(key)[:100]!r}{hint}")


def near_miss(given: str, known: Iterable[str]) -> str | None:
    """Return the name that `given` is likely a slip for. One of opposite meaning is no slip."""

    def is_negative(name: str) -> bool:
        return bool(re.match(r"-*(no[-_]|disable)", name))

    def has_another_word(name: str) -> bool:
        own, theirs = (re.findall(r"[^-_]+", one) for one in (given[:100], name))
        pairs = zip(own, theirs, strict=True) if len(own) == len(theirs) else ()
        return any(difflib.SequenceMatcher(None, *pair).ratio() < 0.6 for pair in pairs)

    alike = {one.lstrip("-"): one for one in known if is_negative(one) == is_negative(given)}
    nearest = difflib.get_close_matches(given.lstrip("-")[:100], alike, n=1, cutoff=0.75)
    return alike[nearest[0]] if nearest and not has_another_word(nearest[0]) else None


def convert(value: object, kind: Any, name: str, error: type[RitornoError] = ConfigError) -> Any:
    """Return `value` as the annotated type `kind`, or say what `name` should have been."""
    try:
        return msgspec.convert(msgspec.to_builtins(value, enc_hook=_builtin), kind, str_keys=True)
    except (msgspec.ValidationError, TypeError, RecursionError) as problem:
        choices = ", ".join(map(str, _choices(kind)))
        reason = f"expected one of {choices}" if choices else f"{problem!s:.300}"
        reason = reason[0].lower() + reason[1:]
        raise error(f"{name} cannot be {reprlib.repr(value)}: {reason}") from None


def _builtin(value: Any) -> object:
    """Python callers may pass paths, other mappings and numpy's values."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"a {type(value).__name__} is no JSON value")


def _choices(kind: Any) -> list[object]:
    if typing.get_origin(kind) is Literal:
        return list(typing.get_args(kind))
    parts = typing.get_args(kind) if typing.get_origin(kind) is typing.Union else ()
    return [choice for part in parts for choice in _choices(part)]


def json_value(text: str, name: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as problem:
        raise ConfigError(f"{name} is not valid JSON: {problem}") from None


def json_object(value: object, name: str) -> dict[str, Any]:
    """A JSON flag, given as text or already parsed."""
    if isinstance(value, str):
        value = json_value(value, name)
    if not isinstance(value, Mapping):
        raise ConfigError(f"{name} must be a JSON object, not {value!r}")
    return dict(value)


def read_text(path: Path, error: type[RitornoError]) -> str:
    """Read UTF-8, with or without a BOM and CRLF."""
    try:
        return path.read_text("utf-8-sig")
    except OSError as problem:
        raise error(f"cannot read {path}: {problem.strerror}") from None
    except UnicodeDecodeError as problem:
        raise error(f"{path} is not UTF-8 text: {problem.reason} at byte {problem.start}") from None


def read_json_object(path: Path, error: type[RitornoError]) -> dict[str, Any]:
    try:
        value = json.loads(read_text(path, error), object_hook=_untag_float)
    except RitornoError:
        raise
    except (ValueError, RecursionError) as problem:
        raise error(f"{path} is not valid JSON: {problem}") from None
    if not isinstance(value, dict):
        raise error(f"{path} must hold a JSON object")
    return value


def _untag_float(value: dict[str, Any]) -> Any:
    # transformers writes infinity as {"__float__": "Infinity"}.
    return float(value["__float__"]) if value.keys() == {"__float__"} else value
