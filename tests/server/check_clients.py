"""The real Codex and Claude Code each finish a turn with a tool call. See `make check-clients`."""

import os
import subprocess
from pathlib import Path

import pytest

from tests.support import namespace, scripted
from tests.support.checkpoints import edited_copy
from tests.support.command import after, serving
from tests.support.scripted import script, xml_call

assert namespace.has_only_loopback(), "run these through `make check-clients`"

PACKAGES = Path(__file__).parents[2] / "build" / "clients" / "node_modules"
SECRET, END = "the-file-was-read", "All-is-done."


@pytest.fixture
def run(tiny, tmp_path):
    """Gives a function that runs a client, and returns its output and the server's log."""
    folder = edited_copy(tiny, tmp_path / "model", max_position_embeddings=1 << 17)
    flags = scripted.add_markup(folder), "--served-model-name", "tiny"
    flags += "--enable-log-requests", "--max-log-len", 10**6
    (home := tmp_path / "home").mkdir()
    (home / "note.txt").write_text(SECRET)
    with serving(tmp_path / "log", *flags, program=after(scripted.PROGRAM)) as (url, _):

        def run(*command, **variables):
            variables = {name: value.format(url=url) for name, value in variables.items()}
            ended = subprocess.run(
                [str(word).replace("{url}", url) for word in command],
                cwd=home,
                env={"PATH": os.environ["PATH"], "HOME": str(home), **variables},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                timeout=600,
            )
            assert ended.returncode == 0, ended.stdout + ended.stderr
            return ended.stdout, (tmp_path / "log").read_text()

        yield run


def test_codex(run):
    prompt = script("</think>" + xml_call("exec_command", cmd="cat note.txt"), f"</think>{END}")
    provider = 'model_providers.ritorno={name="Ritorno",base_url="{url}/v1"}'
    flags = "--skip-git-repo-check", "-m", "tiny", "-c", "model_provider=ritorno", "-c", provider
    output, log = run(PACKAGES / ".bin" / "codex", "exec", *flags, prompt)
    assert (END in output, SECRET in log, " 400 " in log) == (True, True, False)


def test_claude_code(run, tmp_path):
    call = xml_call("Read", file_path=tmp_path / "home" / "note.txt")
    (program,) = PACKAGES.glob("@anthropic-ai/claude-code-*[4]/claude")
    flags = "-p", script(f"</think>{call}", f"</think>{END}"), "--model", "tiny"
    output, log = run(program, *flags, ANTHROPIC_BASE_URL="{url}", ANTHROPIC_API_KEY="unused")
    assert (END in output, SECRET in log) == (True, True)
