"""Runs the command line: in this process, or as a real server on a loopback port."""

import os
import re
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass

import pytest

from ritorno.cli.main import main

# `make check-oldest` runs the servers in another environment.
PYTHON = os.environ.get("RITORNO_SERVER_PYTHON", sys.executable)


@dataclass
class Outcome:
    code: int
    out: str
    err: str


def ritorno(capsys, *arguments):
    capsys.readouterr()
    with pytest.raises(SystemExit) as ending:
        main([str(argument) for argument in arguments])
    return Outcome(ending.value.code, *capsys.readouterr())


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return value


@contextmanager
def serving(log, *arguments, program=(PYTHON, "-m", "ritorno"), port=0):
    """Gives the server's URL and process. Its output goes to the file `log`."""
    command = [*program, "serve", *map(str, arguments), "--port", str(port)]
    with log.open("w") as output, subprocess.Popen(command, stderr=output) as process:

        def url():
            assert process.poll() is None, log.read_text()
            return re.search(r"serving on (\S+)\n", log.read_text())

        try:
            yield wait_for(url, 600)[1], process
        finally:
            process.kill()


def after(statements):
    """The command line, run after some statements."""
    return PYTHON, "-c", f"{statements}\nfrom ritorno.cli.main import main\nmain()"


def patched(statement, first=""):
    """The command line, with `statement` run before each step of the engine."""
    return after(
        f"{first}\nimport time\n"
        "from ritorno.engine.engine import Engine\n"
        "step = Engine.step\n"
        f"def patched(self):\n    {statement}\n    return step(self)\n"
        "Engine.step = patched"
    )
