"""What several kernels are made of."""

import triton
import triton.language as tl

from ritorno.devices.cuda.kernels.target import (
    let_next_kernel_start,
    vendor,
    wait_for_earlier_kernels,
)

# Triton would compile a kernel again for each kind of value that these take from step to step.
STEP_ARGUMENTS = ["skipped", "capacity"]
kernel = triton.jit(do_not_specialize=STEP_ARGUMENTS)


@triton.jit
def live_count(
    total: tl.tensor, skipped: tl.tensor, capacity: tl.tensor, HOLDS_NEXT: tl.constexpr = False
) -> tl.tensor:
    """Every kernel of a step calls this before any other load, and so it also does the waiting. The
    count is in place before the step begins, so loading it need not wait."""
    if not HOLDS_NEXT:
        let_next_kernel_start()
    count = tl.minimum(tl.maximum(tl.load(total) - skipped, 0), capacity)
    wait_for_earlier_kernels()
    return count


@triton.jit
def if_valid(index: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """The mask, or nothing if the index is negative. The interpreter cannot `&` a scalar in."""
    return tl.where(index >= 0, mask, False)


@triton.jit
def load_floats(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointers, mask=mask, other=0).to(tl.float32)


@triton.jit
def multiply(left: tl.tensor, right: tl.tensor, sums: tl.tensor) -> tl.tensor:
    """Add left x right to the sums, in the type of `right`. Three TF32 products make up one of
    float32, which keeps its accuracy on tensor cores. AMD's multiply float32 as it is."""
    if vendor() == "hip":
        sums = tl.dot(left.to(right.dtype), right, sums, input_precision="ieee")
    else:
        sums = tl.dot(left.to(right.dtype), right, sums, input_precision="tf32x3")
    return sums


@triton.jit
def clamped(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """NaN stays NaN."""
    return tl.where(x < low, low, tl.where(x > high, high, x))


@triton.jit
def silu(x: tl.tensor) -> tl.tensor:
    return x * tl.sigmoid(x)


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    """The series keeps what 1 + small would round away."""
    small = tl.exp(-tl.abs(x))
    tail = tl.where(small < 3e-3, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))
    return tl.maximum(x, 0.0) + tail


@triton.jit
def activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """The codes are the values of Activation."""
    if ACTIVATION == 1:
        x = silu(x)
    elif ACTIVATION == 2:
        x = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif ACTIVATION == 3:
        x = x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif ACTIVATION == 4:
        x = tl.sigmoid(x)
    elif ACTIVATION == 5:
        x = 2 * tl.sigmoid(2 * x) - 1
    elif ACTIVATION == 6:
        x = tl.where(x < 0, 0.0, x * x)
    elif ACTIVATION == 7:
        root = tl.sqrt(tl.maximum(tl.abs(x), 1e-6))
        x = tl.where(x > 0, root, tl.where(x < 0, -root, x))
    elif ACTIVATION == 8:
        x = softplus(x)
    elif ACTIVATION == 9:
        x = x * tl.sigmoid(1.702 * x)
    return x


@triton.jit
def locate_tile(
    offsets: tl.tensor,
    sequences: tl.tensor,
    tile: tl.tensor,
    TILE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The sequence that a tile of rows belongs to, and its first row there, which may be past the
    end. A sequence's tiles start at its first row's tile plus its own number, so none is shared and
    the grid needs only one spare for each."""
    low = sequences * 0
    high = sequences
    while high - low > 1:
        middle = (low + high) // 2
        starts_by_then = tl.load(offsets + middle) // TILE + middle <= tile
        low = tl.where(starts_by_then, middle, low)
        high = tl.where(starts_by_then, high, middle)
    return low, (tile - low - tl.load(offsets + low) // TILE) * TILE


@triton.jit
def find_owner(counts: tl.tensor, item: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Owners have `counts` items each, numbered one owner after another. Return an item's owner,
    and its number among that owner's."""
    is_earlier = tl.cumsum(counts, 0) <= item
    return tl.sum(is_earlier.to(tl.int32)), item - tl.sum(tl.where(is_earlier, counts, 0))


@triton.jit
def element(values: tl.tensor, index: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(tl.arange(0, values.shape[0]) == index, values, 0))


@triton.jit
def token_counts(offsets: tl.tensor, sequences: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """Return each sequence's tokens in the step, and zeros after the last sequence."""
    numbers = tl.arange(0, BLOCK)
    starts = tl.load(offsets + numbers, mask=numbers < sequences, other=0)
    return tl.load(offsets + numbers + 1, mask=numbers < sequences, other=0) - starts
