import pytest

from tests.support.device import CUDA
from tests.support.models import small_llm


@pytest.fixture(params=CUDA)
def where(request):
    return request.param


@pytest.fixture
def load(where, tiny_family, monkeypatch):
    """Small steps and few graphs, since the interpreter spends time on padding too."""
    monkeypatch.setattr("ritorno.engine.image_capacity._MIN_CACHE_TOKENS", 1)

    def load(family, graphs=None, **flags):
        sizes = {"cudagraph_capture_sizes": [4, 14], "cudagraph_num_of_warmups": 0}
        small = {"max_num_batched_tokens": 14, "max_num_seqs": 3, "num_gpu_blocks_override": 16}
        settings = {"device": "cuda", "threads": None, "block_size": 16, **small, **flags}
        return small_llm(tiny_family(family), compilation_config=sizes | (graphs or {}), **settings)

    return load
