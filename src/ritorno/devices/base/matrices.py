"""Makes matrices in a back end's own layout."""

from dataclasses import replace

from ritorno.devices.base.interface import MatrixStore
from ritorno.ir.buffers import NO_GROUPS, DType, Groups, Matrix, WeightFormat, unplaced


def allocate_matrix(
    store: MatrixStore,
    outputs: int,
    inputs: int,
    dtype: DType,
    gated: bool,
    experts: int = 1,
    format: WeightFormat = WeightFormat.PLAIN,
    groups: Groups = NO_GROUPS,
) -> Matrix:
    matrix = Matrix(unplaced(experts, 0, DType.BYTE), outputs, inputs, dtype, gated, format, groups)
    store.place_matrix(matrix := replace(matrix, data=store.lay_out(matrix)))
    return matrix
