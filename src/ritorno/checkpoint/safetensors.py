"""Reads tensors from safetensors files or torch's, a few rows at a time.

The safetensors library maps whole files, whose pages would then count beside the packed weights.
Reading into one reused buffer keeps a single copy resident, and holds no lock on the interpreter.
"""

import math
import mmap
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np
from msgspec import Meta

from ritorno.checkpoint.tensors import Spans, TensorSource, row_runs
from ritorno.checkpoint.torch_files import torch_header
from ritorno.core.errors import CheckpointError
from ritorno.core.fields import convert, read_json_object
from ritorno.ir.buffers import DType
from ritorno.ir.host_arrays import HOST_DTYPES, HostArray, as_float32

INDEX_FILE = "model.safetensors.index.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"

WHOLE_FILE = "model.safetensors"
TORCH_FILE, TORCH_INDEX_FILE = "pytorch_model.bin", "pytorch_model.bin.index.json"
_NOT_WEIGHTS = (ADAPTER_WEIGHTS, "consolidated")  # The latter has Mistral's own tensor names.

_FLOATS = {"BF16": DType.BFLOAT16, "F16": DType.FLOAT16, "F32": DType.FLOAT32}
_BYTES = dict.fromkeys(("F8_E4M3", "F8_E8M0", "U8", "I8"), DType.BYTE)
_DTYPES = _FLOATS | _BYTES | {"I32": DType.INT32}
_MAX_HEADER_BYTES = 100_000_000  # The format's own limit.
_READ_BYTES = 8 << 20

_Size = Annotated[int, Meta(ge=0)]


@dataclass(frozen=True)
class Entry:
    dtype: str
    shape: tuple[_Size, ...]
    data_offsets: tuple[_Size, _Size]


@dataclass(frozen=True)
class _Tensor:
    file: Path
    data_start: int
    entry: Entry


def weight_files(folder: Path) -> list[Path]:
    """The files that should hold the weights, whether or not they exist."""
    whole = folder / WHOLE_FILE
    others = [one for one in folder.glob("*.safetensors") if not one.name.startswith(_NOT_WEIGHTS)]
    if (folder / INDEX_FILE).is_file():
        shards = _shards(folder / INDEX_FILE)
        is_stale = whole.is_file() and not all(shard.is_file() for shard in shards)
        return [whole] if is_stale else shards
    if others:
        return [whole] if whole.is_file() else sorted(others)
    if (folder / TORCH_INDEX_FILE).is_file():
        return _shards(folder / TORCH_INDEX_FILE)
    return [folder / TORCH_FILE if (folder / TORCH_FILE).is_file() else whole]


def _shards(index: Path) -> list[Path]:
    weight_map = read_json_object(index, CheckpointError).get("weight_map")
    names = convert(weight_map, dict[str, str], f"weight_map in {index.name}", CheckpointError)
    return [index.parent / Path(name).name for name in sorted(set(names.values()))]


