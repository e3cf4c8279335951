"""Linear layers and norms: a weight from the checkpoint and the op that uses it."""

from collections.abc import Mapping

from ritorno.backends.buffers import Buffer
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
    ) -> None:
        def parts(suffix: str) -> dict[str, int]:
            return {f"{name}.{suffix}": size for name, size in outputs.items()}

        self.weight = weights.matrix(parts("weight"), inputs, gated)
        self.bias = weights.vector(parts("bias")) if bias else None

    def __call__(self, ops: Ops, source: Buffer, residual: Buffer | None = None) -> Buffer:
        return ops.linear(source, self.weight, self.bias, residual)


class RmsNorm:
    def __init__(self, weights: Weights, name: str, size: int, epsilon: float) -> None:
        self.weight = weights.vector({f"{name}.weight": size})
        self.epsilon = epsilon

    def __call__(self, ops: Ops, source: Buffer) -> Buffer:
        return ops.rms_norm(source, self.weight, self.epsilon)
