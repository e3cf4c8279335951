"""Speculation never changes a reply, and accepts exactly the drafts that it should."""

import functools
import json
import logging

import pytest

from ritorno.core.errors import CheckpointError, ConfigError
from ritorno.ir.buffers import WeightFormat
from ritorno.scheduler import drafts
from tests.support.checkpoints import edited_copy, random_prompt, save_tiny_checkpoint
from tests.support.command import ritorno
from tests.support.models import exact, fingerprints, replays, small_llm
from tests.support.vision import asking, picture

HYBRID, ERNIE = "granitemoehybrid", "ernie4_5_moe"
FEW_TOKENS = dict.fromkeys(range(40, 44), 12)  # So that any drafter is often right.
SHARED = random_prompt(70)
PROMPTS = [
    random_prompt(1),
    SHARED + random_prompt(5),
    random_prompt(200),
    SHARED + random_prompt(41),
    random_prompt(2),
]
PARAMS = [
    exact(70, temperature=0),
    exact(60, logit_bias=FEW_TOKENS, repetition_penalty=1.1, frequency_penalty=0.05),
    exact(40, n=2, temperature=5, top_p=0.9),
    exact(50, prompt_logprobs=3, logit_bias=FEW_TOKENS, min_tokens=9, stop=["GG", "HH", "II"]),
    exact(60, temperature=30, min_tokens=9, stop_token_ids=list(range(100, 130))),
]


def config(method, k, model=None):
    fields = {"method": method, "num_speculative_tokens": k, "adaptive": False}
    return fields | {"ngram": {"prompt_lookup_min": 1}, "draft_model": {"model": str(model)}}.get(
        method, {}
    )


def counts(results):
    outputs = [output for result in results for output in result.outputs]
    return sum(one.num_draft_tokens for one in outputs), sum(
        one.num_accepted_tokens for one in outputs
    )


def texts(results):
    return [
        (one.text, one.finish_reason, one.stop_reason)
        for result in results
        for one in result.outputs
    ]


@pytest.fixture(scope="module")
def plain(tiny_family):
    return functools.cache(
        lambda family: small_llm(tiny_family(family), enable_prefix_caching=False)
    )


@pytest.fixture
def load(tiny_family):
    def load(family, method, k, drafter=None, **flags):
        speculation = config(method, k, drafter and tiny_family(drafter))
        return small_llm(tiny_family(family), speculative_config=speculation, **flags)

    return load


SETUPS = [
    ("llama", "ngram", None),
    (HYBRID, "ngram", None),
    ("llama", "draft_model", "qwen3"),
    ("llama", "draft_model", HYBRID),
    ("zamba2", "draft_model", "mamba2"),
    (ERNIE, "mtp", None),
    ("qwen3_5_text", "mtp", None),
    ("qwen3_next", "mtp", None),
    ("glm4_moe_lite", "mtp", None),
    ("nemotron_h", "mtp", None),
    ("gemma4", "draft_model", "qwen4_moe"),
    (HYBRID, "suffix", None),
    (HYBRID, "self", None),
    ("gemma4", "self", None),
    ("qwen4_moe", "self", None),
]


@pytest.mark.parametrize(
    ("family", "method", "drafter", "k"),
    [(*setup, k) for at, setup in enumerate(SETUPS) for k in ((1, 5), (2,))[at % 2]],
)
def test_replies_equal_plain_decoding_with_hits_and_preemption(
    plain, load, family, method, drafter, k
):
    expected = plain(family).generate(PROMPTS, PARAMS)
    roomy = load(family, method, k, drafter)
    tight = load(
        family,
        method,
        k,
        drafter,
        num_gpu_blocks_override=21,
        block_size=16,
        max_num_batched_tokens=23,
    )
    for turn, llm in enumerate((roomy, roomy, tight)):
        results = llm.generate(PROMPTS, PARAMS)
        assert (fingerprints(results), texts(results)) == (fingerprints(expected), texts(expected))
        drafted, accepted = counts(results)
        assert accepted > 10
        assert (drafted == accepted) == (turn == 1 and method in ("self", "suffix"))  # From memory.
    assert roomy.graph_report()["steps"]["eager"].keys() <= {"long_prefill"}
    assert tight._engine.scheduler.preemptions > 0
    assert tight._engine.scheduler.kv.usage == 0


