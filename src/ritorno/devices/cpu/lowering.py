"""Turns each launch into a kernel's name and the fields of its argument struct in csrc/kernels."""

from typing import Any

from ritorno.devices.base.elementwise import Elementwise, formula_of
from ritorno.devices.cpu.memory import address_of
from ritorno.ir.adapter_layout import PART_WORDS
from ritorno.ir.buffers import Buffer, DType
from ritorno.ir.launch import Activation, Launch, Lowerings, RowWise
from ritorno.ir.ops.causal_conv import CausalConv
from ritorno.ir.ops.clamp import Clamp
from ritorno.ir.ops.clamped_glu import ClampedGlu
from ritorno.ir.ops.combine_experts import CombineExperts
from ritorno.ir.ops.concatenate import Concatenate
from ritorno.ir.ops.delta_rule import DeltaRule
from ritorno.ir.ops.embed import Embed
from ritorno.ir.ops.gather import Gather
from ritorno.ir.ops.group_dots import GroupDots
from ritorno.ir.ops.grouped_linear import GroupedLinear
from ritorno.ir.ops.hash_ngrams import HashNgrams
from ritorno.ir.ops.layer_norm import LayerNorm
from ritorno.ir.ops.linear import Linear
from ritorno.ir.ops.lookup import Lookup
from ritorno.ir.ops.low_rank import LowRank
from ritorno.ir.ops.paged_attention import PagedAttention
from ritorno.ir.ops.pool_rows import PoolRows
from ritorno.ir.ops.position_scales import PositionScales
from ritorno.ir.ops.recurrent import Recurrent
from ritorno.ir.ops.rms_norm import RmsNorm
from ritorno.ir.ops.rope import Rope, Rotation
from ritorno.ir.ops.rope_and_cache import HeadNorms, RopeAndCache
from ritorno.ir.ops.rope_angles import RopeAngles
from ritorno.ir.ops.route import Route
from ritorno.ir.ops.sample import Sample
from ritorno.ir.ops.scale_bytes import ScaleBytes
from ritorno.ir.ops.scatter import Scatter
from ritorno.ir.ops.segment_attention import SegmentAttention
from ritorno.ir.ops.select_keys import SelectKeys
from ritorno.ir.ops.selective_scan import SelectiveScan
from ritorno.ir.ops.store_kv import StoreKv
from ritorno.ir.ops.table_rows import TableRows

Call = tuple[str, dict[str, Any]]

LOWERINGS: Lowerings[Call] = Lowerings()
"""Each takes a launch and the address of the scratch memory."""

_ACTIVATIONS = {activation: activation.name.lower() for activation in Activation}


def _call(kernel: str, /, **fields: Any) -> Call:
    return kernel, fields


def _row_call(kernel: str, op: RowWise, /, **fields: Any) -> Call:
    """Most row-wise kernels give these fields the same names."""
    return _call(
        kernel, rows=op.out, input=op.source, output=op.out, width=op.out.columns, **fields
    )


@LOWERINGS.register
def _elementwise(op: Elementwise, scratch: int) -> Call:
    formula = formula_of(op)
    return _call(
        "elementwise",
        rows=op.out,
        input=op.source,
        activation=_ACTIVATIONS[formula.activation],
        factor=formula.factor,
        factor_per_group=formula.factor_per_group,
        scale=formula.scale,
        addend=formula.addend,
        output=op.out,
        groups=formula.groups,
        group_width=op.out.columns // formula.groups,
        group_stride=formula.group_stride,
    )


@LOWERINGS.register
def _lookup(op: Lookup, scratch: int) -> Call:
    cells = {"table_rows": op.rows, "table_columns": op.columns}
    replaced = {"unless": op.unless, "otherwise": op.otherwise}
    return _call("lookup", rows=op.out, table=op.table, **cells, **replaced, output=op.out)


@LOWERINGS.register
def _hash_ngrams(op: HashNgrams, scratch: int) -> Call:
    cells = {"history": op.history, "table_rows": op.rows, "positions": op.positions}
    return _call("hash_ngrams", rows=op.out, **cells, **vars(op.hashing), output=op.out)


@LOWERINGS.register
def _table_rows(op: TableRows, scratch: int) -> Call:
    table = op.table
    return _call(
        "table_rows",
        rows=op.out,
        indices=op.indices,
        indices_per_row=op.indices.columns,
        parts=table.data,
        part_rows=table.part_rows,
        table_rows=table.rows,
        columns=table.columns,
        format=table.dtype.label,
        output=op.out,
    )


