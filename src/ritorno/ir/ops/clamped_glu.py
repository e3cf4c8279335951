"""gpt-oss's gated linear unit."""

from dataclasses import dataclass

from ritorno.ir.buffers import Buffer
from ritorno.ir.launch import RowWise
from ritorno.ir.reference import Frame, Tensor
from ritorno.ir.trace import Trace, expect_groups


@dataclass(eq=False)
class ClampedGlu(RowWise):
    limit: float
    alpha: float
    groups: int

    def reference(self, frame: Frame) -> Tensor:
        gate, up = frame.floats(self.source).unflatten(1, (self.groups, 2, -1)).unbind(2)
        gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
        return ((up + 1) * gate * (self.alpha * gate).sigmoid()).flatten(1)


def clamped_glu(ops: Trace, source: Buffer, limit: float, alpha: float, groups: int = 1) -> Buffer:
    """Compute (up + 1) * gate * sigmoid(alpha * gate), where each group of columns is [gate,
    up]. The gate is first held under the limit, and up within it on both sides."""
    expect_groups(source, 2 * groups)
    out = ops.like(source, source.columns // 2)
    return ops.emit(ClampedGlu(out, source, limit, alpha, groups))
