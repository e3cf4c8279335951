"""Writes a trainer's tensors as a safetensors file, which every rank can then read."""

import itertools
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from ritorno.core.errors import CheckpointError

Tensors = Mapping[str, Any] | Iterable[tuple[str, Any]]
"""By name, torch's tensors on any device or numpy's arrays."""

_DTYPES = {"bfloat16": "BF16", "float16": "F16", "float32": "F32", "float8_e4m3fn": "F8_E4M3"}
_DTYPES |= {"int8": "I8", "int32": "I32", "int64": "I64", "uint8": "U8", "bool": "BOOL"}


def save_tensors(given: Tensors, file: Path) -> None:
    tensors = dict(given)
    ends = itertools.accumulate(getattr(tensor, "nbytes", 0) for tensor in tensors.values())
    header = {}
    for (name, tensor), end in zip(tensors.items(), ends, strict=True):
        kind = str(getattr(tensor, "dtype", type(tensor).__name__)).removeprefix("torch.")
        if kind not in _DTYPES:
            raise CheckpointError(f"the tensor {name} is {kind}, not one of {', '.join(_DTYPES)}")
        offsets = end - tensor.nbytes, end
        header[name] = {"dtype": _DTYPES[kind], "shape": [*tensor.shape], "data_offsets": offsets}
    text = msgspec.json.encode(header)
    text += b" " * (-len(text) % 8)
    try:
        with file.open("wb") as opened:
            opened.write(len(text).to_bytes(8, "little") + text)
            opened.writelines(map(_bytes_of, tensors.values()))
    except OSError as problem:
        raise CheckpointError(f"cannot write the tensors to {file}: {problem.strerror}") from None


def _bytes_of(tensor: Any) -> memoryview:
    if not isinstance(tensor, np.ndarray):
        import torch

        tensor = tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
    return np.ascontiguousarray(tensor).reshape(-1).view(np.uint8).data
