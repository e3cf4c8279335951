"""Typed access to a checkpoint's JSON settings, in their published spelling or transformers 5's."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Annotated, Any

from ritorno.backends.buffers import DType
from ritorno.core.errors import CheckpointError
from ritorno.core.fields import convert, read_json_object
from ritorno.core.schema import Bounds

_Size = Annotated[int, Bounds(least=1, most=2**31 - 1)]
_OLD_LAYER_TYPES = {"mamba": "linear_attention", "attention": "full_attention"}
_DTYPES = {dtype.label: dtype for dtype in (DType.BFLOAT16, DType.FLOAT16, DType.FLOAT32)}


class ModelConfig:
    """A key that is absent or null takes the default, and is an error if there is none."""

    def __init__(self, values: Mapping[str, Any], file_name: str = "config.json") -> None:
        self.values = values
        self._file_name = file_name

    @classmethod
    def read(cls, folder: Path, overrides: Mapping[str, Any] | None = None) -> "ModelConfig":
        values = read_json_object(folder / "config.json", CheckpointError)
        for key, value in (overrides or {}).items():
            if (
                key.endswith("_config")
                and isinstance(value, dict)
                and isinstance(values.get(key), dict)
            ):
                values[key] |= value
                continue
            values[key] = value
            if isinstance(values.get("text_config"), dict):
                values["text_config"][key] = value
        return cls(values)

    @classmethod
    def read_image_settings(cls, folder: Path) -> "ModelConfig":
        """The image processor's, from its own file or from where transformers 5 puts them."""
        processor = cls.read_optional(folder / "processor_config.json")
        if processor.has("image_processor"):
            return processor.section("image_processor")
        return cls.read_optional(folder / "preprocessor_config.json")

    @classmethod
    def read_optional(cls, path: Path) -> "ModelConfig":
        return cls(read_json_object(path, CheckpointError) if path.is_file() else {}, path.name)

    def section(self, key: str) -> "ModelConfig":
        return ModelConfig(self.get(key, dict[str, Any]), f"{key} in {self._file_name}")

    def text(self) -> "ModelConfig":
        """The language model's settings, which a vision model may nest."""
        return self.section("text_config") if self.has("text_config") else self

    def replace(self, **values: Any) -> "ModelConfig":
        return ModelConfig({**self.values, **values}, self._file_name)

    def with_defaults(self, **values: Any) -> "ModelConfig":
        return self.replace(**{key: value for key, value in values.items() if not self.has(key)})

    def has(self, key: str) -> bool:
        return self.values.get(key) is not None

    def get(self, key: str, kind: Any, default: Any = None) -> Any:
        if self.has(key):
            return convert(self.values[key], kind, f"{key} in {self._file_name}", CheckpointError)
        if default is None:
            raise CheckpointError(f"{self._file_name} has no {key}")
        return default

    def size(self, key: str, default: int | None = None) -> int:
        return int(self.get(key, _Size, default))

    def positive(self, key: str, default: float | None = None) -> float:
        return float(self.get(key, Annotated[float, Bounds(above=0)], default))

    def count(self, key: str, default: int | None = None) -> int:
        """A size that may be 0."""
        return int(self.get(key, Annotated[int, Bounds(least=0, most=2**31 - 1)], default))

    def flag(self, key: str, default: bool = False) -> bool:
        return bool(self.get(key, bool, default))

    def token_ids(self, key: str) -> list[int]:
        ids = self.get(key, int | list[int], [])
        return [ids] if isinstance(ids, int) else list(ids)

    def layer_types(
        self, key: str, known: Collection[str], default: str | None = None
    ) -> list[str]:
        """One for each layer, in the spelling of transformers 5. `default` is for every layer."""
        layers = self.size("num_hidden_layers")
        given = self.get(key, list[str], default and [default] * layers)
        if len(given) < layers:
            raise CheckpointError(f"{key} has {len(given)} entries for {layers} layers")
        types = [_OLD_LAYER_TYPES.get(name, name) for name in given[:layers]]
        for name in set(types) - set(known):
            raise CheckpointError(f"{key} has {name!r}; this family has only {', '.join(known)}")
        return types

    def dtype(self, requested: str) -> DType:
        """What `--dtype` means for this checkpoint."""
        if requested == "auto":
            places = [(one, key) for one in (self, self.text()) for key in ("dtype", "torch_dtype")]
            requested = next((one.get(key, str) for one, key in places if one.has(key)), "bfloat16")
        if requested not in _DTYPES:
            raise CheckpointError(f"the checkpoint's dtype {requested!r} is not supported")
        return _DTYPES[requested]

    def rope(self) -> "ModelConfig":
        """The rotary settings, gathered from wherever they were written."""
        outer = ("rope_theta", "partial_rotary_factor", "original_max_position_embeddings")
        values = {key: self.values.get(key) for key in outer}
        for section in ("rope_parameters", "rope_scaling"):
            inner = self.get(section, dict[str, Any], {})
            values |= (
                inner | {"rope_type": inner.get("rope_type", inner.get("type"))} if inner else {}
            )
        return ModelConfig(values, f"the rope settings of {self._file_name}")
