"""The self-check passes sound graphs, and names each planted fault."""

import pytest

from ritorno.core.errors import GraphError
from tests.support import faults
from tests.support.checkpoints import random_prompt
from tests.support.command import ritorno
from tests.support.models import exact, fingerprints, small_llm

SIZES = '{"cudagraph_capture_sizes": [4, 8, 16]}'
FAULTS = [
    (faults.freeze_a_length, "launch 14 (PagedAttention) is the first whose output differs"),
    (faults.let_padding_write, "launch 13 (RopeAndCache) writes layer 1's KV block 0"),
    (
        faults.overlap_two_buffers,
        "launch 3 (RmsNorm) overlaps in the arena with that of launch 2 (Embed)",
    ),
]


def verify(capsys, folder, *flags):
    if "--num-gpu-blocks-override" not in flags:
        flags += ("--num-gpu-blocks-override", 300)
    return ritorno(capsys, "graphs", "verify", folder, "--no-speculate", *flags)


@pytest.mark.parametrize(
    ("flags", "count"),
    [
        ((), 46),
        (("--speculate",), 70),
        (("--compilation-config.passes", "false"), 46),
        (("--dtype", "bfloat16", "--compilation-config.cudagraph_mode", "PIECEWISE"), 46),
        (("--dtype", "float16", "--num-gpu-blocks-override", 2), 46),
        (("--max-model-len", 2, "--max-num-seqs", 1), 36),
        (("--max-model-len", 1, "--compilation-config.cudagraph_num_of_warmups", 1), 46),
    ],
)
def test_sound_graphs_pass(capsys, tiny_windowed, flags, count):
    outcome = verify(capsys, tiny_windowed, *flags)
    assert (outcome.code, outcome.out) == (0, f"{count} of {count} graphs match eager execution\n")


def test_a_scan_with_frozen_slots_is_named(capsys, monkeypatch, tiny_family):
    faults.misplace_a_state(monkeypatch)
    outcome = verify(capsys, tiny_family("mamba2"), "--compilation-config", SIZES)
    assert outcome.code == 1
    assert "launch 11 (SelectiveScan)" in outcome.out
    assert outcome.out.endswith("4 of 6 graphs match eager execution\n")


@pytest.mark.parametrize(("plant", "cause"), FAULTS)
def test_verify_names_the_graph_and_the_launch_at_fault(capsys, monkeypatch, tiny, plant, cause):
    plant(monkeypatch)
    outcome = verify(capsys, tiny, "--compilation-config", SIZES)
    assert outcome.code == 1
    for kind in ("decode", "mixed"):
        (line,) = [line for line in outcome.out.splitlines() if f"{kind} graph of size 8" in line]
        assert cause in line
    if plant is not faults.overlap_two_buffers:  # All graphs share the arena's plan.
        assert outcome.out.endswith("4 of 6 graphs match eager execution\n")


def test_verify_graphs_keeps_a_faulty_engine_from_starting(monkeypatch, tiny):
    faults.freeze_a_length(monkeypatch)
    with pytest.raises(GraphError, match="decode graph of size 8 is wrong at 5 live tokens"):
        small_llm(tiny, verify_graphs=True)


def test_every_nth_replay_is_checked_and_a_sound_one_changes_nothing(monkeypatch, tiny):
    llm, checked = small_llm(tiny, verify_graphs_every=5), []
    executor = llm._engine.runner.executor
    check = executor.check
    monkeypatch.setattr(executor, "check", lambda *given: checked.append(1) or check(*given))
    prompts, params = [random_prompt(30), random_prompt(9)], exact(presence_penalty=1)

    results = llm.generate(prompts, params)

    assert fingerprints(results) == fingerprints(small_llm(tiny).generate(prompts, params))
    assert len(checked) == 2
    assert llm.graph_report()["steps"] == {"total": 12, "replayed": 12, "eager": {}}


@pytest.mark.parametrize("first_prompt_tokens", [10, 40])
@pytest.mark.parametrize(("plant", "cause"), FAULTS[:2])
def test_a_graph_that_fails_live_is_retired_and_no_request_is_harmed(
    monkeypatch, caplog, tiny, plant, cause, first_prompt_tokens
):
    # With the longer prompt, block 0 is context that the step does not own.
    prompts = [random_prompt(first_prompt_tokens), *(random_prompt(9, seed) for seed in range(4))]
    expected = fingerprints(small_llm(tiny).generate(prompts, exact()))
    plant(monkeypatch)
    llm = small_llm(tiny, verify_graphs_every=1)

    assert fingerprints(llm.generate(prompts, exact())) == expected

    report = llm.graph_report()
    assert [(g["kind"], g["size"]) for g in report["graphs"] if g["retired"]] == [("decode", 8)]
    assert report["steps"]["eager"].keys() == {"retired"}
    (message,) = [message for message in caplog.messages if "retired" in message]
    assert cause in message
    assert fingerprints(llm.generate(prompts, exact())) == expected
