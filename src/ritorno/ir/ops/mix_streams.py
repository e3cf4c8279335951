"""Makes weighted sums of a row's residual streams."""

from dataclasses import dataclass

from ritorno.ir.buffers import Buffer
from ritorno.ir.launch import RowWise
from ritorno.ir.reference import Frame, Tensor
from ritorno.ir.trace import Trace, expect, expect_groups


@dataclass(eq=False)
class MixStreams(RowWise):
    weights: Buffer
    streams: int

    def reference(self, frame: Frame) -> Tensor:
        streams, weights = (
            frame.floats(one).unflatten(1, (self.streams, -1))
            for one in (self.source, self.weights)
        )
        return (weights.mT @ streams).flatten(1)


def mix_streams(ops: Trace, source: Buffer, weights: Buffer, inputs: int) -> Buffer:
    """A row of `source` is so many streams. For each in turn, `weights` has its share in every
    stream of the result."""
    expect_groups(source, inputs)
    expect_groups(weights, inputs)
    expect(weights, source.rows, weights.columns, ops.dtype)
    out = ops.like(source, source.columns // inputs * (weights.columns // inputs))
    return ops.emit(MixStreams(out, source, weights, inputs))
