"""Finding a GGUF file, its tokenizer, and what is said of a bad one."""

import re
import shutil
import struct
from contextlib import nullcontext
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import pytest
import tokenizers
from gguf import GGMLQuantizationType as Type
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from ritorno import RitornoError, SamplingParams
from ritorno.checkpoint.gguf import remote
from ritorno.checkpoint.gguf.choice import model_files, vision_files
from ritorno.checkpoint.locate import locate
from ritorno.core.errors import CheckpointError
from ritorno.text.tokenizer.tokenizer import Tokenizer
from tests.support.adapters import save_adapter
from tests.support.checkpoints import SMOLLM2
from tests.support.command import ritorno
from tests.support.gguf_files import vocabulary, write, write_llama
from tests.support.models import exact, fingerprints, small_llm

CHAT = [{"role": "user", "content": "the lazy dog"}]
TEXTS = [
    "Hello, world!  It's 1234567 o'clock\n\n\tdef f(x):\r\n        return x**2  ",
    "<|im_start|>user\nÇa va? 你好，世界 🦙 Привет e\u0301<|im_end|><|endoftext|>",  # noqa: RUF001
    " \n ",
]


@pytest.fixture(scope="module")
def file(tiny, tmp_path_factory):
    return write_llama(tiny, tmp_path_factory.mktemp("gguf") / "tiny.gguf")


def replies(model, **flags):
    return fingerprints(small_llm(model, **flags).chat(CHAT, exact(6)))


def test_a_file_alone_chats_as_its_source_does(tiny, file):
    assert replies(file) == replies(tiny)


def test_it_drafts_for_its_source(tiny, file):
    drafts = {"model": str(file), "num_speculative_tokens": 2, "adaptive": False}
    (result,) = small_llm(tiny, speculative_config=drafts).chat(CHAT, exact(9, temperature=0))
    assert result.outputs[0].num_accepted_tokens == result.outputs[0].num_draft_tokens > 0


def test_a_split_set_opens_from_any_shard_and_needs_them_all(tiny, tmp_path):
    write_llama(tiny, tmp_path / "tiny.gguf", split_max_tensors=8)
    first, second, third = sorted(tmp_path.iterdir())
    assert replies(first) == replies(third) == replies(tiny)
    with pytest.raises(CheckpointError, match="is one of 3 shards, and its name must end"):
        locate(str(shutil.copy(first, tmp_path / "renamed.gguf")))
    second.unlink()
    with pytest.raises(CheckpointError, match=r"tiny-00002-of-00003\.gguf is missing"):
        locate(str(first))


def test_sampling_defaults_and_stop_tokens_come_from_the_file(tiny, tmp_path):
    changes = {
        "general.sampling.top_k": 1,
        "general.sampling.temp": 0.7,
        "tokenizer.ggml.eot_token_id": 77,
    }
    file = write_llama(tiny, tmp_path / "tiny.gguf", changes)
    assert locate(str(file)).generation_defaults.values["temperature"] == 0.7
    (result,) = small_llm(file).chat(CHAT, SamplingParams(logit_bias={77: 100}))
    assert (result.outputs[0].token_ids, result.outputs[0].finish_reason) == ([77], "stop")


@pytest.mark.parametrize(
    ("model", "splitting"), [(SMOLLM2, "smollm"), ("openai-community/gpt2", "gpt-2")]
)
def test_token_ids_are_those_of_the_source_tokenizer(tiny, tmp_path, model, splitting):
    source = locate(model, need_weights=False)
    size = source.config.size("vocab_size")
    file = write_llama(tiny, tmp_path / "tiny.gguf", vocabulary(source.folder, size, splitting))
    ours, theirs = Tokenizer(locate(str(file))), Tokenizer(source)
    assert ours.special_tokens == theirs.special_tokens

    @given(st.sampled_from(TEXTS), st.text())
    def check(start, text):
        assert ours.encode(start + text) == theirs.encode(start + text)
        assert ours.decode(theirs.encode(start + text)) == theirs.decode(
            theirs.encode(start + text)
        )

    check()


def test_sentencepiece_merges_by_score_and_falls_back_to_bytes(tiny, tmp_path):
    pieces = {
        "▁": -9,
        "a": -9,
        "b": -9,
        "c": -9,
        "ab": -3,
        "bc": -2,
        "▁a": -4,
        "▁abc": -5,
        "cc": -1,
    }
    names = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    values = {"model": "llama", "tokens": names, "merges": None, "bos_token_id": 1}
    values |= {
        "token_type": [2, 3, 3] + [6] * 256 + [1] * 9,
        "scores": [0.0] * 259 + [*map(float, pieces.values())],
    }
    changes = {f"tokenizer.ggml.{key}": value for key, value in values.items()}
    tokenizer = Tokenizer(locate(str(write_llama(tiny, tmp_path / "tiny.gguf", changes))))
    tokens = tokenizer.encode("abc abccé</s>a")
    expected = ["<s>", "▁abc", "▁", "ab", "cc", "<0xC3>", "<0xA9>", "</s>", "a"]
    assert [names[token] for token in tokens] == expected
    assert tokenizer.decode(tokens[1:]) == "abc abccé</s>a"


