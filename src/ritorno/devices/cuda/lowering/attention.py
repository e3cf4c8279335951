"""Rotary positions and attention."""

from dataclasses import replace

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
from ritorno.devices.cuda.kernels import attention, rotary, segments, selection
from ritorno.devices.cuda.kernels.softmax import main_width, tail_width
from ritorno.devices.cuda.tuning import Tiles, tiles_on
from ritorno.ir.buffers import Buffer, DType, KVCache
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
    out, cache, sequences, visible = op.out, op.cache, op.sequences, op.visible
    heads, key_size, size = cache.shape.heads, cache.shape.key_size, cache.shape.value_size
    group, selected = out.columns // size // heads, visible.selected
    bits = selected.bits if selected else None
    short, long = (
        _tiles_for(name, key_size, size, out.dtype, device.gpu)
        for name in ("decode attention", "prefill attention")
    )
    if cache.blocks.dtype.itemsize == 1 and not device.gpu.is_hopper:  # Widening would spill.
        long = replace(long, columns=max(16, long.columns // 2))
    short_shares, long_shares = (
        max(1, tile.programs * device.gpu.multiprocessors // heads) for tile in (short, long)
    )
    parts = short_shares * short.rows + long_shares * long.rows
    shared = {
        "out": out,
        "partial_means": device.scratch(parts * heads, size, DType.FLOAT32),
        "partial_logs": device.scratch(parts, heads, DType.FLOAT32),
        "token_parts": device.scratch(out.rows, 2, DType.INT32),
        "HEADS": heads,
        "GROUP": group,
        "SIZE": size,
    }

    def attend(tile: Tiles, shares: int, row_tiles: int, takes_short: bool) -> Call:
        return kernel_call(
            attention.paged_attention,
            (heads, min(shares + row_tiles, _MOST_GRID_ROWS)),
            sequences.table_rows,
            **shared,
            **tile.options,
            source=op.queries,
            cache=cache.blocks,
            cache_scales=_scales_of(cache),
            offsets=sequences.query_offsets,
            lengths=sequences.context_lengths,
            table_rows=sequences.table_rows,
            block_table=sequences.block_table,
            SCALE=float(op.scale),
            sinks=op.sinks,
            later_keys=visible.later_keys,
            selected=bits,
            GROUP_KEYS=selected.group_keys if selected else 0,
            SELECTED_STRIDE=stride_of(bits),
            HEAD_WORDS=selected.bits.columns // heads if selected and selected.sets > 1 else 0,
            CAP=float(op.cap),
            IS_CHUNKED=visible.is_chunked,
            WINDOW=visible.window or 0,
            SKIPPED_KEYS=visible.skipped_keys,
            KEY_SIZE=key_size,
            IS_LATENT=cache.shape.is_latent,
            BLOCK_SIZE=cache.block_size,
            CACHE_STRIDE=cache.blocks.columns,
            SOURCE_STRIDE=stride_of(op.queries),
            TABLE_STRIDE=sequences.block_table.columns,
            SHORT_ROWS=short.rows,
            TAKES_SHORT=takes_short,
            SHARES=shares,
            LEAST_SHARE=tile.depth,
            FIRST_PART=0 if takes_short else short_shares * short.rows,
            BLOCK_SEQUENCES=sequence_lanes(sequences.table_rows),
            BLOCK_ROWS=tile.rows,
            # A mask for each head takes registers of its own.
            BLOCK_KEYS=max(tile.columns // 2, 16)
            if selected and selected.sets > 1
            else tile.columns,
        )

    calls = []
    if group <= short.rows:
        calls.append(attend(short, short_shares, sequences.table_rows.rows - 1, takes_short=True))
    if out.rows * group > short.rows:
        calls.append(attend(long, long_shares, out.rows * group // long.rows, takes_short=False))
    merge = kernel_call(
        attention.merge_splits,
        (heads * group, min(out.rows, _MERGED_TOKENS)),
        out,
        **shared,
        BLOCK_SPLITS=_MERGED_FLOATS // power_of_two(size, 64),
    )
    return [*calls, merge]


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
