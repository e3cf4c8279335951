"""Speculation with no flag."""

import logging
import math
import random
import shutil

import pytest

from ritorno.core.errors import ConfigError
from ritorno.core.speculation import StepCost
from ritorno.core.step import EarlyStop
from ritorno.engine.thread import EngineThread
from ritorno.runner.inspection import verify_graphs
from ritorno.scheduler.acceptance import AcceptanceByMargin
from ritorno.scheduler.draft_lengths import DraftProposal, least_chances
from ritorno.scheduler.drafts import DraftPlanner
from ritorno.scheduler.measured_costs import CostMeter, MeasuredCost
from tests.support.checkpoints import random_prompt
from tests.support.command import wait_for
from tests.support.device import INSTRUCTION_SETS
from tests.support.encoders import save_tiny_embedder
from tests.support.models import exact, fingerprints, small_llm

PROMPTS = [random_prompt(40), random_prompt(3)]
ERNIE = "ernie4_5_moe"
REPEATING = exact(60, logit_bias={40: 100})


@pytest.fixture(autouse=True)
def as_if_large(monkeypatch):
    """Even a tiny model gets its copy, and its costs stay as estimated, whatever the machine."""
    monkeypatch.setattr("ritorno.engine.default_drafting.LEAST_BYTES", 0)
    monkeypatch.setattr("ritorno.scheduler.measured_costs._LEARNING_RATE", 0)


def draft_steps(llm):
    steps = llm._engine.graph_report().draft_steps
    return steps.replayed if steps else 0


@pytest.mark.parametrize(
    "family", ["llama", "granitemoehybrid", "qwen3_5_moe", "qwen4_moe_text", "gemma4", ERNIE]
)
def test_the_drafter_joins_in_the_middle_of_a_reply_and_changes_no_bit(
    tiny_family, monkeypatch, family
):
    monkeypatch.setattr("ritorno.engine.default_drafting._BUSY_SHARE", 0)
    llm, folder = small_llm(tiny_family(family), speculate=True), tiny_family(family)
    engine, step, steps = llm._engine, llm._engine.step, iter(range(10**6))
    assert "draft" not in {graph["kind"] for graph in llm.graph_report()["graphs"]}

    def step_and_then_finish_the_copy():
        if next(steps) == 5:
            assert engine.scheduler.running and not draft_steps(llm)
            engine.late_drafter.work(math.inf)
        return step()

    monkeypatch.setattr(engine, "step", step_and_then_finish_the_copy)
    has_head = family in ("qwen3_5_moe", "qwen4_moe_text", ERNIE)
    monkeypatch.setattr(
        "ritorno.scheduler.drafts._FIRST_RATE", 0.99
    )  # A tiny model's head is dear.
    params = exact(100, temperature=1e3 if has_head else 0.9)  # So that a random head is right.
    results = llm.generate(PROMPTS[:1], params)
    assert fingerprints(results) == fingerprints(small_llm(folder).generate(PROMPTS[:1], params))
    assert engine.runner.drafter.built.is_self_drafter != has_head
    assert draft_steps(llm) and results[0].outputs[0].num_accepted_tokens
    if family == "granitemoehybrid":
        assert not any(mismatch for _, mismatch in verify_graphs(engine.runner))


def test_a_head_takes_no_memory_from_the_caches(tiny_family, monkeypatch):
    flags = {"num_gpu_blocks_override": None, "kv_cache_memory_bytes": 1 << 20}
    with_head, plain = (
        small_llm(tiny_family(ERNIE), speculate=on, **flags) for on in (True, False)
    )
    assert with_head._engine.runner.late_head
    assert with_head._engine.limits.num_blocks == plain._engine.limits.num_blocks
    monkeypatch.setattr("ritorno.engine.default_drafting._MEMORY_SHARE", 0)
    assert not small_llm(tiny_family(ERNIE), speculate=True)._engine.runner.late_head


@pytest.mark.parametrize("family", ["llama", "granitemoehybrid"])
@pytest.mark.parametrize("guided", [False, True])
def test_drafting_stops_after_a_close_call(tiny_family, monkeypatch, family, guided):
    steps, settle = [], DraftPlanner.settle

    def watched(planner, sequence, chunk, result, certain):
        steps.append((chunk.drafts, result.margins))
        return settle(planner, sequence, chunk, result, certain)

    monkeypatch.setattr(DraftPlanner, "settle", watched)
    monkeypatch.setattr(EarlyStop, "goes_on", lambda stop, margins: margins[-1] > 0.5)
    llm = small_llm(tiny_family(family), speculate=True)
    llm._engine.late_drafter.work(math.inf)
    params = exact(150, **{"structured_outputs": {"regex": "[a-z ]{999}"}} if guided else {})
    results = llm.generate(PROMPTS[:1], params)
    watched_steps = [step for step in steps if step[1]]
    assert len({drafts for drafts, _ in watched_steps}) > 2
    for drafts, margins in watched_steps:
        assert drafts == len(margins) and all(margin > 0.5 for margin in margins[:-1])
    plain = small_llm(tiny_family(family)).generate(PROMPTS[:1], params)
    assert fingerprints(results) == fingerprints(plain)


