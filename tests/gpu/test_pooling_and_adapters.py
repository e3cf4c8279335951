"""Embedders and LoRA adapters on the CUDA back end, against the CPU's."""

import pytest
from numpy.testing import assert_allclose

from tests.support.checkpoints import random_prompt
from tests.support.models import exact, small_llm

pytestmark = pytest.mark.gpu
pytest.importorskip("sentence_transformers")
pytest.importorskip("peft")

from tests.support.adapters import save_adapter  # noqa: E402
from tests.support.encoders import save_tiny_encoder, vectors  # noqa: E402


@pytest.mark.parametrize("family", ["mpnet", "modernbert"])
def test_an_encoder(tmp_path, family):
    folder, texts = save_tiny_encoder(tmp_path, family), [random_prompt(3), random_prompt(17)]
    flags = {"max_model_len": 20, "max_num_batched_tokens": 20, "max_num_seqs": 2, "threads": None}
    sizes = {"cudagraph_capture_sizes": [20], "cudagraph_num_of_warmups": 0}
    llm = small_llm(folder, device="cuda", compilation_config=sizes, **flags)
    assert_allclose(vectors(llm, texts), vectors(small_llm(folder), texts), atol=2e-3)
    assert llm.graph_report()["steps"]["eager"] == {}


def test_adapters_share_a_graph(cuda_llm, tiny_family, tmp_path):
    base = tiny_family("llama")
    modules = [f"r{r}={save_adapter(base, tmp_path / str(r), r, r=r)}" for r in (3, 8)]
    flags = {"enable_lora": True, "lora_modules": modules, "max_lora_rank": 8}

    def scores(llm):
        params = exact(1, logprobs=0, logprob_token_ids=[5, 6, 7])
        results = llm.generate([random_prompt(3)] * 3, params, lora_request=["r3", None, "r8"])
        assert llm.graph_report()["steps"]["eager"] == {}
        return [[one.outputs[0].logprobs[0][n].logprob for n in (5, 6, 7)] for one in results]

    assert_allclose(scores(cuda_llm("llama", **flags)), scores(small_llm(base, **flags)), atol=1e-3)
