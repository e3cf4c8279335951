"""ritorno run-batch, and the files that it reads and writes."""

import json
import subprocess
from pathlib import Path

import pytest

from tests.support.adapters import save_adapter
from tests.support.batches import replies, request_lines
from tests.support.checkpoints import edited_copy
from tests.support.command import patched, ritorno, wait_for
from tests.support.heavy import chained_schema

LINES = request_lines(4)


@pytest.fixture
def run(capsys, tiny, tmp_path):
    def run(data, output="out.jsonl", flags=(), model=tiny):
        (tmp_path / "in.jsonl").write_bytes(data if isinstance(data, bytes) else data.encode())
        files = "-i", tmp_path / "in.jsonl", "-o", tmp_path / output
        return ritorno(capsys, "run-batch", *files, "--model", model, *flags)

    return run


@pytest.mark.parametrize(
    ("encoding", "between"),
    [("utf-8-sig", "\n"), ("utf-16", "\r\n"), ("utf-8", "\r\n \r\n"), ("utf-8", "\r")],
)
def test_a_file_as_people_save_it_reads_like_the_clean_one(run, tmp_path, encoding, between):
    assert "4 answered, 0 failed" in run("\n".join(LINES) + "\n", "clean.jsonl").err
    assert run(between.join(LINES).encode(encoding)).code == 0
    assert replies(tmp_path / "out.jsonl") == replies(tmp_path / "clean.jsonl")


def test_a_bad_line_gets_a_record_with_its_number_and_the_rest_run(run, tmp_path):
    bad = [b"{", LINES[0].encode(), b'{"custom_id": "\xff"}', b'{"custom_id": "x", "url": "/"}']
    assert (
        "2 answered, 4 failed"
        in run(b"\n".join([LINES[0].encode(), b"", *bad, LINES[1].encode()])).err
    )
    records = [json.loads(line) for line in (tmp_path / "out.jsonl").read_bytes().splitlines()]
    errors = [record["error"]["message"] for record in records if record["error"]]
    assert [error[:7] for error in errors] == ["line 3:", "line 4:", "line 5:", "line 6:"]
    assert "repeats that of line 1" in errors[1]


def test_a_killed_run_resumes_with_no_line_lost_or_repeated(run, tiny, tmp_path):
    text, output = "\n".join(["{", *request_lines(30)]), tmp_path / "out.jsonl"
    run(text, "whole.jsonl")
    files = "-i", tmp_path / "in.jsonl", "-o", output
    command = [*patched("time.sleep(0.05)"), "run-batch", *files, "--model", tiny]
    with subprocess.Popen([*command, "--max-num-seqs", "2"]) as process:
        try:
            wait_for(lambda: output.exists() and output.read_bytes().count(b"\n") > 4)
            assert "another run is writing" in run(text).err
        finally:
            process.kill()
    finished = output.read_bytes()
    assert finished.count(b"\n") < 31
    output.write_bytes(finished + finished[:40])  # As if the kill had torn a line.
    assert run(text).code == 0
    assert output.read_bytes().startswith(finished)
    assert replies(output) == replies(tmp_path / "whole.jsonl")
    assert "0 answered, 0 failed, 31 kept" in run(text).err


@pytest.mark.parametrize("name", ["", "_with_errors", "_with_digests"])
def test_a_releases_output_opens_whole_and_its_answers_are_set_aside(run, tmp_path, name):
    """No release recorded which weights an answer came from."""
    stored = (Path(__file__).parent / f"batch_output_format_1{name}.jsonl").read_bytes()
    (tmp_path / "out.jsonl").write_bytes(stored)
    assert "4 answered, 0 failed, 0 kept" in run("\n".join(LINES)).err
    answers = [line for line in stored.splitlines() if not json.loads(line)["error"]]
    assert (tmp_path / "out.jsonl.replaced").read_bytes().splitlines() == answers


def test_answers_are_kept_for_a_copy_and_not_after_a_change_in_place(run, tiny, tmp_path):
    model, adapter = edited_copy(tiny, tmp_path / "model"), save_adapter(tiny, tmp_path / "lora")
    (template := tmp_path / "template").write_text("{{ messages[0].content }}")
    lines = "\n".join([LINES[0].replace('"seed"', '"model": "tuned", "seed"'), *LINES[1:]])
    flags = "--enable-lora", "--lora-modules", f"tuned={adapter}", "--chat-template", template
    run(lines, flags=flags)

    def kept():
        return int(run(lines, flags=flags, model=model).err.split()[-4])

    assert kept() == 4
    save_adapter(tiny, adapter, seed=1)
    assert kept() == 3
    template.write_text("{{ messages[0].content }}?")
    assert kept() == 0
    file = model / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-4] + bytes(4))
    assert [kept(), kept()] == [0, 4]