def test_a_stop_follows_from_the_chances_of_the_margins_and_the_cost_of_a_draft():
    learnt = AcceptanceByMargin()
    for _ in range(200):
        learnt.add([3, 0.7, 0.05, 9], accepted=2)  # The last was never put to the test.
    chances = learnt.chances(overall=0.85)
    assert (chances[0] < 0.1, chances[3] > 0.95, chances[5] > 0.95) == (True,) * 3
    target, drafter = StepCost(100, 10), StepCost(30, 3)
    stop = EarlyStop(chances, least_chances(DraftProposal(0.85, 8), 3, 1, target, drafter))
    assert stop.goes_on([3, 0.7, 3]) and not stop.goes_on([3, 0.05])


@pytest.mark.skipif("avx2" not in INSTRUCTION_SETS, reason="other sets lose nothing by packing")
def test_avx2_leaves_weights_unpacked_for_drafts_while_memory_is_ample(tiny, monkeypatch, caplog):
    monkeypatch.setenv("RITORNO_ISA", "avx2")
    caplog.set_level(logging.INFO, "ritorno")

    def start(**flags):
        caplog.clear()
        llm = small_llm(tiny, dtype="bfloat16", **flags)
        return "packed bfloat16" in caplog.text, llm._engine.arithmetic

    is_packed, arithmetic = start(speculate=True)
    assert not is_packed
    assert start(speculate=False) == start(speculate=True, pack_weights=True) == (True, arithmetic)
    monkeypatch.setattr("ritorno.engine.default_drafting._AMPLE_SHARE", 0)
    assert start(speculate=True) == (True, arithmetic)


def test_decoding_makes_the_copy_and_prefill_does_not(tiny, monkeypatch):
    monkeypatch.setattr("ritorno.engine.default_drafting._BUSY_SHARE", 1e9)
    llm = small_llm(tiny, speculate=True, max_num_batched_tokens=8)
    llm.generate(PROMPTS, exact(1))
    assert not llm._engine.runner.drafter
    llm.generate(PROMPTS[1:], exact(2))
    assert llm._engine.runner.drafter


def test_an_idle_server_makes_the_copy(tiny, monkeypatch):
    monkeypatch.setattr("ritorno.engine.thread._IDLE_SECONDS", 0.01)
    engine, thread = small_llm(tiny, speculate=True)._engine, EngineThread()
    thread.attach(engine, print, print)
    wait_for(lambda: engine.runner.drafter)
    thread.stop()


@pytest.mark.parametrize("obstacle", ["memory", "about as small", "No such file"])
def test_without_a_copy_matches_still_draft(tiny, tmp_path, monkeypatch, caplog, obstacle):
    caplog.set_level(logging.INFO, "ritorno")
    folder = shutil.copytree(tiny, tmp_path / "model")
    llm = small_llm(folder, speculate=True, quantization="int4" if "small" in obstacle else None)
    monkeypatch.setattr("ritorno.engine.default_drafting._MEMORY_SHARE", obstacle != "memory")
    if "file" in obstacle:
        shutil.rmtree(folder)
    llm._engine.late_drafter.work(math.inf)
    assert "only matches will draft" in caplog.text and obstacle in caplog.text
    assert llm.generate(PROMPTS[1:], REPEATING)[0].outputs[0].num_accepted_tokens > 20


def test_no_draft_comes_from_another_requests_reply(tiny, monkeypatch):
    monkeypatch.setattr("ritorno.engine.default_drafting.LEAST_BYTES", math.inf)
    llm = small_llm(tiny, speculate=True)
    first, again = (llm.generate(PROMPTS[:1], exact(60))[0].outputs[0] for _ in range(2))
    assert first.token_ids == again.token_ids
    assert again.num_accepted_tokens < 10


def test_it_is_off_where_it_is_turned_off_or_could_change_a_bit(tiny, tmp_path):
    on_torch = {"device": "torch:cpu", "threads": None, "enforce_eager": True}
    for llm in (
        small_llm(tiny, speculate=False),
        small_llm(tiny, speculate=True, **on_torch),
        small_llm(save_tiny_embedder(tmp_path, "bert"), speculate=True),
    ):
        assert not llm._engine.scheduler.drafts and not llm._engine.limits.draft_tokens
    with pytest.raises(ConfigError, match="--no-speculate contradicts"):
        small_llm(tiny, speculate=False, speculative_config={"method": "ngram"})


def test_wrong_estimates_are_corrected_while_the_machines_speed_drifts(monkeypatch):
    monkeypatch.undo()
    rng, meter, slowness = random.Random(0), CostMeter(), 1
    real_target, real_drafter = StepCost(100, 10), StepCost(50, 10)
    target, drafter = MeasuredCost(StepCost(100, 40)), MeasuredCost(StepCost(25, 10))
    for _ in range(300):
        slowness *= 1.01
        drafts = rng.randrange(8)
        for cost, real, tokens in [(drafter, real_drafter, 1)] * drafts + [
            (target, real_target, drafts + 1)
        ]:
            meter.add(cost, tokens, real(tokens) * slowness * rng.uniform(0.9, 1.1))
    for tokens in (2, 4, 8):
        assert target(tokens) / target(1) == pytest.approx(
            real_target(tokens) / real_target(1), rel=0.15
        )
    assert drafter(1) / target(1) == pytest.approx(0.5, rel=0.15)
