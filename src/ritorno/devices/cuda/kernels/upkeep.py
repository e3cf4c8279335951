"""Kernels that the back end runs itself, outside any step."""

import triton
import triton.language as tl

OPTIONS = {"enable_fp_fusion": False}  # They have no floats, but Triton warns unless it is told.

WRITE_WORDS = tl.constexpr(4)
"""A write is described by two words of its address, its first word in the upload, and a count."""


@triton.jit
def spread_writes(upload: tl.tensor, BLOCK: tl.constexpr) -> None:
    """Copy each write's words from the upload, which starts with the writes' descriptions."""
    write = upload + tl.program_id(0) * WRITE_WORDS
    target = tl.load(write.to(tl.pointer_type(tl.int64))).to(tl.pointer_type(tl.int32))
    source = upload + tl.load(write + 2)
    count = tl.load(write + 3)
    for first in range(tl.program_id(1) * BLOCK, count, tl.num_programs(1) * BLOCK):
        words = first + tl.arange(0, BLOCK)
        tl.store(target + words, tl.load(source + words, mask=words < count), mask=words < count)


@triton.jit
def checksum(sums: tl.tensor, words: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    """Each word has an odd weight of its own, so a change to any one changes the sum."""
    row = tl.program_id(0).to(tl.int64)
    totals = tl.zeros([BLOCK], tl.int64)
    for first in range(0, WIDTH, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        values = tl.load(words + row * WIDTH + columns, mask=columns < WIDTH, other=0)
        totals += values.to(tl.int64) * (columns.to(tl.int64) * 0x4F1BBCDC + 1)
    tl.store(sums + row, tl.sum(totals))


@triton.jit
def end_of_launch(flag: tl.tensor) -> None:
    """Its name marks the place in a profile."""
    tl.store(flag, 0)
