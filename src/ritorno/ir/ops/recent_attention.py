"""An encoder's attention over each row's last few rows, with a key for each distance."""

import math
from dataclasses import dataclass

from ritorno.ir.buffers import Buffer, DType
from ritorno.ir.launch import Launch
from ritorno.ir.reference import Frame, Tensor, torch
from ritorno.ir.trace import Trace, expect

MAX_RECENT_ROWS = 64


@dataclass(eq=False)
class RecentAttention(Launch):
    queries: Buffer
    keys: Buffer
    values: Buffer
    places: Buffer
    distance_keys: Buffer
    query_gates: Buffer
    cap: float

    def reference(self, frame: Frame) -> Tensor:
        def heads(rows: Tensor) -> Tensor:
            return rows.unflatten(-1, (-1, self.query_gates.columns))

        distances = frame.range(self.distance_keys.rows)
        behind = torch.minimum(distances, frame(self.places).long())
        rows = (frame.range(self.out.rows)[:, None] - behind).clamp(min=0)
        gates = torch.nn.functional.softplus(frame(self.query_gates))
        keys = heads(frame.floats(self.keys)[rows] + frame.floats(self.distance_keys))
        scores = (keys * (heads(frame.floats(self.queries)) * gates)[:, None]).sum(3)
        scores = torch.where(
            (behind == distances)[..., None], (scores / self.cap).tanh(), -math.inf
        )
        shares = (scores * self.cap).softmax(1)[..., None]
        return (heads(frame.floats(self.values)[rows]) * shares).sum(1).flatten(1)


def recent_attention(
    ops: Trace,
    queries: Buffer,
    keys: Buffer,
    values: Buffer,
    places: Buffer,
    distance_keys: Buffer,
    query_gates: Buffer,
    cap: float,
) -> Buffer:
    """A row sees as many rows as `distance_keys` has, itself first, and each key has that of its
    distance added. `places` counts the rows before each that it may see at all. Each head's query
    is multiplied by the softplus of `query_gates`, and its scores are softly capped."""
    for one in (keys, values):
        expect(one, queries.rows, queries.columns, ops.dtype)
    expect(places, queries.rows, 1, DType.INT32)
    expect(distance_keys, min(distance_keys.rows, MAX_RECENT_ROWS), queries.columns, ops.dtype)
    inputs = queries, keys, values, places, distance_keys, query_gates
    return ops.emit(RecentAttention(ops.like(queries), *inputs, cap))
