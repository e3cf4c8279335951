"""ritorno run-batch, and the files that it reads and writes."""

import json
import subprocess
from pathlib import Path

import pytest

from tests.support.batches import replies, request_lines
from tests.support.command import patched, ritorno, wait_for

LINES = request_lines(4)


@pytest.fixture
def run(capsys, tiny, tmp_path):
    def run(data, output="out.jsonl"):
        (tmp_path / "in.jsonl").write_bytes(data if isinstance(data, bytes) else data.encode())
        files = "-i", tmp_path / "in.jsonl", "-o", tmp_path / output
        return ritorno(capsys, "run-batch", *files, "--model", tiny)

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


def test_an_output_of_format_1_resumes(run, tmp_path):
    stored = (Path(__file__).parent / "batch_output_format_1.jsonl").read_bytes()
    (tmp_path / "out.jsonl").write_bytes(stored)
    assert "2 answered, 0 failed, 2 kept" in run("\n".join(LINES)).err
    assert (tmp_path / "out.jsonl").read_bytes().startswith(stored)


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
