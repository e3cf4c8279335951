"""The formats that hold a checkpoint's own codes."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from ritorno.checkpoint.gguf.blocks import FORMATS, codes_and_fields
from ritorno.checkpoint.tensors import QuantizedRows
from ritorno.devices.base.matrices import allocate_matrix
from ritorno.ir.buffers import DType, Groups, WeightFormat
from ritorno.ir.coded import FORMS as LAYOUTS
from ritorno.ir.coded import scalings_of
from ritorno.ir.launch import Activation
from ritorno.ir.ops.route import RouterSpec
from tests.support import reference
from tests.support.device import Device
from tests.support.gguf_blocks import QUANTIZED, random_blocks

FORMS = {
    "uint4 by 32": (WeightFormat.UINT4, Groups(32)),
    "uint4 by 96, permuted": (WeightFormat.UINT4, Groups(96, is_permuted=True)),
    "uint8 by 128": (WeightFormat.UINT8, Groups(128)),
    **{type.name: (format, Groups(format.group)) for type, format in FORMATS.items()},
}
every_form = pytest.mark.parametrize("form", FORMS)


def width(form, inputs):
    """The least from `inputs` on that the form's files can have."""
    block = {"NVFP4": 64, "MXFP4": 32}.get(form, FORMS[form][0].group or 1)
    return inputs + -inputs % block


def _integers(form, rows, inputs, rng):
    (format, groups), levels = FORMS[form], 256 if "uint8" in form else 16
    numbers = np.arange(inputs) // groups.size
    codes = rng.integers(levels, size=(rows, inputs), dtype=np.uint8)
    codes[0] = levels - 1
    scales = rng.integers(-15, 16, (rows, numbers[-1] + 1)) / (16 * levels)
    zeros = rng.integers(levels + 1, size=scales.shape)
    fields = QuantizedRows(codes, None, scales, groups.size, zeros).scalings(format)[:, 2:]
    return codes, fields, (codes - zeros[:, numbers]) * scales[:, numbers]


def _blocks(form, rows, inputs, rng):
    (data, type), values = random_blocks(form, (rows, inputs), rng.integers(99))
    codes, fields = codes_and_fields(data, type)
    return codes, fields, values


