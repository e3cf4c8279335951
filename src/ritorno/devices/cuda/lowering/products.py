"""Linear layers and experts."""

import sys
from dataclasses import replace
from typing import Any, TypeVar

from ritorno.devices.cuda import coded, float8
from ritorno.devices.cuda.calls import (
    LOWERINGS,
    Call,
    DenseProduct,
    Gpu,
    Resources,
    kernel_call,
    power_of_two,
    stride_of,
    tiles,
)
from ritorno.devices.cuda.kernels import experts, products
from ritorno.devices.cuda.tuning import Tiles, tiles_on
from ritorno.ir.buffers import Buffer, DType, Matrix, WeightFormat
from ritorno.ir.ops.combine_experts import CombineExperts
from ritorno.ir.ops.grouped_linear import GroupedLinear
from ritorno.ir.ops.linear import Linear
from ritorno.ir.ops.route import Route

_COLUMNS = 1024
_ROW_CLASSES = {
    16: "product of 16 rows",
    64: "product of 64 rows",
    256: "product of 256 rows",
    sys.maxsize: "product of more rows",
}
_LEAST_ROUNDS = 4  # For one split of the inputs.
_FEW_ROWS = 16
_MOST_PREFETCHING_ROWS = 64
_PREFETCHED_BYTES = 16 * 2**20  # Of one matrix. They must stay in the L2 cache until they are used.

Product = TypeVar("Product", Linear, GroupedLinear)


def _epilogue_arguments(op: Linear | GroupedLinear) -> dict[str, Any]:
    bias, residual, scale = op.bias and op.bias.repeated(), None, 1.0
    if isinstance(op, Linear):
        bias, residual, scale = op.bias, op.residual, op.scale
    return {
        "bias": bias,
        "residual": residual,
        "OUTPUTS": op.weight.outputs if op.glu else op.weight.stored_rows,
        "GATED": int(op.glu),
        "ACTIVATION": int(op.activation),
        "SCALE": float(scale),
        "BIAS_STRIDE": stride_of(bias),
        "RESIDUAL_STRIDE": stride_of(residual),
    }


def _row_class(rows: int) -> int:
    return next(most for most in _ROW_CLASSES if rows <= most)


def _most_depth(weight: Matrix) -> int:
    """FP8 scales a tile's sum, so the tile must lie within one group."""
    return coded.TILE_INPUTS if weight.format.is_coded else weight.format.group or sys.maxsize


def _weight_arguments(weight: Matrix) -> dict[str, Any]:
    if weight.format.is_coded:
        return coded.kernel_arguments(weight)
    return {
        "weight": weight.data,
        "scales": float8.scales_of(weight) if weight.format is WeightFormat.FP8 else None,
        "factors": None,
        "order": None,
        "GROUP": weight.format.group,
        "FORM": (),
    }


