"""Mends Triton's interpreter, which multiplies bfloat16's bits as integers and rounds it down."""

import functools
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

# numpy has neither, so the interpreter holds their bits in unsigned integers.
_NARROW_TYPES = {
    tl.bfloat16: (torch.bfloat16, torch.uint16),
    tl.float8e4nv: (torch.float8_e4m3fn, torch.uint8),
}


def _values(handle: Any) -> Any:
    if narrow := _NARROW_TYPES.get(handle.dtype.scalar):
        return torch.from_numpy(handle.data.copy()).view(narrow[0]).float().numpy()
    return handle.data


def _convert(_builder: object, source: Any, wanted: Any, _rounding: object = None) -> Any:
    if narrow := _NARROW_TYPES.get(wanted.scalar):
        floats = torch.from_numpy(np.array(_values(source), np.float32))
        data = floats.to(narrow[0]).view(narrow[1]).numpy()
    else:
        data = _values(source).astype(interpreter._get_np_dtype(wanted))
    return interpreter.TensorHandle(data, wanted.scalar)


def _dot(_builder: object, left: Any, right: Any, sums: Any, *_options: object) -> Any:
    product = np.matmul(_values(left), _values(right), dtype=sums.data.dtype)
    return interpreter.TensorHandle(product + sums.data, sums.dtype.scalar)


@functools.cache
def mend_interpreter() -> None:
    builder = interpreter.InterpreterBuilder
    builder.cast_impl = builder.create_fp_to_fp = _convert
    builder.create_dot = _dot
    # It rewires triton.language at each launch, and again whenever a kernel calls a function. The
    # latter is needless, and takes most of its time.
    rewire = functools.cache(interpreter._patch_lang)

    def call(function: Any, *arguments: object, **named: object) -> object:
        rewire(function.fn)
        return function.rewrite()(*arguments, **named)

    interpreter.InterpretedFunction.__call__ = call
