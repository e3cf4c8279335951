import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from ritorno.ir.buffers import CacheShape, DType
from ritorno.ir.host_arrays import HOST_DTYPES
from ritorno.ir.launch import Activation
from ritorno.ir.ops.clamped_glu import Clamping
from ritorno.ir.ops.hash_ngrams import NgramHashing
from ritorno.ir.ops.rope import Rotation
from tests.support import reference


@pytest.mark.parametrize("width", [1, 24, 97])
def test_rms_norm_matches_the_reference(device, normal, width):
    rows, weight = normal(21, width), normal(1, width)
    buffers = device.live(rows), device.upload(weight)
    out = device.run(lambda ops: ops.rms_norm(*buffers, 0.01))
    device.assert_close(out, reference.rms_norm(rows, weight, 0.01), atol=1e-5)


def test_a_gated_norm_gates_first_and_norms_each_group(device, normal):
    rows, gate, weight = normal(21, 57), 4 * normal(21, 57), normal(1, 57)
    source, gate_buffer, weight_buffer = device.live(rows), device.live(gate), device.upload(weight)

    def call(ops):
        gated = ops.multiply(source, ops.activate(gate_buffer, Activation.SILU))
        return ops.rms_norm(gated, weight_buffer, 0.01, groups=3)

    out = device.run_fused(call, ["RmsNorm"])
    groups = (rows * reference.silu(gate)).reshape(21, 3, 19)
    device.assert_close(
        out, reference.rms_norm(groups, 1, 0.01).reshape(21, 57) * weight, atol=1e-5
    )


def test_concatenate_puts_rows_side_by_side(device, normal):
    rows = normal(9, 12)
    left, _, right = device.live(rows).split_columns(7, 2, 3)
    out = device.run(lambda ops: ops.concatenate(right, left))
    assert_array_equal(out, np.hstack([rows[:, 9:], rows[:, :7]]))


def test_layer_norm_matches_the_reference(device, normal):
    rows, weight, bias = device.rounded(normal(21, 37) + 30), normal(1, 37), normal(1, 37)
    buffers = device.live(rows), device.upload(weight), device.upload(bias)
    out = device.run(lambda ops: ops.layer_norm(*buffers, 0.01))
    centred = rows - rows.mean(1, keepdims=True, dtype=np.float64)
    device.assert_close(out, reference.rms_norm(centred, weight, 0.01) + bias, atol=1e-4)


def test_bytes_are_scaled_column_by_column(device, normal):
    values, scales, offsets = np.arange(259).reshape(7, 37) % 256, normal(1, 37), normal(1, 37)
    buffers = device.live(values, DType.BYTE), device.upload(scales), device.upload(offsets)
    out = device.run(lambda ops: ops.scale_bytes(*buffers))
    device.assert_close(out, values * scales + offsets, atol=1e-4)


def test_scatter_writes_the_rows_that_embed_takes_in_place_of_tokens(device, normal):
    rows, table, cache = normal(3, 9), normal(5, 9), device.backend.allocate(4, 9, device.dtype)
    source, targets = device.live(rows), device.live([2, -1, 0], DType.INT32)
    tokens, overrides = (device.live(ids, DType.INT32) for ids in ([4, 4, 1], [0, -1, 2]))
    matrix = device.matrix(table, device.dtype)

    def call(ops):
        ops.scatter(source, targets, cache)
        return ops.gather(cache, overrides, otherwise=ops.scale(ops.embed(tokens, matrix), 2))

    assert_array_equal(device.run(call), [rows[2], 2 * table[4], rows[0]])
    assert not device.backend.read(cache)()[[1, 3]].any()


def test_gather_picks_rows(device, normal):
    rows, indices = normal(9, 7), [8, 0, 0, 3]
    buffers = device.live(rows), device.live(indices, DType.INT32)
    assert_array_equal(device.run(lambda ops: ops.gather(*buffers)), rows[indices])


def test_lookup_picks_cells(device):
    table = device.integers(np.arange(12).reshape(3, 4))
    rows, columns = device.live([2, 0], DType.INT32), device.live([1, 3], DType.INT32)
    assert device.run(lambda ops: ops.lookup(table, rows, columns)).tolist() == [[9], [3]]


