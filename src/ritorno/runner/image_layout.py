"""The sections of the encoder's step buffer, and how a batch of items fills them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from ritorno.core.step import Encoding
from ritorno.ir.host_arrays import HostArray
from ritorno.layers.row_maps import NO_ROW, Grid, RowMap
from ritorno.layers.vision import EncoderShape, LearnedPositions
from ritorno.runner.resizing import table_shares
from ritorno.runner.step_buffer import Padding, Section


def most_windows(tokens: int, items: int, side: int) -> int:
    """Of `side` by `side` tokens, in at most so many items with at most so many tokens in all.

    An item has most windows when it is one token high: one for its first token, and one for each
    `side` more.
    """
    items = min(items, tokens)
    return items + (tokens - items) // side


def sections(shape: EncoderShape, most_items: int) -> dict[str, Section]:
    def patches(tokens: int) -> int:
        return tokens * shape.token_patches

    def item_offsets(tokens: int) -> int:
        return min(most_items, tokens) + 1

    def window_offsets(tokens: int) -> int:
        side = shape.window_side
        return most_windows(tokens, most_items, side) + 1 if side else item_offsets(tokens)

    def for_map(own: RowMap) -> Section:
        def capacity(tokens: int) -> int:
            return tokens * own.per_token + min(most_items, tokens) * own.per_item + own.are_lengths

        return Section(
            Padding.REPEAT_LAST if own.are_lengths else Padding.ZERO, own.width, capacity
        )

    shares = {"patch_weights": Section(width=2 * shape.table_rows, capacity=patches)}
    listed = 1 if shape.positions.is_blended else shape.table_rows
    return (shares if shape.positions.is_resized else {}) | {
        **{name: for_map(own) for name, own in shape.maps.items()},
        "cache_rows": Section(Padding.NO_SLOT),
        "patch_numbers": Section(capacity=lambda tokens: patches(tokens) * listed),
        "patch_positions": Section(width=2, capacity=patches),
        "item_offsets": Section(Padding.REPEAT_LAST, capacity=item_offsets),
        "window_offsets": Section(Padding.REPEAT_LAST, capacity=window_offsets),
    }


def windows_of(rows: int, columns: int, side: int | None) -> tuple[HostArray, HostArray]:
    """An item's tokens window by window, and how many each window has."""
    row, column = np.divmod(np.arange(rows * columns), columns)
    side = side or max(rows, columns)
    window = row // side * -(-columns // side) + column // side
    return np.argsort(window, kind="stable"), np.bincount(window)


def contents(
    shape: EncoderShape, batch: Sequence[Encoding]
) -> tuple[dict[str, HostArray], HostArray]:
    """The sections, and the pixels. The encoder sees each item's tokens window by window."""
    merge = shape.merge
    parts: defaultdict[str, list[HostArray]] = defaultdict(list)
    pixels, window_tokens = [], [np.zeros(1, int)]
    for encoding in batch:
        item = encoding.item
        order, counts = windows_of(item.rows, item.columns, shape.window_side)
        token_row, token_column = np.divmod(order[:, None], item.columns)
        inner_row, inner_column = np.divmod(np.arange(shape.token_patches), merge)
        row, column = token_row * merge + inner_row, token_column * merge + inner_column
        parts["cache_rows"].append(np.array(encoding.cache_rows)[order])
        grid = item.rows * merge, item.columns * merge
        for name, words in _table_rows(shape, row.ravel(), column.ravel(), *grid).items():
            parts[name].append(words.ravel())
        parts["patch_positions"].append(np.stack([row, column], axis=-1).ravel())
        pixels.append(np.frombuffer(item.encoder_input, np.uint8).reshape(item.tokens, -1)[order])
        window_tokens.append(counts)
    item_tokens = [0, *(encoding.item.tokens for encoding in batch)]
    grids = [(encoding.item.rows, encoding.item.columns) for encoding in batch]
    return {
        **{name: _filled(own, grids) for name, own in shape.maps.items()},
        **{name: np.concatenate(arrays) for name, arrays in parts.items()},
        "item_offsets": np.cumsum(item_tokens) * shape.token_patches,
        "window_offsets": np.cumsum(np.concatenate(window_tokens)) * shape.token_patches,
    }, np.concatenate(pixels)


def _filled(own: RowMap, grids: Sequence[Grid]) -> HostArray:
    parts, start, (per_token, per_item) = [], 0, own.source
    for rows, columns in grids:
        entries = np.fromiter(own.entries((rows, columns)), int)
        parts.append(np.where(entries == NO_ROW, NO_ROW, entries + start))
        start += rows * columns * per_token + per_item
    return np.cumsum(np.concatenate([[0], *parts])) if own.are_lengths else np.concatenate(parts)


def _table_rows(
    shape: EncoderShape, row: HostArray, column: HostArray, rows: int, columns: int
) -> dict[str, HostArray]:
    """Find where each patch of a grid is in the encoder's table of positions."""
    side = shape.table_side
    if shape.positions is LearnedPositions.IN_ORDER:
        return {"patch_numbers": row * columns + column}
    if shape.positions is LearnedPositions.BY_AXIS:
        # Only a made-up image can be longer than the table.
        return {"patch_numbers": np.stack([column % side, side + row % side], -1)}
    if shape.positions is LearnedPositions.NEAREST:
        return {"patch_numbers": row * side // rows * side + column * side // columns}
    numbers, weights = table_shares(shape.positions, side, row, column, rows, columns)
    listed = numbers[:, :1] if shape.positions.is_blended else numbers
    return {"patch_numbers": listed, "patch_weights": np.hstack([numbers, weights.view(np.int32)])}


def batches(encodings: Sequence[Encoding], tokens: int, items: int) -> Iterator[list[Encoding]]:
    """Packed, largest first, into few batches within these limits. An item over them is alone."""
    left = sorted(encodings, key=lambda encoding: -encoding.item.tokens)
    while left:
        batch, rest, room = [left[0]], [], tokens - left[0].item.tokens
        for encoding in left[1:]:
            if len(batch) < items and encoding.item.tokens <= room:
                batch.append(encoding)
                room -= encoding.item.tokens
            else:
                rest.append(encoding)
        yield batch
        left = rest
