"""A native kernel takes its arguments by name, and refuses any of the wrong type."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from ritorno.ir.buffers import DType
from tests.support.device import Device


@pytest.fixture
def scaling():
    device = Device()
    source, out = device.live(np.ones((2, 3))), device.live(np.zeros((2, 3)))
    fields = {
        "rows": out,
        "input": source,
        "output": out,
        "activation": "none",
        "scale": 3,
        "factor": None,
        "factor_per_group": False,
        "addend": None,
        "groups": 1,
        "group_width": 3,
        "group_stride": 3,
    }
    return device, fields


def test_a_whole_number_for_a_double_is_that_number(scaling):
    device, fields = scaling
    device.backend.run_kernel("elementwise", **dict(reversed(fields.items())))
    assert_array_equal(device.backend.read(fields["output"])()[:2], np.full((2, 3), 3))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda device, fields: fields.update(groups=1.0), "not an integer"),
        (lambda device, fields: fields.pop("scale"), r"\['scale'\] are missing or unknown"),
        (lambda device, fields: fields.update(scales=fields.pop("scale")), "'scale'"),
        (lambda device, fields: fields.update(activation="relu"), "'relu'"),
        (
            lambda device, fields: fields.update(input=device.live([1], DType.INT32)),
            "a buffer of int32 was given for one of float32",
        ),
    ],
)
def test_a_wrong_field_is_refused(scaling, change, message):
    device, fields = scaling
    change(device, fields)
    with pytest.raises(TypeError, match=f"the kernel elementwise takes .*{message}"):
        device.backend.run_kernel("elementwise", **fields)
