"""A real checkpoint, from the hub."""

import numpy as np
import pytest
import torch
import transformers

from ritorno import SamplingParams
from ritorno.devices.cpu.backend import instruction_set_names
from tests.support.checkpoints import SMOLLM2, oracle_logprobs
from tests.support.models import small_llm

TEXT = (
    "The lighthouse keeper climbed the stairs at dusk, as she had every evening for 31 years. "
    "Below her the ferry turned toward the harbour, and the gulls followed it home.\n\n"
    "def mean(values):\n    return sum(values) / len(values)\n\n"
    "Water boils at 100 degrees Celsius at sea level, and at about 70 on top of Mount Everest, "
    "because the air there presses on it less. Où est la gare? 駅はどこですか。"
)


@pytest.fixture(scope="module")
def oracle():
    tokens = transformers.AutoTokenizer.from_pretrained(SMOLLM2).encode(TEXT)
    (exact,) = oracle_logprobs(SMOLLM2, [tokens])
    (rough,) = oracle_logprobs(SMOLLM2, [tokens], torch.bfloat16)
    return tokens, exact, rough


def scored(**flags):
    """The prompt's ids, and the positions, tokens and log probabilities that were reported."""
    params = SamplingParams(max_tokens=0, prompt_logprobs=20)
    (result,) = small_llm(SMOLLM2, max_num_batched_tokens=50, **flags).generate(TEXT, params)
    entries = [
        (position, token, entry.logprob)
        for position, listed in enumerate(result.prompt_logprobs[1:])
        for token, entry in listed.items()
    ]
    return result.prompt_token_ids, *map(np.array, zip(*entries, strict=True))


def test_float32_is_within_1e_3_of_transformers(oracle):
    prompt, positions, tokens, ours = scored(dtype="float32")
    assert prompt == oracle[0]
    assert np.abs(ours - oracle[1][positions, tokens]).max() < 1e-3


@pytest.mark.parametrize("instruction_set", instruction_set_names())
def test_bfloat16_is_no_further_from_float32_than_that_of_transformers(
    oracle, monkeypatch, instruction_set
):
    monkeypatch.setenv("RITORNO_ISA", instruction_set)
    _, positions, tokens, ours = scored()
    exact, theirs = oracle[1][positions, tokens], oracle[2][positions, tokens]
    assert np.abs(ours - exact).mean() <= np.abs(theirs - exact).mean()
    assert np.abs(ours - exact).max() <= np.abs(theirs - exact).max()


def test_chat_uses_the_template_as_transformers_does_and_answers():
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    (result,) = small_llm(SMOLLM2).chat(messages, SamplingParams(temperature=0, max_tokens=200))
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    output = result.outputs[0]
    assert result.prompt_token_ids == expected
    assert "Paris" in output.text
    assert output.text == tokenizer.decode(output.token_ids, skip_special_tokens=True)
    assert output.finish_reason == "stop"
