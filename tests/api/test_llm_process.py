"""`LLM` as a guest in a user's process: dropped, interrupted and forked."""

import dis
import gc
import itertools
import linecache
import subprocess
import sys
import weakref

import psutil
import pytest

from ritorno.core.errors import RequestError
from tests.support.checkpoints import random_prompt
from tests.support.command import wait_for
from tests.support.heavy import chained_schema
from tests.support.models import exact, fingerprints, small_llm
from tests.support.vision import asking, picture


@pytest.mark.parametrize(
    ("family", "method"),
    [("llama", None), ("granitemoehybrid", "ngram"), ("ernie4_5_moe", "mtp"), ("qwen2_5_vl", None)],
)
def test_a_dropped_model_is_freed_without_a_collection(tiny_family, family, method):
    folder, process = tiny_family(family), psutil.Process()
    messages = (
        asking(picture(40, 40)) if family == "qwen2_5_vl" else [{"role": "u", "content": "a"}]
    )

    def used_model():
        llm = small_llm(folder, threads=3, speculative_config=method and {"method": method})
        llm.chat(messages, exact(structured_outputs={"regex": "[a-z]+"}))
        return llm

    used_model()  # Libraries start threads of their own when they are first used.
    gc.collect()
    threads, children = {one.id for one in process.threads()}, set(process.children())
    gc.disable()
    try:
        llm = used_model()
        backend = weakref.ref(llm._engine.runner.backend)
        assert {one.id for one in process.threads()} - threads
        del llm
        assert backend() is None
        wait_for(lambda: {one.id for one in process.threads()} <= threads, 10)
        assert set(process.children()) <= children
    finally:
        gc.enable()


def interrupted_at(line_number, function):
    """Whether it ran for so many of Ritorno's lines. If so, it got Ctrl-C's exception there."""
    lines = itertools.count()

    def trace(frame, event, _):
        if not frame.f_globals["__name__"].startswith("ritorno."):
            return None
        # A signal's handler never runs between the end of a block and its call of __exit__, nor at
        # the empty instruction of a `try:` or a `return`, which no handler covers.
        if frame.f_code.co_code[frame.f_lasti] == dis.opmap["NOP"]:
            return trace
        text = linecache.getline(frame.f_code.co_filename, frame.f_lineno).lstrip()
        is_with = text.startswith(("with ", "self._one_call_at_a_time,"))
        if event == "line" and next(lines) >= line_number and not is_with:
            raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        function()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
    return False


@pytest.mark.parametrize("family", ["llama", "granitemoehybrid"])
def test_an_interrupt_at_any_line_leaves_a_clean_engine(tiny_family, family):
    llm = small_llm(tiny_family(family), num_gpu_blocks_override=6, max_num_seqs=3, block_size=16)
    prompts = [random_prompt(length) for length in (40, 20, 33, 5)]
    params = [exact(8), exact(8, n=2), exact(8, structured_outputs={"regex": "[a-z]+"}), exact(8)]
    expected = fingerprints(llm.generate(prompts, params))
    line_number = 0
    while interrupted_at(line_number, lambda: llm.generate(prompts, params)):
        assert fingerprints(llm.generate(prompts, params)) == expected, line_number
        assert llm._engine.scheduler.kv.usage == 0
        line_number += 1 + line_number // 25
    assert line_number > 2000


def test_the_masks_of_an_interrupted_step_do_not_reach_the_next(tiny, monkeypatch):
    llm = small_llm(tiny)
    expected = fingerprints(llm.generate(random_prompt(5), exact()))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(llm._engine.runner.target, "load", lambda chunks: 1 / 0)
        llm.generate(random_prompt(5), exact(structured_outputs={"regex": "[a-z]+"}))
    assert fingerprints(llm.generate(random_prompt(5), exact())) == expected


def test_a_grammar_that_overflows_its_stack_is_refused_and_the_model_goes_on(tiny):
    llm = small_llm(tiny)
    with pytest.raises(RequestError, match="too complex"):
        llm.generate("a", exact(structured_outputs={"json": chained_schema(12_000)}))
    (output,) = llm.generate("a", exact(structured_outputs={"choice": ["yes"]}))
    assert output.outputs[0].text == "yes"


FORKING = """
import os, sys
from ritorno import LLM, SamplingParams
llm = LLM(sys.argv[1], threads=2)
params = SamplingParams(seed=1, structured_outputs={"regex": "[a-z]{9}"})
expected = llm.generate("a", params)[0].outputs
if not os.fork():
    sys.exit(llm.generate("a", params)[0].outputs != expected)
assert os.wait()[1] == 0
assert llm.generate("a", params)[0].outputs == expected
"""


def test_a_forked_child_can_generate_and_exits(tiny):
    subprocess.run([sys.executable, "-c", FORKING, tiny], check=True, timeout=120)
