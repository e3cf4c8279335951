"""The feed-forward block."""

import math
from dataclasses import dataclass

from ritorno.checkpoint.tensors import Tensor
from ritorno.checkpoint.weights import Weights
from ritorno.ir.buffers import Buffer
from ritorno.ir.launch import Activation
from ritorno.ir.ops import Ops
from ritorno.ir.ops.clamped_glu import Clamping
from ritorno.layers.linear import Layer, Linear, linear, linear_of

NUMBERED_MLPS = [(".gate_proj.", ".w1."), (".up_proj.", ".w3."), (".down_proj.", ".w2.")]
"""The renames for a family that numbers an MLP's matrices."""


@dataclass(frozen=True)
class Mlp:
    up: Linear
    activation: Activation | Clamping
    down: Linear

    def __call__(self, ops: Ops, source: Buffer) -> Buffer:
        if isinstance(self.activation, Clamping):
            return self.down(ops, ops.clamped_glu(self.up(ops, source), self.activation))
        activate = ops.glu if self.up.gated else ops.activate
        return self.down(ops, activate(self.up(ops, source), self.activation))


def relu(weights: Weights) -> Layer:
    bounds = weights.constant([0, math.inf])
    return lambda ops, source: ops.clamp(source, bounds)


def gated_mlp(
    weights: Weights,
    name: str,
    hidden: int,
    inner: int,
    activation: Activation | Clamping,
    bias: bool = False,
) -> Mlp:
    zeros = -inner % weights.width_multiple
    halves = f"{name}.gate_proj", f"{name}.up_proj"
    ups = [Tensor(f"{half}.weight", (inner, hidden), padding=(zeros, 0)) for half in halves]
    up_biases = [Tensor(f"{half}.bias", (inner,), padding=(0, zeros)) for half in halves]
    down = Tensor(f"{name}.down_proj.weight", (hidden, inner), padding=(0, zeros))
    down_bias = Tensor(f"{name}.down_proj.bias", (hidden,))
    return Mlp(
        linear_of(weights, ups, up_biases if bias else (), gated=True),
        activation,
        linear_of(weights, [down], [down_bias] if bias else ()),
    )


def fused_mlp(
    weights: Weights, name: str, hidden: int, inner: int, activation: Activation | Clamping
) -> Mlp:
    """A gated one whose two halves are saved as one matrix."""
    up = linear(weights, {f"{name}.gate_up_proj": 2 * inner}, hidden, gated=True)
    return Mlp(up, activation, linear(weights, {f"{name}.down_proj": hidden}, inner))


def plain_mlp(
    weights: Weights,
    up: str,
    down: str,
    hidden: int,
    inner: int,
    activation: Activation,
    bias: bool,
) -> Mlp:
    return Mlp(
        linear(weights, {up: inner}, hidden, bias),
        activation,
        linear(weights, {down: hidden}, inner, bias),
    )
