"""The rules of capture and dispatch, and inputs that broke other engines' graphs."""

import dataclasses
import logging

import pytest

from ritorno.core.errors import GraphError
from ritorno.devices.cpu import lowering
from ritorno.devices.cpu.backend import CpuBackend
from ritorno.graphs.executor import GraphExecutor
from ritorno.graphs.plan import GraphKey, Kind
from ritorno.ir.launch import Support
from ritorno.ir.ops import Ops
from ritorno.ir.ops.rms_norm import RmsNorm
from tests.support.checkpoints import random_prompt
from tests.support.models import exact, fingerprints, kv_blocks, replays, small_llm

PROMPTS = [random_prompt(length) for length in (3, 40, 17)]


@pytest.fixture(scope="module")
def eagerly(tiny_windowed):
    llm = small_llm(tiny_windowed, enforce_eager=True, enable_prefix_caching=False)
    return lambda prompts, params: fingerprints(llm.generate(prompts, params))


@pytest.fixture
def load(tiny_windowed):
    return lambda config=None, **flags: small_llm(tiny_windowed, compilation_config=config, **flags)


@pytest.mark.parametrize(
    ("config", "piecewise", "eager"),
    [
        ({"cudagraph_mode": "NONE"}, {}, {"disabled": 12}),
        ({"cudagraph_mode": "PIECEWISE"}, {"decode": True, "mixed": True}, {}),
        ({"cudagraph_mode": "FULL_DECODE_ONLY"}, {"decode": False}, {"mode": 1}),
        ({"cudagraph_mode": "FULL_AND_PIECEWISE"}, {"decode": False, "mixed": True}, {}),
        ({"full_cuda_graph": True}, {"decode": False, "mixed": False}, {}),
        ({"cudagraph_only_prefill": True}, {"mixed": False}, {"mode": 11}),
        (
            {"cudagraph_capture_sizes": [4]},
            {"decode": False, "mixed": False},
            {"too_many_tokens": 1},
        ),
    ],
)
def test_each_mode_runs_steps_its_own_way_to_the_same_answer(
    load, eagerly, config, piecewise, eager
):
    llm = load(config)
    assert fingerprints(llm.generate(PROMPTS, exact())) == eagerly(PROMPTS, exact())
    report = llm.graph_report()
    assert {graph["kind"]: graph["piecewise"] for graph in report["graphs"]} == piecewise
    assert report["steps"] == {"total": 12, "replayed": 12 - sum(eager.values()), "eager": eager}
    assert report["histogram"] == {"decode": {"3": 11}, "mixed": {"60": 1}}


def test_a_piecewise_graph_is_cut_at_attention(load):
    graphs = load({"cudagraph_mode": "PIECEWISE"})._engine.runner.executor.graphs
    pieces = graphs[GraphKey(Kind.DECODE, 8)].pieces
    assert [piece.program is not None for piece in pieces] == [True, False, True, False, True]
    assert [launch.name for piece in pieces[1::2] for launch in piece.launches] == [
        "PagedAttention"
    ] * 2


@pytest.mark.parametrize(
    ("support", "wanted", "mode", "eager"),
    [
        (Support.NEVER, "FULL", "PIECEWISE", {}),
        (Support.NEVER, "FULL_DECODE_ONLY", "NONE", {"mode": 1, "unsupported_op": 11}),
        (Support.UNIFORM_SINGLE_TOKEN_DECODE, None, "FULL_AND_PIECEWISE", {}),
        (Support.UNIFORM_BATCH, "FULL", "FULL_AND_PIECEWISE", {}),
    ],
)
def test_an_op_of_lower_support_steps_the_mode_down_and_stays_out_of_graphs(
    load, eagerly, monkeypatch, caplog, support, wanted, mode, eager
):
    expected = eagerly(PROMPTS, exact())
    host = {}

    @dataclasses.dataclass(eq=False)
    class HostNorm(RmsNorm):
        pass

    def lower(op, scratch):
        host["lowered"] = host.get("lowered", 0) + 1
        if support is Support.NEVER and "backend" in host:
            # Its row count comes from the host, so it is right only for the step it is made for.
            rows = host["backend"].read(op.out.live.total)().item()
            op = dataclasses.replace(op, out=op.out.slice(0, rows))
        elif support is Support.NEVER:
            op = dataclasses.replace(op, out=op.out.slice(0, 0))
        return lowering.LOWERINGS[RmsNorm](op, scratch)

    def rms_norm(ops, source, *settings):
        out = ops.temporary(source, source.columns, source.dtype)
        return ops.emit(HostNorm(out, source, *settings))

    HostNorm.support = support
    monkeypatch.setitem(lowering.LOWERINGS, HostNorm, lower)
    monkeypatch.setattr(Ops, "rms_norm", rms_norm)
    llm = load({"cudagraph_mode": wanted})
    host.update(backend=llm._engine.runner.backend, lowered=0)

    assert fingerprints(llm.generate(PROMPTS, exact())) == expected
    assert (llm.graph_report()["mode"], llm.graph_report()["steps"]["eager"]) == (mode, eager)
    norms_a_step, steps_made_afresh = 9, 12 if support is Support.NEVER else 1
    assert host["lowered"] == norms_a_step * steps_made_afresh
    assert [message for message in caplog.messages if "steps down" in message] == [
        f"graph mode {wanted or 'FULL'} steps down to {mode}: "
        f"the op HostNorm supports only {support.name}"
    ]


