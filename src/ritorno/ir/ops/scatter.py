"""Writes rows to their indices."""

from dataclasses import dataclass

from ritorno.ir.buffers import Buffer, DType
from ritorno.ir.launch import Launch
from ritorno.ir.reference import Frame
from ritorno.ir.trace import Trace, expect


@dataclass(eq=False)
class Scatter(Launch):
    """`out` lives outside the arena, and `indices` says which of its rows are written."""

    writes_state = True

    source: Buffer
    indices: Buffer

    @property
    def live_buffer(self) -> Buffer:
        return self.indices

    def reference(self, frame: Frame) -> None:
        rows = frame.integers(self.indices)
        frame.put(
            frame(self.out), rows, frame(self.source), frame.is_live(self.indices) & (rows >= 0)
        )


def scatter(ops: Trace, source: Buffer, indices: Buffer, target: Buffer) -> None:
    """target[indices[i]] = source[i] for each i. A negative index is not written."""
    expect(source, indices.rows, target.columns, ops.dtype)
    expect(indices, indices.rows, 1, DType.INT32)
    expect(target, target.rows, target.columns, ops.dtype)
    ops.emit(Scatter(target, source, indices))
