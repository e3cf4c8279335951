"""A model's weights: declared and checked first, so that a bad checkpoint fails at once, and then
loaded in one go."""

import itertools
import zlib
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import cast

import numpy as np

from ritorno.checkpoint.adapter_sites import AdapterRoom, AdapterSite, module_key
from ritorno.checkpoint.expert_file import MapsMatrices, has_room_on_disk, place_in_file
from ritorno.checkpoint.identity import ModelIdentity
from ritorno.checkpoint.matrices import MatrixLoader, common_coding, is_coded
from ritorno.checkpoint.random_source import RandomSource
from ritorno.checkpoint.recipes import format_in
from ritorno.checkpoint.specs import MatrixSpec, VectorSpec, read_vector
from ritorno.checkpoint.tensors import Coding, Shape, Tensor, TensorSource
from ritorno.checkpoint.weight_cache import open_cache
from ritorno.core.errors import CheckpointError, ConfigError
from ritorno.core.units import readable_bytes
from ritorno.devices.base.interface import Backend
from ritorno.ir.buffers import (
    Buffer,
    DType,
    Matrix,
    RowTable,
    Storage,
    WeightFormat,
    unplaced,
)
from ritorno.ir.host_arrays import HostArray, as_float32, from_float32
from ritorno.ir.splits import WHOLE, Place

Renames = Sequence[tuple[str, str]]
"""Each pair is a part of a name that a family asks for, and what a checkpoint may have instead."""

_MOST_MEMORY_SHARE = 0.9  # The rest is the least that caches and steps need.


