"""Reads the typed objects of which the Responses and Messages APIs build a conversation."""

from collections.abc import Mapping
from typing import Any, NoReturn, TypeVar

import msgspec

from ritorno.core.errors import RequestError

T = TypeVar("T")

_KIND_NAMES = {str: "a string", dict: "an object", list: "a list", bool: "true or false"}


class Item:
    """An object in a request, which knows where it lies so that an error can say so."""

    def __init__(self, fields: object, path: str) -> None:
        if not isinstance(fields, Mapping):
            raise RequestError(f"{path} must be an object", path)
        self.fields: Mapping[str, Any] = fields
        self.path = path

    @property
    def kind(self) -> str:
        return self.get("type", str, "")

    def get(self, key: str, wanted: type[T], default: T | None = None) -> T:
        """With no default, the key is required."""
        value, path = self.fields.get(key), f"{self.path}.{key}"
        try:
            return msgspec.convert(default if value is None else value, wanted)
        except msgspec.ValidationError:
            raise RequestError(
                f"{path} must be {_KIND_NAMES.get(wanted, 'a number')}", path
            ) from None

    def child(self, key: str) -> "Item":
        return Item(self.fields.get(key), f"{self.path}.{key}")

    def children(self, key: str, text_type: str = "text") -> list["Item"]:
        return items_of(self.fields.get(key) or [], f"{self.path}.{key}", text_type)

    def refuse(self, supported: str) -> NoReturn:
        message = f"{self.path} has the type {self.kind[:100]!r}, which is not supported"
        raise RequestError(f"{message}; {supported}", self.path)


def items_of(given: object, path: str, text_type: str = "text") -> list[Item]:
    """A string stands for one part of text."""
    if isinstance(given, str):
        return [Item({"type": text_type, "text": given}, path)]
    if not isinstance(given, list):
        raise RequestError(f"{path} must be a string or a list", path)
    return [Item(one, f"{path}[{at}]") for at, one in enumerate(given)]
