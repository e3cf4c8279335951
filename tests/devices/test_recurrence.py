"""The convolution, the selective scan and the delta rule, over state slots that start as NaN."""

import math

import numpy as np
import pytest

from ritorno.core.step import NO_SLOT, StateMove
from ritorno.ir.buffers import DeltaShape, DType, Recurrence, ScanShape
from ritorno.ir.ops.delta_rule import DeltaWeights
from ritorno.ir.ops.selective_scan import ScanWeights
from tests.support import reference

SLOTS, DRAFTS = 5, 6


class Layer:
    def __init__(self, device, columns, state_floats, call, expected):
        self.device, self.columns, self.call, self.expected = device, columns, call, expected
        self.state = device.backend.allocate(SLOTS, state_floats, DType.FLOAT32)
        device.backend.fill_with_nan(self.state)

    def step(self, *sequences):
        """Takes pairs of rows and a StateMove, and gives each one's output."""
        rows, moves = zip(*sequences, strict=True)
        offsets, live = np.cumsum([0, *map(len, rows)]), self.device.live
        recurrence = Recurrence(live(moves, DType.INT32), live(offsets, DType.INT32))
        source = live(np.vstack(rows))
        out = self.device.run(lambda ops: self.call(ops, source, recurrence, self.state))
        return np.split(out, offsets[1:-1])

    def written_slots(self):
        words = self.device.backend.read(self.state)().view(np.int32)
        return np.flatnonzero((words != -1).any(axis=1)).tolist()


def conv_layer(device, normal, channels, tap_count):
    taps, bias = normal(tap_count, channels), normal(1, channels)
    buffers = device.upload(taps), device.upload(bias)
    return Layer(
        device,
        channels,
        (tap_count - 1 + DRAFTS) * channels,
        lambda ops, source, recurrence, state: ops.causal_conv(source, recurrence, state, *buffers),
        lambda rows: reference.causal_conv(rows, taps, bias),
    )


def scan_layer(device, normal, shape, limits):
    vectors = np.linspace(-12, 2, shape.heads), normal(shape.heads) - 1, normal(shape.heads)
    weights = ScanWeights(shape, *(device.upload([vector]) for vector in vectors), limits)

    def call(ops, source, recurrence, state):
        parts = source.split_columns(shape.input_columns, shape.heads)
        return ops.selective_scan(*parts, recurrence, state, weights)

    def expected(rows):
        return reference.selective_scan(
            *np.hsplit(rows, [shape.input_columns]), shape, *vectors, limits
        )

    return Layer(
        device, shape.input_columns + shape.heads, shape.heads * shape.head_floats, call, expected
    )


def delta_layer(device, normal, shape):
    heads, columns = shape.value_heads, sum(shape.input_widths)
    vectors = np.linspace(-6, 1, heads), normal(heads) - 1
    weights = DeltaWeights(shape, *(device.upload([vector]) for vector in vectors))

    def call(ops, source, recurrence, state):
        return ops.delta_rule(
            *source.split_columns(columns, heads, heads), recurrence, state, weights
        )

    def expected(rows):
        return reference.delta_rule(*np.hsplit(rows, [columns, columns + heads]), shape, *vectors)

    return Layer(device, columns + 2 * heads, heads * shape.head_floats, call, expected)


@pytest.fixture(
    params=[
        (conv_layer, 37, 2),
        (conv_layer, 600, 4),
        (scan_layer, ScanShape(6, 24, 3, 19, DRAFTS), (0, math.inf)),
        (scan_layer, ScanShape(4, 5, 1, 8, DRAFTS), (0.1, 0.9)),
        (scan_layer, ScanShape(2, 64, 2, 128, DRAFTS), (0, math.inf)),
        (delta_layer, DeltaShape(2, 4, 19, 37, DRAFTS)),
        (delta_layer, DeltaShape(1, 1, 128, 64, DRAFTS)),
    ],
    ids=lambda param: " ".join([param[0].__name__, *map(str, param[1:])]),
)
def layer(request, device, normal):
    make, *arguments = request.param
    return make(device, normal, *arguments)