def test_a_device_can_support_an_op_in_fewer_steps_than_the_op_allows(load, monkeypatch):
    monkeypatch.setattr(CpuBackend, "weaker_support", {RmsNorm: Support.NEVER})
    llm = load()
    llm.generate(PROMPTS, exact())
    graph = next(iter(llm._engine.runner.executor.graphs.values()))
    eager = {op.name for piece in graph.pieces if not piece.program for op in piece.launches}
    assert (llm.graph_report()["mode"], eager) == ("PIECEWISE", {"RmsNorm", "PagedAttention"})


def test_a_10240_token_prompt_replays_its_first_chunk_and_not_its_second(load):
    llm = load(
        {"max_cudagraph_capture_size": 8192},
        max_num_batched_tokens=8192,
        block_size=128,
        hf_overrides={"max_position_embeddings": 16384},
    )
    llm.generate(random_prompt(10_240), exact(max_tokens=3))
    report = llm.graph_report()
    assert replays(report) == {("mixed", 8192): 1, ("decode", 1): 2}
    assert report["steps"] == {"total": 4, "replayed": 3, "eager": {"long_prefill": 1}}


def test_a_prefix_hit_counts_as_context(load):
    llm = load({"cudagraph_prefill_limit": 100})
    llm.generate(random_prompt(97), exact(max_tokens=1))
    llm.generate(random_prompt(97) + random_prompt(3), exact(max_tokens=1))
    assert replays(llm.graph_report()) == {("mixed", 104): 1, ("mixed", 4): 1}
    llm.generate(random_prompt(97) + random_prompt(4), exact(max_tokens=1))
    assert llm.graph_report()["steps"]["eager"] == {"long_prefill": 1}


def test_with_13_sequences_every_batch_replays(load):
    llm = load(max_num_seqs=13)
    llm.generate([random_prompt(2)] * 13, [exact(2 + extra) for extra in range(13)])
    report = llm.graph_report()
    assert report["histogram"]["decode"] == {str(batch): 1 for batch in range(1, 14)}
    assert report["steps"]["eager"] == {}
    assert {"kind": "decode", "size": 13, "replays": 5, "live_tokens": 55}.items() <= next(
        graph for graph in report["graphs"] if graph["size"] == 13
    ).items()


def test_short_prompts_in_a_reused_row_are_prefill(load, eagerly):
    llm = load(max_num_seqs=1)
    prompts = [random_prompt(length) for length in (50, 1, 2, 1)]
    assert fingerprints(llm.generate(prompts, exact(3))) == eagerly(prompts, exact(3))
    assert llm.graph_report()["histogram"] == {
        "decode": {"1": 8},
        "mixed": {"1": 2, "2": 1, "50": 1},
    }


def test_a_prompt_one_token_longer_than_a_chunk_ends_in_prefill(load, eagerly):
    llm = load({"cudagraph_prefill_limit": 99}, max_num_batched_tokens=32)
    prompt = random_prompt(33)
    assert fingerprints(llm.generate(prompt, exact(2))) == eagerly(prompt, exact(2))
    assert replays(llm.graph_report()) == {("mixed", 32): 1, ("mixed", 1): 1, ("decode", 1): 1}


def test_padding_leaves_a_paused_request_alone_in_the_first_and_the_last_slot(load, eagerly):
    llm = load({"cudagraph_capture_sizes": [64]}, num_gpu_blocks_override=3, block_size=16)
    backend = llm._engine.runner.backend
    for allocator in llm._engine.scheduler.kv.allocators:
        _, middle, _ = (allocator.pool.allocate() for _ in range(3))
        allocator.pool.release([middle])
    for blocks in kv_blocks(llm):
        backend.fill_with_nan(blocks)

    assert fingerprints(llm.generate(PROMPTS[0], exact())) == eagerly(PROMPTS[0], exact())
    assert llm.graph_report()["steps"]["eager"] == {}
    for blocks in kv_blocks(llm):
        assert (backend.read(blocks)()[[0, 2]].view("u1") == 0xFF).all()


def test_nan_in_padded_rows_and_unused_blocks_reaches_no_live_row(load, eagerly, monkeypatch):
    llm = load({"cudagraph_capture_sizes": [64]}, dtype="float32")
    runner = llm._engine.runner
    for blocks in kv_blocks(llm):
        runner.backend.fill_with_nan(blocks)
    submit = runner.submit

    def submit_over_nan(*step):
        runner.backend.fill_with_nan(runner.executor.memory)
        return submit(*step)

    monkeypatch.setattr(runner, "submit", submit_over_nan)
    assert fingerprints(llm.generate(PROMPTS, exact())) == eagerly(PROMPTS, exact())