def test_rope_angles_stay_accurate_at_a_million_positions(device):
    positions, frequencies = [0, 1, 4097, 2**20], 10000.0 ** -np.linspace(0, 1, 12)
    buffers = device.live(positions, DType.INT32), device.upload([frequencies])
    out = device.run(lambda ops: ops.rope_angles(*buffers, 1.25))
    assert_allclose(out, reference.rope_angles(positions, frequencies, 1.25), atol=1e-6)


@pytest.mark.parametrize("turned", [24, 10])
@pytest.mark.parametrize("interleaved", [False, True])
def test_queries_are_normed_and_rotated_and_a_negative_slot_writes_nothing(
    device, dtype, normal, turned, interleaved
):
    heads, angles, norm = normal(5, 10, 24), normal(5, turned), normal(1, 24)
    cache = device.backend.allocate_cache(CacheShape(2, 24, 24), 4, 16, dtype)
    norms, rotation = (
        map(device.upload, (norm, normal(1, 24))),
        Rotation(device.live(angles, DType.FLOAT32), interleaved),
    )
    (query_norm, key_norm), slots = norms, device.live([16, -1, 31, -1, 20], DType.INT32)
    queries, keys, values = device.live(heads.reshape(5, -1)).split_columns(144, 48, 48)

    def call(ops):
        turned_queries = ops.rope(ops.rms_norm(queries, query_norm, 1e-3, 6), rotation, 24)
        turned_keys = ops.rope(ops.rms_norm(keys, key_norm, 1e-3, 2), rotation, 24)
        ops.store_kv(turned_keys, values, slots, cache)
        return turned_queries

    out = device.run_fused(call, ["RopeAndCache"])

    order = [*range(0, turned, 2), *range(1, turned, 2), *range(turned, 24)]
    normed = reference.rms_norm(heads[:, :6], norm, 1e-3)[
        ..., order if interleaved else slice(None)
    ]
    device.assert_close(out, reference.rotate(normed, angles).reshape(5, -1), atol=1e-5)
    assert device.backend.read(cache.blocks)().any(axis=1).tolist() == [False, True, False, False]


@pytest.mark.parametrize("operand_shape", [(9, 37), (9, 1), (1, 37)], ids=str)
def test_an_operand_may_be_whole_a_column_or_a_vector_of_weights(device, normal, operand_shape):
    rows, factor, addend = normal(9, 37), normal(*operand_shape), normal(operand_shape[0], 37)
    buffers = (
        device.live(rows),
        *map(device.live if len(factor) > 1 else device.upload, (factor, addend)),
    )
    out = device.run(lambda ops: ops.add(ops.multiply(*buffers[:2]), buffers[2]))
    device.assert_close(out, rows * factor + addend, atol=1e-5)


def test_a_soft_cap_bends_large_values_and_keeps_small_ones(device, normal):
    rows = normal(9, 37) * np.float32(10.0) ** np.arange(-4, 5)[:, None]
    source = device.live(rows)
    device.assert_close(
        device.run(lambda ops: ops.soft_cap(source, 30)), 30 * np.tanh(rows / 30), atol=2e-5
    )


@pytest.mark.parametrize("column", [0, 15, 16, 36])
def test_a_checksum_changes_with_any_word_of_its_own_row(device, column):
    buffer = device.integers(np.zeros((3, 37)))
    before = device.backend.checksum_rows(buffer)
    device.backend.write(buffer, np.array([-(2**31)]), 1, column)
    assert (device.backend.checksum_rows(buffer) != before).tolist() == [False, True, False]


def test_many_small_writes_land_in_their_order(device):
    table, expected = device.integers(np.zeros((3, 9000))), np.zeros((3, 9000), int)
    device.backend.read(table)()
    apart = [(0, 3, [1, 2]), (1, 1, range(8999)), (2, 8999, [-7])]
    overlapping = [(0, 0, [5] * 9), (0, 4, [6]), (0, 3, [8, 9])]
    for writes in (apart, overlapping):
        for row, column, values in writes:
            device.backend.write(table, np.array(values), row, column)
            expected[row, column : column + len(values)] = values
        assert_array_equal(device.backend.read(table)(), expected)


