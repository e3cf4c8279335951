"""Turns each launch into a kernel's name and the fields of its argument struct in csrc/kernels."""

from collections.abc import Callable
from typing import Any

from ritorno.backends import launches
from ritorno.backends.buffers import Buffer, DType, KVCache, Matrix

Fields = tuple[int | float, ...]
Call = tuple[str, Fields]

FORMAT_CODES = {"float32": 0, "float16": 1, "bfloat16": 2}


def format_code(dtype: DType) -> int:
    return FORMAT_CODES[dtype.label]


def live_fields(buffer: Buffer) -> Fields:
    live = buffer.live
    assert live is not None
    return live.total.address, live.skipped, buffer.rows


def row_fields(buffer: Buffer | None) -> Fields:
    return (buffer.storage.address + buffer.offset_bytes, buffer.columns) if buffer else (0, 0)


def matrix_fields(matrix: Matrix) -> Fields:
    code = FORMAT_CODES[matrix.dtype.label]
    return matrix.data.address, code, matrix.outputs, matrix.inputs, int(matrix.gated)


def _cache_fields(cache: KVCache) -> Fields:
    blocks, shape = cache.blocks, cache.shape
    code = FORMAT_CODES[blocks.dtype.label]
    return blocks.address, code, cache.block_size, shape.heads, shape.head_size


def _lookup(op: launches.Lookup, scratch: int) -> Call:
    columns = op.rows.address, op.columns.address, op.out.address
    return "lookup", (*live_fields(op.out), *row_fields(op.table), *columns)


def _embed(op: launches.Embed, scratch: int) -> Call:
    inputs = op.tokens.address, *matrix_fields(op.table)
    return "embed", (*live_fields(op.out), *inputs, *row_fields(op.out))


def _gather(op: launches.Gather, scratch: int) -> Call:
    inputs = *row_fields(op.source), op.indices.address
    return "gather", (*live_fields(op.out), *inputs, *row_fields(op.out), op.out.columns)


def _rms_norm(op: launches.RmsNorm, scratch: int) -> Call:
    return "rms_norm", (
        *live_fields(op.out),
        *row_fields(op.source),
        op.weight.address,
        *row_fields(op.out),
        op.out.columns,
        float(op.epsilon),
    )


def _linear(op: launches.Linear, scratch: int) -> Call:
    return "linear", (
        *live_fields(op.out),
        *row_fields(op.source),
        *matrix_fields(op.weight),
        op.bias.address if op.bias else 0,
        *row_fields(op.residual),
        *row_fields(op.out),
        scratch,
    )


def _rope_angles(op: launches.RopeAngles, scratch: int) -> Call:
    inputs = op.positions.address, *row_fields(op.frequencies), float(op.scale)
    return "rope_angles", (*live_fields(op.out), *inputs, *row_fields(op.out))


def _rope_and_cache(op: launches.RopeAndCache, scratch: int) -> Call:
    norms = op.norms
    return "rope_and_cache", (
        *live_fields(op.out),
        *row_fields(op.projected),
        *row_fields(op.angles),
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
        *row_fields(op.out),
        scratch,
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
        scratch,
    )


LOWERINGS: dict[type[launches.Launch], Callable[[Any, int], Call]] = {
    launches.Lookup: _lookup,
    launches.Embed: _embed,
    launches.Gather: _gather,
    launches.RmsNorm: _rms_norm,
    launches.Linear: _linear,
    launches.RopeAngles: _rope_angles,
    launches.RopeAndCache: _rope_and_cache,
    launches.PagedAttention: _paged_attention,
    launches.Sample: _sample,
}
