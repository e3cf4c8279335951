"""A gated linear unit."""

from dataclasses import dataclass

from ritorno.ir.buffers import Buffer
from ritorno.ir.launch import Activation, RowWise
from ritorno.ir.ops.activate import activated
from ritorno.ir.reference import Frame, Tensor
from ritorno.ir.trace import Trace, expect_groups


@dataclass(eq=False)
class Glu(RowWise):
    activation: Activation
    groups: int

    def reference(self, frame: Frame) -> Tensor:
        return gated(frame.floats(self.source), self.activation, self.groups)


def gated(values: Tensor, activation: Activation, groups: int) -> Tensor:
    gate, up = values.unflatten(1, (groups, 2, -1)).unbind(2)
    return (activated(gate, activation) * up).flatten(1)


def glu(ops: Trace, source: Buffer, activation: Activation, groups: int = 1) -> Buffer:
    """Compute activation(gate) * up, where each group of columns is [gate, up]."""
    expect_groups(source, 2 * groups)
    out = ops.like(source, source.columns // 2)
    return ops.emit(Glu(out, source, activation, groups))
