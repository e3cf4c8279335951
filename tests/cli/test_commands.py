import io
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from ritorno import SamplingParams
from tests.support.command import ritorno
from tests.support.models import small_llm

GREEDY = "--temperature", 0, "--max-tokens", 8
PARAMS = SamplingParams(temperature=0, max_tokens=8)

# As the first release wrote it. Every later one must still read it.
SAVED_REPORT = """
{"mode": "FULL", "capture_seconds": 0.08, "arena_bytes": 9437184,
 "graphs": [{"kind": "decode", "size": 8, "piecewise": false, "replays": 120, "live_tokens": 700},
            {"kind": "mixed", "size": 32, "piecewise": false, "replays": 8, "live_tokens": 248}],
 "steps": {"total": 130, "replayed": 128, "eager": {"long_prefill": 2}},
 "histogram": {"decode": {"5": 20, "6": 100}, "mixed": {"31": 8}}}
"""


def test_help_imports_nothing_heavy():
    code = "import sys, ritorno.cli.main as cli; cli.build_app(); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "typer" in modules
    assert not {"numpy", "starlette", "tokenizers", "torch", "aiohttp"} & set(modules)


def test_generate_prints_what_the_python_interface_returns(capsys, tiny):
    outcome = ritorno(capsys, "generate", tiny, "--prompt", "the fox", *GREEDY)
    assert outcome.out == small_llm(tiny).generate("the fox", PARAMS)[0].outputs[0].text + "\n"


def test_chat_remembers_the_conversation_until_it_is_cleared(capsys, monkeypatch, tiny):
    monkeypatch.setattr(sys, "stdin", io.StringIO("\ufeffone\r\n\ntwo\n/clear\none"))
    outcome = ritorno(capsys, "chat", tiny, *GREEDY)

    llm, messages = small_llm(tiny), [{"role": "user", "content": "one"}]
    first = llm.chat(messages, PARAMS)[0].outputs[0].text
    messages += [{"role": "assistant", "content": first}, {"role": "user", "content": "two"}]
    second = llm.chat(messages, PARAMS)[0].outputs[0].text
    assert outcome.out == f"{first}\n{second}\n{first}\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--max-nm-seqs", 2), "did you mean --max-num-seqs"),
        (("--device", "tpu"), "not one of auto, cuda, hpu"),
        (("--model", "other"), "given twice"),
        (("--speculative-config.method", "eagle"), "the method 'eagle' is not supported"),
        (("--log-level", "loud"), "unknown --log-level"),
        (("--revision", "main"), "is a folder"),
        (("--chat-template", "missing.jinja"), "neither a file nor a template"),
        (("--top-p", 2), "top_p must be"),
    ],
)
def test_a_bad_flag_ends_the_command_with_its_name(capsys, tiny, arguments, message):
    outcome = ritorno(capsys, "generate", tiny, "--prompt", "the", *arguments)
    assert outcome.code != 0
    assert message in outcome.err


def test_bench_latency_and_throughput(capsys, tiny, tmp_path):
    saved, shape = tmp_path / "figures.json", ("--input-len", 9, "--output-len", 4)
    iterations = "--num-iters-warmup", 1, "--num-iters", 3
    outcome = ritorno(capsys, "bench", "latency", tiny, *shape, *iterations, "--output-json", saved)
    figures = json.loads(saved.read_text())
    assert re.findall(r"(\d+)% percentile", outcome.out) == ["10", "25", "50", "75", "90", "99"]
    assert len(figures["latencies"]) == 3
    assert figures["avg_latency"] == pytest.approx(
        figures["avg_prefill_seconds"] + figures["avg_decode_seconds"]
    )
    ritorno(capsys, "bench", "throughput", tiny, *shape, "--num-prompts", 5, "--output-json", saved)
    assert json.loads(saved.read_text())["total_num_tokens"] == 5 * 13


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_saved_report_is_drawn_and_fitted(capsys, tmp_path, encoding):
    path = tmp_path / "report.json"
    path.write_text(SAVED_REPORT, encoding, newline="\r\n")
    drawn = ritorno(capsys, "graphs", "report", path).out
    assert "128 of 130 steps replayed\n2 ran eagerly: long_prefill" in drawn
    assert re.search(r"decode +8 +120 +27% +#{24}", drawn)

    plan = ritorno(capsys, "graphs", "plan", path, "--max-graphs", 2)
    assert json.loads(plan.out) == {"cudagraph_capture_sizes": [6, 32]}
    assert plan.err == "padding: 28 tokens with these 2 sizes, 268 with the current 2; 240 saved\n"


def test_a_releases_report_and_capture_list_open(capsys, tiny):
    report, sizes = (
        Path(__file__).with_name(f"{name}_06f7b66.json")
        for name in ("graph_report", "capture_list")
    )
    assert "decode" in ritorno(capsys, "graphs", "report", report).out
    assert ritorno(capsys, "graphs", "plan", report, "--max-graphs", 2).out == sizes.read_text()
    flags = "--compilation-config", sizes.read_text()
    assert "graphs match" in ritorno(capsys, "graphs", "verify", tiny, *flags).out


def test_help_lists_flags_in_groups(capsys):
    text = ritorno(capsys, "serve", "--help").out
    adapters = text.partition("\nAdapters:\n")[2].partition("\n\n")[0]
    assert ("--max-loras" in adapters, "--port" in adapters) == (True, False)


def test_a_file_that_is_no_report_is_named(capsys, tmp_path):
    (tmp_path / "other.json").write_text("{}")
    outcome = ritorno(capsys, "graphs", "plan", tmp_path / "other.json", "--max-graphs", 2)
    assert "not a graph report: Object missing required field `mode`" in outcome.err


def test_show_lists_the_launches_or_draws_them(capsys, tiny):
    table = ritorno(capsys, "graphs", "show", tiny, "--size", 3).out
    assert re.search(r"^4 Linear +4 x 240 +[\d.,]+ +[\d,]+ +3,840 +5$", table, re.MULTILINE)
    assert "decode graph of size 4: 24 launches" in table
    dot = ritorno(capsys, "graphs", "show", tiny, "--size", 100, "--dot", "--no-speculate").out
    assert dot.startswith('digraph "mixed graph of size 104" {')
    assert "n2 -> n7;" in dot  # The residual connection.
    assert (
        "no captured graph holds 513" in ritorno(capsys, "graphs", "show", tiny, "--size", 513).err
    )