@pytest.mark.parametrize(
    ("method", "drafter"),
    [("ngram", None), ("draft_model", "llama"), ("draft_model", "qwen2_5_vl"), ("self", None)],
)
@pytest.mark.parametrize("family", ["qwen2_5_vl", "idefics3", "gemma3"])
def test_replies_about_images_equal_plain_decoding(plain, load, family, method, drafter):
    chats, params = (
        [asking(picture(80, 56)), asking(picture(30, 100))],
        exact(40, logit_bias=FEW_TOKENS),
    )
    results = load(family, method, 2, drafter).chat(chats, params)
    assert fingerprints(results) == fingerprints(plain(family).chat(chats, params))
    assert counts(results)[1] > 0


def test_an_mtp_head_drafts_after_images_too(plain, load):
    chats, params = [asking(picture(80, 56)), asking()], exact(40, logit_bias=FEW_TOKENS)
    results = load("qwen3_5", "mtp", 2).chat(chats, params)
    assert fingerprints(results) == fingerprints(plain("qwen3_5").chat(chats, params))
    assert counts(results[:1])[1] > 0


def plant_drafts(monkeypatch, sequence, right):
    """The lookup knows `sequence`, and gets only the first `right` tokens of each draft right."""

    def look_up(tokens, searched, lengths, count):
        future = sequence[len(tokens) : len(tokens) + count]
        return 1, [token if at < right else (token + 1) % 300 for at, token in enumerate(future)]

    monkeypatch.setattr(drafts, "look_up", look_up)


@pytest.mark.parametrize("family", ["llama", "mamba2", HYBRID, "zamba2", "qwen3_5"])
@pytest.mark.parametrize(
    ("right", "steps", "expected"), [(5, 10, (50, 50)), (2, 20, (97, 40)), (0, 60, (285, 0))]
)
def test_full_partial_and_no_acceptance(plain, load, monkeypatch, family, right, steps, expected):
    prompt, params = random_prompt(29), exact(61, presence_penalty=0.5)
    (reply,) = plain(family).generate(prompt, params)
    sequence = prompt + reply.outputs[0].token_ids
    plant_drafts(monkeypatch, sequence, right)
    llm = load(family, "ngram", 5)

    results = llm.generate(prompt, params)

    assert fingerprints(results) == fingerprints([reply])
    assert counts(results) == expected
    assert llm.graph_report()["steps"] == {"total": 1 + steps, "replayed": 1 + steps, "eager": {}}
    # The next turn starts from blocks, and a snapshot, that hold no rejected draft.
    results = llm.generate(sequence, exact(1))
    assert results[0].num_cached_tokens == 64
    assert fingerprints(results) == fingerprints(plain(family).generate(sequence, exact(1)))


@pytest.mark.parametrize("family", ["llama", "mamba2", HYBRID])
def test_a_drafter_that_is_the_target_is_always_right_since_it_has_its_noise(load, family):
    llm = load(family, "draft_model", 3, family, max_num_batched_tokens=40)
    for _ in range(2):  # The second time, from cached blocks.
        results = llm.generate(random_prompt(150), exact(41, temperature=1, frequency_penalty=0.5))
        assert counts(results) == (30, 30)


@pytest.mark.parametrize("family", ["deepseek_v3", "gemma4", "zamba2", "qwen3_5", "qwen4_moe"])
def test_a_self_drafter_continues_from_the_targets_own_caches_and_states(
    tiny_family, monkeypatch, family
):
    """With weights that are not rounded, any miss would be a wrong cache or state."""
    monkeypatch.setattr("ritorno.engine.drafters._draft_format", lambda _: WeightFormat.PLAIN)
    monkeypatch.setattr("ritorno.checkpoint.draft_weights._MOST_KEPT", 1)
    speculation = config("self", 3) | {"suffix_decoding_max_spec_factor": 0.01}
    llm = small_llm(tiny_family(family), speculative_config=speculation)
    for _ in range(2):  # The second time, from cached blocks.
        assert counts(llm.generate(random_prompt(150), exact(41))) == (30, 30)
    if family == "qwen3_5":
        assert counts(llm.chat([asking(picture(80, 56))], exact(41))) == (30, 30)
    assert llm.graph_report()["histogram"]["draft"].keys() == {"1"}


