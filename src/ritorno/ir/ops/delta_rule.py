"""The gated delta rule."""

from dataclasses import dataclass

from ritorno.ir.buffers import Buffer, DeltaShape, DType, Recurrence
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
class DeltaWeights:
    """Each buffer has a value for each value head."""

    shape: DeltaShape
    dt_bias: Buffer
    a_log: Buffer


@dataclass(eq=False)
class DeltaRule(Recurrent):
    a: Buffer
    b: Buffer
    weights: DeltaWeights

    def reference(self, frame: Frame) -> Tensor:
        weights, shape = self.weights, self.weights.shape
        heads, key_size, size = shape.value_heads, shape.key_size, shape.value_size
        timeline = Timeline(frame, self, shape.drafts)
        source, a, b = (
            timeline.layout.padded(frame.floats(one)) for one in (self.source, self.a, self.b)
        )
        q_and_k = source[..., : -heads * size].unflatten(2, (2, shape.key_heads, key_size))
        q_and_k = q_and_k * (q_and_k.square().sum(4, keepdim=True) + 1e-6).rsqrt()
        q, k = q_and_k.repeat_interleave(heads // shape.key_heads, 3).unbind(2)
        v = source[..., -heads * size :].unflatten(2, (heads, size))
        logs = -frame(weights.a_log).exp() * torch.nn.functional.softplus(
            a + frame(weights.dt_bias)
        )
        start, stashed = timeline.parts(heads, (key_size, size), key_size + size + 2)
        inputs = timeline.joined(stashed, torch.cat([k, v, torch.stack([logs, b.sigmoid()], 3)], 3))
        q = timeline.joined(torch.zeros_like(stashed[..., :key_size]), q).transpose(1, 2)
        k, v, logs, beta = inputs.transpose(1, 2).split([key_size, size, 1, 1], 3)
        from_start, between = decays(logs[..., 0])
        # What a token writes depends on what the earlier ones wrote, which is a triangular system.
        written = beta * (v - k @ start * from_start[..., None])
        if len(timeline.place) > 1:
            system = (k @ k.mT * between * beta).tril(-1)
            written = torch.linalg.solve_triangular(
                system, written, upper=False, unitriangular=True
            )

        def slot_after(count: Tensor) -> Tensor:
            is_seen = (timeline.place < count)[:, None]
            from_start, between = decays(logs[..., 0] * is_seen)
            added = k.mT @ (written * (between[..., -1, :] * is_seen)[..., None])
            return timeline.slot_of(start * from_start[..., -1, None, None] + added, inputs, count)

        timeline.save(slot_after)
        values = (q @ k.mT * between) @ written + q @ start * from_start[..., None]
        return timeline.outputs(values.transpose(1, 2)) * key_size**-0.5


def delta_rule(
    ops: Trace,
    source: Buffer,
    a: Buffer,
    b: Buffer,
    recurrence: Recurrence,
    state: Buffer,
    weights: DeltaWeights,
) -> Buffer:
    """The gated delta rule over rows of [q, k, v]. For each value head, `a` sets how much of
    the state decays, and `b` how much of v is written. A row of `state` is a slot."""
    shape = weights.shape
    if shape.value_heads % shape.key_heads or shape.head_floats > MAX_HEAD_STATE_FLOATS:
        raise ValueError(f"the delta rule cannot take {shape}")
    expect_recurrence(recurrence)
    expect(source, source.rows, sum(shape.input_widths), ops.dtype)
    expect(state, state.rows, shape.value_heads * shape.head_floats, DType.FLOAT32)
    for gate, vector in ((a, weights.dt_bias), (b, weights.a_log)):
        expect(gate, source.rows, shape.value_heads, ops.dtype)
        expect(vector, 1, shape.value_heads, DType.FLOAT32)
    out = ops.like(source, shape.input_widths[-1])
    return ops.emit(DeltaRule(out, source, recurrence, state, a, b, weights))
