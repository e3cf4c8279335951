"""What follows a dense product, and the products that torch cannot do: those of experts, of
quantized weights, and of rows that are mostly padding.

Layout: a weight is [output][input], the up rows after the gate rows. A pair is one choice of one
row, numbered row * top_k + choice. `pairs` is [expert][capacity], and `counts` how many each has.
"""

import triton
import triton.language as tl

from ritorno.devices.cuda.kernels.codes import decode, widen_fp8
from ritorno.devices.cuda.kernels.shared import (
    activate,
    element,
    find_owner,
    kernel,
    live_count,
    load_floats,
    multiply,
)
from ritorno.devices.cuda.kernels.target import let_next_kernel_start, prefetch_rows


@triton.jit
def _finish(
    sums: tl.tensor,
    up_sums: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    inside: tl.tensor,
    out: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    OUTPUTS: tl.constexpr,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    SCALE: tl.constexpr,
    BIAS_STRIDE: tl.constexpr,
    RESIDUAL_STRIDE: tl.constexpr,
) -> None:
    if bias is not None:
        sums += load_floats(bias + rows * BIAS_STRIDE + columns, inside)
        if GATED:
            up_sums += load_floats(bias + rows * BIAS_STRIDE + OUTPUTS + columns, inside)
    values = activate(sums, ACTIVATION) * SCALE
    if GATED:
        values *= up_sums
    if residual is not None:
        values += load_floats(residual + rows * RESIDUAL_STRIDE + columns, inside)
    tl.store(out + rows * OUTPUTS + columns, values, mask=inside)


