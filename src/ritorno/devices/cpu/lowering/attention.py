"""Rotations, caches and attention."""

from dataclasses import fields

from ritorno.devices.cpu.calls import LOWERINGS, Call, kernel_call, row_call
from ritorno.ir.buffers import Buffer, PooledKeys
from ritorno.ir.launch import Launch
from ritorno.ir.ops.paged_attention import PagedAttention, Visibility
from ritorno.ir.ops.recent_attention import RecentAttention
from ritorno.ir.ops.rope import Rope, Rotation
from ritorno.ir.ops.rope_and_cache import HeadNorms, RopeAndCache
from ritorno.ir.ops.rope_angles import RopeAngles
from ritorno.ir.ops.segment_attention import SegmentAttention
from ritorno.ir.ops.select_keys import SelectBlocks, SelectKeys
from ritorno.ir.ops.store_kv import StoreKv
from ritorno.ir.ops.turn_pairs import TurnPairs


@LOWERINGS.register
def _rope_angles(op: RopeAngles, scratch: int) -> Call:
    return kernel_call(
        "rope_angles",
        rows=op.out,
        positions=op.positions,
        axes=op.frequencies.rows,
        frequencies=op.frequencies,
        frequency_count=op.frequencies.columns,
        scale=op.scale,
        output=op.out,
    )


def _rotate_and_store(
    op: Launch,
    head_size: int,
    queries: Buffer | None = None,
    rotation: Rotation | None = None,
    store: StoreKv | None = None,
    norms: HeadNorms | None = None,
) -> Call:
    return kernel_call(
        "rope_and_cache",
        rows=op.live_buffer,
        queries=queries,
        keys=store and store.keys,
        values=store and store.values,
        query_norm=norms and norms.query,
        key_norm=norms and norms.key,
        epsilon=norms.epsilon if norms else 0,
        angles=rotation and rotation.angles,
        rotary_size=rotation.angles.columns if rotation else 0,
        interleaved=bool(rotation and rotation.interleaved),
        query_heads=queries.columns // head_size if queries else 0,
        head_size=head_size,
        slots=store and store.slots,
        cache=store and store.cache,
        output=queries and op.out,
    )


@LOWERINGS.register
def _rope(op: Rope, scratch: int) -> Call:
    return _rotate_and_store(op, op.head_size, op.source, op.rotation)


@LOWERINGS.register
def _store_kv(op: StoreKv, scratch: int) -> Call:
    return _rotate_and_store(op, op.cache.shape.key_size, store=op)


@LOWERINGS.register
def _rope_and_cache(op: RopeAndCache, scratch: int) -> Call:
    head_size = op.store.cache.shape.key_size
    return _rotate_and_store(op, head_size, op.queries, op.rotation, op.store, op.norms)


@LOWERINGS.register
def _turn_pairs(op: TurnPairs, scratch: int) -> Call:
    sizes = {"pairs": op.angles.columns // 2, "head_size": op.head_size}
    return row_call("turn_pairs", op, angles=op.angles, **sizes, turns_back=op.turns_back)


def _pooled_keys(pooled: PooledKeys | None) -> dict[str, object]:
    if not pooled:
        return {"rows": None, "group_keys": 0, "block_size": 0, "block_table": None}
    return {field.name: getattr(pooled, field.name) for field in fields(pooled)}


@LOWERINGS.register
def _select(op: SelectKeys | SelectBlocks, scratch: int) -> Call:
    own = {"head_weights": None, "skipped": 0, "block_keys": 0, "local_blocks": 0}
    return kernel_call(
        "select_keys",
        rows=op.out,
        queries=op.queries,
        heads=op.queries.columns // op.pooled.rows.columns,
        pooled=_pooled_keys(op.pooled),
        key_size=op.pooled.rows.columns,
        table_rows=op.rows,
        positions=op.positions,
        most=op.most,
        **{name: getattr(op, name, absent) for name, absent in own.items()},
        output=op.out,
        scratch=scratch,
    )


def _sparsity(visible: Visibility) -> dict[str, object]:
    selected, pooled, size, most, dense = visible.selected, visible.pooled, 0, 0, 0
    if pooled:
        size = pooled.group_keys
        groups = pooled.most_tokens // size
        most = (visible.window or 0) + min(groups, selected.most if selected else groups)
    elif selected:
        size = selected.group_keys
        groups = min(selected.most, 32 * selected.bits.columns)
        most, dense = (groups + 1) * size, 0 if visible.skipped_keys else groups * size
    has_sets = selected and selected.sets > 1
    return {
        "selected": selected and selected.bits,
        "head_words": selected.bits.columns // selected.sets if selected and has_sets else 0,
        "group_keys": size,
        "pooled": _pooled_keys(pooled),
        "most_keys": most,
        "dense_keys": dense,
    }


@LOWERINGS.register
def _paged_attention(op: PagedAttention, scratch: int) -> Call:
    sequences, visible = op.sequences, op.visible
    return kernel_call(
        "paged_attention",
        sequences=sequences.table_rows,
        query_offsets=sequences.query_offsets,
        context_lengths=sequences.context_lengths,
        table_rows=sequences.table_rows,
        block_table=sequences.block_table,
        queries=op.queries,
        query_heads=op.queries.columns // op.cache.shape.key_size,
        cache=op.cache,
        scale=op.scale,
        cap=op.cap,
        window=visible.window or 0,
        is_chunked=visible.is_chunked,
        skipped_keys=visible.skipped_keys,
        sinks=op.sinks,
        later_keys=visible.later_keys,
        **_sparsity(visible),
        output=op.out,
        scratch=scratch,
    )


@LOWERINGS.register
def _segment_attention(op: SegmentAttention, scratch: int) -> Call:
    head_size = op.out.columns // op.heads
    return kernel_call(
        "segment_attention",
        rows=op.out,
        offset_count=op.offsets,
        offsets=op.offsets,
        input=op.projected,
        angles=op.angles,
        heads=op.heads,
        head_size=head_size,
        weight_format=op.precision.label,
        scale=head_size**-0.5,
        reach=op.distances.reach,
        bucket_biases=op.distances.biases,
        distance_buckets=op.distances.buckets,
        farthest=op.distances.buckets.columns // 2 if op.distances.buckets else 0,
        output=op.out,
        scratch=scratch,
    )


@LOWERINGS.register
def _recent_attention(op: RecentAttention, scratch: int) -> Call:
    return kernel_call(
        "recent_attention",
        rows=op.out,
        queries=op.queries,
        keys=op.keys,
        values=op.values,
        places=op.places,
        distance_keys=op.distance_keys,
        reach=op.distance_keys.rows,
        query_gates=op.query_gates,
        head_size=op.query_gates.columns,
        cap=op.cap,
        output=op.out,
        width=op.out.columns,
    )
