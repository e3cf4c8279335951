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

MAX_DELTA_KEY_SIZE = 256
_TOKENS_AT_ONCE = 16


@dataclass(frozen=True)
class DeltaWeights:
    shape: DeltaShape
    dt_bias: Buffer
    """It has a value for each column of `a`."""
    a_log: Buffer
    """It has one for each value head."""
    decay_floor: float = 0
    """If it is not 0, the log of a decay is this times a sigmoid, and not minus a softplus."""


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
        rate, biased = frame(weights.a_log).exp().T, a + frame(weights.dt_bias)
        biased, floor = biased.unflatten(2, (heads, -1)), weights.decay_floor
        softplus = torch.nn.functional.softplus
        logs = floor * (rate * biased).sigmoid() if floor else -rate * softplus(biased)
        widths = [key_size, size, shape.head_decays, 1]
        start, stashed = timeline.parts(heads, (key_size, size), sum(widths))
        inputs = timeline.joined(stashed, torch.cat([k, v, logs, b.sigmoid()[..., None]], 3))
        q = timeline.joined(torch.zeros_like(stashed[..., :key_size]), q).transpose(1, 2)
        k, v, logs, beta = inputs.transpose(1, 2).split(widths, 3)
        from_start = logs.cumsum(2).exp()
        k_by_k, q_by_k = _decayed_products(torch.stack([k, q]), k, logs, timeline.place)
        # What a token writes depends on what the earlier ones wrote, which is a triangular system.
        written = beta * (v - k * from_start @ start)
        if len(timeline.place) > 1:
            written = torch.linalg.solve_triangular(
                (k_by_k * beta).tril(-1), written, upper=False, unitriangular=True
            )

        def slot_after(count: Tensor) -> Tensor:
            is_seen = (timeline.place < count)[:, None, :, None]
            added = (k * _decays_after(logs * is_seen)).mT @ (written * is_seen)
            kept = (logs * is_seen).sum(2).exp()[..., None]
            return timeline.slot_of(start * kept + added, inputs, count)

        timeline.save(slot_after)
        values = q_by_k @ written + q * from_start @ start
        return timeline.outputs(values.transpose(1, 2)) * key_size**-0.5


def _decays_after(logs: Tensor) -> Tensor:
    """From logs as [..., token, channel], return the decay from after each token to the end."""
    later = torch.nn.functional.pad(logs[..., 1:, :], (0, 0, 0, 1))
    return later.flip(-2).cumsum(-2).flip(-2).exp()


def _decayed_products(later: Tensor, keys: Tensor, logs: Tensor, place: Tensor) -> Tensor:
    """Multiply each token's vector by the keys up to its own, as they have decayed since."""
    if logs.shape[-1] == 1:
        return later @ keys.mT * decays(logs[..., 0])[1]
    products = []
    for first in range(0, len(place), _TOKENS_AT_ONCE):  # All at once would take too much memory.
        own = slice(first, first + _TOKENS_AT_ONCE)
        is_seen = (place <= place[own, None])[..., None]
        decayed = keys[..., None, :, :] * _decays_after(logs[..., None, :, :] * is_seen) * is_seen
        products.append((decayed @ later[..., own, :, None])[..., 0])
    return torch.cat(products, -2)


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
    is_large = shape.head_floats > MAX_HEAD_STATE_FLOATS or shape.key_size > MAX_DELTA_KEY_SIZE
    if shape.value_heads % shape.key_heads or is_large:
        raise ValueError(f"the delta rule cannot take {shape}")
    expect_recurrence(recurrence)
    expect(source, source.rows, sum(shape.input_widths), ops.dtype)
    expect(state, state.rows, shape.value_heads * shape.head_floats, DType.FLOAT32)
    for gate, vector, each in ((a, weights.dt_bias, shape.head_decays), (b, weights.a_log, 1)):
        expect(gate, source.rows, shape.value_heads * each, ops.dtype)
        expect(vector, 1, shape.value_heads * each, DType.FLOAT32)
    out = ops.like(source, shape.input_widths[-1])
    return ops.emit(DeltaRule(out, source, recurrence, state, a, b, weights))
