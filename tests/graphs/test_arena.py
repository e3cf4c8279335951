import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from ritorno.graphs.arena import allocate_arenas, plan_slots
from ritorno.graphs.recorder import Recorder
from ritorno.ir.buffers import Buffer, DType, LiveRows, Storage
from ritorno.ir.ops import Ops
from ritorno.ir.ops.gather import Gather
from ritorno.ir.ops.rope import Rotation
from tests.support import reference
from tests.support.device import Device


def record(launches):
    """Each launch is the width of its output, and how many launches back its two inputs are."""
    ops = Ops(DType.FLOAT32)
    outside = Buffer(Storage(4), 1, 1, DType.FLOAT32)
    outside.live = LiveRows(outside)
    made = [outside]
    for width, *ages in launches:
        inputs = (made[-1 - age % len(made)] for age in ages)
        made.append(ops.emit(Gather(ops.temporary(outside, width, DType.FLOAT32), *inputs)))
    return ops


@given(st.lists(st.tuples(st.integers(1, 900), st.integers(0, 9), st.integers(0, 9)), max_size=30))
def test_no_temporary_is_overwritten_while_it_is_needed(launches):
    ops = record(launches)
    slots = plan_slots(ops.launches)
    owner = np.full(max((slot.end for slot in slots.values()), default=0), -1)
    for launch in ops.launches:
        offset = slots[launch.out.storage].offset
        owner[offset : offset + launch.out.storage.nbytes] = id(launch.out.storage)
        for storage in {buffer.storage for buffer in launch.buffers()} & slots.keys():
            assert (owner[slots[storage].offset :][: storage.nbytes] == id(storage)).all()


def test_a_chain_needs_room_for_two_temporaries_however_long_it_is():
    assert (
        max(slot.end for slot in plan_slots(record([(64, 0, 0)] * 50).launches).values()) == 2 * 256
    )


def test_a_temporary_inside_a_record_lives_until_it_is_read():
    device, rows = Device(), np.random.default_rng(0).standard_normal((4, 64), np.float32)
    source = device.live(rows)

    def trace(ops):
        rotation = Rotation(ops.scale(source, 2))
        return ops.rope(ops.scale(source, 3), rotation, 64)

    assert_allclose(
        device.run(trace), reference.rotate(3 * rows[:, None], 2 * rows)[:, 0], atol=1e-5
    )


@pytest.mark.parametrize("size", [1, 4, 5, 10])
def test_a_temporary_may_follow_a_loop_whose_length_follows_the_size(size):
    device, outputs = Device(), []
    source = device.upload(np.ones((10, 64), np.float32))
    source.live = LiveRows(device.integers([size]), capacity=lambda tokens: tokens)

    def trace(ops):
        for start in range(0, source.rows, 4):
            ops.scale(source.slice(start, min(start + 4, source.rows)), 2)
        outputs.append(ops.scale(source, 3))

    recorder = Recorder(device.backend, trace, 10)
    allocate_arenas(device.backend, [recorder.arena])
    graph = recorder.full(size)
    recorder.run(graph)
    assert [op.out.rows for op in graph.launches] == [*np.diff([*range(0, size, 4), size]), size]
    assert_array_equal(device.backend.read(outputs[0])()[:size], np.full((size, 64), 3))
