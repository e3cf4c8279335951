"""A cached snapshot that another program filled only in part."""

import shutil
from types import SimpleNamespace

import huggingface_hub
import pytest

from ritorno import LLM, RitornoError
from tests.support.checkpoints import hub_listing
from tests.support.encoders import TEXTS, save_tiny_embedder, vectors

_OF_TRANSFORMERS = "config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    return save_tiny_embedder(tmp_path_factory.mktemp("published"), "bert", "cls")


@pytest.fixture
def hub(published, tmp_path, monkeypatch):
    repository = tmp_path / "models--org--embedder"
    (snapshot := repository / "snapshots" / "abc").mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("abc")
    for name in _OF_TRANSFORMERS:
        shutil.copy(published / name, snapshot)
    hub = SimpleNamespace(is_up=True, snapshot=snapshot)

    def describe(name, revision, token, timeout):
        if not hub.is_up:
            raise OSError("no route")
        return hub_listing(published)

    def download(name, revision, allow_patterns, **_):
        assert revision == "abc"
        for file in allow_patterns:
            (snapshot / file).parent.mkdir(exist_ok=True)
            shutil.copy(published / file, snapshot / file)
        return snapshot

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "model_info", describe)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    return hub


def test_the_missing_files_are_fetched_once(hub, published, monkeypatch):
    expected = vectors(LLM(published), TEXTS)
    assert vectors(LLM("org/embedder"), TEXTS) == expected
    monkeypatch.setattr(huggingface_hub, "model_info", lambda *_, **__: pytest.fail("asked"))
    assert vectors(LLM("org/embedder"), TEXTS) == expected


def test_offline_an_unknown_pooling_is_refused(hub, published):
    hub.is_up = False
    with pytest.raises(RitornoError, match="the pooling of org/embedder is not known"):
        LLM("org/embedder")
    shutil.copy(published / "modules.json", hub.snapshot)
    with pytest.raises(RitornoError, match=r"1_Pooling, which has no config\.json"):
        LLM("org/embedder")


def test_a_refused_download_names_the_token(monkeypatch):
    def refuse(*_, **__):
        problem = OSError("gated")
        problem.response = SimpleNamespace(status_code=401)
        raise problem

    monkeypatch.setattr(huggingface_hub, "snapshot_download", refuse)
    with pytest.raises(RitornoError, match="set HF_TOKEN"):
        LLM("org/gated")
