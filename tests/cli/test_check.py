"""ritorno check."""

import json
import shutil

import huggingface_hub
import pytest

from ritorno import LLM, RitornoError
from tests.support.checkpoints import edited_copy, hub_headers
from tests.support.command import ritorno
from tests.support.models import small_llm

HUGE = {"intermediate_size": 1 << 20, "hidden_size": 1 << 15, "num_hidden_layers": 99}


def findings(capsys, *arguments):
    outcome = ritorno(capsys, "check", *arguments)
    assert outcome.code == 0
    pairs = (line.split(":", 1) for line in outcome.out.splitlines()[1:])
    return {topic.strip(): finding.strip() for topic, finding in pairs}


def config_alone(source, folder, **changes):
    folder.mkdir(parents=True, exist_ok=True)
    saved = json.loads((source / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(saved | changes))
    return folder


def test_it_gives_the_context_and_the_dialect_that_the_model_gets(capsys, tiny):
    found = findings(capsys, tiny, "--num-gpu-blocks-override", 3, "--tool-call-parser", "hermes")
    length = small_llm(tiny, num_gpu_blocks_override=3)._engine.limits.max_model_len
    assert found["context"].startswith(f"{length} tokens of ")
    assert found["text"].startswith("tool calls: hermes")
    assert found["weights"] == "float32"


def test_a_config_alone_is_enough(capsys, tiny_family, tmp_path):
    folder = config_alone(tiny_family("deepseek_v3"), tmp_path, moe_intermediate_size=40_000)
    found = findings(capsys, folder)
    assert "the tensors were not checked" in found["weights"]
    assert "MTP head" in found["drafter"]
    assert findings(capsys, folder, "-tp", 2)["memory"].endswith("to each rank")


@pytest.mark.parametrize(
    ("changes", "cause"), [(HUGE, "too large"), ({"model_type": "rwkv"}, "not supported")]
)
def test_it_says_why_a_model_will_not_run(capsys, tiny, tmp_path, changes, cause):
    outcome = ritorno(capsys, "check", config_alone(tiny, tmp_path, **changes))
    assert (outcome.code, outcome.out) == (1, "")
    assert cause in outcome.err


def test_it_checks_the_tensors_that_are_here(capsys, tiny, tmp_path):
    outcome = ritorno(capsys, "check", edited_copy(tiny, tmp_path, intermediate_size=9))
    assert outcome.code == 1 and "config.json implies" in outcome.err


def test_a_missing_shard_is_named(capsys, tiny, tmp_path):
    (edited_copy(tiny, tmp_path) / "model.safetensors").rename(tmp_path / "1.safetensors")
    index = {"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    outcome = ritorno(capsys, "check", tmp_path)
    assert outcome.code == 1 and "2.safetensors is missing" in outcome.err


def test_no_weights_are_downloaded_to_check_or_to_refuse(capsys, tiny, tmp_path, monkeypatch):
    asked, folder = [], tmp_path / "models--org--model/snapshots/main"

    def download(model, allow_patterns, **_):
        asked.extend(allow_patterns)
        unwanted = shutil.ignore_patterns("*.safetensors")
        return shutil.copytree(tiny, folder, dirs_exist_ok=True, ignore=unwanted)

    def unreachable(*_, **__):
        raise OSError

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr(huggingface_hub, "model_info", unreachable)
    monkeypatch.setattr(huggingface_hub, "parse_safetensors_file_metadata", unreachable)
    assert "the tensors were not checked" in findings(capsys, "org/model")["weights"]
    monkeypatch.setattr(huggingface_hub, "parse_safetensors_file_metadata", hub_headers(tiny))
    assert findings(capsys, "org/model")["weights"] == "float32"
    with pytest.raises(RitornoError, match="--max-model-len is 9,999,999"):
        LLM("org/model", max_model_len=9_999_999)
    assert asked and "model.safetensors" not in asked
