"""Copies, elementwise ops, norms and the sampler."""

from typing import Any

from ritorno.devices.base.elementwise import Elementwise, formula_of
from ritorno.devices.cuda import coded
from ritorno.devices.cuda.calls import (
    LOWERINGS,
    Call,
    Resources,
    kernel_call,
    power_of_two,
    stride_of,
    tiles,
)
from ritorno.devices.cuda.kernels import codes, low_rank, rows, sampler, scores, segments, tokens
from ritorno.devices.cuda.kernels.sampler_layout import FIGURES, RUN
from ritorno.devices.cuda.tuning import TILES
from ritorno.ir.adapter_layout import PART_WORDS, RANK_MULTIPLE
from ritorno.ir.buffers import Buffer, DType
from ritorno.ir.ops.clamp import Clamp
from ritorno.ir.ops.clamped_glu import ClampedGlu
from ritorno.ir.ops.concatenate import Concatenate
from ritorno.ir.ops.embed import Embed
from ritorno.ir.ops.gather import Gather
from ritorno.ir.ops.group_dots import GroupDots
from ritorno.ir.ops.hash_ngrams import HashNgrams
from ritorno.ir.ops.layer_norm import LayerNorm
from ritorno.ir.ops.lookup import Lookup
from ritorno.ir.ops.low_rank import LowRank
from ritorno.ir.ops.pool_rows import PoolRows
from ritorno.ir.ops.position_scales import PositionScales
from ritorno.ir.ops.rms_norm import RmsNorm
from ritorno.ir.ops.sample import Sample
from ritorno.ir.ops.scale_bytes import ScaleBytes
from ritorno.ir.ops.scatter import Scatter
from ritorno.ir.ops.table_rows import TableRows

_COLUMNS = 1024
_INDICES = 128
_ADAPTER_COLUMNS = 256


def _copy(
    live: Buffer,
    out: Buffer,
    source: Buffer,
    out_rows: Buffer | None = None,
    source_rows: Buffer | None = None,
    scales_and_offsets: tuple[Buffer | None, Buffer | None] = (None, None),
) -> Call:
    return kernel_call(
        rows.copy_rows,
        (live.rows, tiles(out.columns, _COLUMNS)),
        live,
        out=out,
        out_rows=out_rows,
        source=source,
        source_rows=source_rows,
        scales=scales_and_offsets[0],
        offsets=scales_and_offsets[1],
        WIDTH=out.columns,
        OUT_STRIDE=stride_of(out),
        SOURCE_STRIDE=stride_of(source),
        BLOCK=_COLUMNS,
    )


def _by_columns(kernel: Any, out: Buffer, /, **arguments: Any) -> list[Call]:
    """A program takes some columns of one row."""
    grid = out.rows, tiles(out.columns, _COLUMNS)
    return [kernel_call(kernel, grid, out, out=out, **arguments, BLOCK=_COLUMNS)]


def _by_rows(kernel: Any, out: Buffer, /, **arguments: Any) -> list[Call]:
    """A program takes some rows of few columns."""
    grid = (tiles(out.rows, _INDICES),)
    return [kernel_call(kernel, grid, out, out=out, **arguments, BLOCK=_INDICES)]


@LOWERINGS.register
def lookup(op: Lookup, device: Resources) -> list[Call]:
    return _by_rows(
        rows.lookup,
        op.out,
        table=op.table,
        table_rows=op.rows,
        table_columns=op.columns,
        unless=op.unless,
        OTHERWISE=op.otherwise,
        STRIDE=op.table.columns,
    )


@LOWERINGS.register
def elementwise(op: Elementwise, device: Resources) -> list[Call]:
    formula = formula_of(op)
    return _by_columns(
        rows.elementwise,
        op.out,
        source=op.source,
        factor=formula.factor,
        addend=formula.addend,
        ACTIVATION=int(formula.activation),
        SCALE=float(formula.scale),
        WIDTH=op.out.columns,
        GROUP_WIDTH=op.out.columns // formula.groups,
        GROUP_STRIDE=formula.group_stride,
        SOURCE_STRIDE=stride_of(op.source),
        FACTOR_STRIDE=stride_of(formula.factor),
        FACTOR_PER_GROUP=formula.factor_per_group,
        ADDEND_STRIDE=stride_of(formula.addend),
    )


