"""Weights that are (code - zero) * scale, with a zero and a scale for each group of a row.

AWQ, GPTQ and compressed-tensors differ only in how they name and pack those three.
"""

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ritorno.checkpoint.safetensors import SafetensorsSource
from ritorno.checkpoint.schemes.scheme import Scheme, read_rows, unpacked
from ritorno.checkpoint.tensors import Coding, QuantizedRows, Shape, Spans, row_runs
from ritorno.core.errors import CheckpointError
from ritorno.ir.buffers import Groups, WeightFormat
from ritorno.ir.host_arrays import HostArray

FORMATS = {4: WeightFormat.UINT4, 8: WeightFormat.UINT8}

_CODE_VALUES = np.arange(256, dtype=np.float16)
_CHUNK = 32  # The kernels take groups of any multiple of it.
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # The field of a word that each of its outputs has.


@dataclass(frozen=True)
class _Layout:
    bits: int
    groups: int
    scales: str
    """The name of their tensor."""
    group_numbers: str = ""
    """The name of a tensor that may give each input's group."""

    def words(self, codes: int) -> int:
        return -(-codes * self.bits // 32)


class _Integers(Scheme):
    @abstractmethod
    def _layout(self, files: SafetensorsSource, name: str, shape: Shape) -> _Layout:
        """Check the tensors on the way."""

    @abstractmethod
    def _codes(
        self,
        files: SafetensorsSource,
        name: str,
        shape: Shape,
        layout: _Layout,
        runs: Sequence[slice],
    ) -> Iterator[HostArray]:
        """Yield unsigned codes for each run. A row may have spare ones at its end."""

    @abstractmethod
    def _scales_and_zeros(
        self, files: SafetensorsSource, name: str, shape: Shape, layout: _Layout
    ) -> tuple[HostArray, HostArray]:
        """Return both as [output, group]. There may be spare outputs, or one for all."""

    def check(self, files: SafetensorsSource, name: str, shape: Shape) -> None:
        if len(shape) != 2:
            raise CheckpointError(f"the tensor {name} is no matrix, so it cannot be integers")
        self.input_order(files, name, shape)

    def coding(self, files: SafetensorsSource, name: str, shape: Shape) -> Coding | None:
        layout = self._layout(files, name, shape)
        size, is_wide = _group_size(shape, layout), files.entry(layout.scales).dtype == "F32"
        if size % _CHUNK or (is_wide and layout.groups > 1):
            return None
        is_permuted = self.input_order(files, name, shape) is not None
        return Coding(FORMATS[layout.bits], Groups(size, is_permuted))

    def input_order(self, files: SafetensorsSource, name: str, shape: Shape) -> HostArray | None:
        layout = self._layout(files, name, shape)
        if layout.groups == 1 or not files.has(layout.group_numbers):
            return None
        files.check_as(layout.group_numbers, shape[-1:], ["I32"])
        numbers = files.values(layout.group_numbers)
        in_order = np.arange(len(numbers)) // _group_size(shape, layout)
        if (numbers == in_order).all() or (numbers == -1).all():
            return None
        order = np.argsort(numbers, kind="stable")
        if (numbers[order] != in_order).any():
            raise CheckpointError(
                f"the tensor {layout.group_numbers} makes groups of unequal sizes"
            )
        return order

    def read(
        self, files: SafetensorsSource, name: str, shape: Shape, spans: Spans
    ) -> Iterator[QuantizedRows]:
        layout, order = self._layout(files, name, shape), self.input_order(files, name, shape)
        scales, zeros = (
            np.broadcast_to(part[: shape[0]], (shape[0], layout.groups))
            for part in self._scales_and_zeros(files, name, shape, layout)
        )
        factors = np.ones((shape[0], 1), np.float32)
        if layout.groups == 1:  # A factor may have all 32 bits.
            scales, factors = factors, scales
        size = _group_size(shape, layout)
        runs = [*row_runs(shape, spans)]
        for rows, codes in zip(runs, self._codes(files, name, shape, layout, runs), strict=True):
            codes = codes[: rows.stop - rows.start, : shape[1]]
            codes = codes if order is None else codes[:, order]
            yield QuantizedRows(
                codes, _CODE_VALUES, scales[rows], size, zeros[rows], factors[rows], order
            )


def _group_size(shape: Shape, layout: _Layout) -> int:
    """Only the last group may be short, and then the size is a power of two."""
    inputs = shape[-1]
    if layout.groups == 1:
        return inputs + -inputs % _CHUNK
    size = 1 << (-(-inputs // layout.groups) - 1).bit_length()
    if -(-inputs // size) == layout.groups:
        return size
    if inputs % layout.groups:
        raise CheckpointError(
            f"the tensor {layout.scales} has {layout.groups} groups for {inputs} inputs"
        )
    return inputs // layout.groups


def _part(name: str, part: str) -> str:
    return f"{name.removesuffix('.weight')}.{part}"


def _length(files: SafetensorsSource, name: str, axis: int) -> int:
    return max((*files.entry(name).shape, 1, 1)[axis], 1)


def _bits(words: int, codes: int) -> int:
    """Return the width of codes that fill so many words. With a wrong count, a check will fail."""
    return 8 if words == -(-codes // 4) != -(-codes // 8) else 4


class _ByInput(_Integers):
    """AWQ and GPTQ have inputs as the first axis of each tensor."""

    def covers(self, files: SafetensorsSource, name: str) -> bool:
        return name.endswith(".weight") and files.has(_part(name, "qweight"))

    def _checked(self, files: SafetensorsSource, name: str, outputs: int, bits: int) -> _Layout:
        scales = _part(name, "scales")
        layout = _Layout(bits, _length(files, scales, 0), scales, _part(name, "g_idx"))
        files.check(scales, (layout.groups, outputs))
        files.check_as(_part(name, "qzeros"), (layout.groups, layout.words(outputs)), ["I32"])
        return layout

    def _scales_and_zeros(
        self, files: SafetensorsSource, name: str, shape: Shape, layout: _Layout
    ) -> tuple[HostArray, HostArray]:
        scales, words = (
            files.values(one).reshape(layout.groups, -1)
            for one in (layout.scales, _part(name, "qzeros"))
        )
        return scales.T, self._zeros(unpacked(words, layout.bits)).T

    @abstractmethod
    def _zeros(self, fields: HostArray) -> HostArray: ...


class Awq(_ByInput):
    """A word has eight outputs of one input, out of order."""

    def _layout(self, files: SafetensorsSource, name: str, shape: Shape) -> _Layout:
        layout = self._checked(files, name, shape[0], 4)
        files.check_as(_part(name, "qweight"), (shape[1], layout.words(shape[0])), ["I32"])
        return layout

    def _codes(
        self,
        files: SafetensorsSource,
        name: str,
        shape: Shape,
        layout: _Layout,
        runs: Sequence[slice],
    ) -> Iterator[HostArray]:
        words = files.values(_part(name, "qweight")).reshape(shape[1], -1)
        for rows in runs:
            own = np.ascontiguousarray(words[:, rows.start // 8 : -(-rows.stop // 8)].T)
            fields = [(own >> 4 * place).astype(np.uint8) & 15 for place in _AWQ_PLACES]
            yield np.stack(fields, 1).reshape(-1, shape[1])[rows.start % 8 :]

    def _zeros(self, fields: HostArray) -> HostArray:
        return fields.reshape(len(fields), -1, 8)[..., _AWQ_PLACES].reshape(fields.shape)


class Gptq(_ByInput):
    """A word has consecutive inputs of one output."""

    def __init__(self, saves_zeros_less_one: bool) -> None:
        self._zero_offset = int(saves_zeros_less_one)

    def _layout(self, files: SafetensorsSource, name: str, shape: Shape) -> _Layout:
        codes = _part(name, "qweight")
        layout = self._checked(files, name, shape[0], _bits(_length(files, codes, 0), shape[1]))
        files.check_as(codes, (layout.words(shape[1]), shape[0]), ["I32"])
        return layout

    def _codes(
        self,
        files: SafetensorsSource,
        name: str,
        shape: Shape,
        layout: _Layout,
        runs: Sequence[slice],
    ) -> Iterator[HostArray]:
        words = files.values(_part(name, "qweight")).reshape(-1, shape[0])
        return (unpacked(words[:, rows].T, layout.bits) for rows in runs)

    def _zeros(self, fields: HostArray) -> HostArray:
        return fields.astype(np.int16) + self._zero_offset


class Compressed(_Integers):
    """compressed-tensors packs words along the inputs, or else saves signed bytes."""

    def covers(self, files: SafetensorsSource, name: str) -> bool:
        parts = {name: "I8", f"{name}_packed": "I32"}
        return any(files.has(one) and files.entry(one).dtype == parts[one] for one in parts)

    def _layout(self, files: SafetensorsSource, name: str, shape: Shape) -> _Layout:
        (outputs, inputs), packed = shape, f"{name}_packed"
        scales, zeros = f"{name}_scale", f"{name}_zero_point"
        bits = _bits(_length(files, packed, 1), inputs) if files.has(packed) else 8
        layout = _Layout(bits, _length(files, scales, 1), scales, f"{name}_g_idx")
        saved = files.entry(scales).shape
        files.check(scales, saved if math.prod(saved) == 1 else (outputs, layout.groups))
        if files.has(packed):
            files.check_as(packed, (outputs, layout.words(inputs)), ["I32"])
        else:
            files.check_as(name, shape, ["I8"])
        if files.has(zeros) and files.entry(zeros).dtype == "I32":
            files.check_as(zeros, (layout.words(outputs), layout.groups), ["I32"])
        elif files.has(zeros):
            files.check_as(zeros, saved, ["I8"])
        return layout

    def _codes(
        self,
        files: SafetensorsSource,
        name: str,
        shape: Shape,
        layout: _Layout,
        runs: Sequence[slice],
    ) -> Iterator[HostArray]:
        for rows in runs:
            if files.has(packed := f"{name}_packed"):
                yield unpacked(read_rows(files, packed, rows, layout.words(shape[1])), layout.bits)
            else:
                yield read_rows(files, name, rows, shape[1]) ^ 0x80

    def _scales_and_zeros(
        self, files: SafetensorsSource, name: str, shape: Shape, layout: _Layout
    ) -> tuple[HostArray, HostArray]:
        scales = files.values(layout.scales).reshape(-1, layout.groups)
        zeros = np.full((1, 1), 1 << layout.bits - 1, np.int16)
        if files.has(own := f"{name}_zero_point"):
            saved = files.values(own).reshape(-1, layout.groups)
            is_packed = files.entry(own).dtype == "I32"
            zeros = unpacked(saved.T, layout.bits).T if is_packed else zeros + saved.view(np.int8)
        return scales, zeros
