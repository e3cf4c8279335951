"""Compresses each group of a sequence's tokens into one row."""

import math
from dataclasses import dataclass

from ritorno.ir.buffers import Buffer, DType, Recurrence
from ritorno.ir.ops.recurrent import Recurrent, Timeline, expect_recurrence, taken
from ritorno.ir.reference import Frame, Tensor, torch
from ritorno.ir.trace import Trace, expect, expect_groups


@dataclass(eq=False)
class PoolGroups(Recurrent):
    positions: Buffer
    biases: Buffer
    group_keys: int
    groups: int

    def reference(self, frame: Frame) -> Tensor:
        keys, span, width = self.group_keys, self.groups * self.group_keys, self.source.columns
        stored = self.state.columns // width
        timeline = Timeline(frame, self, stored - span + 1)
        own = timeline.layout.padded(frame.floats(self.source))
        inputs = timeline.joined(timeline.slots.unflatten(1, (stored, width)), own, span - 1)
        timeline.save(lambda count: taken(inputs, count + frame.range(stored)).flatten(1))

        place, positions = frame.range(span), frame(self.positions)
        spans = timeline.outputs(inputs.unfold(1, span, 1).mT)
        spans = spans.view(len(spans), span, 2, self.groups, -1).transpose(2, 3)
        values, gates = spans[:, place, place // keys].unbind(2)
        biases = frame(self.biases).view(keys, self.groups, -1)[place % keys, place // keys]
        exists = (place >= span - 1 - positions)[..., None]
        means = (torch.where(exists, gates + biases, -math.inf).softmax(1) * values).sum(1)
        return torch.where((positions + 1) % keys == 0, means, 0)


def pool_groups(
    ops: Trace,
    source: Buffer,
    recurrence: Recurrence,
    state: Buffer,
    positions: Buffer,
    biases: Buffer,
    group_keys: int,
    groups: int,
) -> Buffer:
    """At the last token of each group, take each channel's mean over the last `groups` groups,
    under a softmax of its gates. Other tokens get zeros.

    A row of `source` is values and then gates, each with a part for the first of those groups, one
    for the second, and so on. `biases` has the gates' for each place in a group. A slot of `state`
    keeps the inputs that the next step needs, and must have room for those of drafts."""
    expect_recurrence(recurrence)
    expect_groups(source, 2 * groups)
    expect(positions, source.rows, 1, DType.INT32)
    expect(biases, 1, group_keys * source.columns // 2, DType.FLOAT32)
    rows = max(groups * group_keys - 1, state.columns // source.columns)
    expect(state, state.rows, rows * source.columns, DType.FLOAT32)
    out = ops.like(source, source.columns // (2 * groups))
    fields = positions, biases, group_keys, groups
    return ops.emit(PoolGroups(out, source, recurrence, state, *fields))
