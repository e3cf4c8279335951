"""Writes keys and values to a paged cache.

For the references, a block is its keys as [head, token, dimension], and then its values likewise.
"""

import math
from dataclasses import dataclass

from ritorno.ir.buffers import Buffer, DType, KVCache
from ritorno.ir.launch import Launch
from ritorno.ir.ops.rope import MAX_HEAD_SIZE
from ritorno.ir.reference import Frame, Tensor
from ritorno.ir.trace import Trace, expect


@dataclass(eq=False)
class StoreKv(Launch):
    """`out` is the cache's blocks."""

    writes_state = True

    keys: Buffer
    values: Buffer | None
    slots: Buffer
    cache: KVCache

    @property
    def live_buffer(self) -> Buffer:
        return self.keys

    def reference(self, frame: Frame) -> None:
        self.store(frame, frame(self.keys))

    def store(self, frame: Frame, keys: Tensor) -> None:
        slots = frame.integers(self.slots)
        is_wanted = frame.is_live(self.keys) & (slots >= 0)
        frame.put(*cache_cells(frame, self.cache, slots, False), keys, is_wanted)
        if self.values:
            frame.put(*cache_cells(frame, self.cache, slots, True), frame(self.values), is_wanted)


def cache_cells(
    frame: Frame, cache: KVCache, slots: Tensor, of_values: bool
) -> tuple[Tensor, Tensor]:
    """Return a view of the cache, and the rows of it that hold these slots' keys or values, as
    [..., slot, head, part of a head]."""
    shape, tokens = cache.shape, cache.block_size
    unit = math.gcd(shape.key_size, 0 if shape.is_latent else shape.value_size)
    parts = (shape.value_size if of_values else shape.key_size) // unit
    first = of_values * shape.heads * tokens * shape.key_size // unit
    starts = slots // tokens * (cache.blocks.columns // unit) + slots % tokens * parts + first
    within = frame.range(shape.heads)[:, None] * (tokens * parts) + frame.range(parts)
    return frame(cache.blocks).view(-1, unit), starts[..., None, None] + within


def store_kv(
    ops: Trace, keys: Buffer, values: Buffer | None, slots: Buffer, cache: KVCache
) -> None:
    """Write each row to its slot, unless that is negative. A latent cache takes no values."""
    shape = cache.shape
    if max(shape.key_size, shape.value_size) > MAX_HEAD_SIZE or shape.is_latent == bool(values):
        raise ValueError(f"cannot store these keys and values in {shape}")
    expect(keys, keys.rows, shape.heads * shape.key_size, ops.dtype)
    if values:
        expect(values, keys.rows, shape.heads * shape.value_size, ops.dtype)
    expect(slots, keys.rows, 1, DType.INT32)
    ops.emit(StoreKv(cache.blocks, keys, values, slots, cache))
