"""Other values for a model that is loaded. They are checked and laid out on the host first, so that
nothing can fail once the old ones are being overwritten."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from ritorno.checkpoint.draft_weights import DraftWeights
from ritorno.checkpoint.matrices import MatrixLoader, read_runs
from ritorno.checkpoint.specs import read_vector
from ritorno.checkpoint.tensors import Tensor, TensorSource
from ritorno.checkpoint.weights import DeviceWeights
from ritorno.core.errors import CheckpointError
from ritorno.devices.base.host import available_memory_bytes
from ritorno.ir.buffers import Buffer, DType, Matrix, RowTable, WeightFormat
from ritorno.ir.host_arrays import HostArray, as_float32

Write = tuple[Buffer, HostArray]


class NewWeights(DeviceWeights):
    """The model is declared from these as it was from the `old` ones, so their parts pair up."""

    def __init__(self, old: DeviceWeights, source: TensorSource) -> None:
        formats = old._dtype, old._quantization, old._packs
        super().__init__(old._backend, source, *formats, old._renames, old._keeps_dtypes, old.place)
        self._old, self._available_bytes = old, available_memory_bytes() * old.place.stages

    def differ(self, one: Tensor, other: Tensor) -> bool:
        """A head that the model holds apart stays apart, even if it now has the same values."""
        if self._old._shaping[other.name]:
            self._shaping[other.name] = True
            return True
        return super().differ(one, other)

    def writes(self, copy: DraftWeights | None) -> list[Write]:
        """List what would give the model these values, and any `copy` of it that drafts."""
        return [*self._writes(copy)]

    def _writes(self, copy: DraftWeights | None) -> Iterator[Write]:
        old = self._old
        for name, learnt in self._shaping.items():
            if old._shaping.get(name) != learnt:
                raise CheckpointError(f"the tensor {name} would make it another model")
        counts = [(len(one._matrices), len(one._vectors), len(one._tables)) for one in (old, self)]
        if counts[0] != counts[1]:
            raise CheckpointError("its tensors are not in the formats of those that are loaded")
        for spec, (own_spec, buffer) in zip(self._vectors, old._vectors.items(), strict=True):
            if (
                spec.shape != own_spec.shape
                or np.isnan(values := read_vector(self.source, spec)).any()
            ):
                raise CheckpointError(
                    f"the tensor {spec.tensors[0].name} has a NaN or another shape"
                )
            yield buffer, values
        for mapped, table in zip(self._tables, old._tables, strict=True):
            if (mapped.dtype, mapped.part_rows) != (table.dtype, table.part_rows):
                raise CheckpointError(
                    f"its mapped embedding must be {table.dtype.label}, as before"
                )
            yield table.data, self._backend.read(mapped.data)()
        for (tensors, new), (key, matrix) in zip(
            self._matrices.items(), old._matrices.items(), strict=True
        ):
            is_unpacked = new.format is WeightFormat.PACKED and matrix.format is WeightFormat.PLAIN
            if _form(replace(new, format=matrix.format) if is_unpacked else new) != _form(matrix):
                raise CheckpointError(f"the tensor {tensors[0].name} is not in the loaded format")
            if matrix.data.storage.owner is not None:
                _require_finite(self.source, tensors)
                yield self._laid_out(matrix, tensors, rounds_again=False)
            rounded = copy._matrices.get(key) if copy else None
            if rounded and rounded.data.storage.owner is not None:
                yield self._laid_out(rounded, tensors, rounds_again=True)

    def _laid_out(self, matrix: Matrix, tensors: Sequence[Tensor], rounds_again: bool) -> Write:
        staged = replace(matrix, data=self._backend.lay_out(matrix))
        loader = MatrixLoader(self._backend, self.source, rounds_again, self.place.group.rank)
        for _ in loader.load(staged, tensors):
            pass
        if staged.format is not matrix.format:
            raise CheckpointError(
                f"the values of the tensor {tensors[0].name} do not pack into 12 bits; start the "
                "model with --enable-sleep-mode, which leaves it unpacked"
            )
        return matrix.data, self._backend.read(staged.data)()

    def _open_table(self, parts: Sequence[HostArray], dtype: DType) -> RowTable:
        """A copy, since a trainer will soon write over the file."""
        return super()._open_table([np.array(part) for part in parts], dtype)


def _form(matrix: Matrix) -> tuple[object, ...]:
    shape = matrix.data.rows, matrix.outputs, matrix.inputs, matrix.gated
    return *shape, matrix.dtype, matrix.format, matrix.groups


def _require_finite(source: TensorSource, tensors: Sequence[Tensor]) -> None:
    for tensor in tensors:
        for values, dtype, _ in read_runs(source, tensor):
            if not np.isfinite(as_float32(values, dtype)).all():
                raise CheckpointError(f"the tensor {tensor.name} has a NaN or an infinity")
