"""The parts of ranks/ and ir/splits.py that need no other process."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ritorno.checkpoint.matrices import read_runs
from ritorno.checkpoint.random_source import RandomSource
from ritorno.checkpoint.tensors import Tensor
from ritorno.core.config import EngineConfig
from ritorno.core.messages import EngineRequest
from ritorno.core.sampling_params import SamplingParams
from ritorno.core.step import Admission, Chunk, Step
from ritorno.devices.base.host import Share
from ritorno.engine.models import locate_checkpoint
from ritorno.engine.rank import declare_part
from ritorno.ir.sampling import encode_settings
from ritorno.ir.splits import Split, split_heads
from ritorno.ranks.wire import OrderReader, OrderWriter
from ritorno.runner.orders import Submit
from tests.support.checkpoints import save_tiny_checkpoint
from tests.support.ranks import flags_of

SMALL = st.integers(1, 12)


def columns(split, rank):
    return [column for run in split.runs[rank] for column in run]


@given(st.lists(st.integers(1, 200), min_size=1, max_size=3), SMALL, st.sampled_from([1, 16]))
def test_the_pieces_rebuild_a_row(widths, ranks, unit):
    split = Split.joined(Split.evenly(width, ranks, unit) for width in widths)
    pieces = (columns(split, one.rank)[one.start_in_rank :][: one.length] for one in split.pieces())
    assert [column for piece in pieces for column in piece] == [*range(sum(widths))]
    assert all(split.runs)


@given(SMALL, SMALL, SMALL)
def test_a_rank_has_the_groups_of_its_heads_and_as_many_heads_in_each(groups, size, ranks):
    by_group, by_head = split_heads(groups, groups * size, ranks)
    assert sum(piece.length for piece in by_head.pieces()) == groups * size
    for rank in range(ranks):
        own, each = np.unique(np.array(columns(by_head, rank)) // size, return_counts=True)
        assert (own.tolist(), len({*each})) == (columns(by_group, rank), 1)


class CountingSource(RandomSource):
    rows_read = 0

    def read(self, name, shape, spans=None):
        for values, dtype in super().read(name, shape, spans):
            self.rows_read += len(values)
            yield values, dtype


STACK = Tensor("stack", (4, 6, 10))


@pytest.mark.parametrize(
    "tensor",
    [
        STACK,
        STACK.transposed(),
        replace(STACK, order=(0, 2, 4, 1, 3, 5)),
        replace(Tensor("heads", (24, 10)).split(2, 4)[0], transposed_rows=2),
        Tensor("padded", (24, 10), padding=(4, 3)),
    ],
)
@pytest.mark.parametrize("rank", [0, 1])
def test_a_rank_reads_only_its_own_rows(tensor, rank):
    def rows(source, is_own):
        return np.concatenate(
            [run.copy() for run, _, _ in read_runs(source, tensor, False, is_own)]
        )

    is_own, source = Split.evenly(tensor.rows, 2).mask(rank), CountingSource()
    np.testing.assert_array_equal(rows(source, is_own), rows(RandomSource(), None)[is_own])
    assert source.rows_read <= 14


def test_a_request_keeps_its_settings_on_the_wire_and_loses_its_texts():
    params = SamplingParams(
        **dict.fromkeys(("temperature", "top_p", "min_p", "repetition_penalty"), np.float32(0.3)),
        **dict.fromkeys(("presence_penalty", "frequency_penalty", "prompt_logprobs"), 1),
        **dict.fromkeys(("top_k", "min_tokens", "max_tokens", "logprobs"), 10**30),
        logit_bias={np.int64(4): np.float64(2)},
        logprob_token_ids={5},
        stop="secret\ud800",
    )
    request = EngineRequest(1, [7, 8], params, 9, frozenset([2]), 2**64 - 1, cache_salt="secret")
    chunk = Chunk(0, 0, 2, True, range(1, 2), admission=Admission(request, (7, 8)))
    message = OrderWriter().write(Submit(Step((chunk,)), {0: [b"mask"]}))
    step, masks = OrderReader().read(message)
    assert (step.chunks[0]._replace(admission=chunk.admission), masks) == (chunk, {0: [b"mask"]})
    theirs = encode_settings(step.chunks[0].admission.request, 50)
    assert theirs.tolist() == encode_settings(request, 50).tolist()
    assert b"secret" not in message


def test_ranks_take_numa_nodes_or_their_halves():
    nodes = [[0, 1, 4, 5], [2, 3, 6, 7]]
    assert [Share(rank, 4, 2).nodes(nodes) for rank in range(4)] == [[node] for node in nodes * 2]
    assert [Share(rank, 4, 4).nodes(nodes) for rank in (1, 2)] == [[[4, 5]], [[2, 3]]]
    assert (Share().nodes(nodes), Share(1, 2, 2).nodes(nodes[:1])) == (nodes, [])


@pytest.fixture(scope="module")
def part(tmp_path_factory):
    """Gives what one rank of a usual Llama declares."""
    sizes = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 32, "num_hidden_layers": 8}
    folder = save_tiny_checkpoint(tmp_path_factory.mktemp("even"), "qwen3", **sizes)

    def declared(layout, rank=0):
        config = replace(EngineConfig.from_flags(folder, **flags_of(layout)), local_rank=rank)
        return declare_part(config, locate_checkpoint(config))

    return declared


@pytest.mark.parametrize("layout", ["tp2", "pp2"])
@pytest.mark.parametrize("rank", [0, 1])
def test_each_of_two_ranks_holds_about_half(part, layout, rank):
    whole, own = part("tp1"), part(layout, rank)
    assert own.weight_bytes < 0.6 * whole.weight_bytes
    assert own.costs.block_bytes[None] == whole.costs.block_bytes[None] / 2


def test_a_usual_layer_has_four_collectives(part):
    names = [launch.name for launch in part("tp2").probe(0).target.recorder.eager(1).launches]
    assert (names.count("AllGather"), names.count("GatherOwned")) == (4 * 8 + 1, 1)
    assert "Concatenate" not in names and "Glu" not in names and "Rope" not in names