@pytest.mark.parametrize(
    ("splitting", "words"),
    [
        ("llama-bpe", "It|'S| |123|45| camelCase|,\n"),
        ("qwen2", "It|'S| |1|2|3|4|5| camelCase|,\n"),
        ("gpt-4o", "It'S| |123|45| camel|Case|,\n"),
        ("tekken", "It|'S| |1|2|3|4|5| camel|Case|,\n"),
        ("deepseek-v3", "It|'S| |123|45| camelCase|,\n"),
        ("afmoe", "It|'S| |12|345| camelCase|,\n"),
        ("laguna", "It|'S| |1|2|3|4|5| camelCase|,|\n"),
        ("seed-coder", "It|'S| |1|2|3|4|5| camelCase|,|\n"),
    ],
)
def test_each_pre_tokenizer_splits_its_own_way(tiny, tmp_path, splitting, words):
    file = write_llama(tiny, tmp_path / "tiny.gguf", {"tokenizer.ggml.pre": splitting})
    tokenizer, text = (
        tokenizers.Tokenizer.from_str(locate(str(file)).read_tokenizer()),
        words.replace("|", ""),
    )
    pieces = tokenizer.pre_tokenizer.pre_tokenize_str(text)
    assert "|".join(text[start:end] for _, (start, end) in pieces) == words


NAMES = [
    "README.md",
    "M-Q4_K_M.gguf",
    "M-UD-Q4_K_M.gguf",
    "m.iq4_xs.gguf",
    "Q8_0/M-Q8_0-00001-of-00002.gguf",
    "Q8_0/M-Q8_0-00002-of-00002.gguf",
    "M-BF16.gguf",
    "mmproj-F16.gguf",
    "mmproj-F32.gguf",
]


@pytest.mark.parametrize(
    ("tag", "chosen"),
    [
        ("q4_k_m", [1]),
        ("UD-Q4_K_M", [2]),
        ("IQ4_XS", [3]),
        ("Q8_0", [4, 5]),
        ("M-BF16.gguf", [6]),
        ("F16", []),
        ("Q4_K", []),
    ],
)
def test_a_tag_picks_its_files(tag, chosen):
    assert model_files(NAMES, tag) == [NAMES[number] for number in chosen]
    assert vision_files(NAMES) == ["mmproj-F16.gguf"]


def test_an_adapter_applies_to_the_file_as_to_the_folder(tiny, file, tmp_path):
    flags = {"enable_lora": True, "lora_modules": [f"a={save_adapter(tiny, tmp_path)}"]}
    of_file, of_folder = (
        fingerprints(small_llm(model, **flags).chat(CHAT, exact(6), lora_request="a"))
        for model in (file, tiny)
    )
    assert of_file == of_folder != replies(tiny)


@pytest.fixture
def repository(file, tmp_path, monkeypatch):
    """Each of its files is `served.file`, and `served.asked` lists those that were downloaded."""
    served, root = (
        SimpleNamespace(file=file, asked=[]),
        tmp_path / "models--owner--repo/snapshots/main",
    )

    def download(model, allow_patterns, **_):
        served.asked.extend(allow_patterns)
        root.mkdir(parents=True, exist_ok=True)
        shutil.copy(served.file, root / allow_patterns[0])
        return root

    def part(method, url, headers, follow_redirects):
        first, last = map(int, headers["Range"].removeprefix("bytes=").split("-"))
        data = served.file.read_bytes()[first : last + 1]
        reply = SimpleNamespace(status_code=206, raise_for_status=object, iter_bytes=lambda: [data])
        return nullcontext(reply)

    def metadata(url, token):
        return SimpleNamespace(size=served.file.stat().st_size)

    session = SimpleNamespace(stream=part)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda *_, **__: NAMES)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", metadata)
    monkeypatch.setattr(huggingface_hub, "get_session", lambda: session)
    return served