def test_a_self_drafter_takes_no_cache_and_rests_while_a_match_is_at_hand(plain, load):
    llm, prompt, params = load("llama", "self", 4), random_prompt(30), exact(41, temperature=9)
    caches = [
        network.components[0].caches
        for network in (llm._engine.runner.target, llm._engine.runner.drafter)
    ]
    assert [*map(id, caches[0].values())] == [*map(id, caches[1].values())]
    llm.generate(prompt, params)
    passes = llm.graph_report()["draft_steps"]["total"]
    assert passes > 20
    assert counts(llm.generate(prompt, params)) == (32, 32)
    assert llm.graph_report()["draft_steps"]["total"] == passes


def test_self_is_refused_for_weights_that_are_small_already(tiny):
    with pytest.raises(ConfigError, match="about as small already"):
        small_llm(tiny, speculative_config=config("self", 2), quantization="int4")


def test_suffix_drafts_from_earlier_replies_with_the_same_salt_alone(load):
    llm, prompt, params = load("llama", "suffix", 4), random_prompt(30), exact(41, temperature=9)

    def accepted(salt):
        return counts(llm.generate({"prompt_token_ids": prompt, "cache_salt": salt}, params))[1]

    alone = accepted("a")
    assert alone < 5
    assert [accepted(salt) for salt in ("b", None, "a", "b")] == [alone, alone, 32, 32]
    llm._engine.scheduler.forget_prefixes()
    assert accepted("a") == alone


@pytest.mark.parametrize("drafter", ["qwen3", HYBRID])
def test_a_drafter_is_right_exactly_where_it_alone_would_sample_the_same(plain, load, drafter):
    prompt, params, k = random_prompt(40), exact(50, temperature=3), 3
    results = load("llama", "draft_model", k, drafter).generate(prompt, params)
    reply = results[0].outputs[0].token_ids
    alone = plain(drafter).generate(
        [prompt + reply[:n] for n in range(50)], exact(1, temperature=3)
    )
    agrees = [one.outputs[0].token_ids == [token] for one, token in zip(alone, reply, strict=True)]
    at, drafted, accepted = 1, 0, 0
    while at < 50:
        length = min(k, 49 - at)
        run = [*agrees[at : at + length], False].index(False)
        at, drafted, accepted = at + run + 1, drafted + length, accepted + run
    assert counts(results) == (drafted, accepted)
    assert drafted > accepted > 0


def test_an_mtp_head_is_right_where_the_noise_decides_and_else_by_chance_alone(load):
    llm = load(ERNIE, "mtp", 2)
    assert counts(llm.generate(random_prompt(9), exact(31, temperature=1e6))) == (20, 20)
    assert counts(llm.generate(random_prompt(9), exact(31, temperature=0, presence_penalty=2))) == (
        57,
        0,
    )


@pytest.mark.parametrize("stop", ["stop_token_ids", "stop"])
def test_output_ends_at_a_stop_inside_an_accepted_draft(plain, load, monkeypatch, stop):
    prompt, letters = random_prompt(9), dict.fromkeys(range(40, 60), 50)
    (whole,) = plain("llama").generate(prompt, exact(20, temperature=9, logit_bias=letters))
    output = whole.outputs[0]
    stops = {"stop_token_ids": [output.token_ids[3]], "stop": [output.text[2:4]]}
    params = exact(20, temperature=9, logit_bias=letters, **{stop: stops[stop]})
    plant_drafts(monkeypatch, prompt + output.token_ids, right=5)

    results = load("llama", "ngram", 5).generate(prompt, params)

    assert results[0].outputs[0].token_ids == output.token_ids[:4]
    assert texts(results) == texts(plain("llama").generate(prompt, params))
    assert counts(results) == (5, 5)


