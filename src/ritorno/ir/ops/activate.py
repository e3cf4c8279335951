"""Applies an activation function."""

from dataclasses import dataclass

from ritorno.ir.buffers import Buffer
from ritorno.ir.launch import Activation, RowWise
from ritorno.ir.ops.scale import scale
from ritorno.ir.reference import Frame, Tensor, torch
from ritorno.ir.trace import Trace


@dataclass(eq=False)
class Activate(RowWise):
    activation: Activation

    def reference(self, frame: Frame) -> Tensor:
        return activated(frame.floats(self.source), self.activation)


def activated(values: Tensor, activation: Activation) -> Tensor:
    match activation:
        case Activation.NONE:
            return values
        case Activation.SILU:
            return torch.nn.functional.silu(values)
        case Activation.GELU:
            return torch.nn.functional.gelu(values)
        case Activation.GELU_TANH:
            return torch.nn.functional.gelu(values, approximate="tanh")
        case Activation.SIGMOID:
            return values.sigmoid()
        case Activation.TANH:
            return values.tanh()
        case Activation.RELU_SQUARED:
            return values.relu().square()
        case Activation.SIGNED_ROOT:
            return values.sign() * values.abs().clamp(min=1e-6).sqrt()
        case Activation.SOFTPLUS:
            return torch.nn.functional.softplus(values)
        case Activation.QUICK_GELU:
            return values * (1.702 * values).sigmoid()


def activate(ops: Trace, source: Buffer, activation: Activation) -> Buffer:
    if activation is Activation.NONE:
        return source
    return ops.emit(Activate(ops.like(source), source, activation))


def soft_cap(ops: Trace, source: Buffer, cap: float) -> Buffer:
    """Compute cap * tanh(source / cap)."""
    return scale(ops, activate(ops, scale(ops, source, 1 / cap), Activation.TANH), cap)
