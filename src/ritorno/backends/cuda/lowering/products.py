"""Linear layers and experts."""

from typing import Any

from ritorno.backends import launches
from ritorno.backends.buffers import FP8_GROUP, Buffer, DType, Matrix, WeightFormat
from ritorno.backends.cuda import float8
from ritorno.backends.cuda.calls import (
    Call,
    DenseProduct,
    Resources,
    kernel_call,
    power_of_two,
    stride_of,
    tiles,
)
from ritorno.backends.cuda.kernels import experts, products
from ritorno.backends.launches import Activation

_COLUMNS = 1024
_TILE = 64


def _epilogue_arguments(
    weight: Matrix,
    activation: Activation,
    bias: Buffer | None = None,
    residual: Buffer | None = None,
    scale: float = 1,
) -> dict[str, Any]:
    return {
        "bias": bias,
        "residual": residual,
        "OUTPUTS": weight.outputs,
        "GATED": int(weight.gated),
        "ACTIVATION": int(activation),
        "SCALE": float(scale),
        "BIAS_STRIDE": stride_of(bias) if bias and bias.live else 0,
        "RESIDUAL_STRIDE": stride_of(residual),
    }


def _product(
    op: launches.Linear | launches.GroupedLinear,
    row_tiles: int,
    epilogue: dict[str, Any],
    pairs: Buffer | None = None,
    counts: Buffer | None = None,
) -> Call:
    weight = op.weight
    return kernel_call(
        products.product,
        (row_tiles, tiles(weight.outputs, _TILE)),
        op.out,
        **epilogue,
        out=op.out,
        source=op.source,
        weight=weight.data,
        scales=float8.scales_of(weight) if weight.format is WeightFormat.FP8 else None,
        pairs=pairs,
        counts=counts,
        INPUTS=weight.inputs,
        SOURCE_STRIDE=stride_of(op.source),
        EXPERTS=weight.data.rows,
        EXPERT_STRIDE=weight.data.columns,
        GROUP=FP8_GROUP,
        CHOICES=op.out.columns // weight.outputs,
        CHOICE_STRIDE=0 if op.source.columns == weight.inputs else weight.inputs,
        BLOCK_EXPERTS=power_of_two(weight.data.rows),
        BLOCK_ROWS=_TILE,
        BLOCK_OUTPUTS=_TILE,
        BLOCK_INPUTS=2 * _TILE // weight.dtype.itemsize,
    )


def linear(op: launches.Linear, device: Resources) -> list[Call]:
    out, weight = op.out, op.weight
    epilogue = _epilogue_arguments(weight, op.activation, op.bias, op.residual, op.scale)
    # torch's product pays for padded rows, and the LM head's later groups are mostly that.
    if weight.data.dtype is not out.dtype or (out.live and out.live.skipped):
        return [_product(op, tiles(out.rows, _TILE), epilogue)]
    if not (op.bias or op.residual or op.activation or weight.gated or op.scale != 1):
        return [DenseProduct(out, op.source, weight)]
    sums = device.scratch(out.rows, weight.stored_rows, out.dtype)
    grid = out.rows, tiles(out.columns, _COLUMNS)
    finish = kernel_call(
        products.epilogue, grid, out, **epilogue, out=out, products=sums, BLOCK=_COLUMNS
    )
    return [DenseProduct(sums, op.source, weight), finish]


def route(op: launches.Route, device: Resources) -> list[Call]:
    count = op.logits.columns
    call = kernel_call(
        experts.route,
        (op.out.rows,),
        op.out,
        routing=op.out,
        logits=op.logits,
        bias=op.bias,
        EXPERTS=count,
        CHOICES=op.out.columns // 2,
        RENORMALIZE=op.renormalize,
        LEAST_SHARE=float(op.least_share),
        STRIDE=stride_of(op.logits),
        BLOCK=power_of_two(count),
        num_warps=1,
    )
    return [call]


def grouped_linear(op: launches.GroupedLinear, device: Resources) -> list[Call]:
    count, choices, rows = op.weight.data.rows, op.routing.columns // 2, op.out.rows
    counts, pairs = device.scratch(count, 1, DType.INT32), device.scratch(count, rows, DType.INT32)
    listing = kernel_call(
        experts.list_pairs,
        (count,),
        op.out,
        pairs=pairs,
        counts=counts,
        routing=op.routing,
        CHOICES=choices,
        BLOCK=_COLUMNS,
    )
    # Each expert that is chosen at all has one tile that may not be full.
    row_tiles = min(count, rows * choices) + rows * choices // _TILE
    return [
        listing,
        _product(op, row_tiles, _epilogue_arguments(op.weight, op.activation), pairs, counts),
    ]


def combine_experts(op: launches.CombineExperts, device: Resources) -> list[Call]:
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
        CHOICES=op.routing.columns // 2,
        WIDTH=out.columns,
        SOURCE_STRIDE=stride_of(op.source),
        RESIDUAL_STRIDE=stride_of(op.residual),
        BLOCK=_COLUMNS,
    )
    return [call]