@pytest.mark.parametrize("activation", [Activation.RELU_SQUARED, Activation.SIGNED_ROOT], ids=str)
def test_an_activation_of_its_own_matches_the_reference(device, normal, activation):
    source = device.live(rows := normal(9, 37) * (np.arange(37) > 0))
    out = device.run(lambda ops: ops.activate(source, activation))
    device.assert_close(out, reference.ACTIVATIONS[activation](rows), atol=1e-5)


def test_a_clamped_glu_holds_the_gate_on_one_side_and_up_on_both(device, normal):
    source = device.live(rows := 4 * normal(9, 3 * 2 * 21))
    out = device.run(lambda ops: ops.clamped_glu(source, Clamping(1.5, 1.5, 1.7, 1), 3))
    gate, up = np.moveaxis(rows.reshape(9, 3, 2, 21), 2, 0)
    expected = (np.clip(up, -1.5, 1.5) + 1) * reference.silu(1.7 * np.minimum(gate, 1.5)) / 1.7
    device.assert_close(out, expected.reshape(9, -1), atol=1e-5)


def test_clamp_takes_its_bounds_from_weights(device, normal):
    buffers = device.live(rows := normal(9, 37)), device.upload([[-0.5, 1]])
    assert_array_equal(device.run(lambda ops: ops.clamp(*buffers)), np.clip(rows, -0.5, 1))


def test_the_ops_on_groups_of_columns(device, normal):
    rows, other, factors = normal(9, 3, 19), normal(9, 3, 19), normal(9, 3)
    left, right, few = (device.live(one.reshape(9, -1)) for one in (rows, other, factors))
    for call, expected in (
        (lambda ops: ops.repeat(few, 7), np.tile(factors, 7)),
        (lambda ops: ops.sum_groups(left, 3), rows.sum(1)),
        (lambda ops: ops.group_dots(left, right, 3), (rows * other).sum(2)),
        (lambda ops: ops.multiply(left, few), rows * factors[..., None]),
        (lambda ops: ops.concatenate(left, few, 3), np.dstack([rows, factors])),
    ):
        device.assert_close(device.run(call), expected.reshape(9, -1), atol=1e-5)


def test_position_scales_grow_once_a_period(device):
    positions = device.live([0, 63, 64, 2**20], DType.INT32)
    out = device.run(lambda ops: ops.position_scales(positions, 64, 0.3))
    device.assert_close(out[:, 0], 1 + 0.3 * np.log([1, 1, 2, 2**14 + 1]), atol=1e-5)


def test_ngrams_hash_in_64_bits_and_stop_at_a_separator(device):
    tokens, multipliers = [248_000, 7, 2, 9, 11], [3 * 10**13 + 1, 2 * 10**13 + 7, 10**13 + 3]
    spans = [(0, 101), (101, 103), (204, 107), (311, 20_000_003)]
    constants = np.array([[*multipliers, *np.ravel(spans)]], np.int64).view(np.int32)
    hashing = NgramHashing(device.integers(constants), 3, 2, separator=2)
    history = device.integers([[0] * 5, tokens])
    places = [device.live(one, DType.INT32) for one in ([1] * 5, range(5))]

    out = device.run(lambda ops: ops.hash_ngrams(history, *places, hashing))

    ngrams = [(248_000, 2, 2), (7, 248_000, 2), (2, 7, 248_000), (9, 2, 2), (11, 9, 2)]
    hashes = np.bitwise_xor.accumulate(np.array(ngrams) * multipliers, 1)[:, [1, 1, 2, 2]]
    firsts, sizes = np.transpose(spans)
    assert_array_equal(out, firsts + hashes % sizes)


def test_a_table_is_read_across_its_parts(device, dtype, normal):
    rows = reference.rounded(normal(11, 19), dtype)
    saved = rows.view(np.uint32) >> 16 if dtype is DType.BFLOAT16 else rows
    table = device.backend.open_table(np.split(saved.astype(HOST_DTYPES[dtype]), [4, 8]), dtype)
    indices = device.live([[0, 10], [4, 3], [99, 7]], DType.INT32)
    out = device.run(lambda ops: ops.table_rows(indices, table))
    assert_array_equal(out, rows[[0, 10, 4, 3, 10, 7]].reshape(3, -1))
