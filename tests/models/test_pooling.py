"""Embedders and rerankers, against sentence-transformers."""

import json

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from sentence_transformers import CrossEncoder, SentenceTransformer

from ritorno import LLM, RitornoError
from tests.support.checkpoints import edited_copy, load_oracle
from tests.support.encoders import (
    MINILM,
    RERANKER,
    TEXTS,
    save_tiny_embedder,
    save_tiny_encoder,
    scores,
    vectors,
)
from tests.support.models import small_llm

TOLERANCE = 1e-4
PROMPTS = {"query": "the fox: ", "document": "a tree: "}


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    return save_tiny_embedder(tmp_path_factory.mktemp("bert"), "bert")


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("bert", {"mode": ("cls", "max", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")}),
        ("bert", {"pools_prompt": False, "prompts": PROMPTS, "default_prompt_name": "query"}),
        ("xlm-roberta", {"mode": "cls", "dense": True}),
        ("mpnet", {}),
        ("modernbert", {}),
        ("qwen3", {"mode": "lasttoken", "prompts": PROMPTS, "default_prompt_name": "document"}),
    ],
)
def test_an_embedder_pools_as_its_files_say(tmp_path, family, options):
    folder = save_tiny_embedder(tmp_path, family, **options)
    llm = LLM(folder, verify_graphs=True, max_num_seqs=4)
    expected = SentenceTransformer(str(folder), device="cpu").encode(TEXTS)
    assert_allclose(vectors(llm, TEXTS), expected, atol=TOLERANCE)
    assert llm.graph_report()["steps"]["eager"] == {}


@pytest.mark.parametrize("family", ["bert", "xlm-roberta", "mpnet", "modernbert", "qwen3"])
def test_a_reranker_scores_pairs(tmp_path, family):
    folder = save_tiny_encoder(tmp_path, family, "ForSequenceClassification")
    expected = CrossEncoder(str(folder), device="cpu").predict([(TEXTS[1], one) for one in TEXTS])
    assert_allclose(scores(LLM(folder), TEXTS[1], TEXTS), expected, atol=TOLERANCE)


def test_a_language_model_reranks_by_two_of_its_logits(tiny_family):
    """As Qwen3-Reranker does, with "no" and "yes"."""
    folder = tiny_family("qwen3")
    overrides = {"architectures": ["Qwen3ForSequenceClassification"]}
    template = "{% for one in messages %}{{ one.role }}={{ one.content }};{% endfor %}"
    llm = small_llm(
        folder,
        hf_overrides=overrides | {"classifier_from_token": ["n", "y"]},
        chat_template=template + "{# It has a query and a document. #}",
    )
    (result,) = llm.score("fox", "dog", instruction="judge")
    tokens = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]
    with torch.no_grad():
        logits = load_oracle(folder)(torch.tensor([result.prompt_token_ids])).logits[0, -1]
    expected = float((logits[tokens["y"]] - logits[tokens["n"]]).sigmoid())
    assert result.outputs.score == pytest.approx(expected, abs=TOLERANCE)
    prompt = "system=judge;query=fox;document=dog;"
    assert result.prompt_token_ids == small_llm(folder).generate(prompt)[0].prompt_token_ids


def test_real_checkpoints():
    texts = [*TEXTS, "far too long " * 300]
    actual = vectors(LLM(MINILM), texts, truncate_prompt_tokens=-1)
    assert_allclose(actual, SentenceTransformer(MINILM, device="cpu").encode(texts), atol=TOLERANCE)
    expected = CrossEncoder(RERANKER, device="cpu").predict([("a fox", one) for one in texts])
    actual = scores(LLM(RERANKER), "a fox", texts, truncate_prompt_tokens=-1)
    assert_allclose(actual, expected, atol=TOLERANCE)


@pytest.mark.parametrize(("family", "mode"), [("modernbert", "mean"), ("qwen3", "lasttoken")])
def test_a_vector_has_the_same_bits_alone_and_in_any_batch(tmp_path, family, mode):
    folder = save_tiny_embedder(tmp_path, family, mode)
    eager = LLM(folder, enforce_eager=True, threads=1)
    alone = [vectors(eager, text)[0] for text in TEXTS]
    order = np.random.default_rng(0).integers(len(TEXTS), size=70)
    small = {"max_num_batched_tokens": 400 if mode == "mean" else 50, "max_num_seqs": 7}
    for llm in (LLM(folder, threads=3), LLM(folder, **small)):
        assert vectors(llm, [TEXTS[at] for at in order]) == [alone[at] for at in order]


def test_too_long_a_text_is_refused_unless_it_may_be_cut(embedder):
    llm = LLM(embedder, max_model_len=20)
    with pytest.raises(RitornoError, match=r"text 1 has \d+ tokens; --max-model-len is 20"):
        llm.embed(["a", TEXTS[3]])
    (result,) = llm.embed(TEXTS[3], truncate_prompt_tokens=9)
    assert (len(result.prompt_token_ids), result.prompt_token_ids[-1]) == (9, 2)


def test_fewer_dimensions_are_the_first_ones_normalized_again(embedder):
    llm = LLM(embedder, hf_overrides={"is_matryoshka": True})
    whole = np.array(vectors(llm, "a")[0][:5])
    assert_allclose(vectors(llm, "a", dimensions=5)[0], whole / np.linalg.norm(whole), atol=1e-6)


def test_what_a_model_cannot_do_is_refused(embedder, tiny, tmp_path):
    with pytest.raises(RitornoError, match="cannot generate"):
        LLM(embedder).generate("a")
    with pytest.raises(RitornoError, match='runner="pooling"'):
        small_llm(tiny).embed("a")
    assert len(vectors(small_llm(tiny, runner="pooling"), "a")[0]) == 96
    listed = json.loads((edited_copy(embedder, tmp_path) / "modules.json").read_text())
    listed[1]["type"] = "sentence_transformers.models.LSTM"
    (tmp_path / "modules.json").write_text(json.dumps(listed))
    with pytest.raises(RitornoError, match="module LSTM"):
        LLM(tmp_path)
