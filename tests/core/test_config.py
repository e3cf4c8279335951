from pathlib import Path

import numpy as np
import pytest

from ritorno import SamplingParams
from ritorno.core.config import EngineConfig
from ritorno.core.errors import ConfigError, RequestError
from ritorno.core.graph_config import GraphConfig, GraphMode
from ritorno.devices.cpu.backend import CpuBackend
from ritorno.engine.capacity import resolve_limits
from ritorno.runner.costs import Costs


def config(**flags):
    return EngineConfig.from_flags("model", **flags)


def test_both_spellings_of_the_graph_options_are_read():
    graphs = config(
        compilation_config='{"cudagraph_mode": "piecewise", "cudagraph_capture_sizes": [8, 2]}',
        graph_optimization_config={
            "use_cudagraph": True,
            "cudagraph_num_of_warmups": 2,
            "cudagraph_only_prefill": True,
            "cudagraph_prefill_limit": 9,
            "max_cudagraph_capture_size": 7,
        },
    ).graphs
    assert graphs == GraphConfig(GraphMode.PIECEWISE, (8, 2), 7, 9, True, 2)


@pytest.mark.parametrize(
    ("keys", "mode"),
    [
        ({"use_cudagraph": False}, "NONE"),
        ({"use_cudagraph": True}, None),
        ({"full_cuda_graph": True}, "FULL"),
        ({"full_cuda_graph": False}, "PIECEWISE"),
    ],
)
def test_the_older_switches_name_a_mode(keys, mode):
    assert config(graph_optimization_config=keys).graphs.mode == mode


def test_counts_take_suffixes_and_dtypes_take_aliases():
    parsed = config(max_model_len="2k", kv_cache_memory_bytes="1.5G", dtype="half")
    assert (parsed.max_model_len, parsed.kv_cache_memory_bytes) == (2000, 3 * 2**29)
    assert parsed.dtype == "float16"


def test_keywords_may_be_numpys_numbers_paths_and_sets():
    parsed = config(
        max_num_seqs=np.int64(3),
        gpu_memory_utilization=np.float32(0.5),
        chat_template=Path("a"),
        compilation_config={"cudagraph_capture_sizes": {np.int32(8)}},
    )
    assert (parsed.max_num_seqs, parsed.gpu_memory_utilization) == (3, 0.5)
    assert (parsed.chat_template, parsed.graphs.capture_sizes) == ("a", (8,))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"max_num_seq": 3}, "unknown flag 'max_num_seq'; did you mean 'max_num_seqs'"),
        ({"max_num_seqs": 0}, "--max-num-seqs cannot be 0"),
        ({"threads": "many"}, "--threads must be a whole number"),
        ({"block_size": 24}, "--block-size cannot be 24: .* multiple of 16"),
        ({"dtype": "int8"}, "--dtype cannot be 'int8'"),
        ({"cpu_offload_gb": 2}, "--cpu-offload-gb 2 is not supported"),
        ({"quantization": "awk"}, "--quantization cannot be 'awk': expected one of fp8, int8"),
        ({"hf_overrides": "{"}, "--hf-overrides is not valid JSON"),
        ({"compilation_config": "3"}, "must be a JSON object"),
        ({"compilation_config": {"cudagraph_sizes": [1]}}, "did you mean 'cudagraph_"),
        ({"compilation_config": {"cudagraph_mode": "FUL"}}, "did you mean 'FULL'"),
        ({"compilation_config": {"cudagraph_capture_sizes": [4, 0]}}, r"cannot be \[4, 0\]"),
        ({"compilation_config": {"cudagraph_capture_sizes": []}}, "of length >= 1"),
        (
            {"compilation_config": {"cudagraph_mode": "FULL", "use_cudagraph": False}},
            "use_cudagraph: false contradicts",
        ),
        (
            {"compilation_config": {"cudagraph_mode": "FULL"}, "enforce_eager": True},
            "--enforce-eager contradicts",
        ),
        (
            {
                "compilation_config": {"cudagraph_prefill_limit": 1},
                "graph_optimization_config": {"cudagraph_prefill_limit": 2},
            },
            "given twice",
        ),
        ({"num_gpu_blocks_override": 1, "kv_cache_memory_bytes": 1}, "not both"),
    ],
)
def test_a_bad_flag_is_named(flags, message):
    with pytest.raises(ConfigError, match=message):
        config(**flags)


def test_an_option_with_no_meaning_here_gets_one_log_line(caplog, monkeypatch):
    monkeypatch.setenv("VLLM_USE_V1", "1")
    config(
        trust_remote_code=True,
        cpu_offload_gb=0,
        distributed_executor_backend="uni",
        compilation_config={"compile_mm_encoder": True, "graph_opt_level": 0},
    )
    assert [message.split(" has no effect")[0] for message in caplog.messages] == [
        "--trust-remote-code",
        "--cpu-offload-gb",
        "VLLM_USE_V1",
        "compile_mm_encoder",
        "graph_opt_level",
        "--distributed-executor-backend",
    ]


