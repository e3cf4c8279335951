"""The weights of a drafter that comes from its target's checkpoint, and is loaded after it."""

from collections.abc import Sequence
from dataclasses import replace

from ritorno.checkpoint.specs import MatrixSpec, VectorSpec
from ritorno.checkpoint.tensors import Coding, Tensor
from ritorno.checkpoint.weights import DeviceWeights
from ritorno.ir.buffers import Buffer, Matrix, RowTable, WeightFormat

# A copy that keeps more of a matrix's bytes than this would not pay for its errors.
_MOST_KEPT = 0.75


class HeadWeights(DeviceWeights):
    """An MTP head's own matrices, in the target's formats. The target must have been declared."""

    def __init__(self, target: DeviceWeights) -> None:
        formats = target._dtype, target._quantization, target._packs
        super().__init__(
            target._backend,
            target.source,
            *formats,
            target._renames,
            target._keeps_dtypes,
            target.place,
        )
        self._target, self.allows_fp8_inputs = target, target.allows_fp8_inputs
        self._available_bytes -= 0 if target.is_loaded else target.nbytes - target._expert_bytes
        self.identity, self._cache_limit_bytes = target.identity, target._cache_limit_bytes

    def differ(self, one: Tensor, other: Tensor) -> bool:
        """The target has read both, and has a matrix of the other only if they do."""
        return self.has(other.name) and self._as_saved([other]) in self._target._matrices

    def matrix(self, spec: MatrixSpec) -> Matrix:
        return self._target._matrices.get(self._as_saved(spec.tensors)) or super().matrix(spec)


class DraftWeights(HeadWeights):
    """Each large matrix is rounded to a smaller format. Everything else is the target's own, which
    must have been declared already."""

    _rounds_again = True

    def __init__(self, target: DeviceWeights, format: WeightFormat) -> None:
        super().__init__(target)
        self._format, self.allows_fp8_inputs = format, False
        self._read_bytes = self._targets_read_bytes = 0

    @property
    def is_worth_running(self) -> bool:
        return self._read_bytes <= _MOST_KEPT * self._targets_read_bytes

    def alike(self, tensors: Sequence[Tensor]) -> list[int]:
        return self._target.alike(tensors)

    def matrix(self, spec: MatrixSpec) -> Matrix:
        matrix = exact = self._target.matrix(spec)
        if spec.is_embedding or spec.is_exact or (self._is_delicate and not spec.is_table):
            return exact
        own_bytes, exact_bytes = (
            one.bytes_for(256, exact.dtype) for one in (self._format, exact.format)
        )
        if own_bytes <= _MOST_KEPT * exact_bytes:
            matrix = DeviceWeights.matrix(self, replace(spec, dtype=exact.dtype))
        values = exact.whole_values
        self._read_bytes += matrix.format.bytes_for(values, exact.dtype)
        self._targets_read_bytes += exact.format.bytes_for(values, exact.dtype)
        return matrix

    def table(self, *parts: Tensor) -> RowTable | Matrix:
        return self._target.table(*parts)

    def _vector(self, spec: VectorSpec) -> Buffer:
        return self._target._vector(spec)

    def _coding(self, spec: MatrixSpec) -> Coding:
        return Coding.of(self._format)
