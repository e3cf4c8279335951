"""The two halves of a LoRA adapter's product, for rows that each have an adapter slot.

ir/adapter_layout.py gives the layout. A program takes one part of one row.
"""

import triton
import triton.language as tl

from ritorno.devices.cuda.kernels.shared import kernel, live_count, load_floats


@triton.jit
def _part_of(
    slots: tl.tensor, parts: tl.tensor, row: tl.tensor, PARTS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    slot = tl.load(slots + row).to(tl.int64)
    words = parts + (slot * PARTS + tl.program_id(1)) * 4
    return slot, tl.load(words), tl.load(words + 1), tl.load(words + 2), tl.load(words + 3)


@kernel
def shrink(
    total: tl.tensor,
    skipped: tl.tensor,
    capacity: tl.tensor,
    shrunk: tl.tensor,
    source: tl.tensor,
    slots: tl.tensor,
    parts: tl.tensor,
    weights: tl.tensor,
    INPUTS: tl.constexpr,
    SOURCE_STRIDE: tl.constexpr,
    PARTS: tl.constexpr,
    MAX_RANK: tl.constexpr,
    SLOT_VALUES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The third axis of the grid counts ranks in fours."""
    row = tl.program_id(0).to(tl.int64)
    if row >= live_count(total, skipped, capacity):
        return
    slot, _, _, rank, offset = _part_of(slots, parts, row, PARTS)
    first = 4 * tl.program_id(2)
    if first >= rank:
        return
    ranks = tl.arange(0, 4)
    a = weights + slot * SLOT_VALUES + offset + first * ((INPUTS + 31) // 32 * 32)
    sums = tl.zeros([4, BLOCK], tl.float32)
    for start in range(0, INPUTS, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        values = load_floats(source + row * SOURCE_STRIDE + columns, columns < INPUTS)
        cells = (columns // 32 * 128 + columns % 32)[None, :] + 32 * ranks[:, None]
        sums += load_floats(a + cells, (columns < INPUTS)[None, :]) * values[None, :]
    place = (row * PARTS + tl.program_id(1)) * MAX_RANK + first
    tl.store(shrunk + place + ranks, tl.sum(sums, 1))


@kernel
def expand(
    total: tl.tensor,
    skipped: tl.tensor,
    capacity: tl.tensor,
    out: tl.tensor,
    shrunk: tl.tensor,
    slots: tl.tensor,
    parts: tl.tensor,
    weights: tl.tensor,
    bias: tl.tensor,
    INPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    PARTS: tl.constexpr,
    MAX_RANK: tl.constexpr,
    SLOT_VALUES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    if row >= live_count(total, skipped, capacity):
        return
    slot, first_column, count, rank, offset = _part_of(slots, parts, row, PARTS)
    columns = tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)
    exists = columns < count
    b = weights + slot * SLOT_VALUES + offset + rank * ((INPUTS + 31) // 32 * 32)
    b += columns // 32 * rank * 32 + columns % 32
    sums = tl.zeros([BLOCK], tl.float32)
    for one in range(0, rank):  # noqa: PIE808
        factor = tl.load(shrunk + (row * PARTS + tl.program_id(1)) * MAX_RANK + one)
        sums += factor * load_floats(b + 32 * one, exists)
    if bias is not None:
        sums += load_floats(bias + first_column + columns, exists)
    tl.store(out + row * WIDTH + first_column + columns, sums, mask=exists)