@pytest.mark.parametrize(("family", "method", "drafter"), SETUPS)
def test_prompts_of_up_to_k_plus_2_tokens_in_a_reused_slot_are_prompts(
    plain, load, family, method, drafter
):
    llm = load(family, method, 3, drafter, max_num_seqs=1)
    prompts, params = (
        [random_prompt(n) for n in (30, 1, 2, 3, 4, 5)],
        exact(9, logit_bias=FEW_TOKENS),
    )
    assert fingerprints(llm.generate(prompts, params)) == fingerprints(
        plain(family).generate(prompts, params)
    )
    assert llm.graph_report()["histogram"]["mixed"] == {str(n): 1 for n in (30, 1, 2, 3, 4, 5)}


def test_prompt_log_probabilities_survive_a_drafter_in_the_same_step(plain, load):
    flags = {"max_num_batched_tokens": 100, "compilation_config": {"cudagraph_prefill_limit": 999}}
    llm = load("llama", "draft_model", 2, "qwen3", **flags)
    prompts, params = [random_prompt(3), random_prompt(160)], [exact(), exact(prompt_logprobs=5)]
    assert fingerprints(llm.generate(prompts, params)) == fingerprints(
        plain("llama").generate(prompts, params)
    )
    assert llm.graph_report()["histogram"]["mixed"] == {"100": 1, str(63 + 3): 1}


def test_with_13_sequences_and_2_drafts_the_list_ends_at_39_and_every_step_replays(load):
    llm = load("llama", "draft_model", 2, "qwen3", max_num_seqs=13)
    llm.generate([random_prompt(2)] * 13, [exact(4 + extra, temperature=3) for extra in range(13)])
    report = llm.graph_report()
    assert [g["size"] for g in report["graphs"] if g["kind"] == "decode"] == [
        1,
        2,
        4,
        8,
        16,
        24,
        32,
        39,
    ]
    assert report["histogram"]["decode"]["39"] >= 1
    assert report["steps"]["eager"] == report["draft_steps"]["eager"] == {}
    assert ("draft", 16) in replays(report)


def test_a_drafter_catches_up_only_when_asked_and_not_on_blocks_that_it_has(load):
    llm = load("llama", "draft_model", 1, "qwen3")
    llm.generate(random_prompt(100), exact(2))
    assert llm.graph_report()["draft_steps"]["total"] == 0
    for _ in range(2):
        llm.generate(random_prompt(100), exact(3))
    assert llm.graph_report()["histogram"]["draft"] == {"101": 1, "5": 1}


def test_drafts_adapt_to_acceptance_and_to_load(plain, tiny_family, monkeypatch):
    llm = small_llm(tiny_family("llama"), speculative_config={"method": "ngram"})
    prompt, params = random_prompt(9), exact(121)
    sequence = prompt + plain("llama").generate(prompt, params)[0].outputs[0].token_ids
    plant_drafts(monkeypatch, sequence, right=0)
    assert counts(llm.generate(prompt, params))[0] < 60  # Of 585.
    plant_drafts(monkeypatch, sequence, right=5)
    assert counts(llm.generate(prompt, params))[1] > 60
    assert counts(llm.generate([prompt] * 64, exact(20))) == (0, 0)


def test_a_drafter_that_cannot_pay_is_only_probed(tiny_family):
    speculation = {"model": str(tiny_family("qwen3"))}
    llm = small_llm(tiny_family("llama"), speculative_config=speculation)
    drafted = [counts(llm.generate(random_prompt(2), exact(100)))[0] for _ in range(9)]
    assert 0 < sum(drafted) < 900 * 0.015


