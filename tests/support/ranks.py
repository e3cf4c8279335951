"""Small models on several ranks."""

import contextlib

import psutil
import pytest

from ritorno.core.errors import ConfigError
from tests.support.models import small_llm

LAYOUTS = "tp2", "tp3", "tp4", "tp2 ep", "tp3 ep", "pp2", "tp2 pp2"
_FLAGS = {"tp": "tensor_parallel_size", "pp": "pipeline_parallel_size"}


def flags_of(layout):
    words = layout.split()
    sizes = {_FLAGS[word[:2]]: int(word[2:]) for word in words if word != "ep"}
    return sizes | ({"enable_expert_parallel": True} if "ep" in words else {})


def on_ranks(folder, layout, **flags):
    try:
        return small_llm(folder, threads=1, **flags_of(layout), **flags)
    except ConfigError as problem:
        if "for this model it can be 1 to" not in str(problem):
            raise
        pytest.skip(str(problem))


def followers_of(process_id):
    """The ranks that a process has started, in order."""
    found = []
    for child in psutil.Process(process_id).children():
        with contextlib.suppress(psutil.Error):
            found += [child] * ("ritorno.engine.follower" in child.cmdline())
    return sorted(found, key=lambda child: child.pid)
