"""The gated feed-forward block."""

from ritorno.backends.buffers import Buffer
from ritorno.backends.ops import Ops
from ritorno.checkpoint.weights import Weights
from ritorno.layers.projection import Projection


class GatedMlp:
    def __init__(self, weights: Weights, name: str, hidden: int, inner: int, bias: bool) -> None:
        halves = {f"{name}.gate_proj": inner, f"{name}.up_proj": inner}
        self._gate_and_up = Projection(weights, halves, hidden, bias, gated=True)
        self._down = Projection(weights, {f"{name}.down_proj": hidden}, inner, bias)

    def __call__(self, ops: Ops, source: Buffer, residual: Buffer) -> Buffer:
        return self._down(ops, self._gate_and_up(ops, source), residual)
