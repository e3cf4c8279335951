"""A gated linear unit whose inputs are held within limits."""

import math
from dataclasses import dataclass

from ritorno.ir.buffers import Buffer
from ritorno.ir.launch import RowWise
from ritorno.ir.reference import Frame, Tensor
from ritorno.ir.trace import Trace, expect_groups


@dataclass(frozen=True)
class Clamping:
    """The gate is held under its limit, and up within its own on both sides. The unit then gives
    (up + offset) * gate * sigmoid(alpha * gate)."""

    gate_limit: float
    up_limit: float
    alpha: float = 1
    offset: float = 0

    @classmethod
    def after_silu(cls, limit: float) -> "Clamping":
        """For a limit on silu(gate), which is the same as a slightly higher one on the gate."""
        gate = limit
        for _ in range(64):  # Newton's method, on gate = limit * (1 + e^-gate).
            tail = limit * math.exp(-gate)
            gate -= (gate - limit - tail) / (1 + tail)
        return cls(gate, limit)


@dataclass(eq=False)
class ClampedGlu(RowWise):
    clamping: Clamping
    groups: int

    def reference(self, frame: Frame) -> Tensor:
        own = self.clamping
        gate, up = frame.floats(self.source).unflatten(1, (self.groups, 2, -1)).unbind(2)
        gate, up = gate.clamp(max=own.gate_limit), up.clamp(-own.up_limit, own.up_limit)
        return ((up + own.offset) * gate * (own.alpha * gate).sigmoid()).flatten(1)


def clamped_glu(ops: Trace, source: Buffer, clamping: Clamping, groups: int = 1) -> Buffer:
    """Each group of columns is [gate, up]."""
    expect_groups(source, 2 * groups)
    return ops.emit(ClampedGlu(ops.like(source, source.columns // 2), source, clamping, groups))
