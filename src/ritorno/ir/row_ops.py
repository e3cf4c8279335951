"""The ops whose rows each stand alone. ops.py adds the others."""

from ritorno.ir import launches
from ritorno.ir.buffers import Buffer, DType, Matrix, unplaced
from ritorno.ir.launch import Activation, Launch
from ritorno.ir.launches import AdapterSlots, RouterSpec

MAX_EXPERTS = 2**16

_INT32 = DType.INT32
_FLOAT32 = DType.FLOAT32


class RowOps:
    def __init__(self, activation_dtype: DType) -> None:
        self.launches: list[Launch] = []
        self._dtype = activation_dtype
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

    def add(self, source: Buffer, addend: Buffer) -> Buffer:
        """`addend` is of the same shape, or is a vector of weights."""
        addend = self._per_row(addend, source, source.columns)
        return self.emit(launches.Add(self._like(source), source, addend))

    def multiply(self, source: Buffer, factor: Buffer) -> Buffer:
        """`factor` has a value for each column, or for each group of columns. It may be a vector of
        weights."""
        expect_groups(source, factor.columns)
        factor = self._per_row(factor, source, factor.columns)
        return self.emit(launches.Multiply(self._like(source), source, factor))

    def scale(self, source: Buffer, scale: float) -> Buffer:
        if scale == 1:
            return source
        return self.emit(launches.Scale(self._like(source), source, scale))

    def activate(self, source: Buffer, activation: Activation) -> Buffer:
        if activation is Activation.NONE:
            return source
        return self.emit(launches.Activate(self._like(source), source, activation))

    def soft_cap(self, source: Buffer, cap: float) -> Buffer:
        """Compute cap * tanh(source / cap)."""
        return self.scale(self.activate(self.scale(source, 1 / cap), Activation.TANH), cap)

    def glu(self, source: Buffer, activation: Activation, groups: int = 1) -> Buffer:
        """Compute activation(gate) * up, where each group of columns is [gate, up]."""
        expect_groups(source, 2 * groups)
        out = self._like(source, source.columns // 2)
        return self.emit(launches.Glu(out, source, activation, groups))

    def scale_bytes(self, source: Buffer, scales: Buffer, offsets: Buffer) -> Buffer:
        """source * scales + offsets, column by column."""
        expect(source, source.rows, source.columns, DType.BYTE)
        expect(scales, 1, source.columns, _FLOAT32)
        expect(offsets, 1, source.columns, _FLOAT32)
        out = self.temporary(source, source.columns, self._dtype)
        return self.emit(launches.ScaleBytes(out, source, scales, offsets))

    def clamped_glu(self, source: Buffer, limit: float, alpha: float, groups: int = 1) -> Buffer:
        """Compute (up + 1) * gate * sigmoid(alpha * gate), where each group of columns is [gate,
        up]. The gate is first held under the limit, and up within it on both sides."""
        expect_groups(source, 2 * groups)
        out = self._like(source, source.columns // 2)
        return self.emit(launches.ClampedGlu(out, source, limit, alpha, groups))

    def clamp(self, source: Buffer, bounds: Buffer) -> Buffer:
        """`bounds` is a vector of two weights, the lower first."""
        expect(bounds, 1, 2, _FLOAT32)
        return self.emit(launches.Clamp(self._like(source), source, bounds))

    def repeat(self, source: Buffer, times: int) -> Buffer:
        """Put copies of each row side by side."""
        return self.emit(launches.Repeat(self._like(source, source.columns * times), source))

    def sum_groups(self, source: Buffer, groups: int) -> Buffer:
        """Add a row's groups of columns to one another."""
        expect_groups(source, groups)
        out = self._like(source, source.columns // groups)
        return self.emit(launches.CombineExperts(out, source, None))

    def group_dots(self, source: Buffer, other: Buffer, groups: int) -> Buffer:
        """Take the dot product of each group of columns with the other's."""
        expect_groups(source, groups)
        expect(other, source.rows, source.columns, self._dtype)
        return self.emit(launches.GroupDots(self._like(source, groups), source, other))

    def concatenate(self, left: Buffer, right: Buffer, groups: int = 1) -> Buffer:
        """Follow each group of the left's columns with that of the right's."""
        expect(right, left.rows, right.columns, self._dtype)
        expect_groups(left, groups)
        expect_groups(right, groups)
        out = self._like(left, left.columns + right.columns)
        return self.emit(launches.Concatenate(out, left, right, groups))

    def layer_norm(self, source: Buffer, weight: Buffer, bias: Buffer, epsilon: float) -> Buffer:
        expect(weight, 1, source.columns, _FLOAT32)
        expect(bias, 1, source.columns, _FLOAT32)
        return self.emit(launches.LayerNorm(self._like(source), source, weight, bias, epsilon))

    def rms_norm(self, source: Buffer, weight: Buffer, epsilon: float, groups: int = 1) -> Buffer:
        """Normalise each group of columns on its own. The groups may share one group's weights."""
        expect_groups(source, groups)
        if weight.columns != source.columns:
            expect(weight, 1, source.columns // groups, _FLOAT32)
        expect(weight, 1, weight.columns, _FLOAT32)
        return self.emit(launches.RmsNorm(self._like(source), source, weight, epsilon, groups))

    def linear(self, source: Buffer, weight: Matrix, bias: Buffer | None = None) -> Buffer:
        expect(source, source.rows, weight.inputs, self._dtype)
        bias = bias and self._per_row(bias, source, weight.stored_rows)
        out = self._like(source, weight.stored_rows)
        return self.emit(launches.Linear(out, source, weight, bias))

    def low_rank(
        self, source: Buffer, adapters: AdapterSlots, outputs: int, bias: Buffer | None
    ) -> Buffer:
        """Compute bias + B A source, where each row has the A and B of its adapter slot."""
        assert self.adapter_slots
        expect(self.adapter_slots, source.rows, 1, _FLOAT32)
        out = self._like(source, outputs)
        return self.emit(launches.LowRank(out, source, self.adapter_slots, adapters, bias))

    def route(
        self,
        logits: Buffer,
        spec: RouterSpec,
        bias: Buffer | None = None,
        scales: Buffer | None = None,
    ) -> Buffer:
        """Pick and weigh each row's best experts. A `bias` is added to their weights for picking
        only, and `scales` multiply the final weights."""
        for vector in filter(None, (bias, scales)):
            expect(vector, 1, logits.columns, _FLOAT32)
        expect(logits, logits.rows, logits.columns, self._dtype)
        expect_groups(logits, spec.groups)
        competing = logits.columns // spec.groups * spec.top_groups
        if not 0 < spec.top_k <= competing <= logits.columns <= MAX_EXPERTS:
            raise ValueError(f"cannot choose {spec.top_k} of {competing} experts")
        out = self.temporary(logits, 2 * spec.top_k, _INT32)
        return self.emit(launches.Route(out, logits, spec, bias, scales))

    def grouped_linear(
        self, source: Buffer, routing: Buffer | None, weight: Matrix, bias: Buffer | None = None
    ) -> Buffer:
        """Multiply by each chosen expert's weight, or with no `routing` by every one, and
        concatenate the results. A row of `source` is one input for all its experts, or an input for
        each. `bias` has the experts' side by side."""
        top_k = routing.columns // 2 if routing else weight.data.rows
        inputs = weight.inputs * (1 if source.columns == weight.inputs else top_k)
        expect(source, source.rows, inputs, self._dtype)
        if routing:
            expect(routing, source.rows, 2 * top_k, _INT32)
        if bias:
            expect(bias, 1, weight.data.rows * weight.stored_rows, _FLOAT32)
        out = self._like(source, top_k * weight.stored_rows)
        return self.emit(launches.GroupedLinear(out, source, routing, weight, bias))

    def combine_experts(self, source: Buffer, routing: Buffer) -> Buffer:
        """Sum the results that `grouped_linear` concatenated, each times its expert's weight."""
        top_k = routing.columns // 2
        expect_groups(source, top_k)
        expect(routing, source.rows, 2 * top_k, _INT32)
        out = self._like(source, source.columns // top_k)
        return self.emit(launches.CombineExperts(out, source, routing))

    def _like(self, source: Buffer, columns: int | None = None) -> Buffer:
        """Check that `source` holds activations, and make an output with its rows."""
        expect(source, source.rows, source.columns, self._dtype)
        return self.temporary(source, columns or source.columns, self._dtype)

    def _per_row(self, operand: Buffer, source: Buffer, columns: int) -> Buffer:
        """Check an operand that has a row for each of the source's, or one row for all."""
        if operand.live:
            expect(operand, source.rows, columns, self._dtype)
            return operand
        expect(operand, 1, columns, _FLOAT32)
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
