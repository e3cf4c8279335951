"""Turns indices into a whole table, or among all experts, into those of one rank's part."""

from dataclasses import dataclass

from ritorno.ir.launch import RowWise
from ritorno.ir.reference import Frame, Tensor, torch


@dataclass(eq=False)
class OwnIndices(RowWise):
    """An index past `total` counts as the last. Another rank's becomes `otherwise`."""

    own: range
    total: int
    otherwise: int

    def reference(self, frame: Frame) -> Tensor:
        indices = frame(self.source).clamp(0, self.total - 1) - self.own.start
        return torch.where((indices >= 0) & (indices < len(self.own)), indices, self.otherwise)
