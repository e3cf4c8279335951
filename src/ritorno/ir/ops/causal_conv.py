"""A short convolution along each sequence."""

from dataclasses import dataclass

from ritorno.ir.buffers import Buffer, DType, Recurrence
from ritorno.ir.launch import Activation
from ritorno.ir.ops.activate import activated
from ritorno.ir.ops.recurrent import Recurrent, Timeline, expect_recurrence, taken
from ritorno.ir.reference import Frame, Tensor
from ritorno.ir.trace import Trace, expect

MAX_CONV_TAPS = 16


@dataclass(eq=False)
class CausalConv(Recurrent):
    taps: Buffer
    bias: Buffer | None
    activation: Activation = Activation.NONE
    """Fused."""

    def reference(self, frame: Frame) -> Tensor:
        taps, channels = frame(self.taps), self.source.columns
        kept, stored = len(taps) - 1, self.state.columns // channels
        timeline = Timeline(frame, self, stored - kept)
        own = timeline.layout.padded(frame.floats(self.source))
        inputs = timeline.joined(timeline.slots.unflatten(1, (stored, channels)), own, kept)
        timeline.save(lambda count: taken(inputs, count + frame.range(stored)).flatten(1))
        sums = timeline.outputs((inputs.unfold(1, len(taps), 1) * taps.T).sum(3))
        return activated(sums + frame(self.bias) if self.bias else sums, self.activation)


def causal_conv(
    ops: Trace,
    source: Buffer,
    recurrence: Recurrence,
    state: Buffer,
    taps: Buffer,
    bias: Buffer | None,
) -> Buffer:
    """Add to the bias each column's last few values, times the rows of `taps`, oldest first.
    A row of `state` is a slot, which keeps the values that the next step needs, and must have
    room for those of drafts."""
    channels = source.columns
    expect_recurrence(recurrence)
    expect(taps, min(taps.rows, MAX_CONV_TAPS), channels, DType.FLOAT32)
    expect(
        state, state.rows, max(taps.rows - 1, state.columns // channels) * channels, DType.FLOAT32
    )
    if bias:
        expect(bias, 1, channels, DType.FLOAT32)
    return ops.emit(CausalConv(ops.like(source), source, recurrence, state, taps, bias))
