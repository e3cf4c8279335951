"""Checks and measures the CUDA back end, most informative stage first:

    PYTHONPATH=src python -m tests.gpu OUT_DIR

It needs no network and no native core. Each stage's log and OUT_DIR/summary.txt grow as results
come, and a failure does not stop what follows.
"""

import argparse
import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).parents[2]
# By the name of a module.
PACKAGES = {
    **{name: name for name in ("jinja2", "msgspec", "numpy", "pytest", "safetensors", "scipy")},
    **{name: name for name in ("gguf", "tokenizers", "torch", "transformers", "triton")},
    "PIL": "pillow",
    "xdist": "pytest-xdist",
}
_MOST_WORKERS = 12  # Each has a CUDA context, and compiles into the cache that all share.
_SANITIZED = (
    "test_a_long_context_is_split or test_a_snapshot_may_fall_anywhere or test_fp8_products "
    "or test_each_row_sees_all or test_a_large_vocabulary or test_many_small_writes"
)


@dataclass(frozen=True)
class Stage:
    most_seconds: int
    """On a GPU. Those of the usual stages add up to less than 25 minutes."""
    arguments: tuple[str, ...]
    """For pytest, or else a script and its own."""
    is_sanitized: bool = False
    is_usual: bool = True

    @property
    def is_script(self):
        return not self.arguments[0].startswith("tests/")


STAGES = {
    "smoke": Stage(150, ("tests/gpu/test_smoke.py",)),
    "ops": Stage(270, ("tests/devices",)),
    "families": Stage(
        300, ("tests/gpu/test_families.py", "tests/gpu/test_pooling_and_adapters.py")
    ),
    "self-check": Stage(150, ("tests/gpu/test_self_check.py",)),
    "sanitizer": Stage(150, ("tests/devices", "-k", _SANITIZED), is_sanitized=True),
    "benchmarks": Stage(460, ("benchmarks/gpu.py",)),
    "tuning": Stage(460, ("benchmarks/gpu_tuning.py",), is_usual=False),
}


def command_of(stage, is_dry):
    if stage.is_script:
        if is_dry:
            return [sys.executable, "-m", "tests.gpu.on_stand_in", *stage.arguments, "--dry-run"]
        return [sys.executable, *stage.arguments]
    workers = min(len(os.sched_getaffinity(0)), _MOST_WORKERS)
    command = [sys.executable, "-m", "pytest", "-m", "gpu", "-p", "tests.gpu.reporting", "-qq"]
    command += ["--tb=short", "-p", "no:cacheprovider", *stage.arguments]
    if stage.is_sanitized:
        return ["compute-sanitizer", "--tool", "memcheck", "--error-exitcode", "1", *command]
    return [*command, "--numprocesses", str(workers)]


def run(stage, log, is_dry):
    """Return the verdict."""
    if stage.is_sanitized and is_dry:
        return "skipped: it needs a GPU"
    command = command_of(stage, is_dry)
    if not shutil.which(command[0]):
        return f"failed: {command[0]} is not on the PATH"
    search_path = os.pathsep.join([str(ROOT / "src"), os.environ.get("PYTHONPATH", "")])
    variables = {"PYTHONPATH": search_path, "PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"}
    variables |= {"OMP_NUM_THREADS": "1", "RITORNO_STAND_IN": "interpret" * is_dry}
    with log.open("w") as file:
        process = subprocess.Popen(
            command,
            cwd=ROOT,
            env=os.environ | variables,
            stdout=file,
            stderr=subprocess.STDOUT,
            process_group=0,
        )
    try:
        return "failed" if process.wait(None if is_dry else stage.most_seconds) else "passed"
    except subprocess.TimeoutExpired:
        return "failed: it ran out of time"
    finally:
        with contextlib.suppress(ProcessLookupError):  # Its workers must not outlive it.
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def require_what_it_needs(is_dry):
    if missing := " ".join(name for module, name in PACKAGES.items() if not find_spec(module)):
        sys.exit(
            f"These packages are missing: {missing}. Without a network, bring their wheels along "
            f"and run `pip install --no-index --find-links FOLDER {missing}`."
        )
    import torch

    if not is_dry and not torch.cuda.is_available():
        sys.exit("torch sees no GPU. With --dry-run, the stages run on a stand-in for one.")


def main(arguments=None):
    parser = argparse.ArgumentParser("python -m tests.gpu", description=__doc__.splitlines()[0])
    parser.add_argument("out_dir", type=Path)
    usual = [name for name, stage in STAGES.items() if stage.is_usual]
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=usual)
    parser.add_argument("--dry-run", action="store_true", help="on a stand-in, with no timings")
    options = parser.parse_args(arguments)
    require_what_it_needs(options.dry_run)
    options.out_dir.mkdir(parents=True, exist_ok=True)
    has_failed = False
    for name in options.stages:
        log, started = options.out_dir / f"{name}.log", time.monotonic()
        verdict = run(STAGES[name], log, options.dry_run)
        remark = "dry run" if options.dry_run else f"{time.monotonic() - started:.0f} s"
        with (options.out_dir / "summary.txt").open("a") as summary:
            for file in (summary, sys.stdout):
                print(f"{name}: {verdict} ({remark})", file=file, flush=True)
        if verdict.startswith("failed"):
            has_failed = True
            print(log.read_text()[-3000:] if log.exists() else "", flush=True)
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
