"""Kernels in which each row stands alone: copies, elementwise ops and norms."""

import triton
import triton.language as tl

from ritorno.devices.cuda.kernels.shared import (
    activate,
    clamped,
    if_valid,
    kernel,
    live_count,
    load_floats,
    silu,
)


@kernel
def lookup(
    total: tl.tensor,
    skipped: tl.tensor,
    capacity: tl.tensor,
    out: tl.tensor,
    table: tl.tensor,
    table_rows: tl.tensor,
    table_columns: tl.tensor,
    unless: tl.tensor,
    OTHERWISE: tl.constexpr,
    STRIDE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    live = rows < live_count(total, skipped, capacity)
    cells = tl.load(table_rows + rows, mask=live, other=0).to(tl.int64) * STRIDE
    cells += tl.load(table_columns + rows, mask=live, other=0)
    values = tl.load(table + cells, mask=live)
    if unless is not None:
        values = tl.where(tl.load(unless + rows, mask=live, other=0) >= 0, OTHERWISE, values)
    tl.store(out + rows, values, mask=live)


@kernel
def copy_rows(
    total: tl.tensor,
    skipped: tl.tensor,
    capacity: tl.tensor,
    out: tl.tensor,
    out_rows: tl.tensor,
    source: tl.tensor,
    source_rows: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    WIDTH: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    SOURCE_STRIDE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Either side may be indexed. A row with a negative index is left alone."""
    row = tl.program_id(0)
    if row >= live_count(total, skipped, capacity):
        return
    target = row
    origin = row
    if out_rows is not None:
        target = tl.load(out_rows + row)
    if source_rows is not None:
        origin = tl.load(source_rows + row)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = if_valid(tl.minimum(target, origin), columns < WIDTH)
    values = load_floats(source + origin.to(tl.int64) * SOURCE_STRIDE + columns, inside)
    if scales is not None:
        values = values * load_floats(scales + columns, inside) + load_floats(
            offsets + columns, inside
        )
    tl.store(out + target.to(tl.int64) * OUT_STRIDE + columns, values, mask=inside)


@kernel
def elementwise(
    total: tl.tensor,
    skipped: tl.tensor,
    capacity: tl.tensor,
    out: tl.tensor,
    source: tl.tensor,
    factor: tl.tensor,
    addend: tl.tensor,
    ACTIVATION: tl.constexpr,
    SCALE: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUP_WIDTH: tl.constexpr,
    GROUP_STRIDE: tl.constexpr,
    SOURCE_STRIDE: tl.constexpr,
    FACTOR_STRIDE: tl.constexpr,
    FACTOR_PER_GROUP: tl.constexpr,
    ADDEND_STRIDE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Computes the Formula of devices/base/elementwise.py."""
    row = tl.program_id(0).to(tl.int64)
    if row >= live_count(total, skipped, capacity):
        return
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    origins = columns // GROUP_WIDTH * GROUP_STRIDE + columns % GROUP_WIDTH
    values = (
        activate(load_floats(source + row * SOURCE_STRIDE + origins, inside), ACTIVATION) * SCALE
    )
    if factor is not None:
        places = columns // GROUP_WIDTH if FACTOR_PER_GROUP else origins
        values *= load_floats(factor + row * FACTOR_STRIDE + places, inside)
    if addend is not None:
        values += load_floats(addend + row * ADDEND_STRIDE + columns, inside)
    tl.store(out + row * WIDTH + columns, values, mask=inside)


@kernel
def normalize(
    total: tl.tensor,
    skipped: tl.tensor,
    capacity: tl.tensor,
    out: tl.tensor,
    source: tl.tensor,
    gate: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    EPSILON: tl.constexpr,
    WIDTH: tl.constexpr,
    WEIGHT_STEP: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    SOURCE_STRIDE: tl.constexpr,
    GATE_STRIDE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One group of WIDTH columns: an RMS norm, or with a bias a layer norm."""
    row = tl.program_id(0).to(tl.int64)
    if row >= live_count(total, skipped, capacity):
        return
    inside = tl.arange(0, BLOCK) < WIDTH
    columns = tl.program_id(1) * WIDTH + tl.arange(0, BLOCK)
    values = load_floats(source + row * SOURCE_STRIDE + columns, inside)
    if gate is not None:
        values *= silu(load_floats(gate + row * GATE_STRIDE + columns, inside))
    if bias is not None:
        values = tl.where(inside, values - tl.sum(values) / WIDTH, 0.0)
    values *= tl.rsqrt(tl.sum(values * values) / WIDTH + EPSILON)
    values *= load_floats(weight + tl.program_id(1) * WEIGHT_STEP + tl.arange(0, BLOCK), inside)
    if bias is not None:
        values += load_floats(bias + columns, inside)
    tl.store(out + row * OUT_STRIDE + columns, values, mask=inside)


@kernel
def clamp(
    total: tl.tensor,
    skipped: tl.tensor,
    capacity: tl.tensor,
    out: tl.tensor,
    source: tl.tensor,
    bounds: tl.tensor,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    if row >= live_count(total, skipped, capacity):
        return
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    values = load_floats(source + row * STRIDE + columns, inside)
    values = clamped(values, tl.load(bounds), tl.load(bounds + 1))
    tl.store(out + row * WIDTH + columns, values, mask=inside)


@kernel
def clamped_glu(
    total: tl.tensor,
    skipped: tl.tensor,
    capacity: tl.tensor,
    out: tl.tensor,
    source: tl.tensor,
    GATE_LIMIT: tl.constexpr,
    UP_LIMIT: tl.constexpr,
    ALPHA: tl.constexpr,
    OFFSET: tl.constexpr,
    WIDTH: tl.constexpr,
    HALF: tl.constexpr,
    STRIDE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    if row >= live_count(total, skipped, capacity):
        return
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    cells = source + row * STRIDE + columns // HALF * HALF + columns
    gates = load_floats(cells, inside)
    gates = tl.where(gates > GATE_LIMIT, GATE_LIMIT, gates)
    ups = clamped(load_floats(cells + HALF, inside), -UP_LIMIT, UP_LIMIT)
    tl.store(
        out + row * WIDTH + columns, (ups + OFFSET) * gates * tl.sigmoid(ALPHA * gates), inside
    )


@kernel
def concatenate(
    total: tl.tensor,
    skipped: tl.tensor,
    capacity: tl.tensor,
    out: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    WIDTH: tl.constexpr,
    LEFT_WIDTH: tl.constexpr,
    RIGHT_WIDTH: tl.constexpr,
    LEFT_STRIDE: tl.constexpr,
    RIGHT_STRIDE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    if row >= live_count(total, skipped, capacity):
        return
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    groups = columns // (LEFT_WIDTH + RIGHT_WIDTH)
    places = columns % (LEFT_WIDTH + RIGHT_WIDTH)
    is_left = places < LEFT_WIDTH
    lefts = tl.load(left + row * LEFT_STRIDE + groups * LEFT_WIDTH + places, inside & is_left)
    right_cells = right + row * RIGHT_STRIDE + groups * RIGHT_WIDTH + places - LEFT_WIDTH
    rights = tl.load(right_cells, inside & ~is_left)
    tl.store(out + row * WIDTH + columns, tl.where(is_left, lefts, rights), mask=inside)


@kernel
def group_dots(
    total: tl.tensor,
    skipped: tl.tensor,
    capacity: tl.tensor,
    out: tl.tensor,
    source: tl.tensor,
    other: tl.tensor,
    WIDTH: tl.constexpr,
    SOURCE_STRIDE: tl.constexpr,
    OTHER_STRIDE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    if row >= live_count(total, skipped, capacity):
        return
    lanes = tl.arange(0, triton.next_power_of_2(WIDTH))
    columns = tl.program_id(1) * WIDTH + lanes
    products = load_floats(source + row * SOURCE_STRIDE + columns, lanes < WIDTH)
    products *= load_floats(other + row * OTHER_STRIDE + columns, lanes < WIDTH)
    tl.store(out + row * tl.num_programs(1) + tl.program_id(1), tl.sum(products))
