"""The CPU's kernels against the ops' references, launch by launch through whole models."""

from functools import cache

import numpy as np
import pytest
from numpy.testing import assert_allclose

from ritorno.devices.cpu.lowering import LOWERINGS
from ritorno.graphs.recorder import Recorder
from ritorno.ir.buffers import DType
from tests.support import vision
from tests.support.adapters import save_adapter
from tests.support.checkpoints import random_prompt
from tests.support.encoders import TEXTS, save_tiny_embedder, vectors
from tests.support.models import exact, small_llm

FAMILIES = (
    *("deepseek_v4", "gemma4", "gpt_oss", "granitemoehybrid", "kimi_k25", "kimi_linear"),
    *("llama4", "minimax_m3_vl", "ministral3", "qwen4_moe"),
)
LOADS = *FAMILIES, "adapter", "embedder"


def live_outputs(folder, device, work, **flags):
    """List each launch's op, with its live rows if they are activations."""
    outputs = []

    def run_one_by_one(recorder, recording):
        backend = recorder.backend
        for launch in recording.launches:
            backend.run([backend.compile([launch], recorder.arena.scratch)])
            out, rows = launch.out, np.zeros(0)
            if out.live and out.dtype is DType.FLOAT32:
                live = backend.read(out.live.total)().item() - out.live.skipped
                rows = backend.read(out)()[: max(live, 0)]
            outputs.append((type(launch), rows))

    sizes = {"max_model_len": 400, "max_num_seqs": 3, "max_num_batched_tokens": 400}
    llm = small_llm(folder, device=device, threads=None, enforce_eager=True, **sizes, **flags)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Recorder, "run", run_one_by_one)
        work(llm)
    return outputs


@pytest.fixture(scope="module")
def on_both(tiny_family, tmp_path_factory):
    def generate(llm, **more):
        llm.generate([random_prompt(23), random_prompt(5)], exact(2), **more)

    @cache
    def run(load):
        folder, work, flags = tiny_family(load if load in FAMILIES else "llama"), generate, {}
        if load in ("gemma4", "kimi_k25"):
            work = lambda llm: llm.chat(vision.asking(vision.picture(33, 16)), exact(2))  # noqa: E731
        elif load == "embedder":
            folder = save_tiny_embedder(tmp_path_factory.mktemp(load), "mpnet")
            work = lambda llm: vectors(llm, TEXTS[:2])  # noqa: E731
        elif load == "adapter":
            folder, targets = tiny_family("phi3"), ["embed_tokens", "qkv_proj", "gate_up_proj"]
            adapter = save_adapter(folder, tmp_path_factory.mktemp(load), target_modules=targets)
            flags = {"enable_lora": True, "lora_modules": [f"a={adapter}"]}
            flags["lora_target_modules"] = ["embed_tokens"]
            flags["compilation_config"] = {"passes": False}
            work = lambda llm: generate(llm, lora_request=["a", None])  # noqa: E731
        return [live_outputs(folder, device, work, **flags) for device in ("cpu", "torch:cpu")]

    return run


@pytest.mark.parametrize("load", LOADS)
def test_each_launch_agrees_with_its_reference(on_both, load):
    for number, ((op, ours), (_, theirs)) in enumerate(zip(*on_both(load), strict=True)):
        tolerance = 1e-4 * max(abs(theirs).max(initial=0), 1)
        assert_allclose(ours, theirs, atol=tolerance, err_msg=f"launch {number}, {op.__name__}")


def test_no_kernel_is_left_out(on_both):
    left_out = LOWERINGS.keys() - {op for load in LOADS for op, _ in on_both(load)[0]}
    among_ranks = {"AllGather", "GatherOwned", "OwnIndices", "Transfer"}  # See ranks/on_hosts.py.
    elsewhere = {"RecentAttention", "Spread"}  # The tests of audio and of drafters have these.
    assert {op.__name__ for op in left_out} == among_ranks | elsewhere
