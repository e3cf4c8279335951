"""What a CUDA graph demands of a step, and how the back end is chosen and sized."""

from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ritorno.core.config import EngineConfig
from ritorno.core.errors import ConfigError
from ritorno.devices import registry
from ritorno.devices.cuda import device as devices
from ritorno.graphs.recorder import Recorder
from ritorno.ir.buffers import DType
from ritorno.ir.ops.lookup import Lookup
from ritorno.ir.ops.paged_attention import PagedAttention
from ritorno.ir.ops.rms_norm import RmsNorm
from ritorno.runner.inspection import _load_random_step
from ritorno.runner.tables import table_bytes
from tests.support.checkpoints import oracle_logprobs, random_prompt
from tests.support.client import fetch_json
from tests.support.command import serving
from tests.support.device import ON_INTERPRETER
from tests.support.models import exact, kv_blocks, small_llm

pytest.importorskip("triton")

from ritorno.devices.cuda import calls
from ritorno.devices.cuda.kernels.rows import lookup
from ritorno.devices.cuda.lowering import LOWERINGS

_VIEWS = {"view", "as_strided", "t", "detach"}


class Watcher(TorchDispatchMode):
    """Notes kernels in place of running them, and refuses any use of torch but views and mm."""

    def __init__(self):
        super().__init__()
        self.launched = []

    def __torch_dispatch__(self, function, types, arguments=(), named=None):
        if function is torch.ops.aten.mm.out:
            self.launched.append(("mm", [describe(one) for one in (*arguments, named["out"])]))
        else:
            assert function.overloadpacket.__name__ in _VIEWS, f"a step calls {function}"
        return function(*arguments, **named or {})


def describe(value):
    return (value.data_ptr(), value.shape, value.stride()) if torch.is_tensor(value) else value


def launches_of(llm, monkeypatch, key):
    """Records a step afresh over whatever its buffers hold now, and runs it."""
    watcher, recorder = Watcher(), llm._engine.runner.executor.recorders[key.kind]

    def note(kernel, grid):
        return lambda **named: watcher.launched.append(
            (kernel, grid, {k: describe(v) for k, v in named.items()})
        )

    with monkeypatch.context() as patch, watcher:
        patch.setattr(type(lookup), "__getitem__", note)
        recorder.run(recorder.reference(key.size, key.size))
    return watcher.launched


def same_launches_at_two_lengths(llm, monkeypatch):
    runner = llm._engine.runner
    for key in runner.executor.graphs:
        seen = []
        for tokens in (1, key.size):
            _load_random_step(runner, key, tokens)
            runner.backend.run([])  # It sends the writes that it holds.
            seen.append(launches_of(llm, monkeypatch, key))
        assert len(seen[0]) > 10
        assert seen[0] == seen[1], "a step launches differently"


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("granitemoehybrid", {}),
        ("qwen2_5_vl", {}),
        ("idefics3", {}),
        ("qwen3_5_moe", {"speculative_config": {"method": "mtp"}}),
        ("ernie4_5_moe", {"speculative_config": {"method": "mtp"}}),
    ],
)
def test_a_step_never_syncs_allocates_or_follows_a_length(cuda_llm, monkeypatch, family, flags):
    same_launches_at_two_lengths(cuda_llm(family, **flags), monkeypatch)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda op: calls.tensor_of(op.rows).max().item(), "a step calls aten.max"),
        (lambda op: torch.empty(4), "a step calls aten.empty"),
    ],
)
def test_the_watcher_catches_a_sync_and_an_allocation(cuda_llm, monkeypatch, fault, message):
    llm, lower = cuda_llm("llama"), LOWERINGS[Lookup]
    monkeypatch.setitem(LOWERINGS, Lookup, lambda op, device: (fault(op), lower(op, device))[1])
    with pytest.raises(AssertionError, match=message):
        same_launches_at_two_lengths(llm, monkeypatch)


def test_the_watcher_catches_a_grid_that_follows_the_step(cuda_llm, monkeypatch):
    llm, lower = cuda_llm("llama"), LOWERINGS[Lookup]
    host_copy = llm._engine.runner.target._step_buffer._host

    def by_live_rows(op, device):
        (call,) = lower(op, device)
        return [calls.KernelCall(call.kernel, (int(host_copy[3]),), call.arguments)]

    monkeypatch.setitem(LOWERINGS, Lookup, by_live_rows)
    with pytest.raises(AssertionError, match="launches differently"):
        same_launches_at_two_lengths(llm, monkeypatch)


