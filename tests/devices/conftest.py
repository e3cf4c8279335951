import random
from collections import defaultdict
from importlib.util import find_spec

import numpy as np
import pytest

from ritorno.ir.buffers import DType
from tests.support import ALL_CASES, reference
from tests.support.device import CUDA, FORMATS, INSTRUCTION_SETS, PRODUCT_SETS, Device

CPU_ONLY = ["test_binding.py", "test_host.py", "test_instruction_sets.py"]
OF_PRODUCTS = ["test_linear", "test_weight_formats", "test_coded_formats", "test_experts"]
OF_NARROW_FORMATS = ["test_weight_formats", "test_coded_formats", "test_byte_cache"]
SLOW_DEVICES, MOST_SLOW_CASES = ("interpreter", "reference"), 8
REFERENCE = ["reference"] if find_spec("torch") else []

collect_ignore = [] if INSTRUCTION_SETS else CPU_ONLY


def pytest_collection_modifyitems(items):
    """On CUDA, bfloat16 weights and caches go with bfloat16 activations, as users run them. On a
    CPU, a kernel that several sets share is tested once."""

    def is_wanted(item):
        params = item.callspec.params if hasattr(item, "callspec") else {}
        if item.path.parent.name == "devices" and item.path.stem not in OF_PRODUCTS:
            names = {params.get("device"), params.get("instruction_set")}
            if names & PRODUCT_SETS:
                return False
        if params.get("device") == "reference":
            return item.path.stem not in OF_NARROW_FORMATS
        if params.get("device") not in ("interpreter", "gpu") or "dtype" not in params:
            return True
        return (params["device"] == "gpu") == (params["dtype"] is DType.BFLOAT16)

    items[:] = filter(is_wanted, items)
    if not ALL_CASES:
        items[:] = thinned(items)


def thinned(items):
    """These devices may take a second for a case, so a long list of them is sampled."""
    cases = defaultdict(list)
    for item in items:
        device = item.callspec.params.get("device") if hasattr(item, "callspec") else None
        if device in SLOW_DEVICES:
            cases[item.function, device].append(item)
    dropped = {
        item
        for own in cases.values()
        for item in random.Random(0).sample(own, len(own))[MOST_SLOW_CASES:]
    }
    return [item for item in items if item not in dropped]


@pytest.fixture(params=INSTRUCTION_SETS)
def instruction_set(request):
    return request.param


@pytest.fixture(params=[*INSTRUCTION_SETS, *CUDA, *REFERENCE])
def device(request):
    return Device(request.param)


@pytest.fixture(params=FORMATS, ids=lambda dtype: dtype.label)
def dtype(request):
    return request.param


@pytest.fixture
def normal(request):
    """Draws values that the test's device holds exactly."""
    rng, has_device = np.random.default_rng(0), "device" in request.fixturenames
    dtype = request.getfixturevalue("device").dtype if has_device else DType.FLOAT32
    return lambda *shape: reference.rounded(rng.standard_normal(shape, np.float32), dtype)
