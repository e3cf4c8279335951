"""An activation and the product that follows it, which a pass has fused."""

from dataclasses import dataclass

from ritorno.ir.buffers import Buffer
from ritorno.ir.launch import Activation, RowWise
from ritorno.ir.ops.activate import activated
from ritorno.ir.ops.multiply import by_groups
from ritorno.ir.reference import Frame, Tensor


@dataclass(eq=False)
class ActivateAndMultiply(RowWise):
    activation: Activation
    factor: Buffer

    def reference(self, frame: Frame) -> Tensor:
        values = activated(frame.floats(self.source), self.activation)
        return by_groups(values, frame.floats(self.factor))
