"""Windows give their blocks back, and latent and shared caches keep less, all to the same bits."""

import pickle

import pytest

from ritorno.core.errors import ConfigError
from ritorno.layers.caches import full_cache, latent_cache, shared_cache, window_cache
from ritorno.layers.language_model import LanguageModel
from ritorno.layers.linear import linear
from ritorno.models.dense import llama
from ritorno.models.family import Family
from tests.support.checkpoints import random_prompt, save_tiny_checkpoint
from tests.support.models import exact, fingerprints, kv_blocks, small_llm

TIGHT = {"num_gpu_blocks_override": 6, "block_size": 16}


@pytest.fixture(scope="module")
def mistral(tmp_path_factory):
    return save_tiny_checkpoint(tmp_path_factory.mktemp("mistral"), "mistral", sliding_window=40)


@pytest.mark.parametrize(
    "flags",
    [{}, {"speculative_config": {"method": "ngram", "prompt_lookup_min": 1, "adaptive": False}}],
    ids=["plain", "with drafts"],
)
def test_a_model_with_only_windows_runs_ten_times_the_length_of_its_cache(mistral, flags):
    prompts, params = [random_prompt(700), random_prompt(90)], exact(300, prompt_logprobs=2)
    tight = small_llm(mistral, **TIGHT, **flags)
    results = tight.generate(prompts, params)
    assert len(prompts[0]) + len(results[0].outputs[0].token_ids) > 10 * 6 * 16
    assert fingerprints(results) == fingerprints(small_llm(mistral).generate(prompts, params))
    assert tight._engine.scheduler.kv.usage == 0


def test_a_cache_that_holds_no_whole_window_limits_the_context(mistral):
    with pytest.raises(ConfigError, match="the KV cache holds 48 tokens"):
        small_llm(mistral, num_gpu_blocks_override=3, block_size=16, max_model_len=100)


def test_blocks_behind_a_window_are_a_prefix_until_they_are_reused(mistral):
    prompt, other = random_prompt(300), random_prompt(300)[:100] + random_prompt(9)
    expected = fingerprints(small_llm(mistral).generate([other, prompt], exact(2)))
    for blocks, early_hit in ((64, 96), (8, 0)):
        llm = small_llm(mistral, num_gpu_blocks_override=blocks, block_size=16)
        llm.generate(prompt, exact(2))
        results = llm.generate(prompt, exact(2))
        results[:0] = llm.generate(other, exact(2))
        assert [result.num_cached_tokens for result in results] == [early_hit, 288]
        assert fingerprints(results) == expected


def test_beside_full_layers_a_window_takes_only_what_its_requests_can_hold(tiny_windowed):
    llm = small_llm(
        tiny_windowed,
        num_gpu_blocks_override=None,
        kv_cache_memory_bytes=12_000_000,
        max_num_seqs=4,
        max_num_batched_tokens=64,
    )
    full, window = kv_blocks(llm)
    assert window.rows == 2 * (4 * 2 + 2)
    assert 12_000_000 - full.row_bytes < (full.rows + window.rows) * full.row_bytes <= 12_000_000


@pytest.mark.parametrize(
    ("family", "window", "sliding"), [("gemma3_text", 1024, 5), ("gpt_oss", 128, 1)]
)
def test_32768_tokens_run_in_a_tenth_more_than_the_windows_need(
    tmp_path, caplog, family, window, sliding
):
    kinds = ["sliding_attention"] * sliding + ["full_attention"]
    layers = {"layer_types": kinds, "num_hidden_layers": len(kinds), "sliding_window": window}
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 16}
    save_tiny_checkpoint(tmp_path, family, max_position_embeddings=32_768, **layers, **heads)
    needed = (32_768 + sliding * window) * 2 * 16 * 4
    flags = {"num_gpu_blocks_override": None, "max_model_len": 32_768}
    prompts = [random_prompt(32_760), random_prompt(2000), random_prompt(9)]

    llm = small_llm(tmp_path, kv_cache_memory_bytes=int(1.1 * needed), **flags)
    results = llm.generate(prompts, exact(8))

    assert sum(blocks.rows * blocks.row_bytes for blocks in kv_blocks(llm)) <= 1.1 * needed
    assert "requests' whole windows" in caplog.text
    assert len(results[0].outputs[0].token_ids) == 8
    assert fingerprints(results[1:]) == fingerprints(
        small_llm(tmp_path).generate(prompts[1:], exact(8))
    )


def test_a_drafter_keeps_the_past_that_a_windowed_target_drops(mistral):
    speculation = {"model": str(mistral), "adaptive": False}
    (result,) = small_llm(mistral, speculative_config=speculation).generate(
        random_prompt(200), exact(41)
    )
    assert result.outputs[0].num_accepted_tokens == result.outputs[0].num_draft_tokens == 30


def two_readers(first, second):
    """A family whose two layers both attend over the first one's keys and values."""

    class Model(LanguageModel):
        def __init__(self, config, blueprint):
            super().__init__(config, blueprint, "embedding", rope=None)
            self.caches = [blueprint.add_cache(first)]
            self.caches.append(blueprint.add_cache(second(self.caches[0])))
            self.keys = linear(blueprint.weights, {"keys": 40}, 96)
            self.queries = linear(blueprint.weights, {"queries": 4 * 40}, 96)

        def forward(self, ops, step):
            hidden = ops.scale(self.embed(ops, step), 200)
            keys = self.keys(ops, hidden)
            for cache in self.caches:
                if not cache.owner:
                    values = None if cache.shape.is_latent else keys.split_columns(24, 16)[0]
                    step.store_kv(ops, cache, keys, values)
                hidden = ops.add(hidden, step.attend(ops, cache, self.queries(ops, hidden), 1))
            return hidden

    return Family(llama.LlamaConfig, Model)


def test_latent_and_shared_caches_give_the_bits_of_full_ones_in_less_memory(tiny, monkeypatch):
    def run(first, second):
        monkeypatch.setattr(llama, "FAMILY", two_readers(first, second))
        llm = small_llm(tiny, load_format="dummy", max_num_batched_tokens=37, verify_graphs=True)
        results = llm.generate([random_prompt(90), random_prompt(3)], exact())
        return fingerprints(results), sum(blocks.row_bytes for blocks in kv_blocks(llm))

    expected, nbytes = run(full_cache(1, 40, 24), lambda _: full_cache(1, 40, 24))
    assert run(full_cache(1, 40, 24), shared_cache) == (expected, nbytes / 2)
    # The keys are padded to 48 values, and the values to 32.
    assert run(latent_cache(40, 24), shared_cache) == (expected, nbytes / 2 * 48 / 80)
    windowed, _ = run(window_cache(1, 40, 24, 19), lambda _: window_cache(1, 40, 24, 19))
    assert run(window_cache(1, 40, 24, 19), shared_cache)[0] == windowed != expected


def test_a_step_is_plain_data_that_the_scheduler_never_changes(tiny_windowed, monkeypatch):
    params = [exact(40), exact(9, structured_outputs={"regex": "[a-z]{20}"})]
    prompts, llm, steps = [random_prompt(70), random_prompt(2)], small_llm(tiny_windowed), []
    submit = llm._engine.runner.submit

    def submit_a_copy(step, masks):
        steps.append(((step, masks), pickle.loads(pickle.dumps((step, masks)))))
        return submit(*steps[-1][1])

    monkeypatch.setattr(llm._engine.runner, "submit", submit_a_copy)
    expected = fingerprints(small_llm(tiny_windowed).generate(prompts, params))
    assert fingerprints(llm.generate(prompts, params)) == expected
    assert all(step == copy for step, copy in steps)
