"""The example package adds a family, a dialect and a device with no edit to Ritorno."""

import tomllib
from pathlib import Path

import pytest
import torch

from ritorno.core.plugins import _entry_points, plugins
from tests.support.checkpoints import edited_copy, load_oracle, random_prompt
from tests.support.models import exact, small_llm

EXAMPLE = Path(__file__).parents[2] / "examples" / "plugin"


@pytest.fixture(autouse=True)
def installed(tmp_path, monkeypatch):
    """Writes the metadata that an installer would."""
    groups = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"]["entry-points"]
    (folder := tmp_path / "site" / "example-0.1.dist-info").mkdir(parents=True)
    (folder / "METADATA").write_text("Name: example\nVersion: 0.1\n")
    lines = [
        line
        for group, points in groups.items()
        for line in (f"[{group}]", *(f"{name} = {place}" for name, place in points.items()))
    ]
    (folder / "entry_points.txt").write_text("\n".join(lines))
    monkeypatch.syspath_prepend(folder.parent)
    monkeypatch.syspath_prepend(EXAMPLE)
    threads = torch.get_num_threads()
    _entry_points.cache_clear()
    plugins.cache_clear()
    yield
    _entry_points.cache_clear()
    plugins.cache_clear()
    torch.set_num_threads(threads)


@pytest.mark.parametrize("device", ["cpu", "one_core"])
def test_its_family_runs_on_its_device_and_on_ours(tiny, tmp_path, caplog, device):
    caplog.set_level("INFO", "ritorno")
    folder = edited_copy(tiny, tmp_path / "model", model_type="capped_llama", logit_cap=2)
    llm, prompt = small_llm(folder, device=device, enforce_eager=True), random_prompt(9)
    (listed,) = llm.generate(prompt, exact(1))[0].outputs[0].logprobs
    with torch.no_grad():
        logits = load_oracle(tiny)(torch.tensor([prompt])).logits[0, -1]
    expected = (2 * (logits / 2).tanh()).log_softmax(0)
    assert max(abs(one.logprob - expected[token]) for token, one in listed.items()) < 1e-3
    assert ("on one core" in caplog.text) == (device == "one_core")


def test_its_dialect_is_recognized_and_read(tiny):
    template = "Call as <<name arguments>>: {{ tools | tojson }} {{ messages[-1].content }}"
    tools = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]
    says = exact(40, ignore_eos=False, structured_outputs={"choice": ['<<f {"a": 1}>>']})
    llm = small_llm(tiny, chat_template=template)
    (result,) = llm.chat([{"role": "user", "content": "a"}], says, tools=tools)
    (call,) = result.outputs[0].message.calls
    assert (call.name, call.arguments) == ("f", '{"a": 1}')
