import contextlib
import functools
import os

import pytest

from tests.support import HAS_GPU
from tests.support.checkpoints import save_tiny_checkpoint

os.environ["RITORNO_DEVICE"] = "cpu"  # Tests that mean another device name it.

with contextlib.suppress(ImportError):  # The GPU tests do without it.
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
    settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("there is no GPU")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A small random Llama in float32."""
    return save_tiny_checkpoint(tmp_path_factory.mktemp("tiny llama"), "llama")


@pytest.fixture(scope="session")
def tiny_family(tmp_path_factory):
    """Gives a small random checkpoint of a `model_type`."""

    @functools.cache
    def saved(name):
        save = save_tiny_checkpoint
        if name in ("idefics3", "qwen2_5_vl"):
            save = pytest.importorskip("tests.support.vision").save_tiny_vision_checkpoint
        return save(tmp_path_factory.mktemp(name), name)

    return saved


@pytest.fixture(scope="session")
def tiny_windowed(tmp_path_factory):
    """A small random Qwen3 whose second layer has a sliding window."""
    return save_tiny_checkpoint(
        tmp_path_factory.mktemp("qwen3"),
        "qwen3",
        use_sliding_window=True,
        sliding_window=19,
        max_window_layers=1,
    )
