import numpy as np
import pytest

from ritorno.backends.buffers import DType
from tests.support.device import CUDA, FORMATS, INSTRUCTION_SETS, Device


@pytest.fixture(params=INSTRUCTION_SETS)
def instruction_set(request):
    return request.param


@pytest.fixture(params=[*INSTRUCTION_SETS, *CUDA])
def device(request):
    if (
        request.param == "interpreter"
        and request.node.callspec.params.get("dtype") is DType.BFLOAT16
    ):
        pytest.skip("Triton's interpreter cannot multiply bfloat16")
    return Device(request.param)


@pytest.fixture(params=FORMATS, ids=lambda dtype: dtype.label)
def dtype(request):
    return request.param


@pytest.fixture
def normal():
    rng = np.random.default_rng(0)
    return lambda *shape: rng.standard_normal(shape, np.float32)
