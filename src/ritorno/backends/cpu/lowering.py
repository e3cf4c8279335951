"""Turns each launch into a kernel's name and the fields of its argument struct in csrc/kernels."""

from collections.abc import Callable
from typing import Any

from ritorno.backends import launches
from ritorno.backends.buffers import Buffer, DType, KVCache, Matrix, Recurrence, WeightFormat

Fields = tuple[int | float, ...]
Call = tuple[str, Fields]

FORMAT_CODES = {
    "float32": 0,
    "float16": 1,
    "bfloat16": 2,
    "packed": 3,
    "fp8": 4,
    "int8": 5,
    "int4": 6,
}


def format_code(dtype: DType) -> int:
    return FORMAT_CODES[dtype.label]


def matrix_code(format: WeightFormat, dtype: DType) -> int:
    return FORMAT_CODES[dtype.label if format is WeightFormat.PLAIN else format.value]


def live_fields(buffer: Buffer) -> Fields:
    live = buffer.live
    assert live is not None
    return live.total.address, live.skipped, buffer.rows


def row_fields(buffer: Buffer | None) -> Fields:
    if not buffer:
        return 0, 0
    return buffer.storage.address + buffer.offset_bytes, buffer.columns + buffer.gap_columns


def matrix_fields(matrix: Matrix) -> Fields:
    code = matrix_code(matrix.format, matrix.dtype)
    return matrix.data.address, code, matrix.outputs, matrix.inputs, int(matrix.gated)


def _cache_fields(cache: KVCache) -> Fields:
    blocks, shape = cache.blocks, cache.shape
    code = FORMAT_CODES[blocks.dtype.label]
    return blocks.address, code, cache.block_size, shape.heads, shape.head_size


def _routing_fields(routing: Buffer) -> Fields:
    return routing.address, routing.columns // 2


def _recurrence_fields(recurrence: Recurrence, state: Buffer) -> Fields:
    moves, offsets = recurrence.moves, recurrence.query_offsets
    return *live_fields(moves), moves.address, offsets.address, *row_fields(state)


def _lookup(op: launches.Lookup, scratch: int) -> Call:
    columns = op.rows.address, op.columns.address, op.out.address
    return "lookup", (*live_fields(op.out), *row_fields(op.table), *columns)


def _embed(op: launches.Embed, scratch: int) -> Call:
    inputs = op.tokens.address, *matrix_fields(op.table), float(op.scale)
    overrides = op.override_rows.address if op.override_rows else 0, *row_fields(op.overrides)
    return "embed", (*live_fields(op.out), *inputs, *overrides, *row_fields(op.out))


def _scale_bytes(op: launches.ScaleBytes, scratch: int) -> Call:
    inputs = *row_fields(op.source), op.scales.address, op.offsets.address
    return "scale_bytes", (*live_fields(op.out), *inputs, *row_fields(op.out), op.out.columns)


def _scatter(op: launches.Scatter, scratch: int) -> Call:
    inputs = *row_fields(op.source), op.indices.address
    return "scatter", (*live_fields(op.indices), *inputs, *row_fields(op.out), op.out.columns)


def _layer_norm(op: launches.LayerNorm, scratch: int) -> Call:
    inputs = *row_fields(op.source), op.weight.address, op.bias.address
    outputs = *row_fields(op.out), op.out.columns
    return "layer_norm", (*live_fields(op.out), *inputs, *outputs, float(op.epsilon))


def _gather(op: launches.Gather, scratch: int) -> Call:
    inputs = *row_fields(op.source), op.indices.address
    return "gather", (*live_fields(op.out), *inputs, *row_fields(op.out), op.out.columns)


def _concatenate(op: launches.Concatenate, scratch: int) -> Call:
    inputs = *row_fields(op.left), op.left.columns, *row_fields(op.right), op.right.columns
    return "concatenate", (*live_fields(op.out), *inputs, *row_fields(op.out))


def _rms_norm(op: launches.RmsNorm, scratch: int) -> Call:
    return "rms_norm", (
        *live_fields(op.out),
        *row_fields(op.source),
        *row_fields(op.gate),
        op.weight.address,
        *row_fields(op.out),
        op.out.columns,
        op.out.columns // op.groups,
        float(op.epsilon),
    )


def _linear(op: launches.Linear, scratch: int) -> Call:
    bias = op.bias
    return "linear", (
        *live_fields(op.out),
        *row_fields(op.source),
        *matrix_fields(op.weight),
        *((bias.address, 0) if bias and not bias.live else row_fields(bias)),
        op.activation,
        float(op.scale),
        *row_fields(op.residual),
        *row_fields(op.out),
        scratch,
    )


def _route(op: launches.Route, scratch: int) -> Call:
    inputs = *row_fields(op.logits), op.logits.columns, int(op.renormalize)
    options = float(op.least_share), op.bias.address if op.bias else 0
    return "route", (*live_fields(op.out), *inputs, *options, *_routing_fields(op.out))


