"""Packed and quantized weights."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from ritorno.checkpoint.schemes.float8 import CODE_VALUES
from ritorno.devices.base.matrices import allocate_matrix
from ritorno.ir.buffers import DType, WeightFormat
from ritorno.ir.launch import Activation
from ritorno.ir.ops.route import RouterSpec
from tests.support import reference
from tests.support.device import CUDA, Device

PACKED, FP8, INT8, INT4 = (WeightFormat[name] for name in ("PACKED", "FP8", "INT8", "INT4"))
WIDE = WeightFormat.INT8_WIDE


def encoded(device, values, format, gated=False, scales=None):
    """`values` may have a matrix for each expert. None if they do not pack."""
    experts, rows, inputs = values.reshape(-1, *values.shape[-2:]).shape
    dtype = DType.BFLOAT16 if format is PACKED else device.dtype
    backend = device.backend
    matrix = allocate_matrix(backend, rows // (1 + gated), inputs, dtype, gated, experts, format)
    for number, own in enumerate(values.reshape(experts, rows, inputs)):
        if not backend.encode_matrix(
            matrix.expert(number), device.matrix(own, dtype, gated), scales
        ):
            return None
    return matrix


def multiply(device, source, matrix):
    buffer = device.live(source)
    return device.run(lambda ops: ops.linear(buffer, matrix))


def stored(device, matrix):
    tokens = device.live(np.arange(matrix.outputs), DType.INT32)
    return device.run(lambda ops: ops.embed(tokens, matrix))


def with_misses(values):
    values = values.copy()
    values[0, 0], values[0, 1], values[-1, -1], values[-2, 0] = 0, -1e-20, 1e-30, -0.0
    values[3, 17], values[5, 1290 % values.shape[1]] = 3e7, 1e-12
    values[7, 770 % values.shape[1]] = 1e-15  # Just past the first cut of 1,400 inputs.
    return values


@pytest.mark.parametrize(("outputs", "inputs", "gated"), [(301, 151, False), (150, 1400, True)])
def test_packed_products_are_the_same_bits_as_plain(
    instruction_set, normal, outputs, inputs, gated
):
    device, weight = Device(instruction_set, 2), with_misses(normal(outputs, inputs))
    packed, source = encoded(device, weight, PACKED, gated), normal(140, inputs)
    expected = multiply(device, source, device.matrix(weight, DType.BFLOAT16, gated))
    for count in [*range(1, 14), 17, 33, 140]:
        assert_array_equal(multiply(device, source[:count], packed), expected[:count])


@pytest.mark.parametrize("scale", [1, 1e-33, 1e30])
def test_packing_loses_nothing(instruction_set, normal, scale):
    device, table = Device(instruction_set), with_misses(normal(331, 137) * np.float32(scale))
    actual, expected = (
        stored(device, encoded(device, table, PACKED)),
        reference.rounded(table, DType.BFLOAT16),
    )
    is_normal = abs(expected) > 2e-38  # Arithmetic may flush the others to zero.
    assert_array_equal(actual * is_normal, expected * is_normal)


def test_a_sparse_matrix_does_not_pack(instruction_set, normal):
    weight = normal(64, 256) * (np.arange(256) % 2)
    assert encoded(Device(instruction_set), weight, PACKED) is None


@pytest.mark.parametrize(("format", "levels"), [(INT8, 127), (WIDE, 127), (INT4, 7)])
def test_integers_are_no_worse_than_rounding_each_group(instruction_set, normal, format, levels):
    # The groups' sizes differ widely, and one is all zeros.
    groups = normal(75, 5, format.group) * np.float32([0, 1e-6, 1, 30, 1e5])[:, None]
    device, weight = Device(instruction_set), groups.reshape(75, -1)
    errors = (stored(device, encoded(device, weight, format)) - weight).reshape(groups.shape)
    steps = abs(groups).max(2, keepdims=True) / levels
    assert (abs(errors) <= 1.4 * steps).all()
    assert (errors[:, 1:] ** 2 / steps[:, 1:] ** 2).mean() < (1 if format is WIDE else 0.85) / 12


@pytest.mark.parametrize("format", [INT8, WIDE, INT4])
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 1, 3), (13, 151, 47), (70, 1400, 77)])
def test_integer_products(instruction_set, normal, format, rows, inputs, outputs):
    device, source = Device(instruction_set), normal(rows, inputs)
    matrix = encoded(device, normal(outputs, inputs) / inputs**0.5, format)
    weight = stored(device, matrix).astype(np.float64)
    assert_allclose(multiply(device, source, matrix), source @ weight.T, atol=0.04)
    # These need no rounding, so the sums are exact.
    source = np.clip(np.round(source * 30), -63, 63)
    source[:, ::32], source[:, 1::32] = 127, -127
    assert_allclose(multiply(device, source, matrix), source @ weight.T, atol=5e-4)


@pytest.mark.parametrize("format", [INT8, WIDE, INT4])
def test_the_largest_integers_do_not_overflow(instruction_set, format):
    device, weight = Device(instruction_set), np.float32([[1] * 64, [-1] * 64, [-1] * 64])
    weight[2, ::32] = 1.001  # So that the others take the highest code.
    source, matrix = np.float32([[1] * 64, [-1] * 64]), encoded(device, weight, format)
    assert_allclose(multiply(device, source, matrix), source @ stored(device, matrix).T, rtol=0.02)


@pytest.mark.parametrize("format", [FP8, INT8, WIDE, INT4])
def test_a_row_has_the_same_bits_in_any_batch(instruction_set, normal, format):
    device, source = Device(instruction_set, 2), normal(140, 1400)
    source[1, 40], source[2] = np.nan, 0
    matrix = encoded(device, normal(150, 1400), format, gated=True)
    whole = multiply(device, source, matrix)
    assert (
        np.isnan(whole).any(1).tolist()
        == np.isnan(whole).all(1).tolist()
        == [row == 1 for row in range(140)]
    )
    for count in range(1, 14):
        assert_array_equal(multiply(device, source[-count:], matrix), whole[-count:])


@pytest.mark.parametrize("rows", [1, 3, 15])
def test_fp8_experts_match_the_reference(device, normal, rows):
    weights, source = (
        device.rounded(normal(3, 74, 300) * np.linspace(0.001, 0.1, 300)),
        normal(rows, 300),
    )
    matrix, logits = encoded(device, weights, FP8, gated=True), normal(rows, 3)
    buffers = device.live(source), device.live(logits)
    out = device.run(
        lambda ops: ops.glu(
            ops.grouped_linear(buffers[0], ops.route(buffers[1], RouterSpec(1)), matrix),
            Activation.SILU,
        )
    )
    expected = [
        reference.linear(
            row[None], reference.through_fp8(weights[chosen]), 0, 0, True, Activation.SILU
        )[0]
        for row, chosen in zip(source, logits.argmax(1), strict=True)
    ]
    tolerance = 3e-2 if "bf16" in device.backend.description else 1e-4
    device.assert_close(out, expected, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("has_fp8", [True, False], ids=["converted", "decoded"])
@pytest.mark.parametrize(("rows", "inputs"), [(1, 1100), (20, 1024), (70, 130), (260, 128)])
def test_fp8_products_of_any_rows_match_the_reference(device, normal, rows, inputs, has_fp8):
    if device.is_cuda:
        queue = device.backend._queue
        queue.gpu = queue.gpu if has_fp8 else replace(queue.gpu, capability=80)
    source, weight, bias = normal(rows, inputs), normal(74, inputs) / 32, normal(1, 74)
    buffers = device.live(source), encoded(device, weight, FP8, gated=True), device.upload(bias)

    out = device.run(lambda ops: ops.glu(ops.linear(*buffers), Activation.SILU))

    exact = reference.through_fp8(weight)
    expected = reference.linear(source, exact, bias, 0, True, Activation.SILU)
    tolerance = 3e-2 if "bf16" in device.backend.description else 1e-4
    device.assert_close(out, expected, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("name", CUDA)
@pytest.mark.parametrize(("rows", "inputs"), [(20, 256), (70, 1100), (260, 128)])
@pytest.mark.parametrize("experts", [0, 2])
def test_many_rows_are_rounded_to_fp8_where_that_is_allowed(name, normal, rows, inputs, experts):
    device = Device(name, dtype=DType.BFLOAT16)
    scales = np.geomspace(1e-3, 1e3, rows)[:, None]
    source = device.rounded(normal(rows, inputs * max(experts, 1)) * scales)
    weights = device.rounded(normal(max(experts, 1), 74, inputs) / inputs**0.5)
    buffer, matrix = device.live(source), encoded(device, weights, FP8)
    matrix.allows_fp8_inputs = True

    out = device.run(
        lambda ops: (
            ops.grouped_linear(buffer, None, matrix) if experts else ops.linear(buffer, matrix)
        )
    )

    def error_from(source):
        parts = zip(np.split(source, len(weights), 1), weights, strict=True)
        expected = np.hstack([part @ reference.through_fp8(weight).T for part, weight in parts])
        return np.sqrt(np.mean(np.square((out - expected) / scales)))

    rounded = reference.through_fp8(source, inputs)
    near, far = (rounded, source) if rows > 64 else (source, rounded)
    assert error_from(near) < 0.008 < 0.02 < error_from(far)


def test_every_fp8_code_keeps_its_value_and_its_scale(device, normal):
    codes, scales = np.tile(np.nan_to_num(CODE_VALUES), (19, 1)), normal(19, 2)
    matrix = encoded(device, codes.astype(np.float32), FP8, scales=scales)
    expected = codes * np.repeat(scales, 128, axis=1)
    assert_array_equal(multiply(device, np.eye(256), matrix).T, device.rounded(expected))
    if not device.is_cuda:
        assert_array_equal(stored(device, matrix), expected)
