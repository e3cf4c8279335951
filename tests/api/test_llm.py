import numpy as np
import pytest
from scipy import stats

from ritorno import RitornoError, SamplingParams
from ritorno.devices.cpu.backend import CpuBackend
from tests.support.checkpoints import oracle_logprobs, random_prompt
from tests.support.models import exact, fingerprints, small_llm
from tests.support.shapes import EOS, VOCAB_SIZE


@pytest.fixture(scope="module")
def llm(tiny):
    return small_llm(tiny, max_model_len=200)


def test_samples_follow_the_models_distribution(llm, tiny):
    prompt = random_prompt(4)
    params = [SamplingParams(n=100, seed=seed, max_tokens=1, temperature=0.8) for seed in range(80)]
    results = llm.generate([prompt] * 80, params)
    tokens = [output.token_ids[0] for result in results for output in result.outputs]

    weights = np.exp(oracle_logprobs(tiny, [prompt])[0][-1].astype(float) / 0.8)
    expected = weights / weights.sum() * len(tokens)
    counts, common = np.bincount(tokens, minlength=VOCAB_SIZE), expected >= 5
    cells = [[*values[common], values[~common].sum()] for values in (counts, expected)]
    assert common.sum() > 50
    assert stats.chisquare(*cells).pvalue > 1e-3


def test_a_prompt_may_be_text_ids_or_a_mapping(llm):
    (result,) = llm.generate("the fox", exact())
    ids = result.prompt_token_ids
    forms = [ids, np.array(ids), {"prompt": "the fox"}, {"prompt_token_ids": ids}]
    assert fingerprints(llm.generate(forms, exact())) == fingerprints([result]) * 4
    assert (result.prompt, llm.generate([])) == ("the fox", [])


def test_choices_and_unseeded_requests_differ_but_the_engines_seed_repeats_them(tiny):
    def replies():
        results = small_llm(tiny, seed=3).generate(
            ["the"] * 2, SamplingParams(n=2, ignore_eos=True)
        )
        return [tuple(output.token_ids) for result in results for output in result.outputs]

    assert len(set(replies())) == 4
    assert replies() == replies()


def test_eos_waits_for_min_tokens_and_is_left_out_of_the_text(llm):
    def run(**fields):
        params = SamplingParams(logit_bias={EOS: 100}, max_tokens=6, seed=0, **fields)
        return llm.generate("the", params)[0].outputs[0]

    assert (run().token_ids, run().text, run().finish_reason) == ([EOS], "", "stop")
    assert run(min_tokens=3).token_ids.index(EOS) == 3
    assert run(ignore_eos=True, skip_special_tokens=False).text == "</s>" * 6
    assert run(ignore_eos=True, stop_token_ids=[EOS]).stop_reason == EOS


def test_a_reply_ends_with_the_context_and_a_full_prompt_can_be_scored(llm):
    output = llm.generate(random_prompt(195), exact(max_tokens=None))[0].outputs[0]
    assert (len(output.token_ids), output.finish_reason) == (5, "length")
    (result,) = llm.generate(random_prompt(200), exact(max_tokens=0, prompt_logprobs=0))
    assert [*map(list, result.prompt_logprobs[1:])] == [[t] for t in random_prompt(200)[1:]]
    assert (result.prompt_logprobs[0], result.outputs[0].token_ids) == (None, [])


def test_a_salt_keeps_prefixes_apart(llm):
    def cached(salt):
        prompt = {"prompt_token_ids": random_prompt(70, seed=9), "cache_salt": salt}
        return llm.generate(prompt, exact(1))[0].num_cached_tokens

    assert [cached("a"), cached("b"), cached(None), cached("a")] == [0, 0, 0, 64]


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("", "empty"),
        ([5, VOCAB_SIZE], "token id 331, outside the vocabulary of 331"),
        ([5, 1.5], "whole numbers"),
        ("a\ud800", "lone surrogate"),
        ([5] * 201, "prompt has 201 tokens; --max-model-len is 200"),
        ({"prompt": "a", "prompt_embeds": {}}, "'prompt_embeds' is not supported"),
    ],
)
def test_a_bad_prompt_is_refused_before_anything_runs(llm, prompt, message):
    steps = llm.graph_report()["steps"]
    with pytest.raises(RitornoError, match=message):
        llm.generate(["the", prompt])
    assert llm.graph_report()["steps"] == steps
    assert not llm._engine.is_busy


def test_an_interrupt_leaves_no_request_and_no_unwritten_prefix_behind(tiny, llm, monkeypatch):
    interrupted, prompt = small_llm(tiny), random_prompt(100)

    def interrupt(_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(interrupted._engine.runner.backend, "run", interrupt)
        interrupted.generate(prompt, exact())
    assert not interrupted._engine.is_busy
    assert fingerprints(interrupted.generate(prompt, exact())) == fingerprints(
        llm.generate(prompt, exact())
    )


def test_parameters_that_were_changed_are_checked_again(llm):
    params = SamplingParams(ignore_eos=True)
    params.max_tokens = 3
    assert len(llm.generate("the", params)[0].outputs[0].token_ids) == 3
    params.logprobs = 1000
    with pytest.raises(RitornoError, match="--max-logprobs is 20"):
        llm.generate("the", params)


def test_a_step_too_large_for_the_memory_left_is_refused(tiny, monkeypatch):
    monkeypatch.setattr(CpuBackend, "available_bytes", lambda _: 10_000_000)
    with pytest.raises(RitornoError, match="lower --max-num-batched-tokens"):
        small_llm(tiny, max_num_batched_tokens=8192)
