"""LongRoPE turns a whole sequence by the factors that its length calls for."""

import pytest
import torch

from tests.support.checkpoints import load_oracle, random_prompt, save_tiny_checkpoint
from tests.support.models import exact, fingerprints, small_llm

TRAINED = 40
PROMPTS = [random_prompt(60)[:length] for length in (20, 35, 40, 41, 60)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    factors = {"short_factor": [1 + n / 9 for n in range(6)], "long_factor": [*range(2, 8)]}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "partial_rotary_factor": 0.75, **factors}
    settings = {"original_max_position_embeddings": TRAINED, "head_dim": 16}
    return save_tiny_checkpoint(
        tmp_path_factory.mktemp("phi3"), "phi3", rope_parameters=rope, **settings
    )


def test_each_token_is_what_transformers_gives_for_the_text_before_it(folder):
    llm, oracle = small_llm(folder), load_oracle(folder)
    for prompt in PROMPTS:  # Each finds the others' blocks in the prefix cache.
        (output,) = llm.generate(prompt, exact(10))[0].outputs
        for at, token in enumerate(output.token_ids):
            with torch.no_grad():
                logits = oracle(torch.tensor([[*prompt, *output.token_ids[:at]]])).logits[0, -1]
            expected = logits.log_softmax(-1)[token].item()
            assert output.logprobs[at][token].logprob == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    "flags",
    [
        {"max_num_batched_tokens": 16},
        {"speculative_config": {"method": "self", "adaptive": False}},
        {"num_gpu_blocks_override": 6, "max_model_len": 80},
    ],
    ids=str,
)
def test_sequences_that_cross_together_keep_their_bits(folder, flags):
    alone = small_llm(folder, enable_prefix_caching=False)
    expected = [fingerprints(alone.generate(prompt, exact(10)))[0] for prompt in PROMPTS]
    assert fingerprints(small_llm(folder, **flags).generate(PROMPTS, exact(10))) == expected