@kernel
def epilogue(
    total: tl.tensor,
    skipped: tl.tensor,
    capacity: tl.tensor,
    out: tl.tensor,
    products: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    OUTPUTS: tl.constexpr,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    SCALE: tl.constexpr,
    BIAS_STRIDE: tl.constexpr,
    RESIDUAL_STRIDE: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`products` is [row][split][output], where each split has summed a part of the inputs."""
    row = tl.program_id(0).to(tl.int64)
    if row >= live_count(total, skipped, capacity):
        return
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < OUTPUTS
    sums = tl.zeros([BLOCK], tl.float32)
    up_sums = sums
    for split in tl.static_range(SPLITS):
        own = products + (row * SPLITS + split) * OUTPUTS * (1 + GATED) + columns
        sums += load_floats(own, inside)
        if GATED:
            up_sums += load_floats(own + OUTPUTS, inside)
    _finish(
        sums,
        up_sums,
        row,
        columns,
        inside,
        out,
        bias,
        residual,
        OUTPUTS,
        GATED,
        ACTIVATION,
        SCALE,
        BIAS_STRIDE,
        RESIDUAL_STRIDE,
    )


@kernel
def round_to_fp8(
    total: tl.tensor,
    skipped: tl.tensor,
    capacity: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    source: tl.tensor,
    INPUTS: tl.constexpr,
    STRIDE: tl.constexpr,
) -> None:
    """Round each run of INPUTS in a row to E4M3 codes, scaled so that its largest is 448."""
    row = tl.program_id(0).to(tl.int64)
    if row >= live_count(total, skipped, capacity):
        return
    columns = tl.arange(0, triton.next_power_of_2(INPUTS))
    inside = columns < INPUTS
    values = load_floats(source + row * STRIDE + tl.program_id(1) * INPUTS + columns, inside)
    # The sum makes it NaN if any value is not finite, which the conversion would hide.
    scale = tl.maximum(tl.max(tl.abs(values)), 1e-20) / 448 + tl.sum(values * 0)
    run = row * tl.num_programs(1) + tl.program_id(1)
    tl.store(scales + run, scale)
    narrow = (values * (1 / scale)).to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    tl.store(codes + run * INPUTS + columns, narrow, mask=inside)


@kernel
def product(
    total: tl.tensor,
    skipped: tl.tensor,
    capacity: tl.tensor,
    out: tl.tensor,
    source: tl.tensor,
    source_scales: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    factors: tl.tensor,
    order: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    pairs: tl.tensor,
    counts: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    SCALE: tl.constexpr,
    SOURCE_STRIDE: tl.constexpr,
    BIAS_STRIDE: tl.constexpr,
    RESIDUAL_STRIDE: tl.constexpr,
    EXPERTS: tl.constexpr,
    EXPERT_STRIDE: tl.constexpr,
    GROUP: tl.constexpr,
    HAS_FP8: tl.constexpr,
    FORM: tl.constexpr,
    TOP_K: tl.constexpr,
    CHOICE_STRIDE: tl.constexpr,
    SPLITS: tl.constexpr,
    SPLIT_INPUTS: tl.constexpr,
    PREFETCHED_BYTES: tl.constexpr,
    HOLDS_NEXT: tl.constexpr,
    LOOP_STAGES: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
) -> None:
    """With `pairs`, each expert's have their own tiles, and the output has a row for each. With
    `scales`, the weights are FP8 codes, or with `factors` too they are of a coded format. With
    `source_scales`, the source is FP8 codes too. With SPLITS, `epilogue` finishes the output.

    The weights are the left operand: tensor cores take that one from registers, where codes are
    widened, and let the other be as narrow as a few rows."""
    WIDTH: tl.constexpr = BLOCK_OUTPUTS // (1 + GATED)
    COLUMN_TILES: tl.constexpr = (OUTPUTS + WIDTH - 1) // WIDTH
    # Programs that run together take eight tiles of rows, so that both operands stay in L2.
    band = tl.program_id(0) // (8 * COLUMN_TILES) * 8
    in_band = tl.program_id(0) % (8 * COLUMN_TILES)
    band_tiles = tl.minimum(tl.num_programs(0) // COLUMN_TILES - band, 8)
    tile = band + in_band % band_tiles
    first_column = in_band // band_tiles * WIDTH
    lanes = tl.arange(0, BLOCK_OUTPUTS)  # If it is gated, gate rows and up rows take turns.
    weight_rows = tl.minimum(first_column + lanes // (1 + GATED), OUTPUTS - 1)
    weight_rows += lanes % (1 + GATED) * OUTPUTS
    begin = tl.program_id(1) * SPLIT_INPUTS
    if PREFETCHED_BYTES:
        prefetch_rows(weight + weight_rows.to(tl.int64) * INPUTS + begin, PREFETCHED_BYTES)
    count = live_count(total, skipped, capacity, HOLDS_NEXT)
    if pairs is not None:
        numbers = tl.arange(0, triton.next_power_of_2(EXPERTS))
        all_counts = tl.load(counts + numbers, mask=numbers < EXPERTS, other=0)
        expert, tile = find_owner((all_counts + BLOCK_ROWS - 1) // BLOCK_ROWS, tile)
        count = element(all_counts, expert)
    if tile * BLOCK_ROWS >= count:
        return
    # Rows and columns past the end repeat the last, which spares the loop its masks.
    places = tile * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    rows = tl.minimum(places, count - 1)
    if pairs is not None:
        rows = tl.load(pairs + expert * capacity + rows)
        weight += expert.to(tl.int64) * EXPERT_STRIDE
        if bias is not None:
            bias += expert * OUTPUTS * (1 + GATED)
        if scales is not None:
            scales += expert.to(tl.int64) * (EXPERT_STRIDE // (4 if factors is None else 2))
        if factors is not None:
            factors += expert.to(tl.int64) * (EXPERT_STRIDE // 4)
        if order is not None:
            order += expert.to(tl.int64) * (EXPERT_STRIDE // 4)
    rows = rows.to(tl.int64)
    steps = tl.arange(0, BLOCK_INPUTS)
    starts = source + rows // TOP_K * SOURCE_STRIDE + rows % TOP_K * CHOICE_STRIDE
    inputs = starts[None, :] + steps[:, None]
    weights = weight + weight_rows.to(tl.int64)[:, None] * INPUTS + steps[None, :]

    sums = tl.zeros([BLOCK_OUTPUTS, BLOCK_ROWS], tl.float32)
    end = tl.minimum(begin + SPLIT_INPUTS, INPUTS)
    for first in tl.range(begin, end, BLOCK_INPUTS, num_stages=LOOP_STAGES):
        is_input = first + steps < INPUTS
        taken = inputs + first
        if order is not None:
            taken = (
                starts[None, :] + tl.load(order + first + steps, mask=is_input, other=0)[:, None]
            )
        if INPUTS % BLOCK_INPUTS:
            right = tl.load(taken, mask=is_input[:, None], other=0)
        else:
            right = tl.load(taken)
        if factors is not None:
            decoded = decode(weight, scales, weight_rows, first, BLOCK_INPUTS, INPUTS, GROUP, FORM)
            sums = multiply(decoded, right, sums)
        else:
            if INPUTS % BLOCK_INPUTS:
                left = tl.load(weights + first, mask=is_input[None, :], other=0)
            else:
                left = tl.load(weights + first)
            if scales is None:
                sums = multiply(left, right.to(left.dtype), sums)
            else:
                # A code is exact in any activation's type, so scaling the sum rounds least.
                own = tl.load(scales + weight_rows * tl.cdiv(INPUTS, GROUP) + first // GROUP)
                if source_scales is None:
                    own *= 1 if HAS_FP8 else 256
                    group_sums = multiply(widen_fp8(left, HAS_FP8), right, None)
                else:
                    codes = right.to(tl.float8e4nv, bitcast=True)
                    group_sums = tl.dot(left.to(tl.float8e4nv, bitcast=True), codes)
                sums += group_sums * own[:, None]
    if HOLDS_NEXT:
        let_next_kernel_start()
    if source_scales is not None:
        sums *= tl.load(source_scales + (rows if CHOICE_STRIDE else rows // TOP_K))[None, :]
    if factors is not None:
        sums *= tl.load(factors + weight_rows)[:, None]

    gate_sums = tl.trans(sums)
    up_sums = gate_sums
    if GATED:
        gate_sums, up_sums = tl.split(tl.reshape(gate_sums, [BLOCK_ROWS, WIDTH, 2]))
    columns = first_column + tl.arange(0, WIDTH)[None, :]
    _finish(
        gate_sums,
        up_sums,
        rows[:, None] * SPLITS + tl.program_id(1),
        columns,
        (places < count)[:, None] & (columns < OUTPUTS),
        out,
        bias,
        residual,
        OUTPUTS,
        GATED,
        ACTIVATION,
        SCALE,
        BIAS_STRIDE,
        RESIDUAL_STRIDE,
    )
