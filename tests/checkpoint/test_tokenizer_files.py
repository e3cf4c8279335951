"""Tokenizers that are not a tokenizer.json, against their formats' own libraries."""

import base64
import json
from pathlib import Path

import pytest
import sentencepiece
import tiktoken
import tokenizers
from gguf.vocab import bytes_to_unicode

from ritorno.checkpoint.folder import FolderCheckpoint
from ritorno.checkpoint.splittings import SPLITTINGS
from ritorno.core.errors import CheckpointError

CORPUS = (Path(__file__).parents[2] / "README.md").read_text()
TEXTS = [*CORPUS.split("\n\n")[:20], "He's  12345 \u4f60\u597dABCdef \U0001f600\r\n\n x\t"]
PATTERN = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


@pytest.fixture(scope="module")
def pieces():
    trained = tokenizers.ByteLevelBPETokenizer()
    trained.train_from_iterator([CORPUS], 700, show_progress=False)
    as_byte = {letter: byte for byte, letter in bytes_to_unicode().items()}
    names = sorted(trained.get_vocab(), key=trained.token_to_id)
    return [bytes(map(as_byte.get, name)) for name in names]


def tiktoken_of(pieces, pattern):
    ranks = {piece: rank for rank, piece in enumerate(pieces)}
    return tiktoken.Encoding("own", pat_str=pattern, mergeable_ranks=ranks, special_tokens={})


def tokenizer_in(folder, model_type="llama", **settings):
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    if settings:
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    checkpoint = FolderCheckpoint(folder)
    assert checkpoint.has_tokenizer()
    return tokenizers.Tokenizer.from_str(checkpoint.read_tokenizer())


def test_tekken(pieces, tmp_path):
    config = {"pattern": PATTERN, "default_vocab_size": 650, "default_num_special_tokens": 30}
    listed = [{"token_bytes": base64.b64encode(piece).decode()} for piece in pieces]
    (tmp_path / "tekken.json").write_text(json.dumps({"config": config, "vocab": listed}))
    ours, theirs = tokenizer_in(tmp_path), tiktoken_of(pieces[:620], PATTERN)
    for text in TEXTS:
        tokens = ours.encode(text).ids
        assert tokens == [1, *(30 + rank for rank in theirs.encode(text))]
        assert ours.decode(tokens) == text
    assert ours.encode("[INST]</s>", add_special_tokens=False).ids == [3, 2]
    assert FolderCheckpoint(tmp_path).special_tokens == {"bos_token": "<s>", "eos_token": "</s>"}


def test_kimis_tiktoken_file(pieces, tmp_path):
    lines = (f"{base64.b64encode(piece).decode()} {rank}\r\n" for rank, piece in enumerate(pieces))
    (tmp_path / "tiktoken.model").write_text("\ufeff" + "".join(lines) + "\n")
    added = {len(pieces) + 2: {"content": "<|im_end|>", "special": True}}
    ours = tokenizer_in(tmp_path, "kimi_k2", added_tokens_decoder=added)
    theirs = tiktoken_of(pieces, SPLITTINGS["kimi-k2"].patterns[0])
    for text in TEXTS:
        assert ours.encode(f"{text}<|im_end|>").ids == [*theirs.encode(text), len(pieces) + 2]
    with pytest.raises(CheckpointError, match="does not say how a text is split"):
        tokenizer_in(tmp_path)


def trained_sentencepiece(folder, **options):
    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(CORPUS.splitlines()),
            model_writer=file,
            vocab_size=600,
            minloglevel=2,
            num_threads=1,
            **options,
        )
    return sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))


def test_sentencepiece(tmp_path):
    as_llamas = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    theirs = trained_sentencepiece(tmp_path, model_type="bpe", byte_fallback=True, **as_llamas)
    ours = tokenizer_in(tmp_path, added_tokens_decoder={602: {"content": "<x>", "special": True}})
    for text in map(str.lstrip, TEXTS):
        assert ours.encode(text).ids == theirs.encode(text, add_bos=True)
        assert ours.decode(theirs.encode(text)) == text
    assert ours.token_to_id("<x>") == 602


def test_another_kind_of_sentencepiece_model_is_refused(tmp_path):
    trained_sentencepiece(tmp_path, model_type="unigram", hard_vocab_limit=False)
    with pytest.raises(CheckpointError, match="is not BPE with byte fallback"):
        tokenizer_in(tmp_path, bos_token="<s>")


@pytest.mark.parametrize("name", ["tekken.json", "tiktoken.model", "tokenizer.model"])
@pytest.mark.parametrize("content", [b"", b"version https://git-lfs\n"])
def test_a_damaged_file_is_refused_by_name(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(CheckpointError, match=name):
        tokenizer_in(tmp_path, "kimi_k2", bos_token="<s>")
