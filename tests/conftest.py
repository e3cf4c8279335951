import functools

import hypothesis
import pytest

from tests.support.checkpoints import save_tiny_checkpoint
from tests.support.vision import VISION_FAMILIES, save_tiny_vision_checkpoint

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A small random Llama in float32."""
    return save_tiny_checkpoint(tmp_path_factory.mktemp("tiny llama"), "llama")


@pytest.fixture(scope="session")
def tiny_family(tmp_path_factory):
    """Gives a small random checkpoint of a `model_type`."""

    @functools.cache
    def saved(name):
        save = save_tiny_vision_checkpoint if name in VISION_FAMILIES else save_tiny_checkpoint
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
