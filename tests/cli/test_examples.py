"""The files in examples/, on a real model."""

import runpy
from pathlib import Path

from tests.support.checkpoints import SMOLLM2
from tests.support.command import ritorno, serving

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_offline(capsys):
    runpy.run_path(str(EXAMPLES / "offline.py"))
    assert "Paris" in capsys.readouterr().out


def test_rollouts(capsys, monkeypatch):
    """After an update, the rollouts still come from the trainer's policy."""
    monkeypatch.setattr("sys.argv", ["", "2"])
    runpy.run_path(str(EXAMPLES / "rollouts.py"))
    gaps = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]
    assert len(gaps) == 2 and max(gaps) < 0.01


def test_those_that_need_a_server(capsys, tmp_path, monkeypatch):
    with serving(tmp_path / "log", SMOLLM2) as (url, _):
        monkeypatch.setattr("sys.argv", ["", url])
        runpy.run_path(str(EXAMPLES / "structured_output.py"))
        assert capsys.readouterr().out.startswith("City(name=")
        runpy.run_path(str(EXAMPLES / "agent.py"))
        assert capsys.readouterr().out.startswith("count_stock(")


def test_retrieval(capsys, tmp_path, monkeypatch):
    with serving(tmp_path / "log", "--config", EXAMPLES / "retrieval.yaml") as (url, _):
        monkeypatch.setattr("sys.argv", ["", url])
        runpy.run_path(str(EXAMPLES / "retrieval.py"))
    assert capsys.readouterr().out.count("Marmalade") == 2


def test_requests(capsys, tmp_path):
    files = "-i", EXAMPLES / "requests.jsonl", "-o", tmp_path / "out"
    assert "2 answered, 0 failed" in ritorno(capsys, "run-batch", *files, "--model", SMOLLM2).err
