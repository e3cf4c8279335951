"""One GGUF file, or a split set: its metadata, and where its tensors are."""

import math
import mmap
import re
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType, GGUFValueType

from ritorno.checkpoint.gguf.blocks import TYPES, as_floats
from ritorno.checkpoint.model_config import ModelConfig
from ritorno.checkpoint.tensors import Shape
from ritorno.core.errors import CheckpointError
from ritorno.ir.host_arrays import HostArray

_MOST_ENTRIES = 1 << 16  # Of metadata, and of tensors.
_MOST_ELEMENTS = 1 << 22  # In one array of metadata.
_MOST_AXES = 4
_SHARD = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$")
_TYPE_NAMES = {int(type): type.name for type in GGMLQuantizationType}


@dataclass(frozen=True, eq=False)
class Stored:
    """A tensor, taken as rows of its last axis. A vector has a row for each value."""

    name: str
    shape: Shape
    type: GGMLQuantizationType
    mapping: mmap.mmap
    offset: int
    path: Path

    @property
    def columns(self) -> int:
        return self.shape[-1] if len(self.shape) > 1 else 1

    @property
    def rows(self) -> int:
        return math.prod(self.shape) // self.columns

    @property
    def nbytes(self) -> int:
        weights, block_bytes = gguf.GGML_QUANT_SIZES[self.type]
        return math.prod(self.shape) // weights * block_bytes

    def values(self) -> HostArray:
        return as_floats(self.read(), self.type).reshape(self.shape)

    def mapped(self) -> HostArray:
        return np.frombuffer(self.mapping, np.uint8, self.nbytes, self.offset)

    def read(self, rows: HostArray | None = None) -> HostArray:
        """Copy the bytes of some rows or of all, and let their pages go, so that they do not count
        beside the loaded weights."""
        data = self.mapped().copy() if rows is None else self.mapped().reshape(self.rows, -1)[rows]
        before = self.offset % mmap.PAGESIZE
        self.mapping.madvise(mmap.MADV_DONTNEED, self.offset - before, before + self.nbytes)
        return data


def shard_names(name: str) -> list[str]:
    """Return the names of all the files of the set that this one belongs to."""
    if not (match := _SHARD.search(name)):
        return [name]
    stem, count = name[: match.start()], match[2]
    return [f"{stem}-{number + 1:05}-of-{count}.gguf" for number in range(max(int(count), 1))]


class GgufFile:
    def __init__(self, path: Path) -> None:
        """`path` may be any file of a split set."""
        self.paths = paths = [path.with_name(name) for name in shard_names(path.name)]
        if missing := next((one for one in paths if not one.is_file()), None):
            raise CheckpointError(f"{missing} is missing, and is one of {len(paths)} shards")
        readers = [_read(one) for one in paths]
        self.name = paths[0].name
        self.metadata = ModelConfig(readers[0].metadata(), self.name)
        self.tensors = {one.name: one for reader in readers for one in reader.stored}
        if (count := self.metadata.get("split.count", int, 0) or 1) != len(paths):
            raise CheckpointError(
                f"{path} is one of {count} shards, and its name must end as theirs do, such as "
                f"-00001-of-{count:05}.gguf"
            )

    def section(self, prefix: str) -> ModelConfig:
        """Return the metadata whose keys start so, without that part."""
        values = self.metadata.values.items()
        own = {key.removeprefix(prefix): one for key, one in values if key.startswith(prefix)}
        return ModelConfig(own, f"the {prefix[:-1]} section of {self.name}")

    def tensor(self, name: str) -> Stored:
        if name not in self.tensors:
            raise CheckpointError(f"the tensor {name} is missing from {self.name}")
        return self.tensors[name]

    def has(self, pattern: str) -> bool:
        return any(re.search(pattern, name) for name in self.tensors)


def _read(path: Path) -> "_Reader":
    try:
        with path.open("rb") as file:
            if file.read(4) != b"GGUF":
                raise CheckpointError(f"{path} is not a GGUF file")
            mapping = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
        return _Reader(path, mapping)
    except OSError as problem:
        raise CheckpointError(f"cannot read {path}: {problem.strerror}") from None
    except (KeyError, ValueError) as problem:
        raise CheckpointError(f"{path} has a damaged header: {problem}") from None


