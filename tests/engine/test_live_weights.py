"""New weights in place, and sleep."""

import functools
import math
import mmap
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch

from ritorno.checkpoint.safetensors import WHOLE_FILE
from ritorno.core.errors import CheckpointError, ConfigError, RequestError
from tests.support.checkpoints import (
    edited_copy,
    load_oracle,
    random_prompt,
    save_tiny_checkpoint,
    with_tensor_value,
)
from tests.support.command import wait_for
from tests.support.models import exact, fingerprints, small_llm
from tests.support.ranks import flags_of
from tests.support.vision import asking, picture

PROMPTS = [random_prompt(70), random_prompt(3)]
ON_RANKS = flags_of("tp2 pp2") | {"threads": None}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return functools.cache(
        lambda name: save_tiny_checkpoint(tmp_path_factory.mktemp(name), name, 1)
    )


def bits(llm):
    if llm._engine.limits.media:
        return fingerprints(llm.chat(asking(picture(80, 56)), exact()))
    return fingerprints(llm.generate(PROMPTS, exact()))


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        *((family, {}) for family in ("gemma4", "gpt_oss", "qwen4_moe", "zamba2")),
        ("llama", {"dtype": "bfloat16", "pack_weights": True}),
        ("deepseek_v3", {"quantization": "q4_mix"}),
        ("qwen3_5_text", {"speculative_config": {"method": "mtp", "adaptive": False}}),
        ("granitemoehybrid", ON_RANKS),
        ("qwen3", {"device": "torch:cpu", "threads": None, "enforce_eager": True}),
    ],
    ids=str,
)
def test_after_an_update_replies_equal_a_fresh_starts(tiny_family, trained, family, flags):
    flags = flags | {"max_num_batched_tokens": 80} if "device" in flags else flags
    llm = small_llm(tiny_family(family), **flags)
    old, graphs = bits(llm), [*llm._engine.runner.executor.graphs.values()]
    llm.update_weights(trained(family))
    assert bits(llm) == bits(small_llm(trained(family), **flags)) != old
    assert [*map(id, llm._engine.runner.executor.graphs.values())] == [*map(id, graphs)]


def test_the_cuda_back_end_takes_new_weights(cuda_llm, trained):
    llm = cuda_llm("llama", dtype="float32")
    llm.update_weights(trained("llama"))
    ours, expected = (
        one.generate(PROMPTS[1], exact(2))[0].outputs[0]
        for one in (llm, small_llm(trained("llama")))
    )
    assert ours.cumulative_logprob == pytest.approx(expected.cumulative_logprob, abs=1e-3)


@pytest.mark.parametrize("kind", ["state_dict", "pairs of arrays", "bfloat16"])
def test_tensors_are_as_good_as_a_folder_even_over_dummy_weights(tiny, trained, kind, tmp_path):
    dtype = "bfloat16" if kind == "bfloat16" else "float32"
    tensors = load_oracle(trained("llama"), getattr(torch, dtype)).state_dict()
    saved = shutil.copytree(trained("llama"), tmp_path / "saved")
    safetensors.torch.save_file({k: v.clone() for k, v in tensors.items()}, saved / WHOLE_FILE)
    if kind == "pairs of arrays":
        tensors = ((name, np.asfortranarray(one.numpy())) for name, one in tensors.items())
    llm = small_llm(tiny, dtype=dtype, load_format="dummy", enable_sleep_mode=True)
    llm.update_weights(tensors)
    assert bits(llm) == bits(small_llm(saved, dtype=dtype))


def test_the_weight_cache_the_tiers_and_the_drafter_keep_no_old_value(
    tiny, trained, tmp_path, monkeypatch
):
    monkeypatch.setattr("ritorno.checkpoint.weight_cache._LEAST_BYTES", 0)
    monkeypatch.setenv("RITORNO_CACHE_DIR", str(tmp_path / "cache"))
    speculation = {"method": "self", "adaptive": False, "suffix_decoding_max_spec_factor": 0.01}
    flags = {"prefix_cache_dir": str(tmp_path), "speculative_config": speculation}
    old = bits(small_llm(tiny, **flags))
    wait_for(lambda: len([*tmp_path.glob("cache/weights/*.weights")]) == 2)
    llm = small_llm(tiny, **flags)
    llm.update_weights(trained("llama"))
    ours, fresh = (
        one.generate(PROMPTS, exact()) for one in (llm, small_llm(trained("llama"), **flags))
    )
    assert (fingerprints(ours), ours[0].num_cached_tokens) == (fingerprints(fresh), 0)
    assert ours[0].outputs[0].num_accepted_tokens == fresh[0].outputs[0].num_accepted_tokens > 0
    assert bits(small_llm(tiny, **flags)) == old


