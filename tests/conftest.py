import contextlib
import functools
import os
import shutil
import sys

import pytest

from tests.support import HAS_GPU, STAND_IN
from tests.support.checkpoints import save_tiny_checkpoint
from tests.support.models import small_llm

os.environ["RITORNO_DEVICE"] = "cpu"  # Tests that mean another device name it.

with contextlib.suppress(ImportError):  # The GPU tests do without it.
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
    settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not (HAS_GPU or STAND_IN):
        pytest.skip("there is no GPU; `make check-gpu-dry` runs it on a stand-in")


def pytest_runtest_teardown():
    """The torch device sets the whole process's threads, which would spin in later tests."""
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))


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
        if name in ("idefics3", "qwen2_5_vl", "smolvlm"):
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


@pytest.fixture
def cuda_llm(tiny_family, monkeypatch):
    """Loads with small steps and few graphs, since the interpreter spends time on padding too."""
    pytest.importorskip("triton")
    monkeypatch.setattr("ritorno.engine.media_capacity._MIN_CACHE_TOKENS", 1)
    if not HAS_GPU:  # The interpreter compiles nothing, and a warm-up would take it seconds.
        monkeypatch.setattr("ritorno.graphs.executor.GraphExecutor._warm_up", lambda *_: None)

    def load(family, graphs=(), **flags):
        """`graphs` is None to go with `enforce_eager`."""
        blocks = 64 if HAS_GPU else 16
        small = {"max_num_batched_tokens": 14, "max_num_seqs": 3, "num_gpu_blocks_override": blocks}
        if graphs is not None:
            sizes = {"cudagraph_capture_sizes": [4, flags.get("max_num_batched_tokens", 14)]}
            small["compilation_config"] = sizes | dict(graphs)
        settings = {"device": "cuda", "threads": None, "block_size": 16, **small, **flags}
        return small_llm(tiny_family(family), **settings)

    return load


@pytest.fixture(scope="session", autouse=True)
def own_weight_cache(tmp_path_factory):
    """Keeps the tests out of the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RITORNO_CACHE_DIR", str(folder := tmp_path_factory.mktemp("cache")))
        yield
    shutil.rmtree(folder)