@ON_INTERPRETER
def test_the_kv_cache_takes_what_the_weights_and_the_arena_leave_of_the_share(tiny, monkeypatch):
    flags = {
        "device": "cuda",
        "threads": None,
        "enforce_eager": True,
        "num_gpu_blocks_override": None,
    }
    llm = small_llm(tiny, gpu_memory_utilization="0.05", **flags)
    runner, limits = llm._engine.runner, llm._engine.limits
    cache_bytes = sum(blocks.storage.nbytes for blocks in kv_blocks(llm))
    cache_bytes += table_bytes(limits, llm._engine.vocab_size)
    weight_bytes = (tiny / "model.safetensors").stat().st_size
    assert (limits.max_num_seqs, limits.max_num_batched_tokens) == (256, 8192)
    assert cache_bytes + weight_bytes + runner.step_bytes() == pytest.approx(
        0.05 * 2**30, abs=50_000
    )


@ON_INTERPRETER
def test_what_cuda_lacks_is_named(monkeypatch, caplog):
    def create(device):
        return registry.create_backend(EngineConfig(device=device), DType.FLOAT32)

    monkeypatch.delenv("TRITON_INTERPRET")
    monkeypatch.delenv("RITORNO_DEVICE")
    monkeypatch.setattr(devices, "_has_driver", lambda: False)
    assert create("auto").description.startswith("cpu")
    with pytest.raises(ConfigError, match="there is no NVIDIA driver"):
        create("cuda")
    monkeypatch.setattr(devices, "_has_driver", lambda: True)
    with pytest.raises(ConfigError, match=r"built without CUDA|no GPU is visible"):
        create("cuda")
    monkeypatch.setattr(devices, "find_spec", lambda name: name == "torch")
    monkeypatch.setattr(devices, "DEVICE", replace(devices.DEVICE, is_present=lambda: True))
    assert create("auto").description.startswith("cpu")
    assert caplog.messages == [
        "not running on cuda, since triton must be installed, with `pip install '.[cuda]'`"
    ]


@ON_INTERPRETER
def test_a_back_end_that_compiles_runs_its_extreme_steps_even_with_no_graphs(
    tiny_family, monkeypatch
):
    sizes = []
    monkeypatch.setattr("ritorno.devices.cpu.backend.CpuBackend.compiles_on_first_use", True)
    run = Recorder.run_eagerly
    monkeypatch.setattr(
        Recorder, "run_eagerly", lambda self, tokens: sizes.append(tokens) or run(self, tokens)
    )
    small_llm(tiny_family("idefics3"), enforce_eager=True)
    assert sorted(sizes) == [1, 1, 64, 64, 512, 512]


@ON_INTERPRETER
def test_the_server_answers_in_bfloat16_under_the_interpreter(tiny, tmp_path):
    flags = ["--device", "cuda", "--dtype", "bfloat16", "--max-num-seqs", "1"]
    flags += ["--max-num-batched-tokens", "4", "--num-gpu-blocks-override", "4"]
    body = {"prompt": random_prompt(3), "max_tokens": 2, "temperature": 0, "logprobs": 1}
    with serving(tmp_path / "log", tiny, *flags) as (url, _):
        (choice,) = fetch_json(f"{url}/v1/completions", body)[1]["choices"]
    (expected,) = oracle_logprobs(tiny, [body["prompt"]])
    assert choice["logprobs"]["token_logprobs"][0] == pytest.approx(expected[-1].max(), abs=0.1)


def test_an_op_with_no_kernel_runs_its_reference_and_the_report_says_so(cuda_llm, monkeypatch):
    prompt, params = random_prompt(5), exact(2)
    expected = cuda_llm("llama").generate(prompt, params)[0].outputs[0]
    for op in (RmsNorm, PagedAttention):  # The second reads what a kernel has cached.
        monkeypatch.delitem(LOWERINGS, op)
    llm = cuda_llm("llama")
    output = llm.generate(prompt, params)[0].outputs[0]
    assert output.token_ids == expected.token_ids
    assert output.cumulative_logprob == pytest.approx(expected.cumulative_logprob, abs=1e-3)
    notes = llm.graph_report()["kernel_notes"]
    assert [note.split()[0] for note in notes if "its reference" in note] == [
        "RmsNorm",
        "PagedAttention",
    ]