def test_a_repositorys_file_is_checked_by_its_header_alone(repository, monkeypatch, capsys):
    monkeypatch.setattr(remote, "_FIRST_BYTES", repository.file.stat().st_size // 2)
    outcome = ritorno(capsys, "check", "owner/repo:Q4_K_M")
    assert (outcome.code, outcome.out.splitlines()[0]) == (0, "owner/repo:Q4_K_M will run")
    with pytest.raises(RitornoError, match="--max-model-len is 9,999,999"):
        small_llm("owner/repo:Q4_K_M", max_model_len=9_999_999)
    assert not repository.asked


def test_a_repositorys_file_is_downloaded_once(tiny, repository):
    assert replies("owner/repo:Q4_K_M") == replies("owner/repo:Q4_K_M") == replies(tiny)
    assert repository.asked == ["mmproj-F16.gguf", "M-Q4_K_M.gguf"]
    with pytest.raises(CheckpointError, match=r"no GGUF file for Q9; it has M-BF16\.gguf, "):
        locate("owner/repo:Q9")


def _with_count(data, offset, count):
    return data[:offset] + struct.pack("<Q", count) + data[offset + 8 :]


def _after(data, text):
    return data.index(text) + len(text)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "is not a GGUF file"),
        (lambda data: b"version https://git-lfs", "is not a GGUF file"),
        (lambda data: data[:10], "truncated or damaged: the header"),
        (lambda data: data[:3000], "truncated or damaged"),
        (lambda data: data[:-99], r"truncated or damaged: the tensor \S+ needs"),
        (lambda data: data[:4] + struct.pack("<I", 9) + data[8:], "version 9"),
        (lambda data: data[:4] + struct.pack(">I", 3) + data[8:], "big-endian"),
        (lambda data: _with_count(data, 8, 2**60), "a list of [0-9,]+ tensors"),
        (lambda data: _with_count(data, 8, 99_999), "99,999 tensors; the limit is 65,536"),
        (lambda data: _with_count(data, 16, 2**63), "a list of [0-9,]+ metadata keys"),
        (lambda data: _with_count(data, 24, 2**64 - 1), "truncated or damaged: the header"),
        (lambda data: _with_count(data, _after(data, b"ggml.tokens") + 8, 2**40), "elements"),
        (
            lambda data: _with_count(data, _after(data, b"token_embd.weight") + 4, 2**62),
            "token_embd",
        ),
        (lambda data: _with_count(data, _after(data, b"token_embd.weight") + 4, 0), "the shape"),
        (lambda data: _with_count(data, _after(data, b"token_embd.weight") + 20, 231), "type 231"),
    ],
)
def test_a_damaged_file_is_refused_with_the_cause(file, tmp_path, capsys, damage, message):
    (tmp_path / "bad.gguf").write_bytes(damage(file.read_bytes()))
    outcome = ritorno(capsys, "graphs", "verify", tmp_path / "bad.gguf")
    assert outcome.code
    assert re.search(message, outcome.err)


@pytest.mark.parametrize(
    ("changes", "tensors", "message"),
    [
        ({}, {"odd": (np.zeros((1, 66), np.uint8), Type.TQ2_0)}, "odd in .* the type TQ2_0"),
        ({}, {"blk.1.ffn_up.weight": None}, r"no tensor for model\.layers\.1\.mlp\.up_proj"),
        ({"feed_forward_length": 150}, {}, r"blk\.0\.ffn_gate\.weight has the shape \[151, 96\]"),
        ({"attention.head_count_kv": 3}, {}, r"blk\.0\.attn_k\.weight has the shape"),
        ({"block_count": None}, {}, "has no block_count"),
        ({"block_count": "two"}, {}, "block_count"),
        ({"expert_count": 8}, {}, r"no tensor for .*mlp\.gate\.weight"),
        ({"prism.hadamard.version": 1}, {}, "Hadamard"),
        ({"tokenizer.ggml.pre": "novel"}, {}, "the pre-tokenizer of bad.gguf is novel"),
        ({"tokenizer.ggml.model": "bert"}, {}, "bert"),
        ({"tokenizer.ggml.token_type": [1]}, {}, "331 tokens, and 1 of token_type"),
    ],
)
def test_what_cannot_run_is_refused_by_name(tiny, tmp_path, changes, tensors, message):
    with pytest.raises(CheckpointError, match=message):
        small_llm(write_llama(tiny, tmp_path / "bad.gguf", changes, tensors))


def test_a_wrong_path_or_architecture_says_what_to_give(file, tmp_path):
    for model, message in {
        file.parent: "a folder of GGUF files; give one of them",
        tmp_path / "none.gguf": "does not exist",
        write(tmp_path / "rwkv.gguf", "rwkv7", {}, {}): "the architecture 'rwkv7' of rwkv.gguf",
        write(tmp_path / "mmproj.gguf", "clip", {}, {}): "is a vision file",
    }.items():
        with pytest.raises(CheckpointError, match=message):
            small_llm(model)


@settings(max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.floats(0, 1), st.booleans(), st.binary(min_size=1, max_size=4))
def test_no_damage_to_a_header_escapes_as_another_error(file, tmp_path, share, in_tensors, junk):
    data = bytearray(file.read_bytes())
    start, end = (
        (data.index(b"chat_template"), _after(data, b"output_norm"))
        if in_tensors
        else (0, data.index(b"ggml.tokens"))
    )
    place = start + int(share * (end - start))
    data[place : place + len(junk)] = junk
    (bad := tmp_path / "bad.gguf").unlink(missing_ok=True)
    bad.write_bytes(data)
    try:
        (result,) = small_llm(bad, enforce_eager=True, max_model_len=8).generate([[5]], exact(1))
    except CheckpointError as problem:
        assert str(problem)
    else:
        assert result.outputs[0].finish_reason in ("length", "error")