@LOWERINGS.register
def _position_scales(op: PositionScales, scratch: int) -> Call:
    fields = {"positions": op.positions, "period": op.period, "growth": op.growth}
    return _call("position_scales", rows=op.out, **fields, output=op.out)


@LOWERINGS.register
def _clamp(op: Clamp, scratch: int) -> Call:
    return _row_call("clamp", op, bounds=op.bounds)


@LOWERINGS.register
def _clamped_glu(op: ClampedGlu, scratch: int) -> Call:
    return _row_call("clamped_glu", op, limit=op.limit, alpha=op.alpha, groups=op.groups)


@LOWERINGS.register
def _group_dots(op: GroupDots, scratch: int) -> Call:
    group_width = op.source.columns // op.out.columns
    return _row_call("group_dots", op, other=op.other, group_width=group_width)


@LOWERINGS.register
def _embed(op: Embed, scratch: int) -> Call:
    tokens = {"tokens": op.tokens, "tokens_per_row": op.tokens.columns}
    return _call("embed", rows=op.out, **tokens, table=op.table, output=op.out)


@LOWERINGS.register
def _scale_bytes(op: ScaleBytes, scratch: int) -> Call:
    return _row_call("scale_bytes", op, scales=op.scales, offsets=op.offsets)


@LOWERINGS.register
def _gather_or_scatter(op: Gather | Scatter, scratch: int) -> Call:
    fields = {"input": op.source, "indices": op.indices, "output": op.out, "width": op.out.columns}
    if isinstance(op, Gather):
        return _call("gather", rows=op.out, otherwise=op.otherwise, **fields)
    return _call("scatter", rows=op.indices, **fields)


@LOWERINGS.register
def _concatenate(op: Concatenate, scratch: int) -> Call:
    return _call(
        "concatenate",
        rows=op.out,
        left=op.source,
        left_width=op.source.columns // op.groups,
        right=op.right,
        right_width=op.right.columns // op.groups,
        groups=op.groups,
        output=op.out,
    )


@LOWERINGS.register
def _layer_norm(op: LayerNorm, scratch: int) -> Call:
    return _row_call("layer_norm", op, weight=op.weight, bias=op.bias, epsilon=op.epsilon)


