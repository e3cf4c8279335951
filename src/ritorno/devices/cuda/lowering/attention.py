"""Rotary positions and attention."""

from dataclasses import replace
from typing import Any

from ritorno.devices.cuda.calls import (
    LOWERINGS,
    Call,
    Gpu,
    Resources,
    kernel_call,
    power_of_two,
    sequence_lanes,
    stride_of,
    tiles,
)
from ritorno.devices.cuda.kernels import attention, rotary, segments, selection, sparse_attention
from ritorno.devices.cuda.kernels.softmax import main_width, tail_width
from ritorno.devices.cuda.tuning import Tiles, tiles_on
from ritorno.ir.buffers import Buffer, DType, KVCache, Sequences
from ritorno.ir.ops.paged_attention import PagedAttention
from ritorno.ir.ops.rope import Rope, Rotation
from ritorno.ir.ops.rope_and_cache import HeadNorms, RopeAndCache
from ritorno.ir.ops.rope_angles import RopeAngles
from ritorno.ir.ops.segment_attention import SegmentAttention
from ritorno.ir.ops.select_keys import SelectKeys
from ritorno.ir.ops.store_kv import StoreKv

_USUAL_TOKEN_BYTES = 512  # Of a key and a value with 128 dimensions in 16 bits.
_MOST_GRID_ROWS = 2**15
_MERGED_TOKENS = 64  # In one round of the grid.
_MERGED_FLOATS = 4096


