import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from ritorno.devices.base.matrices import allocate_matrix
from ritorno.ir.buffers import DType
from ritorno.ir.launch import Activation
from ritorno.ir.ops.route import RouterSpec
from tests.support import reference


def routed(device, logits, choices, renormalize=True, vectors=(), **more):
    buffer, spec = device.live(logits), RouterSpec(choices, renormalize, **more)
    vectors = [device.upload(vector) for vector in vectors]
    words = device.run(lambda ops: ops.route(buffer, spec, *vectors))
    return words[:, :choices], words[:, choices:].view(np.float32)


def expert_matrix(device, values, dtype, gated=False):
    experts, rows, inputs = values.shape
    matrix = allocate_matrix(device.backend, rows // (1 + gated), inputs, dtype, gated, experts)
    for number, own in enumerate(values):
        device.backend.fill_matrix(matrix.expert(number), 0, own, DType.FLOAT32)
    return matrix


@pytest.mark.parametrize("renormalize", [False, True])
@pytest.mark.parametrize(("experts", "choices"), [(1, 1), (11, 11), (64, 6), (131, 8)])
def test_routing_matches_the_reference_and_ties_go_to_the_lowest(
    device, normal, experts, choices, renormalize
):
    logits = np.round(normal(19, experts) * 5)
    chosen, weights = routed(device, logits, choices, renormalize)
    expected = reference.route(logits, choices, renormalize)
    assert_array_equal(chosen, expected[0])
    assert_allclose(weights, expected[1], atol=1e-6)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_logits_that_are_not_finite_still_choose_real_experts(device, value):
    assert routed(device, np.full((1, 5), value), 5)[0].tolist() == [[0, 1, 2, 3, 4]]


@pytest.mark.parametrize("rows", [1, 7, 300])
def test_experts_match_the_reference_and_no_other_experts_weights_are_read(
    device, dtype, normal, rows
):
    rows = min(rows, 70) if device.is_interpreted else rows
    source, residual, logits = normal(rows, 50), normal(rows, 50), normal(rows, 11)
    logits[:, [0, 4, 10]], logits[:, 7] = -50, 5
    up, down = normal(11, 2 * 21, 50) / 7, normal(11, 50, 21) / 5
    up[[0, 4, 10]] = down[[0, 4, 10]] = np.nan
    matrices = expert_matrix(device, up, dtype, gated=True), expert_matrix(device, down, dtype)
    buffers = [device.live(values) for values in (source, logits, residual)]

    def mixture(ops):
        routing = ops.route(buffers[1], RouterSpec(3, renormalize=False))
        inner = ops.glu(ops.grouped_linear(buffers[0], routing, matrices[0]), Activation.SILU, 3)
        outputs = ops.grouped_linear(inner, routing, matrices[1])
        return ops.add(buffers[2], ops.scale(ops.combine_experts(outputs, routing), 0.7))

    up, down = reference.rounded(up, dtype), reference.rounded(down, dtype)
    expected = residual.astype(np.float64)
    for row, choices in enumerate(zip(*reference.route(logits, 3, False), strict=True)):
        for expert, weight in zip(*choices, strict=True):
            inner = reference.linear(
                source[row], up[expert], gated=True, activation=Activation.SILU
            )
            expected[row] += 0.7 * weight * reference.linear(inner, down[expert])
    fused = ["Route", "GroupedLinear", "GroupedLinear", "CombineExperts"]
    device.assert_close(device.run_fused(mixture, fused), expected, atol=device.tolerance(dtype))


@pytest.mark.parametrize(("experts", "groups", "top_groups"), [(11, 1, 1), (21, 3, 2), (256, 8, 4)])
def test_a_sigmoid_router_picks_by_bias_in_the_best_groups(
    device, normal, experts, groups, top_groups
):
    logits, bias, scales = normal(9, experts), normal(1, experts) / 3, normal(1, experts)
    grouping = {"groups": groups, "top_groups": top_groups}
    chosen, weights = routed(
        device, logits, 5, vectors=(bias, scales), is_sigmoid=True, sum_epsilon=0.1, **grouping
    )

    sigmoids = reference.ACTIVATIONS[Activation.SIGMOID](logits.astype(np.float64))
    scores = (sigmoids + bias).reshape(9, groups, -1)
    ranks = np.argsort(np.argsort(-np.sort(scores)[..., -2:].sum(-1)))
    scores[ranks >= top_groups] = -np.inf
    expected = np.argsort(-scores.reshape(9, -1))[:, :5]
    own = np.take_along_axis(sigmoids, expected, -1)
    assert_array_equal(chosen, expected)
    assert_allclose(weights, own / (own.sum(-1)[:, None] + 0.1) * scales[0][expected], atol=1e-5)


@pytest.mark.parametrize("rows", [1, 40])
def test_with_no_routing_each_expert_takes_its_own_columns_and_bias(device, dtype, normal, rows):
    source, values, bias = normal(rows, 5, 19), normal(5, 37, 19) / 5, normal(1, 5 * 37)
    buffer, matrix = device.live(source.reshape(rows, -1)), expert_matrix(device, values, dtype)
    bias_buffer = device.upload(bias)
    out = device.run(lambda ops: ops.grouped_linear(buffer, None, matrix, bias_buffer))
    expected = np.einsum("rei,eoi->reo", source, reference.rounded(values, dtype))
    device.assert_close(out, expected.reshape(rows, -1) + bias, atol=device.tolerance(dtype))
