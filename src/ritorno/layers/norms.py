"""Norms, with their weights from the checkpoint."""

from ritorno.checkpoint.tensors import Tensor
from ritorno.checkpoint.weights import Weights
from ritorno.ir.buffers import Buffer
from ritorno.ir.ops import Ops


class RmsNorm:
    def __init__(
        self,
        weights: Weights,
        name: str | None,
        size: int,
        epsilon: float,
        zero_centered: bool = False,
    ) -> None:
        """A `zero_centered` norm multiplies by 1 + w. One with no name has no weights."""
        if name is None:
            self._weight = weights.constant([1] * size)
        else:
            self._weight = weights.vector(Tensor(f"{name}.weight", (size,)), plus=zero_centered)
        self._epsilon = epsilon

    def __call__(self, ops: Ops, source: Buffer, groups: int = 1) -> Buffer:
        return ops.rms_norm(source, self._weight, self._epsilon, groups)


class LayerNorm:
    def __init__(
        self, weights: Weights, name: str, size: int, epsilon: float, bias: bool = True
    ) -> None:
        self._weight = weights.vector(Tensor(f"{name}.weight", (size,)))
        self._bias = (
            weights.vector(Tensor(f"{name}.bias", (size,)))
            if bias
            else weights.constant([0] * size)
        )
        self._epsilon = epsilon

    def __call__(self, ops: Ops, source: Buffer) -> Buffer:
        return ops.layer_norm(source, self._weight, self._bias, self._epsilon)
