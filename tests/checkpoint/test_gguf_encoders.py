"""GGUF files of embedders and rerankers, against the checkpoints that they come from."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import sentencepiece
import tokenizers
from numpy.testing import assert_allclose
from sentencepiece import sentencepiece_model_pb2

from ritorno import LLM, RitornoError
from ritorno.checkpoint.locate import locate
from tests.support.encoders import MINILM, TEXTS, save_tiny_encoder, scores, vectors
from tests.support.gguf_files import HEADERS, load, renamed, vocabulary, write


def tokenizer_keys(**values):
    return {f"tokenizer.ggml.{key}": value for key, value in values.items()}


def convert(source, path, family, **changes):
    header = HEADERS[family]
    tensors = {
        name.removeprefix("roberta.").removeprefix("model."): tensor
        for name, tensor in load(source).items()
        if not name.startswith("pooler") and "position_ids" not in name
    }
    if family == "xlm-roberta":  # The converter drops the positions that are never used.
        name = "embeddings.position_embeddings.weight"
        tensors[name] = tensors[name][2:]
    last = {
        name: tensors.pop(name) for name in [*tensors] if re.fullmatch(r"classifier\.\w+", name)
    }
    architecture = header["architecture"]
    tensors = renamed(tensors, architecture.upper().replace("-", "_"))
    tensors |= {name.replace("classifier", "cls.output"): one for name, one in last.items()}
    return write(path, architecture, header["metadata"] | changes, tensors)


@pytest.mark.parametrize(
    ("family", "number", "pooling"), [("nomic_bert", 1, "MEAN"), ("bert", 2, "CLS")]
)
def test_an_embedder_pools_as_its_file_says(tmp_path, family, number, pooling):
    source = save_tiny_encoder(tmp_path / "source", family)
    keys = vocabulary(source) | tokenizer_keys(bos_token_id=0)
    file = convert(source, tmp_path / "model.gguf", family, pooling_type=number, **keys)
    theirs = LLM(str(source), pooler_config={"pooling_type": pooling, "normalize": True})
    prompts = [{"prompt_token_ids": [0, *range(9, 40), 2]}]
    assert_allclose(vectors(LLM(str(file)), prompts), vectors(theirs, prompts), atol=1e-6)


def test_a_reranker_scores_as_its_source_does(tmp_path):
    source = save_tiny_encoder(tmp_path / "source", "modernbert", "ForSequenceClassification")
    keys = vocabulary(source) | tokenizer_keys(bos_token_id=0)
    file = convert(source, tmp_path / "model.gguf", "modernbert", **keys)
    ours, theirs = (scores(LLM(str(one)), TEXTS[1], TEXTS) for one in (file, source))
    assert_allclose(ours, theirs, atol=1e-6)
    assert len({*ours}) == len(TEXTS)


def test_a_reranker_without_its_last_layer_is_not_taken_for_an_embedder(tmp_path):
    source = save_tiny_encoder(tmp_path / "source", "bert")
    file = convert(source, tmp_path / "model.gguf", "bert", pooling_type=4, **vocabulary(source))
    with pytest.raises(RitornoError, match=r"cls\.output\.weight"):
        LLM(str(file))


def test_roberta_counts_its_positions_from_the_files_first(tmp_path):
    source = save_tiny_encoder(tmp_path / "source", "xlm-roberta", "ForSequenceClassification")
    keys = vocabulary(source) | tokenizer_keys(bos_token_id=0)
    file = convert(source, tmp_path / "model.gguf", "xlm-roberta", **keys)
    ours, theirs = (LLM(str(one)).classify(TEXTS) for one in (file, source))
    assert_allclose(*([one.outputs.probs for one in each] for each in (ours, theirs)), atol=1e-6)


def tokenizer_of(path, **values):
    header = HEADERS["bert"]
    tensors = {"token_embd.weight": np.zeros((2, 72), np.float32)}
    file = write(path, "bert", header["metadata"] | tokenizer_keys(**values), tensors)
    return tokenizers.Tokenizer.from_str(locate(str(file)).read_tokenizer())


def test_word_pieces_are_those_of_the_source(tmp_path):
    text = locate(MINILM, need_weights=False).read_tokenizer()
    names, theirs = [*json.loads(text)["model"]["vocab"]], tokenizers.Tokenizer.from_str(text)
    theirs.no_padding()
    theirs.no_truncation()
    special = {"[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"}

    def marked(name):
        if name.startswith("[") and name.endswith("]"):
            return name
        return name[2:] if name.startswith("##") else f"\u2581{name}"

    ours = tokenizer_of(
        tmp_path / "model.gguf",
        model="bert",
        tokens=[*map(marked, names)],
        token_type=[3 if name in special else 1 for name in names],
    )
    for text in [*TEXTS, "[ unaffable [MASK] ##"]:
        own, other = (one.encode(text, TEXTS[1]) for one in (ours, theirs))
        assert (own.ids, own.type_ids) == (other.ids, other.type_ids)


def test_unigram_pieces_are_those_of_sentencepiece(tmp_path):
    corpus = (Path(__file__).parents[2] / "README.md").read_text()
    with (tmp_path / "pieces").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(corpus.splitlines()),
            model_writer=file,
            vocab_size=400,
            minloglevel=2,
        )
    model = sentencepiece_model_pb2.ModelProto.FromString((tmp_path / "pieces").read_bytes())
    ours = tokenizer_of(
        tmp_path / "model.gguf",
        model="t5",
        tokens=[piece.piece for piece in model.pieces],
        scores=[piece.score for piece in model.pieces],
        token_type=[piece.type for piece in model.pieces],
        precompiled_charsmap=[*model.normalizer_spec.precompiled_charsmap],
        remove_extra_whitespaces=True,
    )
    theirs = sentencepiece.SentencePieceProcessor(str(tmp_path / "pieces"))
    for text in [*TEXTS, "  the \ufb01rst   \uff21\tmodel "]:
        pieces = theirs.encode(text)
        assert ours.encode(text, text).ids == [1, *pieces, 2, 2, *pieces, 2]
