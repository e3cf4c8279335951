"""Balances a small square of weights, so that its lines and its columns each add up to about 1."""

import math
from dataclasses import dataclass

from ritorno.ir.buffers import Buffer
from ritorno.ir.launch import RowWise
from ritorno.ir.reference import Frame, Tensor
from ritorno.ir.trace import Trace


@dataclass(eq=False)
class Sinkhorn(RowWise):
    side: int
    rounds: int
    epsilon: float

    def reference(self, frame: Frame) -> Tensor:
        square = frame.floats(self.source).unflatten(1, (self.side, -1)).softmax(2) + self.epsilon
        for axis in ([1, 2] * self.rounds)[:-1]:
            square = square / (square.sum(axis, keepdim=True) + self.epsilon)
        return square.flatten(1)


def sinkhorn(ops: Trace, logits: Buffer, rounds: int, epsilon: float) -> Buffer:
    """Take a softmax along each line of a row's square, and then divide the columns and the lines
    by their sums in turn, until the columns have had so many rounds."""
    if (side := math.isqrt(logits.columns)) ** 2 != logits.columns:
        raise ValueError(f"{logits.columns} columns are no square")
    return ops.emit(Sinkhorn(ops.like(logits), logits, side, rounds, epsilon))
