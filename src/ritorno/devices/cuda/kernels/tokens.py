"""Kernels that turn tokens and positions into a model's inputs."""

import triton.language as tl

from ritorno.devices.cuda.kernels.shared import kernel, live_count, load_floats


@kernel
def hash_ngrams(
    total: tl.tensor,
    skipped: tl.tensor,
    capacity: tl.tensor,
    out: tl.tensor,
    history: tl.tensor,
    table_rows: tl.tensor,
    positions: tl.tensor,
    constants: tl.tensor,
    LONGEST: tl.constexpr,
    HEADS_PER_LENGTH: tl.constexpr,
    SEPARATOR: tl.constexpr,
    STRIDE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    live = rows < live_count(total, skipped, capacity)
    places = tl.load(positions + rows, mask=live, other=0)
    own = history + tl.load(table_rows + rows, mask=live, other=0).to(tl.int64) * STRIDE + places
    multipliers = constants.to(tl.pointer_type(tl.int64))
    hashes = tl.load(own, mask=live, other=0).to(tl.int64) * tl.load(multipliers)
    goes_on = live
    for back in tl.static_range(1, LONGEST):
        tokens = tl.load(own - back, mask=goes_on & (places >= back), other=SEPARATOR)
        goes_on &= tokens != SEPARATOR
        hashes ^= tokens.to(tl.int64) * tl.load(multipliers + back)
        for head in range((back - 1) * HEADS_PER_LENGTH, back * HEADS_PER_LENGTH):
            first_row = tl.load(multipliers + LONGEST + 2 * head)
            count = tl.load(multipliers + LONGEST + 2 * head + 1).to(tl.uint64)
            found = first_row + (hashes.to(tl.uint64) % count).to(tl.int64)
            tl.store(out + rows * (LONGEST - 1) * HEADS_PER_LENGTH + head, found, mask=live)


@kernel
def table_rows(
    total: tl.tensor,
    skipped: tl.tensor,
    capacity: tl.tensor,
    out: tl.tensor,
    indices: tl.tensor,
    table: tl.tensor,
    TABLE_ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    COUNT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    if row >= live_count(total, skipped, capacity):
        return
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < COUNT * COLUMNS
    wanted = tl.load(indices + row * COUNT + columns // COLUMNS, mask=inside, other=0)
    cells = tl.minimum(wanted, TABLE_ROWS - 1).to(tl.int64) * COLUMNS + columns % COLUMNS
    tl.store(out + row * COUNT * COLUMNS + columns, load_floats(table + cells, inside), mask=inside)


@kernel
def position_scales(
    total: tl.tensor,
    skipped: tl.tensor,
    capacity: tl.tensor,
    out: tl.tensor,
    positions: tl.tensor,
    PERIOD: tl.constexpr,
    GROWTH: tl.constexpr,
    OFFSET: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    live = rows < live_count(total, skipped, capacity)
    periods = (tl.load(positions + rows, mask=live, other=0) + OFFSET) // PERIOD
    tl.store(out + rows, 1 + GROWTH * tl.log(1 + periods.to(tl.float32)), mask=live)
