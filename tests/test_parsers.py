"""Our own parsers, on seeded random input. Each either works or raises our own error."""

import contextlib
import dataclasses
import json

import pytest
import typer
from hypothesis import given
from hypothesis import strategies as st

from ritorno.batch.run import local_answerer, run_batch
from ritorno.checkpoint.safetensors import SafetensorsSource
from ritorno.cli.arguments import normalize
from ritorno.cli.main import build_app
from ritorno.core import json_input
from ritorno.core.config import EngineConfig, EngineFlags
from ritorno.core.errors import RequestError, RitornoError
from ritorno.core.flag_values import ALIASES
from ritorno.core.vllm_flags import FOREIGN_FLAGS
from ritorno.server.options import NamedConfig
from ritorno.text.replies.stop_strings import StopStrings
from tests.support.batches import request_lines
from tests.support.sweeps import sweep

EDGES = st.sampled_from([0, 1, -1, 16, 2**31, 2**64, 10**400, 1e308, float("nan"), float("inf")])


def json_values(words):
    words = st.sampled_from(words.split())
    return st.recursive(
        st.none() | st.booleans() | st.integers(-2, 70) | EDGES | st.text(max_size=4) | words,
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(words, inner, max_size=3),
        max_leaves=8,
    )


@st.composite
def damaged(draw, originals):
    """Some bytes, with a few runs of them replaced."""
    data = bytearray(draw(originals))
    pieces = st.binary(max_size=3) | st.sampled_from([b'"', b"\\", b"[", b"}", b"\n", b"\xff\xfe"])
    for _ in range(draw(st.integers(0, 3))):
        at = draw(st.integers(0, len(data)))
        data[at : at + draw(st.integers(0, 4))] = draw(pieces)
    return bytes(data)


TENSOR = {"dtype": "F32", "shape": [2, 3], "data_offsets": [0, 24]}
HEADER_VALUES = json_values("t dtype shape data_offsets F32 BF16 F8_E4M3 I64 __metadata__")
HEADERS = HEADER_VALUES | st.dictionaries(
    st.sampled_from([*TENSOR]), HEADER_VALUES, max_size=1
).map(lambda changes: {"t": TENSOR | changes})


def safetensors_file(header):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + bytes(24)


@sweep(400)
@given(damaged(HEADERS.map(safetensors_file)))
def test_safetensors_headers(tmp_path, data):
    (tmp_path / "model.safetensors").write_bytes(data)
    with contextlib.suppress(RitornoError):
        source = SafetensorsSource(tmp_path)
        source.check("t", (2, 3))
        assert sum(values.size for values, _ in source.read("t", (2, 3))) == 6