@LOWERINGS.register
def pool_rows(op: PoolRows, device: Resources) -> list[Call]:
    shape = {"WIDTH": op.out.columns, "STRIDE": stride_of(op.source)}
    return _by_columns(
        segments.pool_rows, op.out, source=op.source, spans=op.spans, MODE=op.mode, **shape
    )


@LOWERINGS.register
def adapt(op: LowRank, device: Resources) -> list[Call]:
    out, adapters = op.out, op.adapters
    parts, fours = adapters.parts.columns // PART_WORDS, tiles(adapters.max_rank, RANK_MULTIPLE)
    shared = {
        "shrunk": device.scratch(out.rows, parts * fours * RANK_MULTIPLE, DType.FLOAT32),
        "slots": op.slots,
        "parts": adapters.parts,
        "weights": adapters.weights,
        "INPUTS": op.source.columns,
        "PARTS": parts,
        "MAX_RANK": fours * RANK_MULTIPLE,
        "SLOT_VALUES": adapters.weights.columns,
        "BLOCK": _ADAPTER_COLUMNS,
    }
    source = {"source": op.source, "SOURCE_STRIDE": stride_of(op.source)}
    grid = out.rows, parts, tiles(adapters.widest_part, _ADAPTER_COLUMNS)
    return [
        kernel_call(low_rank.shrink, (out.rows, parts, fours), out, **source, **shared),
        kernel_call(low_rank.expand, grid, out, out=out, bias=op.bias, WIDTH=out.columns, **shared),
    ]


@LOWERINGS.register
def embed(op: Embed, device: Resources) -> list[Call]:
    if op.table.format.is_coded:
        count, inputs = op.tokens.columns, op.table.inputs
        call = kernel_call(
            codes.embed,
            (op.out.rows * count, tiles(inputs, coded.TILE_INPUTS)),
            op.out,
            **coded.kernel_arguments(op.table),
            out=op.out,
            tokens=op.tokens,
            COUNT=count,
            TABLE_ROWS=op.table.outputs,
            INPUTS=inputs,
            num_warps=1,
        )
        return [call]
    data = op.table.data
    table = Buffer(data.storage, op.table.outputs, op.table.inputs, data.dtype)
    return [_copy(op.out, op.out, table, source_rows=op.tokens)]


@LOWERINGS.register
def scale_bytes(op: ScaleBytes, device: Resources) -> list[Call]:
    return [_copy(op.out, op.out, op.source, scales_and_offsets=(op.scales, op.offsets))]


@LOWERINGS.register
def gather(op: Gather, device: Resources) -> list[Call]:
    calls = [_copy(op.out, op.out, op.otherwise)] if op.otherwise else []
    return [*calls, _copy(op.out, op.out, op.source, source_rows=op.indices)]


@LOWERINGS.register
def scatter(op: Scatter, device: Resources) -> list[Call]:
    return [_copy(op.indices, op.out, op.source, out_rows=op.indices)]


@LOWERINGS.register
def concatenate(op: Concatenate, device: Resources) -> list[Call]:
    return _by_columns(
        rows.concatenate,
        op.out,
        left=op.source,
        right=op.right,
        WIDTH=op.out.columns,
        LEFT_WIDTH=op.source.columns // op.groups,
        RIGHT_WIDTH=op.right.columns // op.groups,
        LEFT_STRIDE=stride_of(op.source),
        RIGHT_STRIDE=stride_of(op.right),
    )


@LOWERINGS.register
def clamp(op: Clamp, device: Resources) -> list[Call]:
    shape = {"WIDTH": op.out.columns, "STRIDE": stride_of(op.source)}
    return _by_columns(rows.clamp, op.out, source=op.source, bounds=op.bounds, **shape)


@LOWERINGS.register
def clamped_glu(op: ClampedGlu, device: Resources) -> list[Call]:
    return _by_columns(
        rows.clamped_glu,
        op.out,
        source=op.source,
        **{name.upper(): float(value) for name, value in vars(op.clamping).items()},
        WIDTH=op.out.columns,
        HALF=op.out.columns // op.groups,
        STRIDE=stride_of(op.source),
    )