def test_a_context_grows_past_the_window_and_past_the_splitting_of_attention(load, eagerly):
    llm, prompt, params = load(), random_prompt(5), exact(700)
    assert fingerprints(llm.generate(prompt, params)) == eagerly(prompt, params)
    assert replays(llm.graph_report())[("decode", 1)] == 699


def test_a_large_eager_step_between_two_replays_moves_nothing(load):
    llm = load({"cudagraph_capture_sizes": [4]}, enable_prefix_caching=False)
    before = fingerprints(llm.generate(PROMPTS[0], exact()))
    llm.generate(random_prompt(512), exact(1, prompt_logprobs=1))
    assert fingerprints(llm.generate(PROMPTS[0], exact())) == before
    assert llm.graph_report()["steps"] == {
        "total": 25,
        "replayed": 24,
        "eager": {"too_many_tokens": 1},
    }


def test_a_capture_size_above_max_model_len_stays_inside_the_block_table(load, eagerly):
    config = {"cudagraph_capture_sizes": [64], "cudagraph_num_of_warmups": 2}
    llm = load(config, max_model_len=16, block_size=16, verify_graphs=True)
    prompts = [random_prompt(10, seed) for seed in range(6)]
    assert fingerprints(llm.generate(prompts, exact(6))) == eagerly(prompts, exact(6))
    assert replays(llm.graph_report()) == {("mixed", 64): 1, ("decode", 64): 5}


def test_recapture_with_warm_ups_harms_no_running_request(load, eagerly, monkeypatch):
    llm = load({"cudagraph_num_of_warmups": 1}, max_num_seqs=3)
    engine, step = llm._engine, llm._engine.step

    def step_and_recapture():
        if engine.graph_report().steps.total == 5:
            engine.recapture((3, 100))
        return step()

    monkeypatch.setattr(engine, "step", step_and_recapture)
    assert fingerprints(llm.generate(PROMPTS, exact())) == eagerly(PROMPTS, exact())
    assert [(graph["kind"], graph["size"]) for graph in llm.graph_report()["graphs"]] == [
        ("decode", 3),
        ("mixed", 3),
        ("mixed", 100),
    ]
    assert llm.graph_report()["steps"] == {"total": 12, "replayed": 12, "eager": {}}


def test_the_log_tells_of_warm_ups_captures_and_steps_largest_first(load, caplog):
    caplog.set_level(logging.DEBUG, "ritorno.graphs")
    config = {"cudagraph_capture_sizes": [2, 8], "cudagraph_num_of_warmups": 1}
    llm = load(config | {"cudagraph_mode": "FULL_DECODE_ONLY"})
    llm.generate(PROMPTS[0], exact(2))
    report = llm.graph_report()
    assert [record.getMessage() for record in caplog.records if "graphs" in record.name] == [
        "warm-up 1 of 1 for the decode graph of size 8",
        "captured the decode graph of size 8, 1 of 2",
        "warm-up 1 of 1 for the decode graph of size 2",
        "captured the decode graph of size 2, 2 of 2",
        f"graphs: mode FULL_DECODE_ONLY, 2 captured in {report['capture_seconds']:.3f} s, "
        f"arena {report['arena_bytes']:,} bytes",
        "decode graph sizes: [2, 8]",
        "mixed step of 3 tokens: eager (mode); 0 of 1 steps replayed",
        "decode step of 1 tokens: replayed (decode graph of size 2); 1 of 2 steps replayed",
    ]


def test_the_reported_arena_holds_every_temporary_with_none_of_it_spare(load):
    llm = load()
    executor = llm._engine.runner.executor
    arena = executor.recorders[Kind.MIXED].arena
    ends = {
        buffer.storage.offset_bytes + buffer.storage.nbytes - arena.memory.start_bytes
        for graph in executor.graphs.values()
        for launch in graph.launches
        for buffer in launch.buffers()
        if arena.offset_of(buffer) is not None
    }
    largest = executor.graphs[GraphKey(Kind.MIXED, 512)].launches
    needed = max(ends) + executor.recorders[Kind.MIXED].backend.scratch_bytes(largest)
    assert llm.graph_report()["arena_bytes"] == arena.memory.storage.nbytes
    assert 0 <= arena.memory.storage.nbytes - needed < 256


def test_start_up_names_a_planned_graph_that_is_missing(load, monkeypatch):
    capture = GraphExecutor._capture_plan

    def lose_one(*given):
        graphs = capture(*given)
        del graphs[GraphKey(Kind.DECODE, 24)]
        return graphs

    monkeypatch.setattr(GraphExecutor, "_capture_plan", lose_one)
    with pytest.raises(GraphError, match=r"not captured: decode graph of size 24$"):
        load()
