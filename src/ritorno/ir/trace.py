"""The list that ops append their launches to, and the checks of shapes that they share."""

from ritorno.ir.buffers import Buffer, DType, unplaced
from ritorno.ir.launch import Launch


class Trace:
    def __init__(self, activation_dtype: DType) -> None:
        self.launches: list[Launch] = []
        self.dtype = activation_dtype
        self.adapter_slots: Buffer | None = None
        """Each token's, in a step that may have LoRA adapters."""

    def temporary(self, like: Buffer, columns: int, dtype: DType) -> Buffer:
        """Make a buffer in the arena, with the capacity and live rows of `like`."""
        if like.live is None:
            raise ValueError("an op's input must say where its live row count is")
        return unplaced(like.rows, columns, dtype, like.live)

    def emit(self, launch: Launch) -> Buffer:
        self.launches.append(launch)
        return launch.out

    def like(self, source: Buffer, columns: int | None = None) -> Buffer:
        """Check that `source` holds activations, and make an output with its rows."""
        expect(source, source.rows, source.columns, self.dtype)
        return self.temporary(source, columns or source.columns, self.dtype)

    def per_row(self, operand: Buffer, source: Buffer, columns: int) -> Buffer:
        """Check an operand that has a row for each of the source's, or one row for all."""
        if operand.live:
            expect(operand, source.rows, columns, self.dtype)
            return operand
        expect(operand, 1, columns, DType.FLOAT32)
        return operand.repeated()


def expect(buffer: Buffer, rows: int, columns: int, dtype: DType) -> None:
    if buffer.rows != rows or buffer.columns != columns or buffer.dtype is not dtype:
        raise ValueError(
            f"expected {rows} x {columns} {dtype.label}, "
            f"got {buffer.rows} x {buffer.columns} {buffer.dtype.label}"
        )


def expect_groups(buffer: Buffer, groups: int) -> None:
    if buffer.columns % groups:
        raise ValueError(f"{buffer.columns} columns do not make {groups} equal groups")
