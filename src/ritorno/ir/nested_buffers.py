"""Finds and replaces the buffers that a record holds, at any depth."""

import dataclasses
import functools
import typing
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from ritorno.ir.buffers import Buffer

T = TypeVar("T")


@functools.cache
def _field_names(kind: Any) -> list[str]:
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    return [field.name for field in fields]


def parts_of(value: Any) -> dict[str, Any]:
    if isinstance(value, list | tuple):
        return {str(number): part for number, part in enumerate(value)}
    kind: Any = type(value)
    return {name: getattr(value, name) for name in _field_names(kind)}


def builder_of(value: Any) -> Callable[..., Any]:
    """Return what makes another such value from its parts, given by name."""
    kind: Any = type(value)
    return (lambda **parts: kind(parts.values())) if isinstance(value, list | tuple) else kind


def buffers_in(value: object) -> Iterator[Buffer]:
    """Find the buffers in a value, however deep in records and lists they are."""
    if type(value) is Buffer:
        yield value
    else:
        for part in parts_of(value).values():
            yield from buffers_in(part)


def map_buffers(value: T, change: Callable[[Buffer], Buffer]) -> T:
    """Copy a value with each of its buffers changed. A part with no change is not copied."""
    original: Any = value
    if type(original) is Buffer:
        return typing.cast(T, change(original))
    parts = parts_of(original)
    changes = {
        name: new for name, part in parts.items() if (new := map_buffers(part, change)) is not part
    }
    return typing.cast(T, builder_of(original)(**parts | changes)) if changes else value