def test_uneven_sequences_match_the_reference_and_write_only_their_slots(layer, normal):
    sequences = [normal(length, layer.columns) for length in (1, 37, 2)]
    moves = [StateMove(target=slot) for slot in (3, NO_SLOT, 0)]
    outputs = layer.step(*zip(sequences, moves, strict=True))
    for rows, out in zip(sequences, outputs, strict=True):
        layer.device.assert_close(out, layer.expected(rows), atol=2e-4, rtol=1e-4)
    assert layer.written_slots() == [0, 3]


@pytest.mark.parametrize("seen", [256, 300])
@pytest.mark.parametrize(
    "layer",
    [(scan_layer, ScanShape(2, 24, 1, 19), (0, math.inf)), (delta_layer, DeltaShape(1, 2, 19, 20))],
    ids=["scan", "delta"],
    indirect=True,
)
def test_a_snapshot_may_fall_anywhere_in_a_long_prefill_beside_others(layer, normal, seen):
    first, second, third = (normal(length, layer.columns) for length in (540, 270, 12))
    layer.step((first[:4], StateMove(target=0)))

    outputs = layer.step(
        (third, StateMove(target=2)),
        (first[4:530], StateMove(0, 0, 4, seen)),
        (second, StateMove(target=1)),
    )
    outputs += layer.step((first[530:], StateMove(0, 0)), (first[4 + seen :][:9], StateMove(4, 3)))

    whole = layer.expected(first)
    expected = layer.expected(third), whole[4:530], layer.expected(second), whole[530:]
    for out, wanted in zip(outputs, [*expected, whole[4 + seen :][:9]], strict=True):
        layer.device.assert_close(out, wanted, atol=5e-4, rtol=2e-4)


@pytest.mark.parametrize("chunk", [1, 2, 3, 5, 9])
def test_any_chunks_give_the_same_result(layer, normal, chunk):
    rows = normal(20, layer.columns)
    (whole,) = layer.step((rows, StateMove()))
    parts = [
        layer.step((rows[start : start + chunk], StateMove(2 if start else NO_SLOT, 2)))[0]
        for start in range(0, 20, chunk)
    ]
    layer.device.assert_same(np.vstack(parts), whole)


@pytest.mark.parametrize("seen", [1, 2, 7, 10])
def test_two_sequences_resume_from_a_snapshot_and_leave_it_as_it_was(layer, normal, seen):
    rows = normal(20, layer.columns)
    (whole,) = layer.step((rows, StateMove()))
    layer.step((rows[:4], StateMove(target=0)))
    layer.device.assert_same(layer.step((rows[4:14], StateMove(0, 0, 4, seen)))[0], whole[4:14])

    rest = rows[4 + seen :]
    for _ in range(2):
        outputs = layer.step((rest, StateMove(4, 1)), (rest[:1], StateMove(4, 2)))
        layer.device.assert_same(outputs[0], whole[4 + seen :])
        layer.device.assert_same(outputs[1], whole[4 + seen : 5 + seen])
    layer.device.assert_same(layer.step((rows[14:], StateMove(0, 0)))[0], whole[14:])


@pytest.mark.parametrize(("accepted", "seen"), [(0, 1), (2, -1), (2, 0), (6, -5), (6, 1)])
def test_only_accepted_drafts_reach_the_state_and_a_snapshot(layer, normal, accepted, seen):
    rows, rejected = normal(20, layer.columns), normal(DRAFTS - accepted, layer.columns)
    (whole,) = layer.step((rows, StateMove()))
    layer.step((rows[:4], StateMove(target=0)))
    at = 5 + accepted

    (verified,) = layer.step((np.vstack([rows[4:at], rejected]), StateMove(0, 0, drafts=DRAFTS)))
    (after,) = layer.step((rows[at : at + 3], StateMove(0, 0, 4, seen, accepted, drafts=2)))
    (resumed,) = layer.step((rows[at + seen :], StateMove(4, 1)))

    layer.device.assert_same(verified[: 1 + accepted], whole[4:at])
    layer.device.assert_same(after, whole[at : at + 3])
    layer.device.assert_same(resumed, whole[at + seen :])