class Weights:
    """Gives handles with no memory behind them. A model that is built from this class alone shows
    whether its config can run, before any weights are fetched."""

    width_multiple = 1
    place = WHOLE
    adapter_room: AdapterRoom | None = None

    @property
    def adapter_sites(self) -> list[AdapterSite]:
        return [*self.adapter_room.sites.values()] if self.adapter_room else []

    def adapter_site(self, tensors: Sequence[Tensor]) -> AdapterSite | None:
        """Give a linear layer room for adapters, if they are on and it is in a model's layer."""
        return None

    def table_site(self, key: str, table: Tensor) -> AdapterSite | None:
        """Do so for the embedding or the LM head."""
        return None

    @contextmanager
    def exactly(self) -> Iterator[None]:
        """Declare under this the matrices that must not be quantized at all."""
        yield

    def has(self, name: str) -> bool:
        return True

    def shape_of(self, name: str) -> Shape | None:
        """For a tensor that checkpoints lay out in more than one way."""
        return None

    def differ(self, one: Tensor, other: Tensor) -> bool:
        """Whether the checkpoint has both, with different values."""
        return False

    def integers(self, name: str, count: int) -> list[int]:
        return [1] * count

    def permutation(self, name: str, count: int) -> list[int]:
        return [*range(count)]

    def choices(self, name: str, count: int, options: int) -> list[int]:
        return [at % options for at in range(count)]

    @contextmanager
    def at_least_8_bits(self) -> Iterator[None]:
        """Declare under this the matrices that 4 bits would harm most."""
        yield

    def alike(self, tensors: Sequence[Tensor]) -> list[int]:
        """Cut the tensors into runs that one matrix can hold each, and return their lengths."""
        return [len(tensors)]

    def matrix(self, spec: MatrixSpec) -> Matrix:
        return spec.unplaced(self.place)

    def table(self, *parts: Tensor) -> RowTable | Matrix:
        """Map an embedding that is too large to load, or that a step reads little of. A quantized
        one is loaded."""
        rows, columns = sum(part.rows for part in parts), parts[0].columns
        return RowTable(unplaced(0, 0, DType.BYTE), rows, parts[0].rows, columns, DType.FLOAT32)

    def vector(self, *tensors: Tensor, plus: float = 0) -> Buffer:
        return self._vector(VectorSpec(tensors, plus))

    def taps(self, *kernels: Tensor, dilation: int = 1) -> Buffer:
        """Give a convolution's weights a row for each tap."""
        return self._vector(VectorSpec(kernels, is_transposed=True, dilation=dilation))

    def long_integers(self, values: Sequence[int]) -> Buffer:
        """Each takes two columns."""
        return unplaced(1, 2 * len(values), DType.INT32)

    def indices(self, values: Sequence[int], rows: int = 1) -> Buffer:
        return unplaced(rows, len(values) // rows, DType.INT32)

    def constant(self, *rows: Sequence[float]) -> Buffer:
        return unplaced(len(rows), len(rows[0]), DType.FLOAT32)

    def activations(self, *rows: Sequence[float]) -> Buffer:
        """Make constants that ops take as they take another op's output."""
        return self.constant(*rows)

    def _vector(self, spec: VectorSpec) -> Buffer:
        return unplaced(*spec.shape, DType.FLOAT32)


class DeviceWeights(Weights):
    """Asking twice for the same tensors gives the same copy, which is how weights are shared."""

    allows_fp8_inputs = False
    """Whether the inputs of matrices in FP8 may be rounded to FP8 too."""
    _rounds_again = False
    """Whether a checkpoint's codes are decoded and rounded anew, and not kept as they are."""

    def __init__(
        self,
        backend: Backend,
        source: TensorSource,
        dtype: DType,
        quantization: str | None = None,
        packs: bool = False,
        renames: Renames = (),
        keeps_dtypes: bool = False,
        place: Place = WHOLE,
    ) -> None:
        """With `keeps_dtypes`, a tensor that has an exact dtype of its own is not given `dtype`."""
        self.nbytes = 0
        self.is_loaded = False
        self.place = place
        self.identity: ModelIdentity | None = None
        self.width_multiple = backend.width_multiple
        self._backend = backend
        self.source = source
        self._dtype = dtype
        self._quantization = quantization
        self._is_delicate = False
        self._keeps_dtypes = keeps_dtypes
        self._packs = packs
        self._renames = renames
        # Every stage declares all the layers, and then keeps only its own.
        self._available_bytes = backend.available_bytes() * place.stages
        self._matrices: dict[tuple[Tensor, ...], Matrix] = {}
        self._vectors: dict[VectorSpec, Buffer] = {}
        self._tables: list[RowTable] = []
        self._shaping: dict[str, object] = {}
        """By a tensor's name, what the model learnt from its values as it was built."""
        self._elsewhere: set[Matrix] = set()
        self._cache_limit_bytes = 0
        self.may_map_experts = False
        self.mapped_bytes = 0
        """Of experts that lie in a file, since the memory does not hold them."""
        self._expert_bytes = 0

    def make_room_for_adapters(self, slots: int, max_rank: int, targets: Collection[str]) -> None:
        def count(nbytes: int) -> None:
            self.nbytes += nbytes
            if self.nbytes - self._expert_bytes > self._available_bytes:
                raise ConfigError("the adapters do not fit; lower --max-loras or --max-lora-rank")

        self.adapter_room = AdapterRoom(self._backend, self._dtype, slots, max_rank, targets, count)

    def adapter_site(self, tensors: Sequence[Tensor]) -> AdapterSite | None:
        if not (self.adapter_room and all(module_key(one.name) for one in tensors)):
            return None
        return self.adapter_room.for_layer(self._as_saved(tensors))

    def table_site(self, key: str, table: Tensor) -> AdapterSite | None:
        def values() -> HostArray:
            pieces = self.source.read(self._saved_name(table.name), table.shape)
            return np.concatenate([np.array(as_float32(*piece)) for piece in pieces])

        return self.adapter_room.for_table(key, table, values) if self.adapter_room else None

    @contextmanager
    def exactly(self) -> Iterator[None]:
        usual, self._quantization = self._quantization, None
        try:
            yield
        finally:
            self._quantization = usual

    def has(self, name: str) -> bool:
        return self.source.has(self._saved_name(name))

    def shape_of(self, name: str) -> Shape | None:
        return self.source.shape_of(self._saved_name(name))

    def differ(self, one: Tensor, other: Tensor) -> bool:
        def checksum(tensor: Tensor) -> int:
            total = 0
            for values, _ in self.source.read(tensor.name, tensor.shape):
                total = zlib.crc32(values.data, total)
            return total

        has_both = self.has(one.name) and self.has(other.name)
        differ = has_both and len({*map(checksum, self._as_saved([one, other]))}) > 1
        self._shaping[other.name] = differ
        return differ

    def integers(self, name: str, count: int) -> list[int]:
        self._shaping[name] = values = self.source.integers(self._saved_name(name), count)
        return values

    def permutation(self, name: str, count: int) -> list[int]:
        if isinstance(self.source, RandomSource):
            return super().permutation(name, count)
        if sorted(values := self.integers(name, count)) != [*range(count)]:
            raise CheckpointError(f"the tensor {name} must hold each of 0 to {count - 1:,} once")
        return values

    def choices(self, name: str, count: int, options: int) -> list[int]:
        if isinstance(self.source, RandomSource):
            return super().choices(name, count, options)
        if not 0 <= min(values := self.integers(name, count)) <= max(values) < options:
            raise CheckpointError(f"the tensor {name} must hold only 0 to {options - 1:,}")
        return values

    @contextmanager
    def at_least_8_bits(self) -> Iterator[None]:
        usual, self._is_delicate = self._is_delicate, True
        try:
            yield
        finally:
            self._is_delicate = usual

    def formats(self, shows_packing: bool = True) -> str:
        """Name the matrices' formats, that of most of their bytes first."""
        sizes: Counter[str] = Counter()
        for matrix in self._matrices.values():
            format, label = matrix.format, matrix.format_label
            if format is WeightFormat.PACKED:
                label = "packed " * shows_packing + matrix.dtype.label
                format = format if shows_packing else WeightFormat.PLAIN
            sizes[label] += format.bytes_for(matrix.whole_values, matrix.dtype)
        return " and ".join(label for label, _ in sizes.most_common())

    def alike(self, tensors: Sequence[Tensor]) -> list[int]:
        codings = (self._coding(MatrixSpec((one,))) for one in self._as_saved(tensors))
        return [len(list(run)) for _, run in itertools.groupby(codings)]

    def matrix(self, spec: MatrixSpec) -> Matrix:
        tensors = self._as_saved(spec.tensors)
        if tensors not in self._matrices:
            spec = replace(spec, tensors=tensors)
            coding = self._coding(spec)
            dtype = spec.dtype or (self._dtype if coding else self._plain_dtype(tensors))
            packs = self._packs and dtype is DType.BFLOAT16
            coding = coding or Coding(WeightFormat.PACKED if packs else WeightFormat.PLAIN)
            format = self._backend.format_for(coding.format, spec.is_table)
            matrix = replace(super().matrix(spec), dtype=dtype, format=format, groups=coding.groups)
            if self.may_map_experts and matrix.whole_experts > 1:
                self._expert_bytes += format.bytes_for(_values_in(matrix), dtype)
            self._count(_values_in(matrix), dtype, format)
            matrix.data, matrix.allows_fp8_inputs = (
                self._backend.lay_out(matrix),
                self.allows_fp8_inputs,
            )
            self._matrices[tensors] = matrix
        return self._matrices[tensors]

    def constant(self, *rows: Sequence[float]) -> Buffer:
        buffer = self._backend.allocate(len(rows), len(rows[0]), DType.FLOAT32)
        self._backend.write(buffer, np.array(rows, np.float32))
        return buffer

    def activations(self, *rows: Sequence[float]) -> Buffer:
        dtype = self._backend.activation_dtype
        buffer = self._backend.allocate(len(rows), len(rows[0]), dtype)
        self._backend.write(buffer, from_float32(np.array(rows, np.float32), dtype))
        return buffer

    def table(self, *parts: Tensor) -> RowTable | Matrix:
        if len(parts) == 1 and is_coded(self.source, *self._as_saved(parts)):
            return self.matrix(MatrixSpec(parts, is_table=True))
        mapped = [self.source.mapped(self._saved_name(one.name), one.shape) for one in parts]
        dtype, *others = {dtype for _, dtype in mapped}
        if others:
            raise CheckpointError(f"the tensor {parts[0].name} and its other parts differ in dtype")
        if not self._backend.maps_tables:
            self._count(sum(one.rows * one.columns for one in parts), dtype, WeightFormat.PLAIN)
        self._tables.append(self._open_table([values for values, _ in mapped], dtype))
        return self._tables[-1]

    def long_integers(self, values: Sequence[int]) -> Buffer:
        buffer = self._backend.allocate(1, 2 * len(values), DType.INT32)
        self._backend.write(buffer, np.array(values, np.int64).view(np.int32))
        return buffer

    def indices(self, values: Sequence[int], rows: int = 1) -> Buffer:
        buffer = self._backend.allocate(rows, len(values) // rows, DType.INT32)
        self._backend.write(buffer, np.array(values, np.int32))
        return buffer

    def cache_on_disk(self, identity: ModelIdentity, limit_bytes: int) -> None:
        """Have `load` use the weight cache. The source must be this model's."""
        self.identity, self._cache_limit_bytes = identity, limit_bytes

    def keep_only(self, used: Collection[Storage]) -> None:
        """Never load the other matrices, which are those of other stages."""
        self._elsewhere = {one for one in self._matrices.values() if one.data.storage not in used}
        self.nbytes -= sum(
            one.format.bytes_for(_values_in(one), one.dtype) for one in self._elsewhere
        )

    def map_experts_if_needed(self, drafter_bytes: int) -> None:
        """Once all is declared. Half of the memory that is left is then for the experts in use."""
        available = max(self._available_bytes // self.place.stages - drafter_bytes, 0)
        if not self._expert_bytes or self.nbytes <= _MOST_MEMORY_SHARE * available:
            return
        experts = self._own_experts()
        self.mapped_bytes = sum(one.format.bytes_for(_values_in(one), one.dtype) for one in experts)
        others = self.nbytes - self.mapped_bytes
        if not has_room_on_disk(self.mapped_bytes, self.nbytes, available):
            self.mapped_bytes = 0
            return
        self.nbytes = others + min(max(available - others, 0) // 2, self.mapped_bytes)

    def _own_experts(self) -> list[Matrix]:
        own = (one for one in self._matrices.values() if one not in self._elsewhere)
        return [one for one in own if one.whole_experts > 1]

    def load(self) -> None:
        for _ in self.loading():
            pass

    def loading(self) -> Iterator[None]:
        """Load with many pauses, in which the caller may do other work."""
        own = {key: one for key, one in self._matrices.items() if one not in self._elsewhere}
        cache, rank = None, self.place.group.rank
        mapped = self._own_experts() if self.mapped_bytes else []
        if mapped:
            place_in_file(cast(MapsMatrices, self._backend), mapped)
        elif self.identity:
            cache = open_cache(self._backend, self.identity, own, self._cache_limit_bytes, rank)
        if not (cache and (yield from cache.loading())):
            loader = MatrixLoader(self._backend, self.source, self._rounds_again, rank)
            for tensors, matrix in own.items():
                yield from loader.load(matrix, tensors, matrix in mapped)
            if cache:
                cache.save()
        for spec, buffer in self._vectors.items():
            self._backend.write(buffer, read_vector(self.source, spec))
        self.is_loaded = True

    def loaded_matrices(self) -> list[Buffer]:
        return [one.data for one in self._matrices.values() if one.data.storage.owner]

    def _open_table(self, parts: Sequence[HostArray], dtype: DType) -> RowTable:
        return self._backend.open_table(parts, dtype)

    def _vector(self, spec: VectorSpec) -> Buffer:
        spec = replace(spec, tensors=self._as_saved(spec.tensors))
        if spec not in self._vectors:
            self._count(
                sum(one.rows * one.columns for one in spec.tensors),
                DType.FLOAT32,
                WeightFormat.PLAIN,
            )
            self._vectors[spec] = self._backend.allocate(*spec.shape, DType.FLOAT32)
        return self._vectors[spec]

    def _coding(self, spec: MatrixSpec) -> Coding | None:
        """A checkpoint's integers and 4-bit floats are never quantized a second time."""
        if spec.is_exact:
            return None
        if self._quantization and not any(is_coded(self.source, one) for one in spec.tensors):
            traits = spec.is_table, self._is_delicate
            return Coding.of(format_in(self._quantization, spec.tensors[0], *traits))
        return common_coding(self.source, spec.tensors, spec.experts)

    def _plain_dtype(self, tensors: Sequence[Tensor]) -> DType:
        own, *others = {self.source.exact_dtype(one.name) for one in tensors}
        if not (self._keeps_dtypes and own):
            return self._dtype
        return DType.FLOAT32 if others else own

    def _saved_name(self, name: str) -> str:
        names = [name]
        for ours, theirs in self._renames:
            names += [one.replace(ours, theirs, 1) for one in names if ours in one]
        return next(filter(self.source.has, names), name)

    def _as_saved(self, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """Check the tensors, and return them under the checkpoint's own names."""
        saved = tuple(replace(tensor, name=self._saved_name(tensor.name)) for tensor in tensors)
        for tensor in saved:
            self.source.check(tensor.name, tensor.shape)
        return saved

    def _count(self, values: int, dtype: DType, format: WeightFormat) -> None:
        self.nbytes += format.bytes_for(values, dtype)
        if self.nbytes - self._expert_bytes > self._available_bytes:
            label = format.label if format.is_coded else self._quantization or self._dtype.label
            whole, ranks = format.bytes_for(self.source.value_count(), dtype), self.place.group.size
            if not format.is_coded and any(one.format.is_coded for one in self._matrices.values()):
                label, whole = "their own formats", 0  # This tensor says nothing of the rest.
            needed = "about" if whole > self.nbytes * ranks else "at least"
            raise CheckpointError(
                f"the model is too large: in {label} its weights need {needed} "
                f"{readable_bytes(max(whole, self.nbytes * ranks))}, and "
                f"{readable_bytes(self._available_bytes * ranks)} of memory is available"
            )


def _values_in(matrix: Matrix) -> int:
    return matrix.data.rows * matrix.stored_rows * matrix.inputs
