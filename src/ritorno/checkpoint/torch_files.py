"""Finds the tensors in a file that `torch.save` wrote, without running anything that it names.

Such a file is a pickle that calls torch's functions, and the storages' bytes. The few functions
that tensors need are replaced here by ones that note their arguments, and any other is refused.
"""

import math
import pickle
import struct
import zipfile
from collections import OrderedDict
from typing import Any, BinaryIO, NamedTuple

from ritorno.core.errors import CheckpointError

# Each storage class, with safetensors' name for its type and its bytes.
_STORAGES = {
    "BFloat16Storage": ("BF16", 2),
    "BoolStorage": ("BOOL", 1),
    "ByteStorage": ("U8", 1),
    "CharStorage": ("I8", 1),
    "DoubleStorage": ("F64", 8),
    "FloatStorage": ("F32", 4),
    "HalfStorage": ("F16", 2),
    "IntStorage": ("I32", 4),
    "LongStorage": ("I64", 8),
}
_OLDER_MAGIC = 0x1950A86A20F9469CFC6C
_ZIP_HEADER = struct.Struct("<26xHH")  # The lengths of the name and the extra field that follow.


class _Storage(NamedTuple):
    dtype: str
    itemsize: int
    key: str
    length: int


class _View(NamedTuple):
    storage: _Storage
    first: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: Any, path: str) -> None:
        super().__init__(file)
        self._path, self.storages = path, dict[str, _Storage]()

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2":
                return lambda *arguments: _View(*arguments[:4])
            case "torch._utils", "_rebuild_parameter":
                return lambda view, *_: view
            case "torch", _ if name in _STORAGES:
                return _STORAGES[name]
        raise CheckpointError(
            f"{self._path} calls {module:.80}.{name:.80}, and a pickle's code is never run; "
            "save its tensors as safetensors"
        )

    def persistent_load(self, reference: Any) -> _Storage:
        _, (dtype, itemsize), key, _, count, *_ = reference
        return self.storages.setdefault(key, _Storage(dtype, itemsize, key, count))


def torch_header(file: BinaryIO) -> dict[str, Any]:
    """Return what a safetensors header would say, with offsets from the start of the file."""
    try:
        is_zip = file.read(4) == b"PK\3\4"
        file.seek(0)
        views, spans = _zipped(file) if is_zip else _older(file)
        return {name: _entry(view, spans[view.storage.key]) for name, view in views.items()}
    except CheckpointError:
        raise
    except Exception as problem:  # A damaged pickle may raise any.
        raise ValueError(f"it is not a dictionary of tensors: {problem!r:.200}") from None


def _entry(view: _View, span: range) -> dict[str, Any]:
    dtype, itemsize, *_ = view.storage
    whole = [math.prod(view.shape[axis + 1 :]) for axis in range(len(view.shape))]
    axes = zip(view.shape, view.strides, whole, strict=True)
    begin = span.start + view.first * itemsize
    end = begin + math.prod(view.shape) * itemsize
    if any(length > 1 and stride != expected for length, stride, expected in axes):
        dtype, end = f"{dtype} with its axes out of order", begin  # Refused only if it is used.
    if not span.start <= begin <= end <= span.stop:
        raise ValueError("a tensor lies outside its storage")
    return {"dtype": dtype, "shape": view.shape, "data_offsets": (begin, end)}


def _zipped(file: BinaryIO) -> tuple[Any, dict[str, range]]:
    with zipfile.ZipFile(file) as archive:
        members = {one.filename.partition("/")[2]: one for one in archive.infolist()}
        if any(one.compress_type != zipfile.ZIP_STORED for one in members.values()):
            raise ValueError("it has been compressed")
        if "byteorder" in members and archive.read(members["byteorder"]) != b"little":
            raise ValueError("it is big-endian")
        with archive.open(members["data.pkl"]) as pickled:
            views = _Unpickler(pickled, file.name).load()
    spans = {}
    for name, member in members.items():
        file.seek(member.header_offset)
        start = sum(_ZIP_HEADER.unpack(file.read(_ZIP_HEADER.size))) + file.tell()
        spans[name.removeprefix("data/")] = range(start, start + member.file_size)
    return views, spans


def _older(file: BinaryIO) -> tuple[Any, dict[str, range]]:
    """Before torch 1.6: five pickles, and then each storage after its count in eight bytes."""
    readers = [_Unpickler(file, file.name) for _ in range(5)]
    if readers[0].load() != _OLDER_MAGIC:
        raise ValueError("torch did not write it")
    _, system, views, keys = (reader.load() for reader in readers[1:])
    if not system["little_endian"]:
        raise ValueError("it is big-endian")
    spans, end = {}, file.tell()
    for storage in (readers[3].storages[key] for key in keys):
        start, end = end + 8, end + 8 + storage.length * storage.itemsize
        spans[storage.key] = range(start, end)
    return views, spans
