import numpy as np
import pytest

from ritorno.backends.cpu.backend import instruction_set_names
from tests.support.device import FORMATS, Device


@pytest.fixture(params=instruction_set_names())
def instruction_set(request):
    return request.param


@pytest.fixture
def device(instruction_set):
    return Device(instruction_set)


@pytest.fixture(params=FORMATS, ids=lambda dtype: dtype.label)
def dtype(request):
    return request.param


@pytest.fixture
def normal():
    rng = np.random.default_rng(0)
    return lambda *shape: rng.standard_normal(shape, np.float32)