def coded(device, form, rows, inputs, experts=1, gated=False):
    """A matrix of random codes, and its values."""
    (format, groups), rng, all_values = FORMS[form], np.random.default_rng(0), []
    shape = rows // (1 + gated), inputs, device.dtype, gated, experts
    matrix = allocate_matrix(device.backend, *shape, format, groups)
    for expert in range(experts):
        codes, fields, values = (_blocks if form in QUANTIZED else _integers)(
            form, rows, inputs, rng
        )
        factors = rng.uniform(0.5, 1, (rows, 1)).astype(np.float32) / 4
        order = rng.permutation(inputs) if groups.is_permuted else None
        scalings = scalings_of(format, factors, fields)
        for part in (slice(0, rows // 3), slice(rows // 3, rows)):
            own = codes[part], scalings[part]
            device.backend.fill_codes(matrix.expert(expert), part.start, *own, order)
        values = values.astype(np.float32) * factors
        all_values.append(values if order is None else values[:, np.argsort(order)])
    return matrix, np.array(all_values)


def whole_numbers(normal, form, rows, inputs):
    """Inputs that a CPU's rounding to 8 bits leaves as they are, in any order."""
    if FORMS[form][1].is_permuted:
        return np.sign(normal(rows, inputs))
    source = np.clip(np.round(normal(rows, inputs) * 30), -63, 63)
    source[:, ::32], source[:, 1::32] = 127, -127
    return source / 64


def multiply(device, source, matrix):
    buffer = device.live(source)
    return device.run(lambda ops: ops.linear(buffer, matrix))


@every_form
def test_the_values_read_back_exactly(device, form):
    matrix, (values,) = coded(device, form, 75, width(form, 270))
    chosen = np.arange(75).reshape(25, 3)[:: 13 if device.is_interpreted else 1]
    tokens = device.live(chosen, DType.INT32)
    rows = device.run(lambda ops: ops.table_rows(tokens, matrix))
    assert_array_equal(rows, device.rounded(values[chosen].reshape(len(chosen), -1)))


@every_form
def test_products_match_the_reference(device, normal, form):
    inputs = width(form, 151 if device.is_interpreted else 1400)
    matrix, (values,) = coded(device, form, 47, inputs)
    for rows in (3,) if device.is_interpreted else (1, 70):
        source = whole_numbers(normal, form, rows, inputs)
        device.assert_close(multiply(device, source, matrix), source @ values.T, atol=1e-4)


@pytest.mark.parametrize("form", ["uint4 by 96, permuted", "Q5_K", "MXFP4"])
def test_each_expert_has_its_own_scales_and_order(device, normal, form):
    matrix, values = coded(device, form, 74, width(form, 160), experts=3, gated=True)
    source, logits = whole_numbers(normal, form, 9, matrix.inputs), normal(9, 3)
    inputs, choices = device.live(source), device.live(logits)

    def call(ops):
        routing = ops.route(choices, RouterSpec(1))
        return ops.glu(ops.grouped_linear(inputs, routing, matrix), Activation.SILU)

    expected = [
        reference.linear(row, values[chosen], gated=True, activation=Activation.SILU)
        for row, chosen in zip(source, logits.argmax(1), strict=True)
    ]
    device.assert_close(device.run(call), expected, atol=1e-4)


@every_form
def test_the_largest_codes_do_not_overflow(instruction_set, form):
    device, (format, groups) = Device(instruction_set), FORMS[form]
    levels = 1 << LAYOUTS[format].code_bits
    _, fields, _ = (_blocks if form in QUANTIZED else _integers)(
        form, levels, 256, np.random.default_rng(0)
    )
    matrix = allocate_matrix(device.backend, levels, 256, device.dtype, False, 1, format, groups)
    codes = np.arange(levels, dtype=np.uint8).repeat(256).reshape(levels, 256)
    order = np.arange(256) if groups.is_permuted else None
    device.backend.fill_codes(matrix, 0, codes, scalings_of(format, 1, fields), order)
    tokens, source = (
        device.live(np.arange(levels), DType.INT32),
        np.float32([[1] * 256, [-1] * 256]),
    )
    values = device.run(lambda ops: ops.embed(tokens, matrix))
    assert_allclose(multiply(device, source, matrix), source @ values.T, rtol=0.02, atol=0.02)


@every_form
def test_a_row_has_the_same_bits_in_any_batch(instruction_set, normal, form):
    device, source = Device(instruction_set, 2), normal(140, width(form, 1400))
    source[1, 40] = np.nan
    matrix, (values,) = coded(device, form, 70, source.shape[1], gated=True)
    whole = multiply(device, source, matrix)
    assert np.isnan(whole[1]).all()
    assert_allclose(whole[2:], source[2:] @ values.T, atol=0.1)
    for count in range(1, 14):
        assert_array_equal(multiply(device, source[-count:], matrix), whole[-count:])


@pytest.mark.parametrize(
    ("format", "most_error"),
    [(WeightFormat.Q4_K, 0.072), (WeightFormat.Q5_K, 0.035), (WeightFormat.Q6_1, 0.0175)],
)
def test_rounding_to_a_k_format_beats_rounding_to_the_range(
    instruction_set, normal, format, most_error
):
    """Evenly spaced from the least of 32 normal values to the greatest, 16 codes err by 0.078."""
    device, values = Device(instruction_set), normal(70, 330) / 50
    values[1], values[2], values[3, 300] = 0, np.abs(values[2]), np.nan
    matrix = allocate_matrix(device.backend, 70, 330, DType.FLOAT32, False, 1, format, Groups(256))
    device.backend.encode_matrix(matrix, device.matrix(values, DType.FLOAT32))
    tokens = device.live(np.arange(70), DType.INT32)
    stored = device.run(lambda ops: ops.embed(tokens, matrix))
    assert not stored[1].any()
    assert np.isnan(stored[3, 300])
    for rows in (slice(4, None), 2):
        assert 50 * np.sqrt(np.mean(np.square(stored[rows] - values[rows]))) < most_error
