"""vLLM's spellings of a command line, the fate of each flag, and --config files."""

import re
import shlex
from pathlib import Path

import pytest
import typer

from ritorno.cli.arguments import normalize
from ritorno.cli.main import build_app
from ritorno.core.fields import flag_name
from ritorno.core.vllm_flags import FOREIGN_FLAGS, NO_EFFECT, REFUSED, SHORT_FORMS
from tests.support.command import ritorno

COMMAND = typer.main.get_command(build_app())
FILE = """# Saved by hand.
model: a/b
port: 9000
served_model_name: [3.10, other]
api-key: 0123

enable-prefix-caching: no
trust-remote-code: true
max-model-len: 4k
revision:
compilation-config:
  cudagraph_capture_sizes: [1, 2]
speculative-config: '{"method": "ngram"}'
"""


@pytest.fixture
def parsed(capsys, monkeypatch):
    """Gives the models and the options that `serve` would start with, or else its error."""
    served = []
    monkeypatch.setattr("ritorno.server.startup.run_server", lambda *given: served.append(given))

    def parse(line):
        outcome = ritorno(capsys, "serve", *shlex.split(line))
        return outcome.err if outcome.code else served.pop()

    return parse


@pytest.mark.parametrize(
    ("spelling", "plain"),
    [
        ("--max_model_len=5 -q fp8", "--max-model-len 5 --quantization fp8"),
        ("--attention-config.backend FLASHINFER", "--attention-backend FLASHINFER"),
        ("--max-model 5 --enforce-eag", "--max-model-len 5 --enforce-eager"),
        ("--max-model-len auto -tp 1 -O3 --no-async-scheduling", ""),
        ("--max-model-len -1 --load-format fastsafetensors", ""),
        ("-O0", """-cc '{"cudagraph_mode": "NONE"}'"""),
        (
            "-O 1 --cudagraph-capture-sizes 1 2",
            "-cc.cudagraph_mode PIECEWISE -cc.cudagraph_capture_sizes=[1,2]",
        ),
        ("--language-model-only", "--limit-mm-per-prompt.image 0"),
        ("--spec-method ngram --spec-tokens 2", "-sc.method ngram -sc.num_speculative_tokens 2"),
        ("--allowed-media-domains a.org b.org", "--allowed-media-domains a.org,b.org"),
        (
            "--enable-lora --lora-modules a=x/y b=z",
            "--enable-lora --lora-modules a=x/y --lora-modules b=z",
        ),
    ],
)
def test_a_spelling_means_what_the_plain_one_does(parsed, spelling, plain):
    [(expected, _)], _ = parsed(f"a/b {plain}")
    assert parsed(f"a/b {spelling}")[0] == parsed(f"{spelling} a/b")[0] == [(expected, [])]


def test_a_value_that_looks_like_a_flag_is_left_alone():
    words = normalize(["generate", "--prompt", "--a_b", "--top_k", "-1"], COMMAND)
    assert words == ["generate", "--prompt=--a_b", "--top-k=-1", "--"]
    words = normalize(["run-batch", "-i/a/b.jsonl", "-o", "-c"], COMMAND)
    assert words == ["run-batch", "--input-file=/a/b.jsonl", "--output-file=-c", "--"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--max-modle-len 2", "did you mean --max-model-len?"),
        (
            "--tensor-paralel-size 2",
            "unknown flag --tensor-paralel-size; did you mean --tensor-par",
        ),
        ("--task embed", "unknown flag --task; --help lists"),
        ("--disable-log-requests", "unknown flag --disable-log-requests; --help lists"),
        ("--swap-space 4", "unknown flag --swap-space"),
        ("--max-num 2", "ambiguous flag --max-num; did you mean --max-num-seqs or"),
        ("-dcp 2", "--decode-context-parallel-size 2 is not supported: weights and contexts stay"),
        ("--headless", "--headless is for one model's other hosts"),
        ("--port", "--port needs a value"),
        ("--spec-tokens 2 -sc.num_speculative_tokens 3", "--spec-tokens contradicts"),
        ("--apikey=s3cret", "did you mean --api-key?"),
        ("a/b --trust-remote-code s3cret", "2 arguments follow no flag"),
        ("--kv-transfer-config.password s3cret", "unknown key of --kv-transfer-config"),
        ("--ssl-keyfile key", "need --ssl-certfile"),
    ],
)
def test_a_mistake_is_named_and_no_secret_is_shown(parsed, line, message):
    assert message in (error := parsed(line))
    assert "s3cret" not in error


