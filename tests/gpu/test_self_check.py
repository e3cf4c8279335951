"""`graphs verify` on the CUDA back end."""

import pytest

from ritorno.core.errors import GraphError
from ritorno.runner.inspection import verify_graphs
from tests.support import INTERPRETS

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("granitemoehybrid", {"max_state_snapshots": 2}),
        ("qwen2_5_vl", {"speculative_config": {"method": "ngram", "num_speculative_tokens": 1}}),
    ],
)
def test_verify_passes(cuda_llm, family, flags):
    graphs = {"cudagraph_capture_sizes": [4] if INTERPRETS else [1, 4, 14]}
    if family == "qwen2_5_vl":
        graphs["encoder_cudagraph_token_budgets"] = [3]
    llm = cuda_llm(family, graphs, dtype="bfloat16", max_model_len=64, **flags)
    verdicts = dict(verify_graphs(llm._engine.runner))
    assert verdicts == dict.fromkeys(llm._engine.runner.executor.graphs)


def test_verify_names_a_length_that_was_frozen_at_capture(cuda_llm, monkeypatch):
    from ritorno.devices.cuda.backend import CudaBackend
    from tests.support import faults

    faults.freeze_a_length(monkeypatch, CudaBackend)
    with pytest.raises(GraphError, match=r"launch 14 \(PagedAttention\) is the first"):
        cuda_llm("llama", {"cudagraph_capture_sizes": [8]}, max_num_seqs=8, verify_graphs=True)
