import pytest

from ritorno.core.graph_config import GraphConfig, GraphMode
from ritorno.graphs.dispatch import StepShape, choose
from ritorno.graphs.plan import Fallback, GraphKey, Kind, StepLimits, make_plan
from ritorno.ir.launch import Support

DECODE, MIXED = Kind.DECODE, Kind.MIXED


def plan(sequences=64, tokens=512, drafts=0, support=Support.ALWAYS, **config):
    return make_plan(GraphConfig(**config), StepLimits(sequences, tokens, drafts), support)


def test_the_default_list():
    sizes = plan().sizes
    assert sizes[DECODE] == (1, 2, 4, 8, 16, 24, 32, 40, 48, 56, 64)
    assert sizes[MIXED] == (1, 2, 4, *range(8, 129, 8), *range(144, 257, 16), *range(288, 513, 32))


def test_the_largest_possible_step_ends_the_list():
    assert plan(sequences=13).sizes[DECODE] == (1, 2, 4, 8, 13)
    assert plan(sequences=13, drafts=2).sizes[DECODE][-2:] == (32, 39)
    assert plan(tokens=21).sizes == dict.fromkeys((DECODE, MIXED), (1, 2, 4, 8, 16, 21))
    assert plan(sequences=1024, tokens=8192).sizes[DECODE][-1] == 512


def test_a_larger_cap_continues_by_256():
    sizes = plan(tokens=8192, max_capture_size=1600).sizes[MIXED]
    assert sizes[-5:] == (992, 1024, 1280, 1536, 1600)


def test_given_sizes_are_sorted_deduplicated_and_clipped_for_each_kind():
    sizes = plan(sequences=13, tokens=1000, capture_sizes=(900, 3, 20, 3)).sizes
    assert sizes == {DECODE: (3, 13), MIXED: (3, 20, 900)}


@pytest.mark.parametrize(
    ("wanted", "support", "drafts", "mode"),
    [
        (None, "ALWAYS", 0, "FULL"),
        (None, "UNIFORM_BATCH", 2, "FULL_AND_PIECEWISE"),
        (None, "UNIFORM_SINGLE_TOKEN_DECODE", 0, "FULL_AND_PIECEWISE"),
        (None, "UNIFORM_SINGLE_TOKEN_DECODE", 2, "PIECEWISE"),
        ("FULL", "NEVER", 0, "PIECEWISE"),
        ("FULL_AND_PIECEWISE", "NEVER", 0, "PIECEWISE"),
        ("FULL_DECODE_ONLY", "UNIFORM_SINGLE_TOKEN_DECODE", 0, "FULL_DECODE_ONLY"),
        ("FULL_DECODE_ONLY", "NEVER", 0, "NONE"),
        ("PIECEWISE", "ALWAYS", 0, "PIECEWISE"),
    ],
)
def test_a_mode_steps_down_to_what_the_ops_support(wanted, support, drafts, mode):
    assert (
        plan(drafts=drafts, support=Support[support], mode=wanted and GraphMode(wanted)).mode
        == mode
    )


@pytest.mark.parametrize(
    ("config", "step", "choice"),
    [
        ({}, (DECODE, 5), GraphKey(DECODE, 8)),
        ({}, (MIXED, 1), GraphKey(MIXED, 1)),
        ({}, (MIXED, 256, 256), GraphKey(MIXED, 256)),
        ({}, (MIXED, 257, 256), Fallback.LONG_PREFILL),
        ({"max_capture_size": 100}, (MIXED, 5, 96), Fallback.LONG_PREFILL),
        ({"max_capture_size": 100, "prefill_limit": 200}, (MIXED, 5, 96), GraphKey(MIXED, 8)),
        ({"prefill_limit": 0}, (DECODE, 64), GraphKey(DECODE, 64)),
        ({"capture_sizes": (4,)}, (DECODE, 5), Fallback.TOO_MANY_TOKENS),
        ({"mode": GraphMode.NONE}, (DECODE, 1), Fallback.DISABLED),
        ({"mode": GraphMode.FULL_DECODE_ONLY}, (MIXED, 1), Fallback.MODE),
        ({"only_prefill": True}, (DECODE, 1), Fallback.MODE),
        (
            {"mode": GraphMode.FULL_DECODE_ONLY, "support": Support.NEVER},
            (DECODE, 1),
            Fallback.UNSUPPORTED_OP,
        ),
    ],
)
def test_a_step_takes_the_smallest_graph_that_holds_it_or_has_a_reason(config, step, choice):
    assert choose(StepShape(*step), plan(**config)) == choice
