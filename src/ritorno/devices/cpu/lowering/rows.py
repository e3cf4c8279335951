"""Ops that take each row alone, and those that move rows."""

from ritorno.devices.base.elementwise import Elementwise, formula_of
from ritorno.devices.cpu.calls import ACTIVATIONS, LOWERINGS, Call, kernel_call, row_call
from ritorno.ir.ops.blend_rows import BlendRows
from ritorno.ir.ops.clamp import Clamp
from ritorno.ir.ops.clamped_glu import ClampedGlu
from ritorno.ir.ops.concatenate import Concatenate
from ritorno.ir.ops.embed import Embed
from ritorno.ir.ops.gather import Gather
from ritorno.ir.ops.group_dots import GroupDots
from ritorno.ir.ops.hash_ngrams import HashNgrams
from ritorno.ir.ops.layer_norm import LayerNorm
from ritorno.ir.ops.lookup import Lookup
from ritorno.ir.ops.mix_streams import MixStreams
from ritorno.ir.ops.pool_rows import PoolRows
from ritorno.ir.ops.position_scales import PositionScales
from ritorno.ir.ops.rms_norm import RmsNorm
from ritorno.ir.ops.sample import Sample
from ritorno.ir.ops.scale_bytes import ScaleBytes
from ritorno.ir.ops.scatter import Scatter
from ritorno.ir.ops.sinkhorn import Sinkhorn
from ritorno.ir.ops.table_rows import TableRows


@LOWERINGS.register
def _elementwise(op: Elementwise, scratch: int) -> Call:
    formula = formula_of(op)
    return kernel_call(
        "elementwise",
        rows=op.out,
        input=op.source,
        activation=ACTIVATIONS[formula.activation],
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
    return kernel_call("lookup", rows=op.out, table=op.table, **cells, **replaced, output=op.out)


@LOWERINGS.register
def _hash_ngrams(op: HashNgrams, scratch: int) -> Call:
    cells = {"history": op.history, "table_rows": op.rows, "positions": op.positions}
    return kernel_call("hash_ngrams", rows=op.out, **cells, **vars(op.hashing), output=op.out)


@LOWERINGS.register
def _table_rows(op: TableRows, scratch: int) -> Call:
    table = op.table
    return kernel_call(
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
    return kernel_call("position_scales", rows=op.out, **fields, offset=op.offset, output=op.out)


@LOWERINGS.register
def _clamp(op: Clamp, scratch: int) -> Call:
    return row_call("clamp", op, bounds=op.bounds)


@LOWERINGS.register
def _clamped_glu(op: ClampedGlu, scratch: int) -> Call:
    return row_call("clamped_glu", op, **vars(op.clamping), groups=op.groups)


@LOWERINGS.register
def _group_dots(op: GroupDots, scratch: int) -> Call:
    group_width = op.source.columns // op.out.columns
    return row_call("group_dots", op, other=op.other, group_width=group_width)


@LOWERINGS.register
def _mix_streams(op: MixStreams, scratch: int) -> Call:
    sizes = {"inputs": op.streams, "stream_width": op.source.columns // op.streams}
    return row_call("mix_streams", op, weights=op.weights, **sizes)


@LOWERINGS.register
def _sinkhorn(op: Sinkhorn, scratch: int) -> Call:
    return row_call("sinkhorn", op, side=op.side, rounds=op.rounds, epsilon=op.epsilon)


@LOWERINGS.register
def _blend_rows(op: BlendRows, scratch: int) -> Call:
    shares = {"words": op.source, "top_k": op.source.columns // 2}
    sizes = {"rows": op.out, "width": op.out.columns}
    return kernel_call("blend_rows", **sizes, shares=shares, table=op.table, output=op.out)


@LOWERINGS.register
def _embed(op: Embed, scratch: int) -> Call:
    tokens = {"tokens": op.tokens, "tokens_per_row": op.tokens.columns}
    return kernel_call("embed", rows=op.out, **tokens, table=op.table, output=op.out)


@LOWERINGS.register
def _scale_bytes(op: ScaleBytes, scratch: int) -> Call:
    return row_call("scale_bytes", op, scales=op.scales, offsets=op.offsets)


@LOWERINGS.register
def _gather_or_scatter(op: Gather | Scatter, scratch: int) -> Call:
    fields = {"input": op.source, "indices": op.indices, "output": op.out, "width": op.out.columns}
    if isinstance(op, Gather):
        return kernel_call("gather", rows=op.out, otherwise=op.otherwise, **fields)
    return kernel_call("scatter", rows=op.indices, **fields)


@LOWERINGS.register
def _concatenate(op: Concatenate, scratch: int) -> Call:
    return kernel_call(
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
    return row_call("layer_norm", op, weight=op.weight, bias=op.bias, epsilon=op.epsilon)


@LOWERINGS.register
def _rms_norm(op: RmsNorm, scratch: int) -> Call:
    widths = {"weight_width": op.weight.columns, "group_width": op.out.columns // op.groups}
    return row_call("rms_norm", op, gate=op.gate, weight=op.weight, **widths, epsilon=op.epsilon)


@LOWERINGS.register
def _pool_rows(op: PoolRows, scratch: int) -> Call:
    fields = {"input": op.source, "spans": op.spans, "mode": op.mode, "width": op.out.columns}
    return kernel_call("pool_rows", rows=op.out, **fields, output=op.out)


@LOWERINGS.register
def _sample(op: Sample, scratch: int) -> Call:
    return kernel_call(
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
        reports_margin=op.reports_margin,
        reports_processed=op.logprobs_mode.startswith("processed"),
        reports_logits=op.logprobs_mode.endswith("logits"),
        first_timestamp=op.first_timestamp,
        scratch=scratch,
    )
