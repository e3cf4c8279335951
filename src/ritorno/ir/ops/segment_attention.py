"""An encoder's attention, in which each row sees its own segment."""

import math
from dataclasses import dataclass

from ritorno.ir.buffers import Buffer, DType
from ritorno.ir.launch import Launch
from ritorno.ir.ops.rope import MAX_HEAD_SIZE, Rotation, rotated
from ritorno.ir.reference import Frame, Tensor, torch
from ritorno.ir.trace import Trace, expect


@dataclass(frozen=True)
class Distances:
    """What the distance from a query to a key does, within a segment."""

    reach: int = 0
    """A query sees only so many keys to each side. 0 is no limit."""
    biases: Buffer | None = None
    """For each bucket and head, what is added to the score."""
    buckets: Buffer | None = None
    """That of each distance, from the farthest behind to the farthest ahead."""


ANY_DISTANCE = Distances()


@dataclass(eq=False)
class SegmentAttention(Launch):
    cuts_pieces = True

    projected: Buffer
    angles: Buffer | None
    offsets: Buffer
    heads: int
    precision: DType
    distances: Distances

    def reference(self, frame: Frame) -> Tensor:
        row, distances = frame.range(self.out.rows), self.distances
        segment = (
            (row[:, None] >= frame.integers(self.offsets)) & frame.is_live(self.offsets)
        ).sum(1)
        projected = frame.floats(self.projected).unflatten(1, (3, self.heads, -1))
        queries, keys, values = projected.unbind(1)
        if self.angles:
            queries, keys = (rotated(frame, one, Rotation(self.angles)) for one in (queries, keys))
        is_seen, ahead = segment[:, None] == segment, row - row[:, None]
        if distances.reach:
            is_seen = is_seen & (ahead.abs() <= distances.reach)
        mask = is_seen
        if distances.biases and distances.buckets:
            buckets = frame(distances.buckets).flatten().long()
            farthest = len(buckets) // 2
            biases = frame(distances.biases).view(-1, self.heads).T
            mask = biases[:, buckets[ahead.clamp(-farthest, farthest) + farthest]]
            mask = torch.where(is_seen, mask, -math.inf)
        # A mask does not keep a NaN in the padding, or in another segment, out of a sum.
        parts = (
            one.transpose(0, 1)[None] for one in (queries, keys.nan_to_num(), values.nan_to_num())
        )
        means = torch.nn.functional.scaled_dot_product_attention(*parts, attn_mask=mask)  # type: ignore[misc]
        return means[0].transpose(0, 1).flatten(1)


def segment_attention(
    ops: Trace,
    projected: Buffer,
    angles: Buffer | None,
    offsets: Buffer,
    heads: int,
    precision: DType,
    distances: Distances = ANY_DISTANCE,
) -> Buffer:
    """Over rows of [queries, keys, values], each seeing all of its own segment. `offsets` are
    cumulative. The back end may round keys and values to `precision`."""
    head_size = projected.columns // (3 * heads)
    if head_size > MAX_HEAD_SIZE:
        raise ValueError(f"a head of {head_size} is too large")
    expect(projected, projected.rows, 3 * heads * head_size, ops.dtype)
    expect(offsets, offsets.rows, 1, DType.INT32)
    if angles:
        expect(angles, projected.rows, head_size, DType.FLOAT32)
    out = ops.temporary(projected, heads * head_size, ops.dtype)
    return ops.emit(SegmentAttention(out, projected, angles, offsets, heads, precision, distances))
