"""Rotates heads by their tokens' angles."""

from dataclasses import dataclass

from ritorno.ir.buffers import Buffer, DType
from ritorno.ir.launch import RowWise
from ritorno.ir.reference import Frame, Tensor, torch
from ritorno.ir.trace import Trace, expect

MAX_HEAD_SIZE = 576


@dataclass(frozen=True)
class Rotation:
    angles: Buffer
    """It has a column for each of a head's first dimensions, and the others do not turn."""
    interleaved: bool = False
    """Whether neighbours turn together, and not the two halves. They come out as halves."""


@dataclass(eq=False)
class Rope(RowWise):
    rotation: Rotation
    head_size: int

    def reference(self, frame: Frame) -> Tensor:
        heads = frame.floats(self.source).unflatten(1, (-1, self.head_size))
        return rotated(frame, heads, self.rotation).flatten(1)


def rotated(frame: Frame, heads: Tensor, rotation: Rotation) -> Tensor:
    """`heads` is [token, head, dimension]."""
    turned = rotation.angles.columns
    cosines, sines = frame(rotation.angles)[:, None].chunk(2, 2)
    own, rest = (
        (heads[..., :turned], heads[..., turned:]) if turned < heads.shape[2] else (heads, None)
    )
    if rotation.interleaved:
        own = torch.cat([own[..., 0::2], own[..., 1::2]], 2)
    own = torch.addcmul(
        own * torch.cat([cosines, cosines], 2),
        own.roll(turned // 2, 2),
        torch.cat([-sines, sines], 2),
    )
    return own if rest is None else torch.cat([own, rest], 2)


def rope(ops: Trace, source: Buffer, rotation: Rotation, head_size: int) -> Buffer:
    """Rotate each head of a row by the row's angles."""
    turned = rotation.angles.columns
    if source.columns % head_size or not turned <= head_size <= MAX_HEAD_SIZE:
        raise ValueError(f"cannot turn {turned} of each {head_size} of {source.columns} columns")
    expect(rotation.angles, source.rows, turned, DType.FLOAT32)
    return ops.emit(Rope(ops.like(source), source, rotation, head_size))