def _tiles_for(rows: int, weight: Matrix, gpu: Gpu) -> Tiles:
    """The depth that it returns is in inputs."""
    tile, input_bytes = tiles_on(gpu, _ROW_CLASSES[_row_class(rows)]), weight.dtype.itemsize
    weight_bytes = weight.data.dtype.itemsize
    if rows <= _FEW_ROWS and weight_bytes == 2 and weight.data.rows == 1:
        is_wide = tiles(weight.stored_rows, tile.columns) * 2 > gpu.multiprocessors
        tile = tiles_on(gpu, "wide plain product" if is_wide else "narrow plain product")
    if gpu.is_hopper and _row_class(rows) == sys.maxsize and _takes_fp8_inputs(rows, weight, gpu):
        tile = tiles_on(gpu, "FP8 product of more rows")
    depth = min(tile.depth // weight_bytes, _most_depth(weight))
    if weight.dtype is DType.FLOAT32:  # Each product is three, with their own operands.
        tile = replace(tile, rows=min(tile.rows, 64), columns=64, warps=4, stages=2)
        depth = min(depth, 32)
    stage_bytes = depth * (tile.rows * input_bytes + tile.columns * weight_bytes)
    stage_bytes += stage_bytes // 16 * gpu.is_amd  # Its rows are padded there.
    return replace(tile, depth=depth).within(gpu.shared_bytes, stage_bytes)


def _splits(rows: int, weight: Matrix, gpu: Gpu) -> int:
    """Return into how many parts to cut the inputs, so that few rows still fill the GPU."""
    tile = _tiles_for(rows, weight, gpu)
    programs = tiles(_row_class(rows), tile.rows) * tiles(weight.stored_rows, tile.columns)
    most = weight.inputs // (_LEAST_ROUNDS * tile.depth)
    return max(1, min(tile.programs * gpu.multiprocessors // programs, most))


def _prefetched_bytes(rows: int, weight: Matrix, split_inputs: int) -> int:
    """Return how much of each split of a weight's row to fetch before the input is ready."""
    itemsize, splits = weight.data.dtype.itemsize, tiles(weight.inputs, split_inputs)
    if rows > _MOST_PREFETCHING_ROWS or weight.format.is_coded or weight.inputs * itemsize % 16:
        return 0
    shortest = (weight.inputs - (splits - 1) * split_inputs) * itemsize
    return min(shortest, _PREFETCHED_BYTES // (weight.stored_rows * splits)) // 256 * 256


def _holds_next(rows: int, weight: Matrix) -> bool:
    """What the next product fetched early would be evicted by the rest of a large matrix."""
    return rows <= _MOST_PREFETCHING_ROWS and weight.data.row_bytes > _PREFETCHED_BYTES


def _loop_stages(tile: Tiles, weight: Matrix) -> int | None:
    """Unless a loop names its stages, Triton loads only a product's operands ahead."""
    return tile.stages if weight.format is WeightFormat.FP8 and tile.rows <= 64 else None


def _with_fp8_source(op: Product, device: Resources) -> tuple[list[Call], Product, Buffer]:
    """Return the call that rounds the op's source, the op on those codes, and their scales."""
    source, inputs = op.source, op.weight.inputs
    codes = device.scratch(source.rows, source.columns, DType.BYTE)
    scales = device.scratch(source.rows, source.columns // inputs, DType.FLOAT32)
    call = kernel_call(
        products.round_to_fp8,
        (source.rows, scales.columns),
        op.out,
        codes=codes,
        scales=scales,
        source=source,
        INPUTS=inputs,
        STRIDE=stride_of(source),
        num_warps=min(max(power_of_two(inputs) // 1024, 1), 16),
    )
    return [call], replace(op, source=codes), scales


def _product(
    op: Linear | GroupedLinear,
    tile: Tiles,
    row_tiles: int,
    gpu: Gpu,
    splits: int = 1,
    pairs: Buffer | None = None,
    counts: Buffer | None = None,
    source_scales: Buffer | None = None,
) -> Call:
    weight, epilogue = op.weight, _epilogue_arguments(op)
    split_inputs = tiles(weight.inputs, splits * tile.depth) * tile.depth
    return kernel_call(
        products.product,
        (row_tiles * tiles(weight.stored_rows, tile.columns), splits),
        op.out,
        **epilogue,
        **_weight_arguments(weight),
        **tile.options,
        out=op.out,
        source=op.source,
        source_scales=source_scales,
        pairs=pairs,
        counts=counts,
        INPUTS=weight.inputs,
        SOURCE_STRIDE=stride_of(op.source),
        EXPERTS=weight.data.rows,
        EXPERT_STRIDE=weight.data.columns,
        HAS_FP8=gpu.has_fp8,
        TOP_K=op.out.columns // epilogue["OUTPUTS"],
        CHOICE_STRIDE=0 if op.source.columns == weight.inputs else weight.inputs,
        SPLITS=splits,
        SPLIT_INPUTS=split_inputs,
        PREFETCHED_BYTES=0 if pairs else _prefetched_bytes(op.out.rows, weight, split_inputs),
        HOLDS_NEXT=not pairs and _holds_next(op.out.rows, weight),
        LOOP_STAGES=_loop_stages(tile, weight),
        BLOCK_ROWS=tile.rows,
        BLOCK_OUTPUTS=tile.columns,
        BLOCK_INPUTS=tile.depth,
    )


def _finish(op: Linear, sums: Buffer, splits: int = 1) -> Call:
    return kernel_call(
        products.epilogue,
        (op.out.rows, tiles(op.out.columns, _COLUMNS)),
        op.out,
        **_epilogue_arguments(op),
        out=op.out,
        products=sums,
        SPLITS=splits,
        BLOCK=_COLUMNS,
    )


def _takes_fp8_inputs(rows: int, weight: Matrix, gpu: Gpu) -> bool:
    """With few rows a product waits for memory, so rounding them would gain nothing."""
    is_allowed = weight.format is WeightFormat.FP8 and weight.allows_fp8_inputs
    is_fast = gpu.has_fp8 and weight.dtype is not DType.FLOAT32
    return is_allowed and is_fast and rows > _MOST_PREFETCHING_ROWS


def _split_sums(weight: Matrix, device: Resources) -> Buffer:
    """Take scratch for the partial sums of a step of any size."""
    counts = {rows: _splits(rows, weight, device.gpu) for rows in _ROW_CLASSES}
    most = max((rows * count for rows, count in counts.items() if count > 1), default=0)
    return device.scratch(most, weight.stored_rows, DType.FLOAT32)


def _split_product(op: Linear, device: Resources) -> list[Call]:
    out, weight, gpu = op.out, op.weight, device.gpu
    sums = _split_sums(weight, device)
    tile, splits = _tiles_for(out.rows, weight, gpu), _splits(out.rows, weight, gpu)
    row_tiles, calls, scales = tiles(out.rows, tile.rows), list[Call](), None
    if _takes_fp8_inputs(out.rows, weight, gpu):
        calls, op, scales = _with_fp8_source(op, device)
    if splits == 1:
        return [*calls, _product(op, tile, row_tiles, gpu, source_scales=scales)]
    sums = replace(sums, rows=out.rows, live=out.live)
    plain = Linear(sums, op.source, weight, bias=None)
    product = _product(plain, tile, row_tiles, gpu, splits, source_scales=scales)
    return [*calls, product, _finish(op, sums, splits)]


@LOWERINGS.register
def linear(op: Linear, device: Resources) -> list[Call]:
    out, weight = op.out, op.weight
    if out.live and out.live.skipped:
        # torch's product pays for padded rows, and the LM head's later groups are mostly that.
        tile = _tiles_for(sys.maxsize, weight, device.gpu)
        return [_product(op, tile, tiles(out.rows, tile.rows), device.gpu)]
    if weight.data.dtype is not out.dtype:
        return _split_product(op, device)
    if out.dtype is not DType.FLOAT32:
        # Where a product waits for memory, ours is the faster, and it spares the second kernel.
        is_memory_bound = out.rows <= (_MOST_PREFETCHING_ROWS if op.glu else _FEW_ROWS)
        if is_memory_bound:
            return _split_product(op, device)
        _split_sums(weight, device)  # The largest step must ask for the most scratch.
    if not (op.bias or op.residual or op.activation or op.glu or op.scale != 1):
        return [DenseProduct(out, op.source, weight)]
    sums = device.scratch(out.rows, weight.stored_rows, out.dtype)
    return [DenseProduct(sums, op.source, weight), _finish(op, sums)]


@LOWERINGS.register
def route(op: Route, device: Resources) -> list[Call]:
    count, spec = op.source.columns, op.spec
    call = kernel_call(
        experts.route,
        (op.out.rows,),
        op.out,
        routing=op.out,
        logits=op.source,
        bias=op.bias,
        scales=op.scales,
        EXPERTS=count,
        TOP_K=spec.top_k,
        RENORMALIZE=spec.renormalize,
        MIN_WEIGHT_SUM=float(spec.min_weight_sum),
        SUM_EPSILON=float(spec.sum_epsilon),
        IS_SIGMOID=spec.is_sigmoid,
        GROUPS=spec.groups,
        TOP_GROUPS=spec.top_groups,
        STRIDE=stride_of(op.source),
        BLOCK=power_of_two(count),
        num_warps=1,
    )
    return [call]


@LOWERINGS.register
def grouped_linear(op: GroupedLinear, device: Resources) -> list[Call]:
    count, top_k, rows = op.weight.data.rows, op.top_k, op.out.rows
    counts, pairs = device.scratch(count, 1, DType.INT32), device.scratch(count, rows, DType.INT32)
    listing = kernel_call(
        experts.list_pairs,
        (count,),
        op.out,
        pairs=pairs,
        counts=counts,
        routing=op.routing,
        TOP_K=top_k,
        BLOCK=_COLUMNS,
    )
    # A busy expert has about twice the mean, and each that is chosen has one tile with room left.
    busy_rows, calls, scales = 2 * rows * top_k // count, list[Call](), None
    tile = _tiles_for(busy_rows, op.weight, device.gpu)
    if _takes_fp8_inputs(busy_rows, op.weight, device.gpu):
        calls, op, scales = _with_fp8_source(op, device)
    row_tiles = min(count, rows * top_k) + rows * top_k // tile.rows
    product = _product(
        op, tile, row_tiles, device.gpu, pairs=pairs, counts=counts, source_scales=scales
    )
    previous = device.previous
    is_listed = (
        isinstance(previous, GroupedLinear)
        and previous.routing
        and op.routing
        and previous.routing.storage is op.routing.storage
        and previous.weight.data.rows == count
    )
    return [*calls, product] if is_listed else [listing, *calls, product]


@LOWERINGS.register
def combine_experts(op: CombineExperts, device: Resources) -> list[Call]:
    out = op.out
    call = kernel_call(
        experts.combine,
        (out.rows, tiles(out.columns, _COLUMNS)),
        out,
        out=out,
        source=op.source,
        routing=op.routing,
        residual=op.residual,
        SCALE=float(op.scale),
        TOP_K=op.source.columns // out.columns,
        WIDTH=out.columns,
        SOURCE_STRIDE=stride_of(op.source),
        RESIDUAL_STRIDE=stride_of(op.residual),
        BLOCK=_COLUMNS,
    )
    return [call]