def _tiles_for(name: str, key_size: int, value_size: int, dtype: DType, gpu: Gpu) -> Tiles:
    usual = tiles_on(gpu, name)
    key_bytes, value_bytes = (
        (main_width(size) + tail_width(size)) * dtype.itemsize for size in (key_size, value_size)
    )
    times = power_of_two((key_bytes + value_bytes) // _USUAL_TOKEN_BYTES, dtype.itemsize // 2)
    rows, keys = max(16, usual.rows // times), max(16, usual.columns // times)
    shrunk = replace(usual, rows=rows, columns=keys)
    return shrunk.within(gpu.shared_bytes - rows * key_bytes, keys * (key_bytes + value_bytes))


def _scales_of(cache: KVCache) -> Buffer | None:
    """Return a view that starts at the first block's scales, if it has any."""
    blocks, count = cache.blocks, 2 * cache.shape.heads * cache.block_size
    if blocks.dtype is not DType.INT8:
        return None
    offset = blocks.offset_bytes + blocks.columns - 2 * count
    values = (blocks.rows - 1) * blocks.columns // 2 + count
    return Buffer(blocks.storage, 1, values, DType.BFLOAT16, offset_bytes=offset)


@LOWERINGS.register
def rope_angles(op: RopeAngles, device: Resources) -> list[Call]:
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
    rows: Buffer,
    head_size: int,
    out: Buffer | None = None,
    queries: Buffer | None = None,
    rotation: Rotation | None = None,
    store: StoreKv | None = None,
    norms: HeadNorms | None = None,
) -> Call:
    return kernel_call(
        rotary.rope_and_cache,
        (rows.rows,),
        rows,
        out=out,
        queries=queries,
        keys=store and store.keys,
        values=store and store.values,
        row_angles=rotation and rotation.angles,
        slots=store and store.slots,
        cache=store and store.cache.blocks,
        cache_scales=store and _scales_of(store.cache),
        query_norm=norms and norms.query,
        key_norm=norms and norms.key,
        QUERY_HEADS=out.columns // head_size if out else 0,
        HEADS=store.cache.shape.heads if store else 0,
        SIZE=head_size,
        VALUE_SIZE=store.cache.shape.value_size if store else 0,
        TURNED=rotation.angles.columns if rotation else 0,
        BLOCK_SIZE=store.cache.block_size if store else 0,
        CACHE_STRIDE=store.cache.blocks.columns if store else 0,
        QUERY_STRIDE=stride_of(queries),
        KEY_STRIDE=stride_of(store.keys if store else None),
        VALUE_STRIDE=stride_of(store.values if store else None),
        EPSILON=float(norms.epsilon) if norms else 0.0,
        INTERLEAVED=bool(rotation and rotation.interleaved),
    )


@LOWERINGS.register
def rope(op: Rope, device: Resources) -> list[Call]:
    return [_rotate(op.out, op.head_size, op.out, op.source, op.rotation)]


@LOWERINGS.register
def store_kv(op: StoreKv, device: Resources) -> list[Call]:
    return [_rotate(op.keys, op.cache.shape.key_size, store=op)]


@LOWERINGS.register
def rope_and_cache(op: RopeAndCache, device: Resources) -> list[Call]:
    size = op.store.cache.shape.key_size
    return [_rotate(op.out, size, op.out, op.queries, op.rotation, op.store, op.norms)]


@LOWERINGS.register
def select_keys(op: SelectKeys, device: Resources) -> list[Call]:
    pooled, size, tile = op.pooled, op.pooled.rows.columns, tiles_on(device.gpu, "key selection")
    programs = min(op.out.rows, tile.programs * device.gpu.multiprocessors)
    call = kernel_call(
        selection.select_keys,
        (programs,),
        op.out,
        **tile.options,
        out=op.out,
        all_scores=device.scratch(programs, 32 * op.out.columns, DType.INT32),
        source=op.queries,
        pooled=pooled.rows,
        block_table=pooled.block_table,
        table_rows=op.rows,
        positions=op.positions,
        HEADS=op.queries.columns // size,
        SIZE=size,
        GROUP_KEYS=pooled.group_keys,
        BLOCK_GROUPS=pooled.block_size // pooled.group_keys,
        MOST=op.most,
        SKIPPED=op.skipped,
        head_weights=op.head_weights,
        WEIGHT_STRIDE=stride_of(op.head_weights),
        WORDS=op.out.columns,
        STRIDE=stride_of(op.queries),
        TABLE_STRIDE=pooled.block_table.columns,
        BLOCK_HEADS=power_of_two(op.queries.columns // size, 16),
        BLOCK_KEYS=tile.columns * 2 // op.queries.dtype.itemsize,
    )
    return [call]


@LOWERINGS.register
def paged_attention(op: PagedAttention, device: Resources) -> list[Call]:
    return _sparse(op, device) if op.visible.selected or op.visible.pooled else _dense(op, device)


def _group(op: PagedAttention) -> int:
    """Count the query heads of one KV head."""
    return op.out.columns // op.cache.shape.value_size // op.cache.shape.heads


def _outputs(op: PagedAttention, device: Resources, parts: int) -> dict[str, Any]:
    heads, size = op.cache.shape.heads, op.cache.shape.value_size
    return {
        "out": op.out,
        "partial_means": device.scratch(parts * heads, size, DType.FLOAT32),
        "partial_logs": device.scratch(parts, heads, DType.FLOAT32),
        "token_parts": device.scratch(op.out.rows, 2, DType.INT32),
        "HEADS": heads,
        "GROUP": _group(op),
        "SIZE": size,
    }


def _lengths(sequences: Sequences) -> dict[str, Any]:
    return {
        "offsets": sequences.query_offsets,
        "lengths": sequences.context_lengths,
        "BLOCK_SEQUENCES": sequence_lanes(sequences.table_rows),
    }


def _inputs(op: PagedAttention) -> dict[str, Any]:
    cache, sequences = op.cache, op.sequences
    return _lengths(sequences) | {
        "source": op.queries,
        "cache": cache.blocks,
        "cache_scales": _scales_of(cache),
        "table_rows": sequences.table_rows,
        "block_table": sequences.block_table,
        "sinks": op.sinks,
        "SCALE": float(op.scale),
        "CAP": float(op.cap),
        "WINDOW": op.visible.window or 0,
        "SKIPPED_KEYS": op.visible.skipped_keys,
        "KEY_SIZE": cache.shape.key_size,
        "IS_LATENT": cache.shape.is_latent,
        "BLOCK_SIZE": cache.block_size,
        "CACHE_STRIDE": cache.blocks.columns,
        "SOURCE_STRIDE": stride_of(op.queries),
        "TABLE_STRIDE": sequences.block_table.columns,
    }


def _merge(op: PagedAttention, outputs: dict[str, Any]) -> Call:
    out, size = op.out, op.cache.shape.value_size
    return kernel_call(
        attention.merge_splits,
        (out.columns // size, min(out.rows, _MERGED_TOKENS)),
        out,
        **outputs,
        BLOCK_SPLITS=_MERGED_FLOATS // power_of_two(size, 64),
    )


def _dense(op: PagedAttention, device: Resources) -> list[Call]:
    out, shape, sequences, group = op.out, op.cache.shape, op.sequences.table_rows, _group(op)
    short, long = (
        _tiles_for(name, shape.key_size, shape.value_size, out.dtype, device.gpu)
        for name in ("decode attention", "prefill attention")
    )
    # Widening, or a chunk's mask, would spill.
    if (op.cache.blocks.dtype.itemsize == 1 or op.visible.is_chunked) and not device.gpu.is_hopper:
        long = replace(long, columns=max(16, long.columns // 2))
    short_shares, long_shares = (
        max(1, tile.programs * device.gpu.multiprocessors // shape.heads) for tile in (short, long)
    )
    outputs = _outputs(op, device, short_shares * short.rows + long_shares * long.rows)

    def attend(tile: Tiles, shares: int, row_tiles: int, takes_short: bool) -> Call:
        return kernel_call(
            attention.paged_attention,
            (shape.heads, min(shares + row_tiles, _MOST_GRID_ROWS)),
            sequences,
            **outputs,
            **_inputs(op),
            **tile.options,
            later_keys=op.visible.later_keys,
            IS_CHUNKED=op.visible.is_chunked,
            SHORT_ROWS=short.rows,
            TAKES_SHORT=takes_short,
            SHARES=shares,
            LEAST_SHARE=tile.depth,
            FIRST_PART=0 if takes_short else short_shares * short.rows,
            BLOCK_ROWS=tile.rows,
            BLOCK_KEYS=tile.columns,
        )

    calls = []
    if group <= short.rows:
        calls.append(attend(short, short_shares, sequences.rows - 1, takes_short=True))
    if out.rows * group > short.rows:
        calls.append(attend(long, long_shares, out.rows * group // long.rows, takes_short=False))
    return [*calls, _merge(op, outputs)]


def _sparse(op: PagedAttention, device: Resources) -> list[Call]:
    out, shape, sequences, group = op.out, op.cache.shape, op.sequences.table_rows, _group(op)
    selected, pooled, tokens = (
        op.visible.selected,
        op.visible.pooled,
        min(out.rows, _MOST_GRID_ROWS),
    )
    tile = _tiles_for("sparse attention", shape.key_size, shape.value_size, out.dtype, device.gpu)
    head_tiles = shape.heads * tiles(group, tile.rows)
    shares = max(1, tile.programs * device.gpu.multiprocessors // head_tiles)
    outputs, calls, lists = _outputs(op, device, shares * group), [], None
    if selected:
        words = selected.bits.columns // selected.sets
        # Beside its whole groups, a list has its length and an unfinished group.
        most, group_keys = min(selected.most, 32 * words), selected.group_keys
        lists = device.scratch(out.rows * selected.sets, most + 2, DType.INT32)
        listing = kernel_call(
            sparse_attention.list_groups,
            (selected.sets, tokens),
            sequences,
            **_lengths(op.sequences),
            lists=lists,
            selected=selected.bits,
            GROUP_KEYS=group_keys,
            SETS=selected.sets,
            WORDS=words,
            STRIDE=stride_of(selected.bits),
            LIST_SIZE=lists.columns,
        )
        calls.append(listing)
    else:
        assert pooled
        most, group_keys = pooled.most_tokens // pooled.group_keys, pooled.group_keys
    splits = max(1, min(shares // out.rows, (most if pooled else most * group_keys) // tile.depth))
    attend = kernel_call(
        sparse_attention.sparse_attention,
        (head_tiles, splits, tokens),
        sequences,
        **outputs,
        **_inputs(op),
        **tile.options,
        lists=lists,
        pooled=pooled and pooled.rows,
        pooled_table=pooled and pooled.block_table,
        GROUP_KEYS=group_keys,
        SETS=selected.sets if selected else 0,
        LIST_SIZE=lists.columns if lists else 0,
        POOLED_BLOCK_SIZE=pooled.block_size if pooled else 0,
        POOLED_TABLE_STRIDE=pooled.block_table.columns if pooled else 0,
        BLOCK_ROWS=tile.rows,
        BLOCK_KEYS=tile.columns,
    )
    return [*calls, attend, *[_merge(op, outputs)] * (splits > 1)]


def rotate_segments(op: SegmentAttention, device: Resources) -> tuple[list[Call], Buffer]:
    """Return any call that rotates, and the buffer whose rows then start with queries and keys."""
    out = op.out
    if not op.angles:
        return [], op.projected
    rotated = device.scratch(out.rows, 2 * out.columns, out.dtype)
    size = out.columns // op.heads
    return [_rotate(out, size, rotated, op.projected, Rotation(op.angles))], rotated


@LOWERINGS.register
def segment_attention(op: SegmentAttention, device: Resources) -> list[Call]:
    out, size = op.out, op.out.columns // op.heads
    tile = _tiles_for("encoder attention", size, size, out.dtype, device.gpu)
    calls, rotated = rotate_segments(op, device)
    attend = kernel_call(
        segments.segment_attention,
        (tiles(out.rows, tile.rows) + op.offsets.rows - 1, op.heads),
        op.offsets,
        **tile.options,
        out=out,
        rotated=rotated,
        projected=op.projected,
        offsets=op.offsets,
        biases=op.distances.biases,
        buckets=op.distances.buckets,
        REACH=op.distances.reach,
        FARTHEST=op.distances.buckets.columns // 2 if op.distances.buckets else 0,
        SCALE=size**-0.5,
        HEADS=op.heads,
        SIZE=size,
        ROTATED_STRIDE=stride_of(rotated),
        STRIDE=stride_of(op.projected),
        BLOCK_ROWS=tile.rows,
        BLOCK_KEYS=tile.columns,
    )
    return [*calls, attend]
