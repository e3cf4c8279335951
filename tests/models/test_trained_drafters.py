"""EAGLE-3, DFlash, DSpark and Gemma 4's assistant, against their references."""

import functools
import json

import pytest
import torch

from ritorno.core.errors import CheckpointError
from ritorno.scheduler.drafts import DraftPlanner
from tests.support.checkpoints import (
    edited_copy,
    random_prompt,
    save_tiny_checkpoint,
    with_tensor_value,
)
from tests.support.command import ritorno
from tests.support.drafters import Assistant, DFlash, DSpark, Eagle3
from tests.support.models import exact, fingerprints, small_llm

TARGETS = {
    "llama": {"num_hidden_layers": 6},
    "qwen3_5_text": {},
    "gemma4_text": {"vocab_size": 336},
}
SETUPS = {
    "eagle3": (Eagle3, "llama", {}),
    "eagle3 of speculators": (Eagle3, "llama", {"speculators": True, "part": 0.7}),
    "dflash": (DFlash, "llama", {}),
    "dflash of speculators": (DFlash, "qwen3_5_text", {"layout": "speculators", "part": 0.7}),
    "dflash of muse": (DFlash, "llama", {"layout": "muse"}),
    "dspark": (DSpark, "qwen3_5_text", {}),
    "dspark of speculators": (DSpark, "llama", {"layout": "speculators", "part": 0.7}),
    "assistant": (Assistant, "gemma4_text", {}),
    "assistant with centroids": (Assistant, "gemma4_text", {"centroids": True}),
}
RICHEST = [
    *("eagle3 of speculators", "dflash of muse"),
    *("dspark of speculators", "assistant with centroids"),
]


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """Gives a setup's target, its drafter's folder and the reference."""

    @functools.cache
    def target(family):
        return save_tiny_checkpoint(tmp_path_factory.mktemp(family), family, **TARGETS[family])

    @functools.cache
    def made(name):
        kind, family, options = SETUPS[name]
        reference = kind(target(family), **options).randomized()
        return target(family), reference.save(tmp_path_factory.mktemp("drafter")), reference

    return made


def speculation(folder, reference):
    return {"method": reference.method, "model": str(folder), "num_speculative_tokens": 3} | {
        "adaptive": False
    }


def watch_drafts(monkeypatch):
    """Collect each step's certain tokens, and the drafts that followed them."""
    seen, settle = [], DraftPlanner.settle

    def watched(planner, sequence, chunk, result, certain):
        if chunk.drafts:
            seen.append(([*sequence.tokens], result.drafts[chunk.row]))
        return settle(planner, sequence, chunk, result, certain)

    monkeypatch.setattr(DraftPlanner, "settle", watched)
    return seen


@pytest.mark.parametrize(
    ("name", "device"),
    [*((name, "cpu") for name in SETUPS), *((name, "torch:cpu") for name in RICHEST[2:])],
)
def test_each_draft_is_within_1e_3_of_the_references_best(pair, monkeypatch, name, device):
    target, folder, reference = pair(name)
    flags = {} if device == "cpu" else {"threads": None, "enforce_eager": True}
    llm = small_llm(
        target,
        speculative_config=speculation(folder, reference),
        device=device,
        max_num_batched_tokens=37,
        **flags,
    )
    llm.generate(random_prompt(70), exact(1))  # So that one request starts from a prefix hit.
    seen = watch_drafts(monkeypatch)
    results = llm.generate([random_prompt(70), random_prompt(2)], exact(12, temperature=0))
    assert results[0].num_cached_tokens == 64
    assert len(seen) > 12
    with torch.no_grad():
        for tokens, drafts in seen:
            logits = reference(reference.trace(tokens), tokens, drafts[:-1])
            assert (logits.amax(1) - logits[range(len(drafts)), drafts]).max() < 1e-3


@pytest.mark.parametrize("name", ["eagle3", "dflash", "dspark", "assistant"])
def test_a_head_that_is_trained_on_a_reply_has_its_drafts_accepted(pair, tmp_path, name):
    (target, untrained, _), (kind, _, options) = pair(name), SETUPS[name]
    prompt, params = random_prompt(4), exact(17, temperature=0)
    (reply,) = small_llm(target).generate(prompt, params)
    tokens, reference = prompt + reply.outputs[0].token_ids, kind(target, **options).randomized()
    trace, optimizer = reference.trace(tokens), torch.optim.Adam(reference.parameters(), 0.01)
    for _ in range(25):
        optimizer.zero_grad()
        for end in range(5, 18, 4):
            logits = reference(trace, tokens[:end], tokens[end : end + 2])
            torch.nn.functional.cross_entropy(
                logits, torch.tensor(tokens[end : end + 3])
            ).backward()
        optimizer.step()

    def accepted(folder):
        llm = small_llm(target, speculative_config=speculation(folder, reference))
        results = llm.generate(prompt, params)
        assert fingerprints(results) == fingerprints([reply])
        return results[0].outputs[0].num_accepted_tokens

    assert accepted(untrained) < 3
    assert accepted(reference.save(tmp_path)) == 12


