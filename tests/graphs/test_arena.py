import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ritorno.backends.buffers import Buffer, DType, LiveRows, Storage
from ritorno.backends.launches import Gather
from ritorno.backends.ops import Ops
from ritorno.core.errors import GraphError
from ritorno.graphs.arena import allocate_arenas, plan_slots
from ritorno.graphs.recorder import Recorder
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
    slots = dict(zip(ops.temporaries, plan_slots(ops), strict=True))
    owner = np.full(max((slot.end for slot in slots.values()), default=0), -1)
    for launch in ops.launches:
        offset = slots[launch.out.storage].offset
        owner[offset : offset + launch.out.storage.nbytes] = id(launch.out.storage)
        for storage in {buffer.storage for buffer in launch.buffers()} & slots.keys():
            assert (owner[slots[storage].offset :][: storage.nbytes] == id(storage)).all()


def test_a_chain_needs_room_for_two_temporaries_however_long_it_is():
    assert max(slot.end for slot in plan_slots(record([(64, 0, 0)] * 50))) == 2 * 256


@pytest.mark.parametrize(
    ("steps", "message"), [(4, "more temporaries"), (3, "Gather does not fit the largest")]
)
def test_a_step_that_the_plan_does_not_cover_is_refused(steps, message):
    device = Device()
    source, indices = device.live(np.ones((4, 64))), device.live(range(4), DType.INT32)

    def trace(ops, tokens):
        outputs = [ops.gather(source, indices)]
        for _ in range(2 if tokens == 10 else steps - 1):
            outputs.append(ops.gather(outputs[-1 if tokens == 10 else 0], indices))

    recorder = Recorder(device.backend, trace, 10)
    allocate_arenas(device.backend, [recorder.arena])
    with pytest.raises(GraphError, match=message):
        recorder.full(5)
