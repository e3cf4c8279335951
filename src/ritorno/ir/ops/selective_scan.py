"""Mamba-2's recurrence."""

from dataclasses import dataclass

from ritorno.ir.buffers import Buffer, DType, Recurrence, ScanShape
from ritorno.ir.ops.recurrent import (
    MAX_HEAD_STATE_FLOATS,
    Recurrent,
    Timeline,
    decays,
    expect_recurrence,
)
from ritorno.ir.reference import Frame, Tensor, torch
from ritorno.ir.trace import Trace, expect


@dataclass(frozen=True)
class ScanWeights:
    """Each buffer has a value for each head."""

    shape: ScanShape
    dt_bias: Buffer
    a_log: Buffer
    skip_weights: Buffer
    dt_limits: tuple[float, float]


@dataclass(eq=False)
class SelectiveScan(Recurrent):
    dt: Buffer
    weights: ScanWeights

    def reference(self, frame: Frame) -> Tensor:
        weights, shape = self.weights, self.weights.shape
        heads, size, state_size = shape.heads, shape.head_size, shape.state_size
        timeline = Timeline(frame, self, shape.drafts)
        source = timeline.layout.padded(frame.floats(self.source))
        x = source[..., : heads * size].unflatten(2, (heads, size))
        b_and_c = source[..., heads * size :].unflatten(2, (2, shape.groups, state_size))
        b, c = b_and_c.repeat_interleave(heads // shape.groups, 3).unbind(2)
        dt = timeline.layout.padded(frame.floats(self.dt)) + frame(weights.dt_bias)
        dt = torch.nn.functional.softplus(dt).clamp(*weights.dt_limits)
        start, stashed = timeline.parts(heads, (size, state_size), size + state_size + 1)
        inputs = timeline.joined(stashed, torch.cat([x, b, dt[..., None]], 3))
        c = timeline.joined(torch.zeros_like(stashed[..., :state_size]), c).transpose(1, 2)
        x, b, dt = inputs.transpose(1, 2).split([size, state_size, 1], 3)
        logs, written = dt[..., 0] * -frame(weights.a_log).exp().T, x * dt

        def slot_after(count: Tensor) -> Tensor:
            is_seen = (timeline.place < count)[:, None]
            from_start, between = decays(logs * is_seen)
            added = (written * (between[..., -1, :] * is_seen)[..., None]).mT @ b
            return timeline.slot_of(start * from_start[..., -1, None, None] + added, inputs, count)

        timeline.save(slot_after)
        from_start, between = decays(logs)
        values = (c @ b.mT * between) @ written + c @ start.mT * from_start[..., None]
        values = values + x * frame(weights.skip_weights).view(-1, 1, 1)
        return timeline.outputs(values.transpose(1, 2))


def selective_scan(
    ops: Trace,
    source: Buffer,
    dt: Buffer,
    recurrence: Recurrence,
    state: Buffer,
    weights: ScanWeights,
) -> Buffer:
    """Mamba-2's recurrence over rows of [x, B, C]. A row of `state` is a slot."""
    shape = weights.shape
    if shape.heads % shape.groups or shape.head_floats > MAX_HEAD_STATE_FLOATS:
        raise ValueError(f"cannot scan {shape}")
    expect_recurrence(recurrence)
    expect(source, source.rows, shape.input_columns, ops.dtype)
    expect(dt, source.rows, shape.heads, ops.dtype)
    expect(state, state.rows, shape.heads * shape.head_floats, DType.FLOAT32)
    for vector in (weights.dt_bias, weights.a_log, weights.skip_weights):
        expect(vector, 1, shape.heads, DType.FLOAT32)
    out = ops.temporary(source, shape.heads * shape.head_size, ops.dtype)
    return ops.emit(SelectiveScan(out, source, recurrence, state, dt, weights))
