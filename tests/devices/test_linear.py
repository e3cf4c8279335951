import numpy as np
import pytest
from numpy.testing import assert_array_equal

from ritorno.devices.base.matrices import allocate_matrix
from ritorno.ir.buffers import DType
from ritorno.ir.launch import Activation
from tests.support import reference
from tests.support.device import Device


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"),
    [(1, 1, 3), (1, 96, 331), (13, 151, 47), (31, 33, 64), (203, 2101, 277)],
)
def test_linear_matches_the_reference(device, dtype, normal, rows, inputs, outputs, gated):
    if device.is_interpreted and rows > 100:
        rows, inputs = 67, 201
    source, residual = normal(rows, inputs), normal(rows, outputs)
    weight = normal(outputs * (1 + gated), inputs) / inputs**0.5
    bias = normal(1, len(weight))
    matrix = device.matrix(weight, dtype, gated)
    buffers, added = (device.live(source), matrix, device.upload(bias)), device.live(residual)
    activation = Activation.SILU if gated else Activation.NONE

    def call(ops):
        sums = ops.linear(*buffers)
        return ops.add(ops.glu(sums, activation) if gated else sums, added)

    out = device.run_fused(call, ["Linear"])

    weight = reference.rounded(weight, dtype)
    expected = reference.linear(source, weight, bias, residual, gated, activation)
    device.assert_close(out, expected, atol=device.tolerance(dtype), rtol=device.tolerance(dtype))


@pytest.mark.parametrize("activation", Activation)
@pytest.mark.parametrize("gated", [False, True])
def test_a_bias_for_each_row_an_activation_and_a_scale(device, normal, activation, gated):
    source, residual, weight = normal(15, 20), normal(15, 37), normal(37 * (1 + gated), 20) / 4
    bias = device.rounded(normal(15, len(weight)) * np.linspace(0, 4, 15)[:, None])
    matrix = device.matrix(weight, device.dtype, gated)
    # As parts of one wider buffer.
    parts = device.live(np.hstack([source, bias, residual])).split_columns(20, len(weight), 37)

    def call(ops):
        sums = ops.add(ops.linear(parts[0], matrix), parts[1])
        activated = (ops.glu if gated else ops.activate)(sums, activation)
        return ops.add(parts[2], ops.scale(activated, 0.3))

    # With no activation between them, one launch could not round the two sums as they are written.
    out = device.run_fused(call, ["Linear"] if gated or activation else ["Linear", "Scale", "Add"])

    expected = reference.linear(source, weight, bias, residual, gated, activation, 0.3)
    device.assert_close(out, expected, atol=1e-5, rtol=1e-5)


def test_a_row_has_the_same_bits_in_any_batch_and_on_any_threads(instruction_set, dtype, normal):
    source, weight = normal(210, 1100), normal(150, 1100)

    def multiply(rows, threads):
        device = Device(instruction_set, threads)
        buffer, matrix = device.live(rows), device.matrix(weight, dtype, gated=True)
        return device.run(lambda ops: ops.linear(buffer, matrix))

    whole = multiply(source, 1)
    for count in [*range(1, 15), 17, 25, 33, 97]:
        assert_array_equal(multiply(source[-count:], 1 + count % 4), whole[-count:])


def test_embed_returns_the_weights_rounded_to_nearest_even(device, dtype, normal):
    table = normal(331, 37) * np.float32(10.0) ** np.linspace(-9, 4, 37, dtype=np.float32)
    table[5, :4] = [1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, 1 + 3 * 2**-11]  # Ties.
    tokens, matrix = device.live(np.arange(331)[::-1], DType.INT32), device.matrix(table, dtype)

    out = device.run(lambda ops: ops.embed(tokens, matrix))

    assert_array_equal(out, reference.rounded(table, dtype)[::-1])


def test_every_float16_widens_exactly(device):
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16).reshape(256, 256)
    matrix = allocate_matrix(device.backend, 256, 256, DType.FLOAT32, gated=False)
    device.backend.fill_matrix(matrix, 0, halves, DType.FLOAT16)
    tokens = device.live(np.arange(256), DType.INT32)

    assert_array_equal(device.run(lambda ops: ops.embed(tokens, matrix)), device.rounded(halves))


def test_a_wrong_shape_is_refused_before_any_kernel_sees_it(normal):
    device = Device()
    source, matrix = device.live(normal(2, 8)), device.matrix(normal(6, 9), DType.FLOAT32)
    with pytest.raises(ValueError, match="expected 5 x 9 float32, got 5 x 8"):
        device.run(lambda ops: ops.linear(source, matrix))
    with pytest.raises(ValueError, match="do not fit at row 5"):
        device.backend.fill_matrix(matrix, 5, normal(2, 9), DType.FLOAT32)
