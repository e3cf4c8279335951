"""Embedders and LoRA adapters on the CUDA back end, against transformers."""

import pytest
import torch
import transformers
from numpy.testing import assert_allclose

from tests.support.checkpoints import oracle_logprobs, random_prompt
from tests.support.models import exact, logprob_errors, small_llm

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
    oracle = transformers.AutoModel.from_pretrained(folder)
    with torch.no_grad():
        means = torch.cat([oracle(torch.tensor([text]))[0].mean(1) for text in texts])
    assert_allclose(vectors(llm, texts), torch.nn.functional.normalize(means), atol=1e-3)
    assert llm.graph_report()["steps"]["eager"] == {}


def test_adapters_share_a_graph(cuda_llm, tiny_family, tmp_path):
    base = tiny_family("llama")
    merged = {"r3": tmp_path / "merged3", None: base, "r8": tmp_path / "merged8"}
    modules = [
        f"r{r}={save_adapter(base, tmp_path / str(r), r, merged[f'r{r}'], r=r)}" for r in (3, 8)
    ]
    llm = cuda_llm("llama", enable_lora=True, lora_modules=modules, max_lora_rank=8)
    prompt = random_prompt(3)
    results = llm.generate([prompt] * 3, exact(2, prompt_logprobs=1), lora_request=[*merged])
    for result, folder in zip(results, merged.values(), strict=True):
        (expected,) = oracle_logprobs(folder, [prompt + result.outputs[0].token_ids])
        assert max(logprob_errors(result, expected)) < 1e-3
    assert llm.graph_report()["steps"]["eager"] == {}