@pytest.mark.parametrize(
    ("family", "method", "drafter"), [SETUPS[1], SETUPS[3], *SETUPS[5:7], SETUPS[12]]
)
def test_verify_passes_drafts_and_drafters_and_live_checks_change_nothing(
    capsys, plain, load, tiny_family, family, method, drafter
):
    speculation = json.dumps(config(method, 2, drafter and tiny_family(drafter)))
    sizes = {"cudagraph_capture_sizes": [1, 8, 39, 100], "cudagraph_num_of_warmups": 1}
    flags = (
        "--max-num-seqs",
        13,
        "--num-gpu-blocks-override",
        99,
        "--compilation-config",
        json.dumps(sizes),
    )
    outcome = ritorno(
        capsys, "graphs", "verify", tiny_family(family), "--speculative-config", speculation, *flags
    )
    graphs = 7 if method == "ngram" else 11
    assert (outcome.code, outcome.out) == (
        0,
        f"{graphs} of {graphs} graphs match eager execution\n",
    )

    llm = load(
        family, method, 2, drafter, verify_graphs_every=1, max_state_snapshots=2, max_num_seqs=4
    )
    assert fingerprints(llm.generate(PROMPTS, PARAMS)) == fingerprints(
        plain(family).generate(PROMPTS, PARAMS)
    )
    assert not any(graph["retired"] for graph in llm.graph_report()["graphs"])


@pytest.mark.parametrize("rows", [322, 400])
def test_a_drafter_may_have_other_padding_rows(plain, tiny_family, tmp_path, rows):
    speculation = config("draft_model", 2, save_tiny_checkpoint(tmp_path, "llama", vocab_size=rows))
    llm = small_llm(tiny_family("llama"), speculative_config=speculation)
    results = llm.generate(PROMPTS, PARAMS)
    assert fingerprints(results) == fingerprints(plain("llama").generate(PROMPTS, PARAMS))
    assert counts(results)[1] > 10


def test_a_familys_own_name_for_mtp_may_name_the_target(tiny_family, tiny):
    speculation = {"method": "ernie_mtp", "model": str(tiny_family(ERNIE)), "adaptive": False}
    llm = small_llm(tiny_family(ERNIE), speculative_config=speculation)
    assert counts(llm.generate(random_prompt(9), exact()))[0] > 0
    with pytest.raises(CheckpointError, match="the method mtp takes gemma4_assistant"):
        small_llm(tiny, speculative_config=speculation)


def test_a_drafter_with_another_vocabulary_is_refused(tiny, tmp_path):
    other = edited_copy(tiny, tmp_path / "other")
    tokenizer = json.loads((other / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (other / "tokenizer.json").write_text(json.dumps(tokenizer))
    with pytest.raises(CheckpointError, match="is 'b', and in the model's 'a'"):
        small_llm(tiny, speculative_config=config("draft_model", 1, other))


def test_mtp_with_no_head_is_refused(tiny, tmp_path):
    headless = save_tiny_checkpoint(tmp_path, ERNIE, num_nextn_predict_layers=0)
    for folder, overrides, message in (
        (tiny, {}, "llama checkpoints have none"),
        (headless, {}, "num_nextn_predict_layers cannot be 0"),
        (
            headless,
            {"num_nextn_predict_layers": 1},
            "model.mtp_block.0.input_layernorm.weight is missing",
        ),
    ):
        with pytest.raises(CheckpointError, match=message):
            small_llm(folder, speculative_config=config("mtp", 1), hf_overrides=overrides)


def test_acceptance_is_in_the_log_and_in_the_benchmarks(capsys, caplog, tiny):
    caplog.set_level(logging.INFO, "ritorno")
    flags = (
        "--speculative-config",
        json.dumps(config("draft_model", 3, tiny)),
        "--log-level",
        "info",
    )
    sizes = "--input-len", 4, "--output-len", 9, "--num-prompts", 2, "--num-gpu-blocks-override", 9
    outcome = ritorno(capsys, "bench", "throughput", tiny, *flags, *sizes)
    assert "Acceptance: 12 of 12 draft tokens (100.0%)" in outcome.out
    assert "12 of 12 draft tokens accepted (100.0%); mean acceptance length 4.00" in caplog.messages
