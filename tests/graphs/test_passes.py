"""Passes leave fewer launches, and on a CPU change no bit."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from ritorno.graphs.plan import GraphKey, Kind
from ritorno.ir.buffers import DType
from ritorno.ir.launch import Activation
from ritorno.ir.ops.rope import Rotation
from tests.support import sampled
from tests.support.checkpoints import random_prompt
from tests.support.device import Device
from tests.support.models import DISTINCT_FAMILIES, exact, fingerprints, small_llm
from tests.support.vision import VISION_FAMILIES, asking, picture

WIDTH = 20


def launches(llm, size=64):
    return llm._engine.runner.executor.graphs[GraphKey(Kind.MIXED, size)].launches


@pytest.mark.parametrize("dtype", sampled(["bfloat16", "float32"], 2))
@pytest.mark.parametrize("family", DISTINCT_FAMILIES)
def test_a_family_gives_the_same_bits_with_passes_on_and_off(tiny_family, family, dtype):
    fused, plain = (
        small_llm(tiny_family(family), dtype=dtype, compilation_config={"passes": passes})
        for passes in (True, False)
    )

    def replies(llm):
        results = llm.generate(
            [random_prompt(1), random_prompt(70)], [exact(), exact(prompt_logprobs=9)]
        )
        if family in VISION_FAMILIES:
            results += llm.chat(asking(picture(80, 56)), exact())
        return fingerprints(results)

    assert replies(fused) == replies(plain)
    assert len(launches(fused)) < len(launches(plain))


def test_a_llama_layer_is_eight_launches_and_the_last_mlp_sees_only_output_rows(tiny):
    recorded = launches(small_llm(tiny))
    attention = ["RmsNorm", "Linear", "RopeAndCache", "PagedAttention"]
    rest = ["Linear", "RmsNorm", "Linear", "Linear"]
    assert [launch.name for launch in recorded] == [
        *("Lookup", "RopeAngles", "Embed"),
        *attention,
        *rest,
        *attention,
        *("Gather", "Gather"),
        *rest,
        *("RmsNorm", "Linear", "Sample"),
    ]
    counts = Counter(launch.out.live.total.start_bytes for launch in recorded[-9:])
    assert list(counts.values()) == [9]
    assert recorded[-10].out.live.total.start_bytes not in counts


OPS = {
    "linear": lambda ops, own, x, y: ops.linear(x, own["plain"]),
    "biased": lambda ops, own, x, y: ops.linear(x, own["plain"], own["vector"]),
    "glu": lambda ops, own, x, y: ops.glu(ops.linear(x, own["gated"]), Activation.GELU),
    "halves": lambda ops, own, x, y: ops.add(
        *ops.linear(x, own["gated"]).split_columns(WIDTH, WIDTH)
    ),
    "add": lambda ops, own, x, y: ops.add(x, y),
    "shift": lambda ops, own, x, y: ops.add(x, own["vector"]),
    "multiply": lambda ops, own, x, y: ops.multiply(x, y),
    "weigh": lambda ops, own, x, y: ops.multiply(x, own["vector"]),
    "scale": lambda ops, own, x, y: ops.scale(x, 0.3),
    "silu": lambda ops, own, x, y: ops.activate(x, Activation.SILU),
    "sigmoid": lambda ops, own, x, y: ops.activate(x, Activation.SIGMOID),
    "norm": lambda ops, own, x, y: ops.rms_norm(x, own["vector"], 0.01),
    "rope": lambda ops, own, x, y: ops.rope(x, Rotation(y), WIDTH),
}
ages = st.sampled_from([0, 0, 0, 1, 2, 5])


@settings(max_examples=400)
@given(st.lists(st.tuples(st.sampled_from(sorted(OPS)), ages, ages), min_size=1, max_size=9))
def test_no_list_of_ops_changes_by_a_bit(program):
    device, rng = Device(threads=1), np.random.default_rng(0)
    source, rows = device.live(rng.standard_normal((7, WIDTH))), device.live([6, 0, 3], DType.INT32)
    own = {
        "plain": device.matrix(rng.standard_normal((WIDTH, WIDTH)) / 4, DType.FLOAT32),
        "gated": device.matrix(rng.standard_normal((2 * WIDTH, WIDTH)) / 4, DType.FLOAT32, True),
        "vector": device.upload(rng.standard_normal((1, WIDTH))),
    }

    def trace(ops):
        made = [source]
        for name, *operand_ages in program:
            made.append(OPS[name](ops, own, *(made[-1 - age % len(made)] for age in operand_ages)))
        return ops.gather(made[-1], rows)

    assert_array_equal(device.capture(trace)(), device.capture(trace, passes=False)())


def test_layers_that_share_a_cache_see_only_the_rows_that_are_sampled(tiny_family):
    recorded = launches(small_llm(tiny_family("gemma4")))
    sampled = recorded[-1].out.live.total.start_bytes
    attentions = [op for op in recorded if op.name == "PagedAttention"]
    assert [op.out.live.total.start_bytes == sampled for op in attentions] == [
        False,
        True,
        True,
        True,
    ]
