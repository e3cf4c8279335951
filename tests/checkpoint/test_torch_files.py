"""Weights that torch.save wrote."""

import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file

from ritorno.core.errors import CheckpointError
from tests.support.checkpoints import random_prompt
from tests.support.models import exact, fingerprints, small_llm

NORM = "model.norm.weight"


@pytest.fixture
def tensors(tiny, tmp_path):
    """Those of `tiny`, of which `tmp_path` has all the other files."""
    shutil.copytree(tiny, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.safe*"))
    return load_file(tiny / "model.safetensors")


def reply(folder):
    return fingerprints(small_llm(folder).generate(random_prompt(9), exact(3)))


@pytest.mark.parametrize("is_zipped", [True, False])
def test_shards_give_the_same_bits_as_safetensors(tiny, tensors, tmp_path, is_zipped):
    tensors[NORM] = torch.nn.Parameter(torch.cat([torch.zeros(5), tensors[NORM]])[5:])
    files = {name: f"pytorch_model-{at % 2}.bin" for at, name in enumerate(tensors)}
    for file in {*files.values()}:
        own = {name: one for name, one in tensors.items() if files[name] == file}
        torch.save(own, tmp_path / file, _use_new_zipfile_serialization=is_zipped)
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    assert reply(tmp_path) == reply(tiny)


def test_a_pickles_code_is_never_run(tensors, tmp_path):
    class Maker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    torch.save(tensors | {"more": Maker()}, tmp_path / "pytorch_model.bin")
    with pytest.raises(CheckpointError, match="mkdir, and a pickle's code is never run"):
        reply(tmp_path)
    assert not (tmp_path / "made").exists()


def test_a_tensor_that_is_stored_transposed_is_refused(tensors, tmp_path):
    tensors["lm_head.weight"] = tensors["lm_head.weight"].T.contiguous().T
    torch.save(tensors, tmp_path / "pytorch_model.bin")
    with pytest.raises(CheckpointError, match=r"lm_head\.weight is F32 with its axes out of order"):
        reply(tmp_path)


@pytest.mark.parametrize("is_zipped", [True, False])
@pytest.mark.parametrize("kept", [0, 100, -3000])
def test_a_cut_file_is_refused(tensors, tmp_path, is_zipped, kept):
    torch.save(
        tensors, file := tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=is_zipped
    )
    file.write_bytes(file.read_bytes()[:kept])
    with pytest.raises(CheckpointError, match=r"damaged|truncated"):
        reply(tmp_path)
