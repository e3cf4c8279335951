"""Experts that the memory does not hold."""

import shutil
from types import SimpleNamespace

import pytest

from ritorno.core.errors import CheckpointError
from ritorno.devices.cpu.backend import CpuBackend
from tests.support.checkpoints import random_prompt, save_tiny_checkpoint
from tests.support.models import exact, fingerprints, small_llm

SMALL = {"max_model_len": 64, "max_num_seqs": 2, "max_num_batched_tokens": 16}
SMALL |= {"num_gpu_blocks_override": 4}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    sizes = {"moe_intermediate_size": 512, "num_local_experts": 64}
    return save_tiny_checkpoint(tmp_path_factory.mktemp("experts"), "qwen3_moe", **sizes)


def cap_memory(monkeypatch, folder, share):
    nbytes = int(share * (folder / "model.safetensors").stat().st_size)
    monkeypatch.setattr(CpuBackend, "available_bytes", lambda backend: nbytes)


@pytest.mark.parametrize(("flags", "share"), [({}, 1 / 2), ({"quantization": "int8"}, 1 / 8)])
def test_the_same_bits_with_memory_for_half_of_the_weights(folder, monkeypatch, flags, share):
    def run():
        llm = small_llm(folder, **SMALL, **flags)
        weights = llm._engine.runner.target.built.blueprint.weights
        return fingerprints(llm.generate(random_prompt(40), exact(9))), weights.mapped_bytes

    in_memory, mapped_bytes = run()
    assert not mapped_bytes
    cap_memory(monkeypatch, folder, share)
    from_file, mapped_bytes = run()
    assert mapped_bytes and from_file == in_memory


def test_with_no_room_on_the_disk_either_the_model_is_refused(folder, monkeypatch):
    cap_memory(monkeypatch, folder, 1 / 2)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1 << 20))
    with pytest.raises(CheckpointError, match=r"too large: .* its experts could be served from"):
        small_llm(folder, **SMALL)


def test_an_mtp_head_drafts_beside_mapped_experts(tmp_path, monkeypatch):
    sizes = {"moe_intermediate_size": 256, "n_routed_experts": 48, "num_hidden_layers": 7}
    folder = save_tiny_checkpoint(tmp_path, "glm4_moe", num_nextn_predict_layers=1, **sizes)
    expected = fingerprints(small_llm(folder, **SMALL).generate(random_prompt(40), exact(9)))
    cap_memory(monkeypatch, folder, 1 / 2)

    llm = small_llm(folder, speculative_config={"method": "mtp", "adaptive": False}, **SMALL)
    results = llm.generate(random_prompt(40), exact(9))

    assert llm._engine.runner.target.built.blueprint.weights.mapped_bytes
    assert results[0].outputs[0].num_draft_tokens and fingerprints(results) == expected