def _grouped_linear(op: launches.GroupedLinear, scratch: int) -> Call:
    weight = op.weight
    return "grouped_linear", (
        *live_fields(op.out),
        *row_fields(op.source),
        0 if op.source.columns == weight.inputs else weight.inputs,
        *_routing_fields(op.routing),
        *matrix_fields(weight),
        weight.data.rows,
        weight.data.row_bytes,
        *(*row_fields(None), op.activation, 1.0, *row_fields(None), op.out.address, weight.outputs),
        scratch,
    )


def _combine_experts(op: launches.CombineExperts, scratch: int) -> Call:
    return "combine_experts", (
        *live_fields(op.out),
        *row_fields(op.source),
        *_routing_fields(op.routing),
        float(op.scale),
        *row_fields(op.residual),
        *row_fields(op.out),
        op.out.columns,
    )


def _rope_angles(op: launches.RopeAngles, scratch: int) -> Call:
    inputs = *row_fields(op.positions), *row_fields(op.frequencies), float(op.scale)
    return "rope_angles", (*live_fields(op.out), *inputs, *row_fields(op.out))


def _rope_and_cache(op: launches.RopeAndCache, scratch: int) -> Call:
    norms = op.norms
    return "rope_and_cache", (
        *live_fields(op.out),
        *row_fields(op.projected),
        *row_fields(op.angles),
        int(op.interleaved),
        op.slots.address,
        *((norms.query.address, norms.key.address, float(norms.epsilon)) if norms else (0, 0, 0)),
        op.out.columns // op.cache.shape.head_size,
        *_cache_fields(op.cache),
        *row_fields(op.out),
    )


def _paged_attention(op: launches.PagedAttention, scratch: int) -> Call:
    sequences = op.sequences
    return "paged_attention", (
        *live_fields(sequences.table_rows),
        sequences.query_offsets.address,
        sequences.context_lengths.address,
        sequences.table_rows.address,
        *row_fields(sequences.block_table),
        *row_fields(op.queries),
        op.out.columns // op.cache.shape.head_size,
        *_cache_fields(op.cache),
        float(op.scale),
        op.window or 0,
        op.skipped_keys,
        *row_fields(op.out),
        scratch,
    )


def _segment_attention(op: launches.SegmentAttention, scratch: int) -> Call:
    head_size = op.out.columns // op.heads
    return "segment_attention", (
        *live_fields(op.out),
        *live_fields(op.offsets),
        op.offsets.address,
        *row_fields(op.projected),
        *row_fields(op.angles),
        *(op.heads, head_size, format_code(op.precision), head_size**-0.5),
        *row_fields(op.out),
        scratch,
    )


def _causal_conv(op: launches.CausalConv, scratch: int) -> Call:
    return "causal_conv", (
        *_recurrence_fields(op.recurrence, op.state),
        *row_fields(op.source),
        op.taps.address,
        op.bias.address if op.bias else 0,
        op.taps.rows,
        op.taps.columns,
        *row_fields(op.out),
    )


def _selective_scan(op: launches.SelectiveScan, scratch: int) -> Call:
    weights, shape = op.weights, op.weights.shape
    return "selective_scan", (
        *_recurrence_fields(op.recurrence, op.state),
        *row_fields(op.source),
        *row_fields(op.steps),
        *(weights.step_bias.address, weights.log_rates.address, weights.skips.address),
        *map(float, weights.step_limits),
        *(shape.heads, shape.head_size, shape.groups, shape.state_size, shape.head_floats),
        *row_fields(op.out),
    )


def _sample(op: launches.Sample, scratch: int) -> Call:
    return "sample", (
        *live_fields(op.logits),
        *row_fields(op.logits),
        op.logits.columns,
        op.table_rows.address,
        op.indices.address,
        *row_fields(op.settings),
        *row_fields(op.history),
        *row_fields(op.out),
        op.mask_rows.address if op.mask_rows else 0,
        *row_fields(op.masks),
        scratch,
    )


LOWERINGS: dict[type[launches.Launch], Callable[[Any, int], Call]] = {
    launches.Lookup: _lookup,
    launches.Embed: _embed,
    launches.Gather: _gather,
    launches.ScaleBytes: _scale_bytes,
    launches.Scatter: _scatter,
    launches.LayerNorm: _layer_norm,
    launches.SegmentAttention: _segment_attention,
    launches.Concatenate: _concatenate,
    launches.RmsNorm: _rms_norm,
    launches.Linear: _linear,
    launches.Route: _route,
    launches.GroupedLinear: _grouped_linear,
    launches.CombineExperts: _combine_experts,
    launches.RopeAngles: _rope_angles,
    launches.RopeAndCache: _rope_and_cache,
    launches.PagedAttention: _paged_attention,
    launches.CausalConv: _causal_conv,
    launches.SelectiveScan: _selective_scan,
    launches.Sample: _sample,
}
