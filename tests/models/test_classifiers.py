"""Classifiers of texts and of tokens, against transformers."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import snapshot_download
from numpy.testing import assert_allclose

from ritorno import LLM, PoolingParams, RitornoError
from ritorno.checkpoint.folder import FolderCheckpoint
from ritorno.text.tokenizer.tokenizer import Tokenizer
from tests.support.client import fetch_json
from tests.support.command import serving
from tests.support.encoders import TEXTS, save_tiny_embedder, save_tiny_encoder

SST_2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
NER = "dslim/bert-base-NER"
OF_TEXTS, OF_TOKENS = "ForSequenceClassification", "ForTokenClassification"
FAMILIES = ["bert", "distilbert", "xlm-roberta", "mpnet", "modernbert", "qwen3"]
RAW = PoolingParams(use_activation=False)


def oracle_logits(folder, head, results):
    model = getattr(transformers, f"AutoModel{head}").from_pretrained(folder)
    with torch.no_grad():
        return [model(torch.tensor([one.prompt_token_ids]))[0][0] for one in results]


def assert_near(results, expected):
    for result, values in zip(results, expected, strict=True):
        assert_allclose(result.outputs.data, values, atol=1e-4)


@pytest.mark.parametrize("head", [OF_TEXTS, OF_TOKENS])
@pytest.mark.parametrize("family", FAMILIES)
def test_logits_match_and_go_through_a_softmax(tmp_path, family, head):
    llm = LLM(save_tiny_encoder(tmp_path, family, head, num_labels=5))
    results = llm.encode(TEXTS, RAW)
    assert_near(results, logits := oracle_logits(tmp_path, head, results))
    assert_near(llm.encode(TEXTS), [one.softmax(-1) for one in logits])
    assert llm.graph_report()["steps"]["eager"] == {}


@pytest.mark.parametrize(
    ("settings", "activation"),
    [
        ({"num_labels": 3, "problem_type": "multi_label_classification"}, torch.sigmoid),
        ({"num_labels": 1}, torch.sigmoid),
        ({"num_labels": 1, "problem_type": "regression"}, lambda logits: logits),
    ],
)
def test_the_kind_of_problem_decides_the_activation(tmp_path, settings, activation):
    results = LLM(save_tiny_encoder(tmp_path, "bert", OF_TEXTS, **settings)).classify(TEXTS)
    for result, logits in zip(results, oracle_logits(tmp_path, OF_TEXTS, results), strict=True):
        assert_allclose(result.outputs.probs, activation(logits), atol=1e-4)
        assert result.outputs.label == f"LABEL_{int(logits.argmax())}"


@pytest.mark.parametrize(("name", "head"), [(SST_2, OF_TEXTS), (NER, OF_TOKENS)])
def test_published_classifiers(name, head):
    texts = [*TEXTS, "Ada Lovelace loved London, but [MASK] wasn't\tfun."]
    results = LLM(name).encode(texts, RAW)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    assert [one.prompt_token_ids for one in results] == tokenizer(texts)["input_ids"]
    assert_near(results, oracle_logits(name, head, results))


def test_a_vocabulary_reads_alike_however_it_was_saved(tmp_path):
    source = Path(snapshot_download(NER, allow_patterns=["*.json", "vocab.txt"]))
    for name in ("config.json", "tokenizer_config.json"):
        shutil.copy(source / name, tmp_path)
    text = (source / "vocab.txt").read_text()
    (tmp_path / "vocab.txt").write_text(text, "utf-8-sig", newline="\r\n")
    ours, theirs = (Tokenizer(FolderCheckpoint(one)) for one in (tmp_path, source))
    assert ours.encode(TEXTS[2] + "[PAD]") == theirs.encode(TEXTS[2] + "[PAD]")
    settings = {"tokenizer_class": "BertJapaneseTokenizer"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    with pytest.raises(RitornoError, match="BertJapaneseTokenizer"):
        Tokenizer(FolderCheckpoint(tmp_path))


@pytest.mark.parametrize(("family", "mode"), [("bert", "mean"), ("qwen3", "lasttoken")])
def test_each_tokens_vector_has_the_same_bits_under_load(tmp_path, family, mode):
    folder = save_tiny_embedder(tmp_path, family, mode)
    eager = LLM(folder, enforce_eager=True, threads=1)
    alone = [eager.encode(text, RAW, pooling_task="token_embed")[0] for text in TEXTS]
    assert_near(alone, oracle_logits(folder, "", alone))
    tight = {} if family == "bert" else {"max_num_batched_tokens": 23, "num_gpu_blocks_override": 7}
    busy = LLM(folder, threads=3, verify_graphs=True, **tight)
    results = busy.encode(TEXTS * 3, RAW, pooling_task="token_embed")
    for result, expected in zip(results, alone * 3, strict=True):
        assert np.array_equal(result.outputs.data, expected.outputs.data)


def test_the_routes(tmp_path):
    texts = save_tiny_encoder(
        tmp_path / "texts", "bert", OF_TEXTS, id2label={0: "no", 1: "yes"}, num_labels=2
    )
    tokens = save_tiny_encoder(tmp_path / "tokens", "distilbert", OF_TOKENS, num_labels=3)
    models = {"models": [{"model": str(texts)}, {"model": str(tokens)}]}
    (tmp_path / "config.yaml").write_text(json.dumps(models))
    with serving(tmp_path / "log", "--config", tmp_path / "config.yaml") as (url, _):
        _, reply = fetch_json(f"{url}/classify", {"input": TEXTS})
        outputs = [one.outputs for one in LLM(texts).classify(TEXTS)]
        assert reply["data"] == [
            {"index": at, "label": one.label, "probs": one.probs, "num_classes": 2}
            for at, one in enumerate(outputs)
        ]
        assert {one.label for one in outputs} <= {"no", "yes"}
        _, reply = fetch_json(f"{url}/pooling", {"model": str(tokens), "input": TEXTS[1]})
        assert reply["data"][0]["data"] == LLM(tokens).encode(TEXTS[1])[0].outputs.data.tolist()
        for path, body, message in [
            ("/pooling", {"input": "a", "task": "embed"}, "cannot be embed, only classify"),
            ("/classify", {"input": "a", "model": str(tokens)}, "needs one to classify"),
            ("/score", {"queries": "a", "documents": "b"}, "needs one to score"),
        ]:
            status, reply = fetch_json(url + path, body)
            assert (status, message in reply["error"]["message"]) == (400, True)
