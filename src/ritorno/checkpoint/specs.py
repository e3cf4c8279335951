"""How a checkpoint's tensors make up one matrix or one vector of a model."""

from dataclasses import dataclass

import numpy as np

from ritorno.checkpoint.matrices import read_runs
from ritorno.checkpoint.tensors import Tensor, TensorSource
from ritorno.ir.buffers import DType, Matrix, unplaced
from ritorno.ir.host_arrays import HostArray, as_float32
from ritorno.ir.splits import Place, Split

_SPLIT_UNIT = 16  # A vector of a CPU, and the least tile of a tensor core.


@dataclass(frozen=True)
class MatrixSpec:
    """The tensors' rows, taken in order, are each expert's matrix in turn."""

    tensors: tuple[Tensor, ...]
    gated: bool = False
    experts: int = 1
    is_table: bool = False
    """Whether it is an embedding or an LM head."""
    is_embedding: bool = False
    """Whether a step reads only its tokens' rows."""
    is_exact: bool = False
    """For one that is small and decides much, such as a router: it is never quantized."""
    dtype: DType | None = None
    has_expert_per_head: bool = False
    """Whether its experts are an attention layer's heads, and so are split as those are."""

    @property
    def inputs(self) -> int:
        return self.tensors[0].columns

    @property
    def outputs(self) -> int:
        return sum(tensor.rows for tensor in self.tensors) // (self.experts * (1 + self.gated))

    def unplaced(self, place: Place) -> Matrix:
        """Return a rank's part, with no memory. An exact matrix is whole on every rank."""
        rank, ranks, experts, outputs = (
            place.group.rank,
            place.group.size,
            self.experts,
            self.outputs,
        )
        output_split = expert_split = None
        if ranks > 1 and not self.is_exact:
            if self.has_expert_per_head or (experts > 1 and place.splits_experts):
                expert_split = Split.evenly(experts, ranks)
                experts = expert_split.count(rank)
            else:
                # Each tensor is split alone, so that a rank has the same heads of all of them.
                widths = [tensor.rows for tensor in self.tensors]
                if self.gated or experts > 1:
                    widths = [outputs] * (1 + self.gated)
                output_split = Split.joined(Split.evenly(one, ranks, _SPLIT_UNIT) for one in widths)
                outputs = output_split.count(rank) // (1 + self.gated)
        data = unplaced(experts, 0, DType.BYTE)
        matrix = Matrix(data, outputs, self.inputs, DType.FLOAT32, self.gated)
        matrix.output_split, matrix.expert_split = output_split, expert_split
        return matrix


@dataclass(frozen=True)
class VectorSpec:
    """The tensors' values are joined, and kept in float32 whatever the matrices are."""

    tensors: tuple[Tensor, ...]
    plus: float = 0
    is_transposed: bool = False
    """If so, it has a row for each column of the tensors."""
    dilation: int = 1
    """Those rows are so far apart, with zeros between them."""

    @property
    def shape(self) -> tuple[int, int]:
        rows = self.tensors[0].columns if self.is_transposed else 1
        values = sum(tensor.rows * tensor.columns for tensor in self.tensors)
        return (rows - 1) * self.dilation + 1, values // rows


def read_vector(source: TensorSource, spec: VectorSpec) -> HostArray:
    runs = (run for tensor in spec.tensors for run in read_runs(source, tensor))
    values = np.concatenate([as_float32(run, dtype).ravel() for run, dtype, _ in runs])
    values = values + np.float32(spec.plus) if spec.plus else values
    rows = np.zeros(spec.shape, np.float32)
    rows[:: spec.dilation] = values.reshape(spec.shape[1], -1).T
    return rows
