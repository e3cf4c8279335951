"""Reduces each text's rows to one."""

import math
from dataclasses import dataclass

from ritorno.ir.buffers import Buffer, DType
from ritorno.ir.launch import Launch
from ritorno.ir.reference import Frame, Tensor, torch
from ritorno.ir.trace import Trace, expect

SPAN_WORDS = 3


@dataclass(eq=False)
class PoolRows(Launch):
    source: Buffer
    spans: Buffer
    mode: str

    def reference(self, frame: Frame) -> Tensor:
        begin, end, first_position = frame(self.spans)[..., None].unbind(1)
        row = frame.range(self.source.rows)
        is_own = ((row >= begin) & (row < end))[..., None]
        if self.mode == "max":
            return torch.where(is_own, frame.floats(self.source), -math.inf).amax(1)
        weights = is_own.float()
        if self.mode == "weightedmean":
            weights = weights * (row - begin + first_position + 1)[..., None]
        sums = (torch.where(is_own, frame.floats(self.source), 0) * weights).sum(1)
        return sums / (
            weights.sum(1).sqrt() if self.mode == "mean_sqrt_len_tokens" else weights.sum(1)
        )


def pool_rows(ops: Trace, source: Buffer, spans: Buffer, mode: str) -> Buffer:
    """Reduce each span of rows to one, by a mode of sentence-transformers: mean, max,
    mean_sqrt_len_tokens or weightedmean. A span is its first row, the row after its last, and
    its first row's position in the text."""
    expect(source, source.rows, source.columns, ops.dtype)
    expect(spans, spans.rows, SPAN_WORDS, DType.INT32)
    out = ops.temporary(spans, source.columns, ops.dtype)
    return ops.emit(PoolRows(out, source, spans, mode))
