"""How LoRA adapters' weights lie on a device.

A linear layer joins some of the checkpoint's matrices, which are its parts. Each slot holds one
adapter, and slot 0 holds none. For each slot and part there are four words: the part's first
column, its number of columns, the adapter's rank there, and the offset of its weights in the slot.
Those are A as [rank / 4][block of inputs][4][32], and then B as [block of columns][rank][32], both
padded with zeros.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ritorno.ir.buffers import Buffer, DType
from ritorno.ir.host_arrays import HostArray

PART_WORDS = 4
BLOCK = 32
RANK_MULTIPLE = 4


@dataclass(frozen=True)
class PackedAdapter:
    """One adapter's rows for the slots of one linear layer."""

    parts: HostArray
    weights: HostArray


def _padded(count: int, multiple: int) -> int:
    return count + -count % multiple


def slot_values(inputs: int, widths: Sequence[int], max_rank: int) -> int:
    lengths = sum(_padded(inputs, BLOCK) + _padded(width, BLOCK) for width in widths)
    return _padded(max_rank, RANK_MULTIPLE) * lengths


def pack(
    widths: Sequence[int], pairs: Sequence[tuple[HostArray, HostArray] | None], weights: Buffer
) -> PackedAdapter:
    """A pair is A as [rank, inputs], and B as [columns, rank] with the adapter's scale in it."""
    runs: list[HostArray] = [np.zeros(0, np.float32)]
    parts, column, offset = [], 0, 0
    for width, pair in zip(widths, pairs, strict=True):
        rank = _padded(len(pair[0]), RANK_MULTIPLE) if pair else 0
        parts.append((column, width, rank, offset))
        column += width
        if pair:
            a = np.pad(pair[0], [(0, rank - len(pair[0])), (0, -pair[0].shape[1] % BLOCK)])
            b = np.pad(pair[1], [(0, -width % BLOCK), (0, rank - len(pair[0]))])
            runs.append(a.reshape(-1, RANK_MULTIPLE, a.shape[1] // BLOCK, BLOCK).swapaxes(1, 2))
            runs.append(b.reshape(-1, BLOCK, rank).swapaxes(1, 2))
            offset += a.size + b.size
    values: HostArray = np.concatenate([run.ravel() for run in runs], dtype=np.float32)
    if weights.dtype is DType.BFLOAT16:
        bits = values.view(np.uint32)  # Rounded to the nearest, with ties to even.
        values = ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)
    return PackedAdapter(np.array(parts, np.int32), values)
