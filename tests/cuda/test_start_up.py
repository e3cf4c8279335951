"""What start-up finds out about a GPU, its toolchain and the flags that choose its kernels."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from ritorno.core.config import EngineConfig
from ritorno.core.errors import ConfigError
from ritorno.devices.cuda import device as devices

pytest.importorskip("triton")

from ritorno.devices.cuda import calls, flashinfer_attention, queues, toolchain
from tests.cuda.shapes import GPUS


def test_a_missing_c_compiler_is_named(monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    with pytest.raises(ConfigError, match="install gcc or clang"):
        toolchain.require_toolchain(GPUS[90])


def test_a_driver_that_is_older_than_tritons_compiler_is_named(monkeypatch):
    ptxas = SimpleNamespace(version="13.1")
    monkeypatch.setattr("triton.backends.nvidia.compiler.get_ptxas", lambda _: ptxas)
    monkeypatch.setattr(toolchain, "driver_cuda_release", lambda: 12)
    with pytest.raises(ConfigError, match="needs driver 580 or later"):
        toolchain.require_toolchain(GPUS[90])
    toolchain.require_toolchain(GPUS["gfx942"])


@pytest.mark.parametrize(
    ("name", "is_taken"), [("gfx942:sramecc+:xnack-", True), ("gfx90a", False)]
)
def test_an_amd_card_is_found_through_torch(monkeypatch, name, is_taken):
    facts = {"name": "card", "multi_processor_count": 304, "shared_memory_per_block": 65536}
    monkeypatch.setattr(devices, "_has_driver", lambda: True)
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    properties = SimpleNamespace(gcnArchName=name, **facts)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    assert (devices._missing_gpu() is None) == is_taken
    assert queues._describe(0) == replace(GPUS["gfx942"], name="card", amd_architecture=name[:6])


def test_cublas_sums_in_float32_and_leaves_torchs_switch_as_it_was(monkeypatch):
    switches, seen = torch.backends.cuda.matmul, []

    def note(*_, **__):
        seen.append(switches.allow_bf16_reduced_precision_reduction)

    monkeypatch.setattr(torch, "mm", note)
    calls._multiply_in_float32(None, None, None)
    note()
    assert seen == [False, True]


@pytest.mark.parametrize(
    ("flags", "variables", "chosen"),
    [
        ({"attention_backend": "flashinfer"}, {}, "FLASHINFER"),
        ({"attention_config": {"backend": "FLASHINFER"}}, {}, "FLASHINFER"),
        ({}, {"VLLM_ATTENTION_BACKEND": "FLASHINFER"}, "FLASHINFER"),
        ({}, {"VLLM_USE_TRTLLM_ATTENTION": "1"}, "FLASHINFER"),
        (
            {"attention_backend": "TRITON_ATTN"},
            {"VLLM_ATTENTION_BACKEND": "FLASHINFER"},
            None,
        ),
    ],
)
def test_each_of_vllms_ways_chooses_the_attention(monkeypatch, flags, variables, chosen):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert EngineConfig.from_flags("a/b", **flags).attention_backend == chosen


def test_the_report_says_why_flashinfer_is_not_used(cuda_llm, monkeypatch):
    monkeypatch.setattr(flashinfer_attention, "_is_installed", lambda: False)
    (note,) = cuda_llm("llama", attention_backend="FLASHINFER").graph_report()["kernel_notes"]
    assert "Triton, and not FlashInfer, since" in note and "installed" in note
