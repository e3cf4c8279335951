"""What a scheme must say about a checkpoint's tensors, and the source that is made of that."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

import numpy as np

from ritorno.checkpoint.safetensors import SafetensorsSource
from ritorno.checkpoint.tensors import Coding, QuantizedRows, Shape, Spans, TensorSource
from ritorno.ir.buffers import DType
from ritorno.ir.host_arrays import HostArray


class Scheme(ABC):
    """A name and a shape are those of the weight as it was before it was quantized."""

    @abstractmethod
    def covers(self, files: SafetensorsSource, name: str) -> bool:
        """Whether this tensor is quantized in this way. Norms and embeddings seldom are."""

    @abstractmethod
    def check(self, files: SafetensorsSource, name: str, shape: Shape) -> None: ...

    @abstractmethod
    def coding(self, files: SafetensorsSource, name: str, shape: Shape) -> Coding | None:
        """Return None if no format holds the tensor, which is then widened."""

    @abstractmethod
    def read(
        self, files: SafetensorsSource, name: str, shape: Shape, spans: Spans
    ) -> Iterator[QuantizedRows]: ...

    def input_order(self, files: SafetensorsSource, name: str, shape: Shape) -> HostArray | None:
        return None

    def has_square_blocks(self, files: SafetensorsSource, name: str) -> bool:
        return False


def part_name(weight: str, suffix: str) -> str:
    """A suffix that starts with a dot names a sibling of the weight."""
    return (weight.removesuffix(".weight") if suffix.startswith(".") else weight) + suffix


def read_rows(files: SafetensorsSource, name: str, rows: slice, columns: int) -> HostArray:
    count = (rows.stop - rows.start) * columns
    return files.values(name, rows.start * columns, count).reshape(-1, columns)


def unpacked(words: HostArray, bits: int) -> HostArray:
    """Return a byte for each field of 4 or 8 bits along the last axis, the lowest bits first."""
    packed = np.ascontiguousarray(words).view(np.uint8)
    if bits == 8:
        return packed
    wide = packed.astype(np.uint16)
    fields: HostArray = ((wide | wide << 4) & 0x0F0F).view(np.uint8)
    return fields


class QuantizedSource(TensorSource):
    """Checkpoints mix schemes, so each tensor goes to the first that knows its parts."""

    def __init__(self, files: SafetensorsSource, schemes: Sequence[Scheme]) -> None:
        self._files = files
        self._schemes = schemes

    def has(self, name: str) -> bool:
        return self._files.has(name) or self._scheme(name) is not None

    def check(self, name: str, shape: Shape) -> None:
        if scheme := self._scheme(name):
            scheme.check(self._files, name, shape)
        else:
            self._files.check(name, shape)

    def read(
        self, name: str, shape: Shape, spans: Spans = None
    ) -> Iterator[tuple[HostArray, DType]]:
        if not self._scheme(name):
            return self._files.read(name, shape, spans)
        runs = self.read_quantized(name, shape, spans)
        return ((rows.dequantized().reshape(-1, shape[-1]), DType.FLOAT32) for rows in runs)

    def mapped(self, name: str, shape: Shape) -> tuple[HostArray, DType]:
        return self._files.mapped(name, shape)

    def integers(self, name: str, count: int) -> list[int]:
        return self._files.integers(name, count)

    def shape_of(self, name: str) -> Shape | None:
        return self._files.shape_of(name)

    def unread(self) -> list[str]:
        return self._files.unread()

    def is_zero(self, name: str) -> bool:
        return self._files.is_zero(name)

    def value_count(self) -> int:
        return self._files.value_count()

    def coding(self, name: str, shape: Shape) -> Coding | None:
        scheme = self._scheme(name)
        return scheme.coding(self._files, name, shape) if scheme else None

    def input_order(self, name: str, shape: Shape) -> HostArray | None:
        scheme = self._scheme(name)
        return scheme.input_order(self._files, name, shape) if scheme else None

    def has_square_blocks(self, name: str) -> bool:
        scheme = self._scheme(name)
        return scheme.has_square_blocks(self._files, name) if scheme else False

    def read_quantized(
        self, name: str, shape: Shape, spans: Spans = None
    ) -> Iterator[QuantizedRows]:
        scheme = self._scheme(name)
        assert scheme
        return scheme.read(self._files, name, shape, spans)

    def _scheme(self, name: str) -> Scheme | None:
        return next((one for one in self._schemes if one.covers(self._files, name)), None)