class _Reader(gguf.GGUFReader):
    """The library believes a header's counts, and takes seconds over a vocabulary, since it makes
    an array for each element. This one checks each count, and reads an array in one go."""

    def __init__(self, path: Path, mapping: mmap.mmap) -> None:
        self._path, self._mapping = path, mapping
        self.stored: list[Stored] = []
        super().__init__(path)

    def metadata(self) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for key, field in self.fields.items():
            if field.types[0] is GGUFValueType.STRING:
                values[key] = field.parts[-1].tobytes().decode(errors="replace")
            elif field.types[0] is GGUFValueType.ARRAY:
                values[key] = field.parts[-1].tolist()
            else:  # By way of its shortest spelling, a float32 is the number that was meant.
                (value,) = field.parts[-1]
                values[key] = float(str(value)) if value.dtype.kind == "f" else value.item()
        return values

    def _require(self, end: int, what: str) -> None:
        if end > len(self._mapping):
            raise CheckpointError(
                f"{self._path} is truncated or damaged: {what} needs {end:,} bytes, and the file "
                f"has {len(self._mapping):,}"
            )

    def _require_count(self, offset: int, count: int, most: int, things: str) -> None:
        self._require(offset + count, f"a list of {count:,} {things}")
        if count > most:
            raise CheckpointError(f"{self._path} has {count:,} {things}; the limit is {most:,}")

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        if self.byte_order == "S":
            raise CheckpointError(f"{self._path} is big-endian; only little-endian can be read")
        self._require(offset + np.dtype(dtype).itemsize * int(count), "the header")
        return np.frombuffer(self._mapping, dtype, int(count), offset)

    def _build_fields(self, offs: int, count: int) -> int:
        self._require_count(offs, int(count), _MOST_ENTRIES, "metadata keys")
        return super()._build_fields(offs, count)

    def _build_tensor_info(self, offs: int, count: int) -> tuple[int, list[gguf.ReaderField]]:
        self._require_count(offs, int(count), _MOST_ENTRIES, "tensors")
        return super()._build_tensor_info(offs, count)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        kind, count = struct.unpack("<IQ", self._get(orig_offs, np.uint8, 12))
        kind, offset = GGUFValueType(kind), orig_offs + 12
        self._require_count(offset, count, _MOST_ELEMENTS, "elements in an array")
        if kind is GGUFValueType.STRING:
            values, data = np.empty(count, object), self._mapping
            for number in range(count):
                start = offset + 8
                offset = start + int.from_bytes(data[offset:start], "little")
                self._require(offset, "the header")
                values[number] = data[start:offset].decode(errors="replace")
        elif kind is GGUFValueType.ARRAY:
            raise ValueError("an array holds arrays")
        else:
            values = self._get(offset, self.gguf_scalar_to_np[kind], count)
            offset += values.nbytes
        return offset - orig_offs, [values], [0], [GGUFValueType.ARRAY, kind]

    def _build_tensors(self, start_offs: int, fields: list[gguf.ReaderField]) -> None:
        for field in fields:
            name, (*_, sizes, (number,), (offset,)) = field.name, field.parts
            is_table = number == GGMLQuantizationType.I32 and name.endswith("tid2eid.weight")
            if number not in TYPES and not is_table:
                raise CheckpointError(
                    f"the tensor {name} in {self._path} is of the type "
                    f"{_TYPE_NAMES.get(number, number)}; only "
                    f"{', '.join(type.name for type in TYPES)} can be read"
                )
            type, shape = (
                GGMLQuantizationType(number),
                tuple(sizes[: _MOST_AXES + 1][::-1].tolist()),
            )
            block_weights, _ = gguf.GGML_QUANT_SIZES[type]
            if not (0 < len(shape) <= _MOST_AXES and all(shape)) or shape[-1] % block_weights:
                raise ValueError(f"the tensor {name} of {type.name} has the shape {list(shape)}")
            tensor = Stored(
                name, shape, type, self._mapping, int(start_offs) + int(offset), self._path
            )
            self._require(tensor.offset + tensor.nbytes, f"the tensor {name}")
            self.stored.append(tensor)
