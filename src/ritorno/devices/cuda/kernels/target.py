"""What a kernel does differently from one kind of GPU to another."""

from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl


def _option(name: str, otherwise: object) -> Callable[[], Any]:
    """Make a function that tells a kernel one of the options that it is compiled with."""
    if triton.knobs.runtime.interpret:
        return lambda: otherwise

    def read(_semantic: Any = None) -> Any:
        return tl.constexpr(getattr(_semantic.builder.options, name, otherwise))

    return tl.core.builtin(read)


starts_early = _option("launch_pdl", False)
"""Whether the kernel may start before the previous one ends: a programmatic dependent launch."""
vendor = _option("backend_name", "cuda")


@triton.jit
def let_next_kernel_start() -> None:
    """It starts once every program of this kernel has called this or ended."""
    if starts_early():
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def wait_for_earlier_kernels() -> None:
    """A kernel that starts early must call this before it touches what any kernel writes."""
    if starts_early():
        tl.extra.cuda.gdc_wait()


@triton.jit
def prefetch_rows(starts: tl.tensor, BYTES: tl.constexpr) -> None:
    """Have the L2 cache fetch the first bytes of some rows while earlier kernels still run. A
    row's start and the bytes must be multiples of 16."""
    if starts_early():
        # Several threads hold each address, and each of them asks for a part of its row.
        PARTS: tl.constexpr = max(min(BYTES // 256, 128 // starts.shape[0]), 1)
        PART_BYTES: tl.constexpr = BYTES // PARTS // 16 * 16
        addresses = starts.to(tl.int64)[:, None] + tl.arange(0, PARTS)[None, :] * PART_BYTES
        tl.inline_asm_elementwise(
            "cp.async.bulk.prefetch.L2.global [$1], $2; mov.b32 $0, 0;",
            "=r,l,r",
            [addresses, tl.full(addresses.shape, PART_BYTES, tl.int32)],
            tl.int32,
            is_pure=False,
            pack=1,
        )