class SafetensorsSource(TensorSource):
    def __init__(self, folder: Path, files: Sequence[Path] = ()) -> None:
        """By default, the files are the folder's checkpoint."""
        self._folder = folder
        self._tensors: dict[str, _Tensor] = {}
        for file in files or weight_files(folder):
            self._tensors |= _read_header(file)
        self._buffer = np.empty(_READ_BYTES, np.uint8)
        self._checked: set[str] = set()
        self._mappings: dict[Path, mmap.mmap] = {}

    def include(self, file: Path, prefix: str) -> None:
        self._tensors |= {prefix + name: tensor for name, tensor in _read_header(file).items()}

    def names(self) -> list[str]:
        return [*self._tensors]

    def has(self, name: str) -> bool:
        return name in self._tensors

    def unread(self) -> list[str]:
        return [name for name in self._tensors if name not in self._checked]

    def is_zero(self, name: str) -> bool:
        return not self._mapped_bytes(name).any()

    def value_count(self) -> int:
        return sum(math.prod(tensor.entry.shape) for tensor in self._tensors.values())

    def check(self, name: str, shape: tuple[int, ...]) -> None:
        self.check_as(name, shape, _FLOATS)

    def shape_of(self, name: str) -> tuple[int, ...] | None:
        return self.entry(name).shape if self.has(name) else None

    def mapped(self, name: str, shape: tuple[int, ...]) -> tuple[HostArray, DType]:
        self.check(name, shape)
        dtype = _FLOATS[self.entry(name).dtype]
        return self._mapped_bytes(name).view(HOST_DTYPES[dtype]).reshape(shape), dtype

    def integers(self, name: str, count: int) -> list[int]:
        size = {"I32": 4, "I64": 8}.get(self.entry(name).dtype, 0)
        if not size or len(data := self._mapped_bytes(name)) != size * count:
            raise CheckpointError(f"the tensor {name} must be {count} values of I64 or I32")
        self._checked.add(name)
        return [int(value) for value in data.view(f"i{size}")]

    def entry(self, name: str) -> Entry:
        if name not in self._tensors:
            raise CheckpointError(f"the tensor {name} is missing from {self._folder}")
        return self._tensors[name].entry

    def check_as(self, name: str, shape: tuple[int, ...], dtypes: Collection[str]) -> None:
        entry = self.entry(name)
        if entry.shape != shape:
            raise CheckpointError(
                f"the tensor {name} has shape {list(entry.shape)}; "
                f"config.json implies {list(shape)}"
            )
        if entry.dtype not in dtypes:
            raise CheckpointError(f"the tensor {name} is {entry.dtype}, not {' or '.join(dtypes)}")
        begin, end = entry.data_offsets
        if end - begin != math.prod(shape) * _DTYPES[entry.dtype].itemsize:
            raise CheckpointError(f"the tensor {name} has {end - begin:,} bytes, not its shape's")
        self._checked.add(name)

    def read(
        self, name: str, shape: tuple[int, ...], spans: Spans = None
    ) -> Iterator[tuple[HostArray, DType]]:
        tensor = self._tensors[name]
        dtype = _DTYPES[tensor.entry.dtype]
        row_bytes = shape[-1] * dtype.itemsize
        with tensor.file.open("rb") as file:
            for rows in row_runs(shape, spans, _READ_BYTES // dtype.itemsize):
                if (nbytes := (rows.stop - rows.start) * row_bytes) > len(self._buffer):
                    self._buffer = np.empty(nbytes, np.uint8)
                file.seek(tensor.data_start + tensor.entry.data_offsets[0] + rows.start * row_bytes)
                if file.readinto((data := self._buffer[:nbytes]).data) != nbytes:
                    raise CheckpointError(f"{tensor.file} ends inside the tensor {name}")
                yield data.view(HOST_DTYPES[dtype]).reshape(-1, shape[-1]), dtype

    def values(self, name: str, first: int = 0, count: int | None = None) -> HostArray:
        """Read a stretch of a checked tensor, by default all of it. Floats of 16 bits are widened,
        and anything of 8 bits comes as unsigned bytes."""
        tensor = self._tensors[name]
        dtype = _DTYPES[tensor.entry.dtype]
        count = math.prod(tensor.entry.shape) if count is None else count
        offset = tensor.data_start + tensor.entry.data_offsets[0] + first * dtype.itemsize
        values = np.fromfile(tensor.file, HOST_DTYPES[dtype], count, offset=offset)
        if len(values) != count:
            raise CheckpointError(f"{tensor.file} ends inside the tensor {name}")
        return as_float32(values, dtype) if tensor.entry.dtype in _FLOATS else values

    def _mapped_bytes(self, name: str) -> HostArray:
        tensor = self._tensors[name]
        if tensor.file not in self._mappings:
            with tensor.file.open("rb") as file:
                self._mappings[tensor.file] = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
            self._mappings[tensor.file].madvise(mmap.MADV_RANDOM)
        begin, end = (tensor.data_start + offset for offset in tensor.entry.data_offsets)
        return np.frombuffer(self._mappings[tensor.file], np.uint8)[begin:end]


def _read_header(path: Path) -> dict[str, _Tensor]:
    try:
        file_bytes = path.stat().st_size
        with path.open("rb") as file:
            data_start, header = 0, {}
            if path.suffix == ".bin":
                header = torch_header(file)
            else:
                data_start = 8 + int.from_bytes(file.read(8), "little")
                if data_start > min(8 + _MAX_HEADER_BYTES, file_bytes):
                    raise CheckpointError(f"{path} is truncated, or is not a safetensors file")
                header = msgspec.json.decode(file.read(data_start - 8), type=dict)
        header.pop("__metadata__", None)
        entries = msgspec.convert(header, dict[str, Entry])
    except FileNotFoundError:
        raise CheckpointError(f"{path} is missing") from None
    except OSError as problem:
        raise CheckpointError(f"cannot read {path}: {problem.strerror}") from None
    except (msgspec.DecodeError, ValueError, RecursionError) as problem:
        raise CheckpointError(f"{path} has a damaged header: {problem}") from None
    needed = data_start + max((entry.data_offsets[1] for entry in entries.values()), default=0)
    if needed > file_bytes:
        raise CheckpointError(f"{path} is truncated: it has {file_bytes:,} of {needed:,} bytes")
    return {name: _Tensor(path, data_start, entry) for name, entry in entries.items()}
