import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from ritorno.ir.buffers import DType
from tests.support import reference
from tests.support.device import Device


def attend(device, heads, angles, lengths, dtype):
    """`heads` is [token, queries or keys or values, head, dimension]."""
    projected = device.live(heads.reshape(len(heads), -1))
    angles = None if angles is None else device.live(angles, DType.FLOAT32)
    offsets = device.live(np.cumsum([0, *lengths]), DType.INT32)
    return device.run(
        lambda ops: ops.segment_attention(projected, angles, offsets, heads.shape[2], dtype)
    )


@pytest.mark.parametrize(("size", "rotates"), [(19, False), (80, True)])
@pytest.mark.parametrize("lengths", [[1], [64, 4, 0, 33, 16], [3, 531]], ids=str)
def test_each_row_sees_all_of_its_own_segment(device, dtype, normal, lengths, size, rotates):
    heads = normal(sum(lengths), 3, 2, size)
    angles = np.float32(reference.rope_angles(range(len(heads)), normal(size // 2), 1))

    out = attend(device, heads, angles if rotates else None, lengths, dtype)

    if rotates:
        for part in (0, 1):
            heads[:, part] = reference.rotate(heads[:, part], angles)
    expected = [
        reference.attend(query, segment[:, 1], segment[:, 2], len(segment) - 1, size**-0.5)
        for segment in np.split(heads, np.cumsum(lengths)[:-1])
        for query in segment[:, 0]
    ]
    assert_allclose(out, expected, atol=device.tolerance(dtype))


def test_a_segment_has_the_same_bits_beside_any_others(instruction_set, dtype, normal):
    heads = normal(400, 3, 2, 24)
    heads[:50] = heads[350:] = np.nan
    alone = attend(Device(instruction_set, 1), heads[50:350], None, [300], dtype)
    packed = attend(Device(instruction_set, 4), heads, None, [7, 43, 300, 50], dtype)
    assert_array_equal(packed[50:350], alone)
    assert np.isfinite(alone).all()