def test_every_flag_has_its_fate(parsed, caplog):
    options = {name for one in COMMAND.commands["serve"].params for name in one.opts}
    known = {*options, *map(flag_name, FOREIGN_FLAGS)}
    assert {f"--{name}" for name in SHORT_FORMS.values()} <= known
    accepted = []
    for name, option in FOREIGN_FLAGS.items():
        words = f"{flag_name(name)} {'7' * (not option.is_switch)}"
        words = words.replace("attention-config 7", "attention-config.a 7")
        if flag_name(name) in options:
            continue
        if option.harmless is None:
            accepted.append(words)
        else:
            value = "True" not in option.harmless if option.is_switch else 7
            with pytest.raises(ValueError, match=f"{flag_name(name)[2:]}.* is not supported: "):
                option.check(flag_name(name), value)
    assert parsed(" ".join(accepted)) == parsed("")  # So nothing that runs can depend on them.
    said = [message.split(" has no effect: ")[0] for message in caplog.messages]
    assert sorted(said) == sorted([words.split()[0].removesuffix(".a") for words in accepted])


def test_the_manual_gives_each_flag_the_same_fate():
    text = (Path(__file__).parents[2] / "docs" / "from-vllm.md").read_text()
    sections = dict(section.split("\n", 1) for section in text.split("\n### ")[1:])

    def names(words):
        return {re.split("[?*=]", word)[0] for word in words.split()}

    options = {name for one in COMMAND.commands["serve"].params for name in one.opts}
    assert set(re.findall(r"`(--[\w-]+)`", sections["Honoured"])) - options == {"--config"}
    for heading, table in (("Accepted with a log line", NO_EFFECT), ("Refused", REFUSED)):
        rows = re.findall(r"^\| (`--.*) \| (.*) \|$", sections[heading], re.MULTILINE)
        listed = {why: set(re.findall(r"`--([\w-]+)`", flags)) for flags, why in rows}
        assert listed == {why: names(words) for why, words in table.items()}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_config_file_gives_flags_and_the_command_line_wins(parsed, tmp_path, encoding):
    (file := tmp_path / "config.yaml").write_text(FILE, encoding, newline="\r\n")
    [(config, names)], options = parsed(f"--config {file}")
    assert (config.model, names, options.port) == ("a/b", ["3.10", "other"], 9000)
    assert options.access.api_keys == ["0123"]
    assert (config.enable_prefix_caching, config.max_model_len) == (False, 4000)
    assert config.speculation.method == "ngram"

    own = "--port 1 --served-model-name z --enable-prefix-caching -cc.cudagraph_mode PIECEWISE"
    [(config, names)], options = parsed(f"c/d {own} --config {file}")
    assert (config.model, names, options.port) == ("c/d", ["z"], 1)
    assert (config.graphs.mode, config.graphs.capture_sizes) == ("PIECEWISE", (1, 2))
    assert config.enable_prefix_caching


def test_top_level_keys_are_the_defaults_of_models(parsed, tmp_path):
    text = (
        "seed: 1\nmodels:\n- &first {model: a/b, dtype: half}\n- {<<: *first, model: c/d, seed: 2}"
    )
    (file := tmp_path / "config.yaml").write_text(text)
    configs = [(one.model, one.seed, one.dtype) for one, _ in parsed(f"--config {file}")[0]]
    assert configs == [("a/b", 1, "float16"), ("c/d", 2, "float16")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("port: 1\n\tapi-key: s3cret", "line 2: not valid YAML"),
        ("port: 1\nport: 2", "line 2: port is given twice"),
        ("prot: 1", "unknown flag --prot; did you mean --port?"),
        ("", "has no flags"),
        ("- port", "line 1: expected flags"),
        ("enforce-eager: maybe", "--enforce-eager is a switch"),
        ("models: a/b", "models must be a list"),
        ("models: [{dtype: half}]", "needs a model"),
        ("models: [{model: a/b, port: 1}]", "for the model a/b: port is the server's"),
        ("model: c/d\nmodels: [{model: a/b}]", "each has its own model"),
    ],
)
def test_a_bad_config_file_says_where(parsed, tmp_path, text, message):
    (file := tmp_path / "config.yaml").write_text(text)
    assert message in (error := parsed(f"--config {file}"))
    assert "s3cret" not in error
