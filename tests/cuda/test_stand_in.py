"""The checks that stand in for a GPU must catch the faults that they are there for."""

import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch

from tests.gpu import __main__ as command
from tests.support.device import ON_INTERPRETER

triton = pytest.importorskip("triton")
tl = triton.language

ROOT = Path(__file__).parents[2]


@triton.jit
def _copy_cells(cells, READ_STEP: tl.constexpr, WRITE_STEP: tl.constexpr):
    value = tl.load(cells + tl.program_id(0) * READ_STEP)
    tl.store(cells + tl.program_id(0) * WRITE_STEP, value)


@triton.jit
def _note_order(order, count):
    tl.store(order + tl.atomic_add(count, 1), tl.program_id(0))


@ON_INTERPRETER
@pytest.mark.parametrize("steps", [(0, 0), (1, 0), (0, 1), (2, 1)])
def test_programs_that_share_an_address_with_a_write_are_flagged(steps):
    _copy_cells[(4,)](torch.zeros(8), 1, 1)
    with pytest.raises(AssertionError, match="two programs of _copy_cells touch one address"):
        _copy_cells[(4,)](torch.zeros(8), *steps)


@ON_INTERPRETER
def test_each_program_runs_once_in_a_shuffled_order():
    order = torch.zeros(20, dtype=torch.int32)
    _note_order[(20,)](order, torch.zeros(1, dtype=torch.int32))
    assert order.tolist() != sorted(order.tolist()) == list(range(20))


def test_the_stand_in_driver_keeps_torchs_rules(tmp_path):
    """In a process of its own, since it replaces parts of torch."""
    script = tmp_path / "faults.py"
    script.write_text(
        textwrap.dedent("""
        import contextlib, dataclasses, os, pytest, torch
        from ritorno.devices import registry as devices
        from ritorno.devices.base import host
        from ritorno.devices.cuda import device as cuda
        from ritorno.ir.buffers import DType
        from ritorno.core.config import EngineConfig
        from tests.gpu.stand_in import MEMORY_BYTES, BrokenRule

        @contextlib.contextmanager
        def broken(rule):
            queue = devices.create_backend(EngineConfig(), DType.BFLOAT16)._queue
            with queue.active():
                square = torch.zeros(2, 2, device=queue.device)
                multiply = lambda: torch.mm(square, square, out=square)
                queue.capture(multiply)()
                with pytest.raises(BrokenRule, match=rule):
                    yield queue, square, multiply

        cuda.DEVICE = dataclasses.replace(cuda.DEVICE, is_present=lambda: True)
        os.environ["RITORNO_DEVICE"] = "auto"
        with broken("pool has ended") as (queue, square, multiply):
            assert queue.available_bytes() == int(0.9 * MEMORY_BYTES)
            del queue._pool_keeper
            queue.capture(multiply)
        with broken("workspace that was freed") as (queue, square, multiply):
            queue._capture_stream = queue._stream
            replay = queue.capture(multiply)
            queue.capture(multiply)
            replay()
        with broken("item is called during a capture") as (queue, square, multiply):
            queue.capture(square[0, 0].item)
        with broken("races with the stream") as (queue, square, multiply):
            with torch.cuda.stream(torch.cuda.Stream()):
                multiply()
        with broken("a collection could free") as (queue, square, multiply):
            assert queue.download(square)().tolist() == [[0, 0], [0, 0]]
            host.collector_paused = contextlib.nullcontext
            queue.capture(multiply)
        """)
    )
    subprocess.run([sys.executable, "-m", "tests.gpu.on_stand_in", script], cwd=ROOT, check=True)


def test_a_failed_stage_does_not_stop_the_next_and_a_dry_run_has_no_timings(tmp_path, monkeypatch):
    programs = {"smoke": "raise SystemExit('broken')", "ops": "print('fine')"}
    stages = {command.STAGES[name]: program for name, program in programs.items()}
    monkeypatch.setattr(command, "command_of", lambda one, _: [sys.executable, "-c", stages[one]])
    assert command.main([str(tmp_path), "--dry-run", "--stages", *programs]) == 1
    written = {file.name: file.read_text() for file in tmp_path.iterdir()}
    assert written == {
        "smoke.log": "broken\n",
        "ops.log": "fine\n",
        "summary.txt": "smoke: failed (dry run)\nops: passed (dry run)\n",
    }


def test_a_stage_is_stopped_at_its_limit_and_all_fit_in_25_minutes(tmp_path):
    (tmp_path / "wait.py").write_text("import signal; signal.pause()")
    stage = command.Stage(0, (str(tmp_path / "wait.py"),))
    assert command.run(stage, tmp_path / "log", is_dry=False) == "failed: it ran out of time"
    limits = [stage.most_seconds for stage in command.STAGES.values() if stage.is_usual]
    assert max(limits) < 8 * 60
    assert sum(limits) < 25 * 60


def test_a_missing_package_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "msgspec", None)
    with pytest.raises(SystemExit, match="These packages are missing: msgspec"):
        command.main([str(tmp_path)])
