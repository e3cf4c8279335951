"""Rotates the ends of heads that serve as values too, and so must keep their order."""

from dataclasses import dataclass

from ritorno.ir.buffers import Buffer, DType
from ritorno.ir.launch import RowWise
from ritorno.ir.reference import Frame, Tensor, torch
from ritorno.ir.trace import Trace, expect


@dataclass(eq=False)
class TurnPairs(RowWise):
    angles: Buffer
    head_size: int
    turns_back: bool

    def reference(self, frame: Frame) -> Tensor:
        heads = frame.floats(self.source).unflatten(1, (-1, self.head_size))
        still = self.head_size - self.angles.columns
        cosines, sines = frame(self.angles)[:, None].chunk(2, 2)
        sines = -sines if self.turns_back else sines
        even, odd = heads[..., still::2], heads[..., still + 1 :: 2]
        turned = torch.stack([even * cosines - odd * sines, odd * cosines + even * sines], 3)
        return torch.cat([heads[..., :still], turned.flatten(2)], 2).flatten(1)


def turn_pairs(
    ops: Trace, source: Buffer, angles: Buffer, head_size: int, turns_back: bool = False
) -> Buffer:
    """Rotate the last pairs of neighbours in each head of a row by the row's angles."""
    if source.columns % head_size or angles.columns > head_size:
        raise ValueError(f"cannot turn {angles.columns} of each {head_size} of {source.columns}")
    expect(angles, source.rows, angles.columns, DType.FLOAT32)
    return ops.emit(TurnPairs(ops.like(source), source, angles, head_size, turns_back))
