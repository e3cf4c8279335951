"""Linear layers and norms: a weight from the checkpoint and the op that uses it."""

from collections.abc import Mapping

from ritorno.backends.buffers import Buffer
from ritorno.backends.launches import Activation
from ritorno.backends.ops import Ops
from ritorno.checkpoint.weights import Weights


class Projection:
    """Several of the checkpoint's linear layers over one input, fused into one product."""

    def __init__(
        self,
        weights: Weights,
        outputs: Mapping[str, int],
        inputs: int,
        bias: bool = False,
        gated: bool = False,
        activation: Activation = Activation.NONE,
    ) -> None:
        def parts(suffix: str) -> dict[str, int]:
            return {f"{name}.{suffix}": size for name, size in outputs.items()}

        self.weight = weights.matrix(parts("weight"), inputs, gated)
        self.bias = weights.vector(parts("bias")) if bias else None
        self.activation = activation

    def __call__(
        self, ops: Ops, source: Buffer, residual: Buffer | None = None, scale: float = 1
    ) -> Buffer:
        return ops.linear(source, self.weight, self.bias, residual, self.activation, scale)


class RmsNorm:
    def __init__(
        self, weights: Weights, name: str, size: int, epsilon: float, groups: int = 1
    ) -> None:
        self._weight = weights.vector({f"{name}.weight": size})
        self._epsilon = epsilon
        self._groups = groups

    def __call__(self, ops: Ops, source: Buffer, gate: Buffer | None = None) -> Buffer:
        return ops.rms_norm(source, self._weight, self._epsilon, gate, self._groups)


class LayerNorm:
    def __init__(self, weights: Weights, name: str, size: int, epsilon: float) -> None:
        self._weight = weights.vector({f"{name}.weight": size})
        self._bias = weights.vector({f"{name}.bias": size})
        self._epsilon = epsilon

    def __call__(self, ops: Ops, source: Buffer) -> Buffer:
        return ops.layer_norm(source, self._weight, self._bias, self._epsilon)
