"""How the memory that is available is shared out, and what is said when it is too little."""

import subprocess

import pytest

from ritorno import LLM
from ritorno.core.errors import RitornoError
from ritorno.devices.base import host
from tests.support.command import after
from tests.support.models import exact
from tests.support.vision import asking, picture

LONG_CONTEXT = {"hf_overrides": {"max_position_embeddings": 1 << 20}}


@pytest.fixture
def megabytes(monkeypatch):
    return lambda count: monkeypatch.setattr(host, "available_memory_bytes", lambda: count * 2**20)


def test_the_default_cache_grows_to_hold_a_length_that_was_asked_for(tiny, megabytes):
    megabytes(100)  # A quarter of it holds about 26,000 tokens.
    assert LLM(tiny, max_model_len=65_536, **LONG_CONTEXT).generate("a", exact(1))
    with pytest.raises(RitornoError, match=r"holds [\d,]+ tokens; lower it or free some memory"):
        LLM(tiny, max_model_len=1 << 20, **LONG_CONTEXT)


def test_an_image_that_does_not_fit_the_memory_is_refused_and_not_shrunk(tiny_family, megabytes):
    def prompt_tokens(**flags):
        llm = LLM(tiny_family("qwen2_5_vl"), max_model_len=20_000, **LONG_CONTEXT, **flags)
        return len(llm.chat(asking(picture(600, 600)), exact(1))[0].prompt_token_ids)

    megabytes(50)
    assert 250 < prompt_tokens() < 350  # As the checkpoint's max_pixels has it.
    with pytest.raises(RitornoError, match="it takes 5,625 tokens; the limit is"):
        prompt_tokens(mm_processor_kwargs={"max_pixels": 10**6})


def test_too_little_memory_for_the_weights_gives_both_sizes(tiny, megabytes):
    megabytes(0.25)
    with pytest.raises(RitornoError, match=r"need about \d+\.\d KiB, and 256\.0 KiB of memory"):
        LLM(tiny)


def test_a_limit_on_the_address_space_is_one_line_with_both_sizes(tiny):
    limited = after(
        "import psutil, resource, ritorno.api.llm\n"
        "limit = psutil.Process().memory_info().vms + (300 << 20)\n"
        "resource.setrlimit(resource.RLIMIT_AS, (limit, limit))"
    )
    flags = "--prompt", "a", "--threads", "1", "--kv-cache-memory-bytes", "1G"
    ended = subprocess.run([*limited, "generate", tiny, *flags], capture_output=True, text=True)
    assert (ended.returncode, ended.stderr.count("\n")) == (1, 1)
    assert "would take 1,073," in ended.stderr and "are available" in ended.stderr


def test_the_request_tables_are_counted(tiny_family, megabytes, caplog):
    megabytes(100)  # The token histories of 65 rows would take 260 MB.
    llm = LLM(tiny_family("mamba2"), **LONG_CONTEXT)
    assert 90_000 < llm._engine.limits.max_model_len < 100_000
    assert "that the request tables hold" in caplog.text
    with pytest.raises(RitornoError, match=r"tables for 64 requests of 1,048,576 tokens take 26\d"):
        LLM(tiny_family("mamba2"), max_model_len=1 << 20, **LONG_CONTEXT)
