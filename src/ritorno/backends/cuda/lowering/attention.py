"""Rotary positions and attention."""

from ritorno.backends import launches
from ritorno.backends.buffers import Buffer, DType, KVCache
from ritorno.backends.cuda.calls import Call, Resources, kernel_call, power_of_two, stride_of, tiles
from ritorno.backends.cuda.kernels import attention, rotary
from ritorno.backends.launches import HeadNorms

# Small steps split their keys until each multiprocessor has about this many programs.
_PROGRAMS_EACH = 4
_MOST_SPLITS = 64


def _tile_shape(head_size: int, dtype: DType) -> dict[str, int]:
    """Wide heads take smaller tiles, to stay within shared memory."""
    dimensions = power_of_two(head_size, 16)
    side = max(16, min(64, 16384 // (dimensions * dtype.itemsize)))
    return {"BLOCK_ROWS": side, "BLOCK_KEYS": side, "BLOCK_DIMENSIONS": dimensions, "num_stages": 2}


def rope_angles(op: launches.RopeAngles, device: Resources) -> list[Call]:
    count = op.frequencies.columns
    call = kernel_call(
        rotary.angles,
        (op.out.rows,),
        op.out,
        out=op.out,
        positions=op.positions,
        frequencies=op.frequencies,
        SCALE=float(op.scale),
        AXES=op.frequencies.rows,
        COUNT=count,
        BLOCK=power_of_two(count),
        num_warps=1,
    )
    return [call]


def _rotate(
    out: Buffer,
    projected: Buffer,
    angles: Buffer | None,
    head_size: int,
    cache: KVCache | None = None,
    slots: Buffer | None = None,
    norms: HeadNorms | None = None,
    interleaved: bool = False,
) -> Call:
    query_heads, heads = out.columns // head_size, cache.shape.heads if cache else 1
    return kernel_call(
        rotary.rope_and_cache,
        (out.rows,),
        projected,
        out=out,
        projected=projected,
        row_angles=angles,
        slots=slots,
        cache=cache and cache.blocks,
        query_norm=norms and norms.query,
        key_norm=norms and norms.key,
        QUERY_HEADS=query_heads,
        HEADS=heads,
        SIZE=head_size,
        BLOCK_SIZE=cache.block_size if cache else 1,
        STRIDE=stride_of(projected),
        EPSILON=float(norms.epsilon) if norms else 0.0,
        INTERLEAVED=interleaved,
        BLOCK_QUERY_HEADS=power_of_two(query_heads),
        BLOCK_HEADS=power_of_two(heads),
        BLOCK_HALF=power_of_two(head_size // 2),
    )


def rope_and_cache(op: launches.RopeAndCache, device: Resources) -> list[Call]:
    size = op.cache.shape.head_size
    return [
        _rotate(op.out, op.projected, op.angles, size, op.cache, op.slots, op.norms, op.interleaved)
    ]


def paged_attention(op: launches.PagedAttention, device: Resources) -> list[Call]:
    out, cache, sequences = op.out, op.cache, op.sequences
    heads, size = cache.shape.heads, cache.shape.head_size
    query_heads, tile = out.columns // size, _tile_shape(size, cache.blocks.dtype)
    group = query_heads // heads
    programs = _PROGRAMS_EACH * device.multiprocessors
    splits = max(1, min(_MOST_SPLITS, programs // (out.rows * heads)))
    # The most that any capacity needs, since the arena is planned for the largest alone.
    parts = programs * group
    shared = {
        "out": out,
        "splits": splits,
        "partial_sums": device.scratch(parts, size, DType.FLOAT32),
        "partial_logs": device.scratch(parts, 1, DType.FLOAT32),
        "SIZE": size,
    }
    row_tiles = out.rows * group // tile["BLOCK_ROWS"] + sequences.table_rows.rows
    attend = kernel_call(
        attention.paged_attention,
        (row_tiles, heads, splits),
        sequences.table_rows,
        **shared,
        **tile,
        source=op.queries,
        cache=cache.blocks,
        offsets=sequences.query_offsets,
        lengths=sequences.context_lengths,
        table_rows=sequences.table_rows,
        block_table=sequences.block_table,
        SCALE=float(op.scale),
        WINDOW=op.window or 0,
        SKIPPED_KEYS=op.skipped_keys,
        HEADS=heads,
        GROUP=group,
        BLOCK_SIZE=cache.block_size,
        SOURCE_STRIDE=stride_of(op.queries),
        TABLE_STRIDE=sequences.block_table.columns,
    )
    if splits == 1:
        return [attend]
    merge = kernel_call(
        attention.merge_splits,
        (out.rows, query_heads),
        out,
        **shared,
        QUERY_HEADS=query_heads,
        BLOCK_SPLITS=_MOST_SPLITS,
        BLOCK_DIMENSIONS=tile["BLOCK_DIMENSIONS"],
    )
    return [attend, merge]


def segment_attention(op: launches.SegmentAttention, device: Resources) -> list[Call]:
    out, rotated, size = op.out, op.projected, op.out.columns // op.heads
    tile, calls = _tile_shape(size, out.dtype), []
    if op.angles:
        rotated = device.scratch(out.rows, 2 * out.columns, out.dtype)
        calls.append(_rotate(rotated, op.projected, op.angles, size))
    row_tiles = tiles(out.rows, tile["BLOCK_ROWS"]) + op.offsets.rows - 1
    attend = kernel_call(
        attention.segment_attention,
        (row_tiles, op.heads),
        op.offsets,
        **tile,
        out=out,
        rotated=rotated,
        projected=op.projected,
        offsets=op.offsets,
        SCALE=size**-0.5,
        HEADS=op.heads,
        SIZE=size,
        ROTATED_STRIDE=stride_of(rotated),
        STRIDE=stride_of(op.projected),
    )
    return [*calls, attend]
