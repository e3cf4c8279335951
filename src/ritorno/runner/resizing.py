"""Where a patch reads an encoder's square table of positions, once that is resized to its image."""

import numpy as np

from ritorno.ir.host_arrays import HostArray
from ritorno.layers.vision import LearnedPositions

_CUBIC = -0.75  # The constant of torch's bicubic kernel.


def table_shares(
    kind: LearnedPositions, side: int, row: HostArray, column: HostArray, rows: int, columns: int
) -> tuple[HostArray, HostArray]:
    """Return for each patch the numbers of some rows of the table, and their weights."""
    if kind is LearnedPositions.ACROSS:
        row, column = np.divmod(row * columns + column, rows)
        rows, columns = columns, rows
    elif kind is LearnedPositions.CROPPED:
        rows = columns = max(rows, columns)
    down, down_shares = _along_axis(kind, side, row, rows)
    across, across_shares = _along_axis(kind, side, column, columns)
    numbers = down[:, :, None] * side + across[:, None]
    weights = down_shares[:, :, None] * across_shares[:, None]
    return numbers.reshape(len(row), -1), weights.reshape(len(row), -1)


def _along_axis(
    kind: LearnedPositions, side: int, index: HostArray, count: int
) -> tuple[HostArray, HostArray]:
    centre = (index[:, None] + 0.5) * side / count - 0.5
    if kind is LearnedPositions.RESIZED:
        centre = index[:, None] * (side - 1) / max(count - 1, 1)
    if kind is LearnedPositions.SMOOTHED:
        taps = np.tile(np.arange(side), (len(index), 1))
        shares = (1 - abs(taps - centre) / max(side / count, 1)).clip(0)
        shares /= shares.sum(1, keepdims=True)
    elif kind is LearnedPositions.BICUBIC:
        far = abs((taps := np.floor(centre) + np.arange(-1, 3)) - centre)
        inner = ((_CUBIC + 2) * far - (_CUBIC + 3)) * far**2 + 1
        shares = np.where(far <= 1, inner, _CUBIC * (far - 1) * (far - 2) ** 2)
    else:
        shares = 1 - abs((taps := np.floor(centre) + np.arange(2)) - centre)
    if kind is LearnedPositions.ACROSS:
        shares *= (taps >= 0) & (taps < side)
    return taps.clip(0, side - 1).astype(np.int32), shares.astype(np.float32)
