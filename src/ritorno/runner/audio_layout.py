"""The sections of the audio encoder's step buffer, and how a batch of items fills them."""

import functools
import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from ritorno.core.step import NO_SLOT, Encoding
from ritorno.ir.host_arrays import HostArray
from ritorno.layers.audio import TAPS, AudioShape
from ritorno.runner.step_buffer import Padding, Section


def cells_per_token(shape: AudioShape) -> list[int]:
    """The most that there are before the convolutions, and after each."""
    each = enumerate(shape.widths)
    return [shape.token_rows * math.prod(shape.strides[at:]) * width for at, width in each]


def sections(shape: AudioShape, most_items: int) -> dict[str, Section]:
    def per_token(entries: int, padding: Padding = Padding.ZERO) -> Section:
        return Section(padding, capacity=lambda tokens: tokens * entries)

    rows, offsets = shape.token_rows, lambda tokens: min(most_items, tokens) + 1
    listed = {
        "cache_rows": per_token(rows, Padding.NO_SLOT),
        "cross_slots": per_token(rows, Padding.NO_SLOT),
        "places": per_token(rows),
        "earlier": per_token(rows * shape.earlier_rows),
        "item_offsets": Section(Padding.REPEAT_LAST, capacity=offsets),
    }
    for number, cells in enumerate(cells_per_token(shape)[1:]):
        listed |= {f"sources {number}": per_token(cells * shape.taps)}
        listed |= {f"outputs {number}": per_token(cells)}
    return listed


def contents(
    shape: AudioShape, batch: Sequence[Encoding], clip_slots: int
) -> tuple[dict[str, HostArray], HostArray]:
    """The sections, and the frames. A clip takes `clip_slots` of a cross-attention cache."""
    parts: defaultdict[str, list[HostArray]] = defaultdict(list)
    frames = [np.frombuffer(one.item.encoder_input, np.float32) for one in batch]
    cells, offsets = [0] * len(shape.widths), [0]
    for encoding, values in zip(batch, frames, strict=True):
        left = len(values) // shape.frame_values
        piece = shape.piece_frames or left
        for count in (min(piece, left - start) for start in range(0, left, piece)):
            tables = _sources(shape, count)
            for number, table in enumerate(tables):
                parts[f"sources {number}"].append(_moved(table, cells[number]))
                parts[f"outputs {number}"].append(np.zeros(len(table), np.int32))
            counts = count * shape.widths[0], *map(len, tables)
            cells = [before + own for before, own in zip(cells, counts, strict=True)]
            parts["places"].append(np.arange(shape.rows(count)))
        rows, token_rows = np.arange(shape.rows(left)), np.arange(shape.token_rows)
        earlier = rows[:, None] + np.arange(1 - shape.earlier_rows, 1)
        parts["earlier"].append(_moved(earlier, offsets[-1]))
        offsets.append(offsets[-1] + len(rows))
        targets = np.array(encoding.cache_rows)[:, None]
        for name, stride in (("cache_rows", shape.token_rows), ("cross_slots", clip_slots)):
            parts[name].append(np.where(targets < 0, NO_SLOT, targets * stride + token_rows))
    joined = {name: np.concatenate(arrays, axis=None) for name, arrays in parts.items()}
    return joined | {"item_offsets": np.array(offsets)}, np.concatenate(frames)


def _moved(indices: HostArray, offset: int) -> HostArray:
    return np.where(indices < 0, NO_SLOT, indices + offset)


@functools.lru_cache(4)
def _sources(shape: AudioShape, frames: int) -> list[HostArray]:
    """For each convolution of one piece, the input cells under each output cell's taps. The zeros
    that fill a piece up are convolved only as far as its own rows depend on them."""
    whole = [shape.piece_frames or frames]
    for stride in shape.strides:
        whole.append(-(-whole[-1] // stride))
    tables: list[HostArray] = []
    outputs, taps = shape.rows(frames), np.arange(TAPS) - TAPS // 2
    for number, stride in reversed([*enumerate(shape.strides)]):
        inputs = min(whole[number], stride * (outputs - 1) + TAPS - 1) if number else frames
        width, narrower = shape.widths[number : number + 2]
        times = (stride * np.arange(outputs)[:, None] + taps)[:, None, None, :]
        across = stride * np.arange(narrower)[:, None] + (taps if shape.is_planar else 0)
        cells = across[None, :, :, None]
        is_inside = (times >= 0) & (times < inputs) & (cells >= 0) & (cells < width)
        table = np.where(is_inside, times * width + cells, NO_SLOT)
        table = table if shape.is_time_last else table.swapaxes(2, 3)
        tables.insert(0, table.reshape(outputs * narrower, -1).astype(np.int32))
        outputs = inputs
    return tables
