"""Typed access to a checkpoint's JSON settings, in their published spelling or transformers 5's."""

import dataclasses
import typing
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Annotated, Any, Self

from msgspec import Meta

from ritorno.core.errors import CheckpointError
from ritorno.core.fields import convert
from ritorno.ir.buffers import DType

Size = Annotated[int, Meta(ge=1, le=2**31 - 1)]
Count = Annotated[int, Meta(ge=0, le=2**31 - 1)]
Positive = Annotated[float, Meta(gt=0)]

_DTYPES = {dtype.label: dtype for dtype in (DType.BFLOAT16, DType.FLOAT16, DType.FLOAT32)}
_TEXT_SECTIONS = ("text_config", "llm_config")
_read_keys: ContextVar[set[str] | None] = ContextVar("read_keys", default=None)


@contextmanager
def recording_reads() -> Iterator[set[str]]:
    """Collect the keys that are asked of any settings, whether or not they are there."""
    token = _read_keys.set(keys := set[str]())
    try:
        yield keys
    finally:
        _read_keys.reset(token)


class ModelConfig:
    """A key that is absent or null takes the default, and is an error if there is none."""

    def __init__(self, values: Mapping[str, Any], file_name: str = "config.json") -> None:
        self.values = values
        self.file_name = file_name

    def overridden(self, overrides: Mapping[str, Any]) -> "ModelConfig":
        """Apply `--hf-overrides`. A key also reaches a nested language model's settings."""
        values = dict(self.values)
        for key, value in overrides.items():
            is_section = key.endswith("_config") and isinstance(values.get(key), dict)
            if is_section and isinstance(value, dict):
                values[key] = values[key] | value
                continue
            values[key] = value
            for section in _TEXT_SECTIONS:
                if isinstance(values.get(section), dict):
                    values[section] = values[section] | {key: value}
        return ModelConfig(values, self.file_name)

    def section(self, key: str, is_optional: bool = False) -> "ModelConfig":
        if isinstance(given := self.unchecked(key), ModelConfig):
            return given
        values = self.get(key, dict[str, Any], {} if is_optional else None)
        return ModelConfig(values, f"{key} in {self.file_name}")

    def text(self) -> "ModelConfig":
        """Return the language model's settings, which a wrapper may nest."""
        return next((self.section(key) for key in _TEXT_SECTIONS if self.has(key)), self)

    def replace(self, **values: Any) -> "ModelConfig":
        return ModelConfig({**self.values, **values}, self.file_name)

    def unchecked(self, key: str) -> Any:
        if (keys := _read_keys.get()) is not None:
            keys.add(key)
        return self.values.get(key)

    def has(self, key: str) -> bool:
        return self.unchecked(key) is not None

    def get(self, key: str, kind: Any, default: Any = None) -> Any:
        if self.has(key):
            return convert(self.values[key], kind, f"{key} in {self.file_name}", CheckpointError)
        if default is None:
            raise CheckpointError(f"{self.file_name} has no {key}")
        return default

    def size(self, key: str, default: int | None = None) -> int:
        return int(self.get(key, Size, default))

    def flag(self, key: str, default: bool = False) -> bool:
        return bool(self.get(key, bool, default))

    def token_ids(self, key: str) -> list[int]:
        ids = self.get(key, int | list[int], [])
        return [ids] if isinstance(ids, int) else list(ids)

    def dtype(self, requested: str, unstated: str) -> DType:
        """Return what `--dtype` means for this checkpoint."""
        if requested == "auto":
            places = [(one, key) for one in (self, self.text()) for key in ("dtype", "torch_dtype")]
            requested = next((one.get(key, str) for one, key in places if one.has(key)), unstated)
        if requested not in _DTYPES:
            raise CheckpointError(f"the checkpoint's dtype {requested!r} is not supported")
        return _DTYPES[requested]


@typing.dataclass_transform(kw_only_default=True, frozen_default=True)
class Config:
    """A typed record of settings. Each subclass is a frozen dataclass whose fields are the keys.

    A field that is itself a Config is a section. Null means None where a field allows that, and
    otherwise the field's default.
    """

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True, kw_only=True, repr=False, eq=False)(cls)

    @classmethod
    def respell(cls, given: ModelConfig) -> ModelConfig:
        """Move settings that have several spellings to the keys that the fields name."""
        return given

    @classmethod
    def parse(cls, given: ModelConfig) -> Self:
        given, values = cls.respell(given), dict[str, Any]()
        for field in dataclasses.fields(typing.cast(Any, cls)):
            key, kind = field.name, field.type
            if isinstance(kind, type) and issubclass(kind, Config):
                values[key] = kind.parse(given.section(key, is_optional=True))
            elif given.has(key) or field.default is dataclasses.MISSING:
                values[key] = given.get(key, kind)
            elif key in given.values and type(None) in typing.get_args(kind):
                values[key] = None
        config = cls(**values)
        config.check()
        return config

    def check(self) -> None:
        """Refuse settings that are each of the right type, but cannot run."""

    def require(self, holds: object, key: str, rule: str) -> None:
        if not holds:
            raise CheckpointError(f"{key} cannot be {getattr(self, key)!r:.200}: {rule}")