@LOWERINGS.register
def group_dots(op: GroupDots, device: Resources) -> list[Call]:
    call = kernel_call(
        rows.group_dots,
        (op.out.rows, op.out.columns),
        op.out,
        out=op.out,
        source=op.source,
        other=op.other,
        WIDTH=op.source.columns // op.out.columns,
        SOURCE_STRIDE=stride_of(op.source),
        OTHER_STRIDE=stride_of(op.other),
    )
    return [call]


@LOWERINGS.register
def table_rows(op: TableRows, device: Resources) -> list[Call]:
    shape = {"TABLE_ROWS": op.table.rows, "COLUMNS": op.table.columns, "COUNT": op.indices.columns}
    return _by_columns(tokens.table_rows, op.out, indices=op.indices, table=op.table.data, **shape)


@LOWERINGS.register
def hash_ngrams(op: HashNgrams, device: Resources) -> list[Call]:
    return _by_rows(
        tokens.hash_ngrams,
        op.out,
        history=op.history,
        table_rows=op.rows,
        positions=op.positions,
        constants=op.hashing.constants,
        LONGEST=op.hashing.longest,
        HEADS_PER_LENGTH=op.hashing.heads_per_length,
        SEPARATOR=op.hashing.separator,
        STRIDE=op.history.columns,
    )


@LOWERINGS.register
def position_scales(op: PositionScales, device: Resources) -> list[Call]:
    constants = {"PERIOD": op.period, "GROWTH": float(op.growth), "OFFSET": op.offset}
    return _by_rows(tokens.position_scales, op.out, positions=op.positions, **constants)


def _normalize(
    op: RmsNorm | LayerNorm, groups: int, gate: Buffer | None, bias: Buffer | None
) -> list[Call]:
    width = op.out.columns // groups
    call = kernel_call(
        rows.normalize,
        (op.out.rows, groups),
        op.out,
        out=op.out,
        source=op.source,
        gate=gate,
        weight=op.weight,
        bias=bias,
        EPSILON=float(op.epsilon),
        WIDTH=width,
        WEIGHT_STEP=width * (op.weight.columns > width),
        OUT_STRIDE=op.out.columns,
        SOURCE_STRIDE=stride_of(op.source),
        GATE_STRIDE=stride_of(gate),
        BLOCK=power_of_two(width),
        num_warps=8 if width > 2048 else 4,
    )
    return [call]


@LOWERINGS.register
def rms_norm(op: RmsNorm, device: Resources) -> list[Call]:
    return _normalize(op, op.groups, op.gate, None)


@LOWERINGS.register
def layer_norm(op: LayerNorm, device: Resources) -> list[Call]:
    return _normalize(op, 1, None, op.bias)


@LOWERINGS.register
def sample(op: Sample, device: Resources) -> list[Call]:
    count, vocabulary, tile = op.logits.rows, op.logits.columns, TILES["sampler"]
    runs = tiles(vocabulary, RUN.value)
    block_runs = min(tile.rows, power_of_two(runs))
    shared = {
        **tile.options,
        "all_scores": device.scratch(count, vocabulary, DType.FLOAT32),
        "summaries": device.scratch(count, FIGURES.value * runs, DType.FLOAT32),
        "all_logits": op.logits,
        "table_rows": op.table_rows,
        "indices": op.indices,
        "all_settings": op.settings,
        "histories": op.history,
        "VOCABULARY": vocabulary,
        "STRIDE": stride_of(op.logits),
        "HISTORY_STRIDE": op.history.columns,
        "BLOCK_RUNS": block_runs,
    }
    grid, lists = (count, tiles(runs, block_runs)), device.scratch(count, runs, DType.INT32)
    masks = {"masks": op.masks, "mask_rows": op.mask_rows}
    return [
        kernel_call(scores.score_slices, grid, op.logits, **shared, **masks),
        kernel_call(
            sampler.pick_tokens, (count,), op.logits, **shared, results=op.out, lists=lists
        ),
    ]