LAST = "model.layers.1.mlp.down_proj.weight"


def edited_tensors(folder, **changes):
    tensors = safetensors.torch.load_file(folder / "model.safetensors") | changes
    return {name: one for name, one in tensors.items() if one is not None}


@pytest.mark.parametrize("flags", [{"dtype": "bfloat16", "pack_weights": True}, ON_RANKS], ids=str)
def test_a_bad_update_leaves_the_old_weights_whole(tiny, trained, tmp_path, flags):
    new, llm = trained("llama"), small_llm(tiny, **flags)
    cut = edited_copy(new, tmp_path / "cut")
    (cut / "model.safetensors").write_bytes((new / "model.safetensors").read_bytes()[:-9])
    updates = {
        "does not exist": tmp_path / "none",
        "is truncated": cut,
        "has a NaN": with_tensor_value(new, tmp_path / "nan", LAST, 5, math.nan),
        "model.norm.weight has a NaN": edited_tensors(
            new, **{"model.norm.weight": torch.full([96], math.nan)}
        ),
        "rms_norm_eps 0.5": edited_copy(new, tmp_path / "eps", rms_norm_eps=0.5),
        "rope_theta 7": edited_copy(new, tmp_path / "rope", rope_parameters={"rope_theta": 7}),
        f"{LAST} is missing": edited_tensors(new, **{LAST: None}),
        "has shape": edited_tensors(new, **{LAST: torch.zeros(3, 3)}),
        "has no place": edited_tensors(new, extra=torch.ones(3)),
        "is float64": edited_tensors(new, **{LAST: torch.zeros(96, 151).double()}),
    }
    if "pack_weights" in flags:
        updates["do not pack"] = edited_tensors(new, **{LAST: torch.randn(96, 151).mul(9).exp()})
    old = bits(llm)
    for message, weights in updates.items():
        with pytest.raises(CheckpointError, match=message):
            llm.update_weights(weights)
    llm.reset_prefix_cache()
    assert bits(llm) == old


def test_a_head_that_was_tied_cannot_come_apart(tiny_family):
    folder = tiny_family("gemma3_text")
    with pytest.raises(CheckpointError, match="weight would make it another model"):
        small_llm(folder).update_weights(
            edited_tensors(folder, **{"lm_head.weight": torch.ones(331, 96)})
        )


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("qwen2_5_vl", {"dtype": "bfloat16", "pack_weights": True}),
        ("granitemoehybrid", ON_RANKS),
        ("qwen3_5_text", {"speculative_config": {"method": "mtp", "adaptive": False}}),
    ],
    ids=str,
)
def test_a_model_wakes_as_it_was(tiny_family, family, flags):
    llm = small_llm(tiny_family(family), **flags)
    old = bits(llm)
    llm.sleep()
    llm.sleep()
    for tag in ("weights", "kv_cache"):
        assert llm.is_sleeping()
        with pytest.raises(RequestError, match="asleep"):
            bits(llm)
        llm.wake_up([tag])
    assert bits(llm) == old


def test_after_a_deep_sleep_it_has_no_weights_until_it_is_given_some(tiny, trained):
    llm = small_llm(tiny)
    (embedding, *_) = llm._engine.runner.target.built.blueprint.weights.loaded_matrices()
    llm.sleep(level=2)
    assert np.count_nonzero(llm._engine.runner.backend.read(embedding)()) < 2 * mmap.PAGESIZE
    llm.wake_up()
    with pytest.raises(RequestError, match="no weights until"):
        bits(llm)
    llm.update_weights(trained("llama"))
    assert bits(llm) == bits(small_llm(trained("llama")))


def test_what_sleep_cannot_do_is_refused(tiny):
    with pytest.raises(ConfigError, match="only on a CPU"):
        small_llm(tiny, device="torch:cpu", threads=None, enforce_eager=True).sleep()
    with pytest.raises(RequestError, match="level"):
        small_llm(tiny).sleep(3)
    with pytest.raises(RequestError, match="the tag 'weight'"):
        small_llm(tiny).wake_up(["weight"])