@pytest.mark.parametrize("name", [*RICHEST, "dspark"])
def test_replies_keep_their_bits_under_load_and_every_pass_replays(capsys, pair, name):
    target, folder, reference = pair(name)
    prompts = [random_prompt(length) for length in (1, 60, 2, 75, 60)]
    params = [exact(40, temperature=30, presence_penalty=0.1)] * 4 + [exact(20, prompt_logprobs=2)]
    config = speculation(folder, reference)
    tight = {"num_gpu_blocks_override": 11, "block_size": 16, "max_num_batched_tokens": 23}
    llm = small_llm(target, speculative_config=config, verify_graphs_every=7, **tight)
    results = llm.generate(prompts, params)
    assert fingerprints(results) == fingerprints(small_llm(target).generate(prompts, params))
    assert sum(one.outputs[0].num_accepted_tokens for one in results) > 10
    report = llm.graph_report()
    assert llm._engine.scheduler.preemptions > 0
    assert report["draft_steps"]["eager"] == {}
    assert not any(graph["retired"] for graph in report["graphs"])

    flags = "--speculative-config", json.dumps(config), "--max-num-seqs", 3
    flags += "--num-gpu-blocks-override", 40, "--cudagraph-capture-sizes", 1, 12, 40
    assert ritorno(capsys, "graphs", "verify", target, *flags).code == 0


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("assistant with centroids", {"tensor_parallel_size": 2}),
        ("dspark of speculators", {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}),
        ("eagle3 of speculators", {"pipeline_parallel_size": 2}),
    ],
)
def test_ranks_draft_the_same_tokens(pair, monkeypatch, name, flags):
    target, folder, reference = pair(name)
    seen, config = watch_drafts(monkeypatch), speculation(folder, reference)
    for own in ({}, flags | {"threads": None}):
        small_llm(target, speculative_config=config, **own).generate(random_prompt(9), exact())
    assert seen[: len(seen) // 2] == seen[len(seen) // 2 :] != []


def test_a_model_alone_is_enough_and_its_block_is_the_ceiling(pair, monkeypatch):
    target, folder, _ = pair("dflash")
    config = {"model": str(folder), "num_speculative_tokens": 15, "adaptive": False}
    seen = watch_drafts(monkeypatch)
    small_llm(target, speculative_config=config).generate(random_prompt(9), exact())
    assert max(len(drafts) for _, drafts in seen) == 3


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("eagle3", {"vocab_size": 400}, "its vocabulary has 400 tokens, and the model's 331"),
        ("eagle3", {"target_hidden_size": 64}, "hidden states of 64 values"),
        ("eagle3", {"eagle_aux_hidden_state_layer_ids": [1, 2, 9]}, "the model's are 0 to 5"),
        ("eagle3", {"architectures": ["DFlashDraftModel"]}, "for the method dflash, not eagle3"),
        ("dflash", {"architectures": ["DFlash2DraftModel"]}, "dflash takes DFlashDraftModel"),
        ("dflash", {"num_hidden_layers": 1}, "has the tensor layers.1."),
        ("dspark", {"markov_head_type": "gated"}, "markov_head_type"),
        ("assistant", {"backbone_hidden_size": 64}, "hidden states of 64 values"),
    ],
)
def test_a_drafter_that_does_not_fit_is_refused(pair, tmp_path, name, changes, message):
    target, folder, reference = pair(name)
    edited = edited_copy(folder, tmp_path, **changes)
    with pytest.raises(CheckpointError, match=f"the drafter .*{message}"):
        small_llm(target, speculative_config=speculation(edited, reference))


@pytest.mark.parametrize(
    ("name", "tensor"),
    [("eagle3 of speculators", "d2t"), (RICHEST[3], "masked_embedding.token_ordering")],
)
def test_a_list_of_tokens_with_one_that_does_not_exist_is_refused(pair, tmp_path, name, tensor):
    target, folder, reference = pair(name)
    edited = with_tensor_value(folder, tmp_path, tensor, 5, 999)
    with pytest.raises(CheckpointError, match=f"the tensor {tensor}"):
        small_llm(target, speculative_config=speculation(edited, reference))
