"""Learned rows that only an encoder's blocks see, before each item's patches."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from ritorno.ir.buffers import Buffer, Matrix
from ritorno.ir.ops import Ops
from ritorno.layers.row_maps import NO_ROW, Grid, RowMap, item_offsets, patch_places


@dataclass(frozen=True)
class ClassTokens:
    table: Matrix
    count: int
    merge: int
    position: Buffer | None = None
    """It is added to each of the table's rows."""

    def maps(self) -> dict[str, RowMap]:
        count, each = self.count, self.merge**2

        def patches(grid: Grid, first: int = 0) -> range:
            return range(first, first + math.prod(grid) * each)

        def positions(grid: Grid) -> list[int]:
            """They are at the origin, and so rows and columns of patches count from 1."""
            places = patch_places(grid, self.merge)
            return [0, 0] * count + [index + 1 for place in places for index in place]

        def longer(entries: Callable[[Grid], list[int]]) -> RowMap:
            return RowMap(entries, each, count)

        with_classes = longer(lambda grid: [*[NO_ROW] * count, *patches(grid)])
        return {
            "with_classes": replace(with_classes, source=(each, 0)),
            "class_numbers": longer(lambda grid: [*range(count), *[0] * len(patches(grid))]),
            "class_positions": replace(longer(positions), width=2),
            "class_offsets": item_offsets(each, count),
            "without_classes": RowMap(
                lambda grid: patches(grid, count), each, source=(each, count)
            ),
        }

    @staticmethod
    def positions_and_offsets(maps: Mapping[str, Buffer]) -> tuple[Buffer, Buffer]:
        return maps["class_positions"], maps["class_offsets"]

    def insert(self, ops: Ops, patches: Buffer, maps: Mapping[str, Buffer]) -> Buffer:
        classes = ops.embed(maps["class_numbers"], self.table)
        classes = ops.add(classes, self.position) if self.position else classes
        return ops.gather(patches, maps["with_classes"], otherwise=classes)

    @staticmethod
    def remove(ops: Ops, hidden: Buffer, maps: Mapping[str, Buffer]) -> Buffer:
        return ops.gather(hidden, maps["without_classes"])