def limits(state_bytes=0, block_bytes=1000, **flags):
    costs = Costs({None: block_bytes} if block_bytes else {}, state_bytes)
    return resolve_limits(config(**flags), 8192, costs, 400_000, CpuBackend.defaults)


@pytest.mark.parametrize(
    ("flags", "slots"),
    [
        ({}, (64, None)),
        ({"state_bytes": 100}, (64, 128)),
        ({"state_bytes": 100, "enable_prefix_caching": False}, (64, 0)),
        ({"state_bytes": 10_000}, (10, 5)),
        ({"state_bytes": 10_000, "max_num_seqs": 28}, (28, 1)),
        ({"state_bytes": 10_000, "max_state_snapshots": 20}, (10, 20)),
        ({"state_bytes": 10_000, "num_gpu_blocks_override": 340}, (3, 1)),
        ({"state_bytes": 200_000}, (1, 0)),
        ({"state_bytes": 10_000, "block_bytes": 0, "max_num_seqs": 40}, (40, 0)),
    ],
    ids=str,
)
def test_default_state_slots_shrink_to_the_memory_left(caplog, flags, slots):
    resolved = limits(**flags, max_model_len=100)
    assert (resolved.max_num_seqs, resolved.state_snapshots) == slots
    shrank = slots[0] < 64 and "max_num_seqs" not in flags
    assert [f"lowered from 64 to {slots[0]}," in line for line in caplog.messages] == [
        True
    ] * shrank


@pytest.mark.parametrize(
    "flags",
    [
        {"max_state_snapshots": 3},
        {"max_state_snapshots": 3, "state_bytes": 1, "enable_prefix_caching": False},
        {"kv_cache_memory_bytes": 3, "state_bytes": 1, "block_bytes": 0},
    ],
)
def test_a_size_for_memory_that_is_not_kept_gets_a_log_line(caplog, flags):
    limits(**flags, max_model_len=100)
    (line,) = caplog.messages
    assert line.startswith(f"--{next(iter(flags)).replace('_', '-')} has no effect")


def test_the_cache_takes_a_quarter_of_memory_and_a_default_context_shrinks_to_it():
    assert (limits().num_blocks, limits().max_model_len) == (100, 3200)
    assert limits(kv_cache_memory_bytes=300_500).num_blocks == 300
    assert limits(num_gpu_blocks_override=300).max_model_len == 8192


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (
            {"max_model_len": 4000, "num_gpu_blocks_override": 100},
            "the KV cache holds 3,200 tokens",
        ),
        ({"max_model_len": 9000}, "the model has 8,192 positions"),
        ({"num_gpu_blocks_override": 401}, "401,000 bytes, and 400,000 are available"),
        ({"kv_cache_memory_bytes": 999}, "holds no block"),
        (
            {"state_bytes": 10_000, "max_num_seqs": 31},
            "--max-num-seqs is 31, and the memory left holds 30 recurrent states of 10,000 bytes",
        ),
        ({"state_bytes": 10_000, "max_state_snapshots": 21}, "--max-state-snapshots is 21, .* 20 "),
        ({"state_bytes": 300_001}, "holds 0 recurrent states"),
    ],
)
def test_an_explicit_size_that_does_not_fit_is_refused(flags, message):
    with pytest.raises(ConfigError, match=message):
        limits(**flags)


@pytest.mark.parametrize(
    "fields",
    [
        {"n": 0},
        {"temperature": float("nan")},
        {"top_p": 1.5},
        {"top_k": 2.5},
        {"seed": 2**64},
        {"repetition_penalty": 0},
        {"max_tokens": -1},
        {"min_tokens": 17},
        {"logprobs": -2},
        {"stop": ["a", ""]},
        {"stop_token_ids": [-1]},
        {"logit_bias": {1: 101}},
    ],
    ids=str,
)
def test_a_bad_sampling_parameter_is_named(fields):
    with pytest.raises(RequestError) as refusal:
        SamplingParams(**fields)
    assert refusal.value.param == next(iter(fields))
    assert refusal.value.param in str(refusal.value)


@pytest.mark.parametrize(
    "flags", [{"verify_graphs": True}, {"compilation_config": {"cudagraph_capture_sizes": [1]}}]
)
def test_graph_options_beside_enforce_eager_get_a_log_line(caplog, flags):
    config(enforce_eager=True)
    config(enforce_eager=True, **flags)
    assert caplog.messages == ["graphs are off, so the other graph options have no effect"]