def test_damaged_text_spoils_only_its_line(run, tmp_path):
    text = "\n".join([LINES[0], LINES[1].replace("fox", "\ud800"), LINES[2]])
    assert "2 answered, 1 failed" in run(text.encode("utf-16", "surrogatepass")).err
    assert replies(tmp_path / "out.jsonl")[1][1]["message"].startswith("line 2: ")


def test_requests_spread_over_lines_are_named_as_such(run):
    assert "spread over several lines" in run(json.dumps(json.loads(LINES[0]), indent=2)).err


def test_a_record_is_kept_only_for_the_same_request(run, tmp_path):
    run("\n".join([*LINES[:3], LINES[3].replace('"n": 2', '"n": 0')]))
    old_answer = replies(tmp_path / "out.jsonl")[1]
    changed = "\n".join([LINES[2], LINES[1].replace("fox", "dog"), LINES[0], LINES[3]])
    assert "2 answered, 0 failed, 2 kept" in run(changed).err
    run(changed, "fresh.jsonl")
    assert replies(tmp_path / "out.jsonl") == replies(tmp_path / "fresh.jsonl")
    assert replies(tmp_path / "out.jsonl.replaced") == [old_answer]
    assert "0 answered, 0 failed, 4 kept" in run(changed, flags=["--threads", 1]).err
    assert "4 answered, 0 failed, 0 kept" in run(changed, flags=["--dtype", "float16"]).err


@pytest.mark.parametrize("indent", [None, 2])
def test_a_json_array_reads_like_its_lines(run, tmp_path, indent):
    run("\n".join(LINES), "lines.jsonl")
    assert run(json.dumps([json.loads(line) for line in LINES], indent=indent)).code == 0
    assert replies(tmp_path / "out.jsonl") == replies(tmp_path / "lines.jsonl")


@pytest.mark.parametrize(
    ("text", "cause"),
    [("", "the input has none"), ("{\n{", "line 1: "), ("[\n{,\n]", "array that is not valid")],
)
def test_a_run_in_which_nothing_succeeds_fails_and_says_why(run, text, cause):
    for _ in range(2):
        outcome = run(text)
        assert (outcome.code, cause in outcome.err) == (1, True)


def test_a_heavy_line_costs_only_itself(run, tmp_path):
    def line(name, **body):
        return json.dumps({"custom_id": name, "url": "/v1/completions", "body": body})

    heavy = [
        line("choices", prompt="a", n=128, max_tokens=100, ignore_eos=True),
        line("grammar", prompt="a", structured_outputs={"json": chained_schema(12_000)}),
        line("types", prompt=[1.0] * 300_000),
    ]
    assert "5 answered, 2 failed" in run("\n".join([*heavy, *LINES])).err
    last = json.loads((tmp_path / "out.jsonl").read_bytes().splitlines()[-1])
    assert last["custom_id"] == "choices"


def test_no_other_file_is_overwritten(run, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    run(LINES[1], "other.jsonl")
    for name, message in [
        ("notes.txt", "not"),
        ("other.jsonl", "another input"),
        ("in.jsonl", "is the input"),
    ]:
        before = (tmp_path / name).read_bytes() if name != "in.jsonl" else LINES[0].encode()
        outcome = run(LINES[0], name)
        assert (outcome.code, message in outcome.err) == (1, True)
        assert (tmp_path / name).read_bytes() == before


def test_lines_may_be_of_any_protocol(run, tmp_path):
    said = [{"role": "user", "content": "a"}]
    requests = [
        ("/v1/responses", {"input": "a", "max_output_tokens": 2}),
        ("/v1/responses", {"input": "a", "previous_response_id": "resp_1"}),
        ("/v1/messages", {"messages": said, "max_tokens": 2}),
        ("/v1/messages", {"messages": said}),
    ]
    lines = [{"custom_id": str(n), "url": u, "body": b} for n, (u, b) in enumerate(requests)]
    for tally in ("2 answered, 2 failed", "4 kept"):
        assert tally in run("\n".join(map(json.dumps, lines))).err
    records = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    found = {one["custom_id"]: one["response"] | {"error": one["error"]} for one in records}
    assert [found[key]["status_code"] for key in "0123"] == [200, 404, 200, 400]
    assert (found["0"]["body"]["object"], found["2"]["body"]["type"]) == ("response", "message")
    assert "max_tokens" in found["3"]["error"]["message"]