@LOWERINGS.register
def _rms_norm(op: RmsNorm, scratch: int) -> Call:
    widths = {"weight_width": op.weight.columns, "group_width": op.out.columns // op.groups}
    return _row_call("rms_norm", op, gate=op.gate, weight=op.weight, **widths, epsilon=op.epsilon)


@LOWERINGS.register
def _linear(op: Linear, scratch: int) -> Call:
    epilogue = {
        "bias": op.bias,
        "activation": _ACTIVATIONS[op.activation],
        "glu": op.glu,
        "scale": op.scale,
        "residual": op.residual,
        "output": op.out,
    }
    return _call(
        "linear", rows=op.out, input=op.source, weight=op.weight, epilogue=epilogue, scratch=scratch
    )


@LOWERINGS.register
def _route(op: Route, scratch: int) -> Call:
    rules = dict(vars(op.spec))
    top_k = rules.pop("top_k")
    return _call(
        "route",
        rows=op.out,
        logits=op.source,
        experts=op.source.columns,
        **rules,
        bias=op.bias,
        scales=op.scales,
        routing={"words": op.out, "top_k": top_k},
    )


@LOWERINGS.register
def _grouped_linear(op: GroupedLinear, scratch: int) -> Call:
    weight, out = op.weight, op.out
    epilogue = {
        "bias": op.bias and op.bias.repeated(),
        "activation": _ACTIVATIONS[op.activation],
        "glu": op.glu,
        "scale": 1,
        "residual": None,
        # The kernel writes a row for each expert of each token.
        "output": Buffer(out.storage, out.rows * op.top_k, out.columns // op.top_k, out.dtype),
    }
    return _call(
        "grouped_linear",
        rows=out,
        input=op.source,
        choice_stride=0 if op.source.columns == weight.inputs else weight.inputs,
        routing={"words": op.routing, "top_k": op.top_k},
        first_weight=weight,
        experts=weight.data.rows,
        expert_bytes=weight.data.row_bytes,
        epilogue=epilogue,
        scratch=scratch,
    )


@LOWERINGS.register
def _combine_experts(op: CombineExperts, scratch: int) -> Call:
    routing = {"words": op.routing, "top_k": op.source.columns // op.out.columns}
    return _row_call("combine_experts", op, routing=routing, scale=op.scale, residual=op.residual)


@LOWERINGS.register
def _rope_angles(op: RopeAngles, scratch: int) -> Call:
    return _call(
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
    return _call(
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
def _select_keys(op: SelectKeys, scratch: int) -> Call:
    pooled = op.pooled
    return _call(
        "select_keys",
        rows=op.out,
        queries=op.queries,
        heads=op.queries.columns // pooled.rows.columns,
        pooled_keys=pooled.rows,
        key_size=pooled.rows.columns,
        block_table=pooled.block_table,
        table_rows=op.rows,
        positions=op.positions,
        block_size=pooled.block_size,
        group_keys=pooled.group_keys,
        most_groups=op.most_groups,
        output=op.out,
        scratch=scratch,
    )


@LOWERINGS.register
def _paged_attention(op: PagedAttention, scratch: int) -> Call:
    sequences, visible = op.sequences, op.visible
    return _call(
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
        window=visible.window or 0,
        skipped_keys=visible.skipped_keys,
        sinks=op.sinks,
        later_keys=visible.later_keys,
        selected=visible.selected,
        group_shift=visible.group_keys.bit_length() - 1,
        output=op.out,
        scratch=scratch,
    )


@LOWERINGS.register
def _segment_attention(op: SegmentAttention, scratch: int) -> Call:
    head_size = op.out.columns // op.heads
    return _call(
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
def _pool_rows(op: PoolRows, scratch: int) -> Call:
    fields = {"input": op.source, "spans": op.spans, "mode": op.mode, "width": op.out.columns}
    return _call("pool_rows", rows=op.out, **fields, output=op.out)


@LOWERINGS.register
def _low_rank(op: LowRank, scratch: int) -> Call:
    weights, parts = op.adapters.weights, op.adapters.parts
    return _call(
        "low_rank",
        rows=op.out,
        input=op.source,
        inputs=op.source.columns,
        slots=op.slots,
        slot_count=parts.rows,
        parts=parts,
        part_count=parts.columns // PART_WORDS,
        weights=address_of(weights),
        slot_bytes=weights.row_bytes,
        is_bfloat16=weights.dtype is DType.BFLOAT16,
        bias=op.bias,
        output=op.out,
        scratch=scratch,
    )


def _recurrent_call(kernel: str, op: Recurrent, /, **fields: Any) -> Call:
    moves, offsets = op.recurrence.moves, op.recurrence.query_offsets
    recurrence = {"sequences": moves, "moves": moves, "query_offsets": offsets, "slots": op.state}
    return _call(kernel, recurrence=recurrence, input=op.source, output=op.out, **fields)


@LOWERINGS.register
def _causal_conv(op: CausalConv, scratch: int) -> Call:
    return _recurrent_call(
        "causal_conv",
        op,
        weights=op.taps,
        bias=op.bias,
        taps=op.taps.rows,
        channels=op.taps.columns,
        activation=_ACTIVATIONS[op.activation],
    )


@LOWERINGS.register
def _selective_scan(op: SelectiveScan, scratch: int) -> Call:
    weights, shape = op.weights, op.weights.shape
    return _recurrent_call(
        "selective_scan",
        op,
        dt=op.dt,
        dt_bias=weights.dt_bias,
        a_log=weights.a_log,
        skip_weights=weights.skip_weights,
        min_dt=weights.dt_limits[0],
        max_dt=weights.dt_limits[1],
        heads=shape.heads,
        head_size=shape.head_size,
        groups=shape.groups,
        state_size=shape.state_size,
        head_floats=shape.head_floats,
    )


@LOWERINGS.register
def _delta_rule(op: DeltaRule, scratch: int) -> Call:
    shape = op.weights.shape
    return _recurrent_call(
        "delta_rule",
        op,
        a=op.a,
        b=op.b,
        dt_bias=op.weights.dt_bias,
        a_log=op.weights.a_log,
        key_heads=shape.key_heads,
        value_heads=shape.value_heads,
        key_size=shape.key_size,
        value_size=shape.value_size,
        head_floats=shape.head_floats,
    )


@LOWERINGS.register
def _sample(op: Sample, scratch: int) -> Call:
    return _call(
        "sample",
        rows=op.logits,
        logits=op.logits,
        vocabulary=op.logits.columns,
        table_rows=op.table_rows,
        indices=op.indices,
        settings=op.settings,
        history=op.history,
        results=op.out,
        mask_rows=op.mask_rows,
        masks=op.masks,
        scratch=scratch,
    )