LINE_VALUES = json_values("custom_id url body method prompt messages role content /v1/completions")
GOOD_LINES = st.sampled_from(request_lines(6))
ODD_LINES = st.builds(
    lambda line, changes: json.dumps(json.loads(line) | changes),
    GOOD_LINES,
    st.dictionaries(
        st.sampled_from(["custom_id", "url", "body", "method"]), LINE_VALUES, max_size=2
    ),
)
BATCHES = st.builds(
    lambda lines, shape, encoding: (shape[0] + shape[1].join(lines) + shape[2]).encode(encoding),
    st.lists(GOOD_LINES | ODD_LINES | LINE_VALUES.map(json.dumps), max_size=4),
    st.sampled_from([("", "\n", ""), ("\n", "\r\n\r\n", "\r\n"), ("[", ",\n", "]")]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)


@pytest.fixture(scope="module")
def run(tiny):
    config = EngineConfig.from_flags(str(tiny), max_model_len=64)
    with local_answerer([NamedConfig(config, [])]) as answer:
        yield lambda *files: run_batch(*files, None, contextlib.nullcontext(answer))


@sweep(250)
@given(damaged(BATCHES))
def test_batch_files(run, tmp_path, data):
    files = tmp_path / "in", tmp_path / "out"
    files[0].write_bytes(data)
    files[1].unlink(missing_ok=True)
    try:
        tally = run(*files)
    except RitornoError as problem:
        assert "JSON array that is not valid" in str(problem)
        return
    records = [json.loads(line) for line in files[1].read_bytes().splitlines()]
    assert len({record["line"] for record in records}) == tally.answered + tally.failed
    assert all(record["response"]["status_code"] < 500 for record in records)
    again = run(*files)
    assert (again.kept, again.answered, again.failed) == (len(records), 0, 0)


@sweep(100)
@given(st.data())
def test_batch_outputs(run, tmp_path, data):
    files = tmp_path / "in", tmp_path / "out"
    if not files[0].exists():
        files[0].write_text("\n".join(["{", *request_lines(2)]))
        run(files[0], tmp_path / "whole")
    files[1].write_bytes(before := data.draw(damaged(st.just((tmp_path / "whole").read_bytes()))))
    try:
        tally = run(*files)
    except RitornoError:
        assert files[1].read_bytes() == before
    else:
        assert tally.kept + tally.answered + tally.failed == 3


FLAGS = st.sampled_from(
    [*(flag.name for flag in dataclasses.fields(EngineFlags)), *ALIASES] * 5 + [*FOREIGN_FLAGS]
)
FLAG_VALUES = json_values(
    "method ngram mtp model num_speculative_tokens prompt_lookup_max image cudagraph_mode FULL "
    "cudagraph_capture_sizes max_cudagraph_capture_size encoder_cudagraph_token_budgets auto 4K"
)
FLAG_TEXTS = FLAG_VALUES.map(json.dumps) | st.sampled_from(
    ["", "-", "4k", "1.5G", "nan", "9" * 5000, "9" * 400 + "k", "²", "[" * 5000]
)


@sweep(500)
@given(st.dictionaries(FLAGS, FLAG_VALUES | FLAG_TEXTS, max_size=2))
def test_keywords(flags):
    with contextlib.suppress(RitornoError):
        assert EngineConfig.from_flags("tiny", **flags).block_size % 16 == 0


ARGUMENTS = st.builds(
    lambda name, keys, value, joiner: f"--{name}{keys}{joiner}{value}".split("\0"),
    FLAGS | st.sampled_from(["api-key", "served-model-name", "allowed-origins", "port", ""]),
    st.sampled_from(
        ["", "", "", ".method", ".method.a", ".image", ".cudagraph_capture_sizes", "."]
    ),
    FLAG_TEXTS,
    st.sampled_from(["=", "\0", "\0a\0"]),
)


@pytest.fixture(scope="module")
def command():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("ritorno.server.startup.run_server", lambda config, options: None)
        yield typer.main.get_command(build_app())


@sweep(400)
@given(st.lists(ARGUMENTS, max_size=3))
def test_command_lines(command, groups):
    with contextlib.suppress(RitornoError):
        with pytest.raises(SystemExit) as ending:
            command(
                normalize(["serve", *(word for group in groups for word in group)], command),
                "ritorno",
            )
        assert ending.value.code in (0, 2)


def depth_of(value):
    items = value.values() if isinstance(value, dict) else value
    return 1 + max(map(depth_of, items), default=0) if isinstance(value, dict | list) else 0


@sweep(300)
@given(json_values('[[[ ]]} \\ \\" " \\\\ {,'), st.integers(1, 9), st.integers(0, 3))
def test_the_scan_of_json_finds_its_depth_wherever_it_is_cut(monkeypatch, value, piece, limit):
    monkeypatch.setattr(json_input, "_SCAN_BYTES", piece)
    monkeypatch.setattr(json_input, "MAX_NESTING", limit)
    refusal = pytest.raises(RequestError) if depth_of(value) > limit else contextlib.nullcontext()
    with refusal:
        json_input.JsonAllowance().spend(json.dumps(value).encode(), "it")


@sweep(300)
@given(st.lists(st.text("ab", min_size=1, max_size=4)), st.text("ab"), st.integers(0, 5))
def test_stop_strings_are_found_as_a_plain_search_finds_them(stops, text, searched):
    matches = (
        (start, text[start:end])
        for end in range(searched + 1, len(text) + 1)
        for start in range(end)
        if text[start:end] in stops
    )
    assert StopStrings(stops).find(text, searched) == next(matches, None)
