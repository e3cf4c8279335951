"""The ops that layers call. Each checks its shapes and appends a launch; none runs a kernel."""

from ritorno.backends import launches
from ritorno.backends.buffers import (
    MOVE_WORDS,
    Buffer,
    DType,
    KVCache,
    Matrix,
    Recurrence,
    Sequences,
    Storage,
)
from ritorno.backends.launches import Activation, HeadNorms, Launch, ScanWeights
from ritorno.backends.sampling import RESULT_WORDS, SETTINGS_WORDS

MAX_HEAD_SIZE = 512
MAX_CONV_TAPS = 16
MAX_HEAD_STATE_FLOATS = 2**18
MAX_EXPERTS = 2**16

_INT32 = DType.INT32
_FLOAT32 = DType.FLOAT32


class Ops:
    def __init__(self, activation_dtype: DType) -> None:
        self.launches: list[Launch] = []
        self.temporaries: list[Storage] = []
        self._dtype = activation_dtype

    def temporary(self, like: Buffer, columns: int, dtype: DType) -> Buffer:
        """A buffer in the arena, with the capacity and live rows of `like`."""
        if like.live is None:
            raise ValueError("an op's input must say where its live row count is")
        storage = Storage(like.rows * columns * dtype.itemsize)
        self.temporaries.append(storage)
        return Buffer(storage, like.rows, columns, dtype, like.live)

    def emit(self, launch: Launch) -> Buffer:
        self.launches.append(launch)
        return launch.out

    def lookup(self, table: Buffer, rows: Buffer, columns: Buffer) -> Buffer:
        """table[rows[i], columns[i]] for each i."""
        _expect(table, table.rows, table.columns, _INT32)
        _expect(rows, rows.rows, 1, _INT32)
        _expect(columns, rows.rows, 1, _INT32)
        return self.emit(launches.Lookup(self.temporary(rows, 1, _INT32), table, rows, columns))

    def embed(
        self,
        tokens: Buffer,
        table: Matrix,
        scale: float = 1,
        overrides: Buffer | None = None,
        override_rows: Buffer | None = None,
    ) -> Buffer:
        """Where an entry of `override_rows` is not negative, that row of `overrides` instead."""
        if overrides and override_rows:
            _expect(overrides, overrides.rows, table.inputs, self._dtype)
            _expect(override_rows, tokens.rows, 1, _INT32)
        _expect(tokens, tokens.rows, 1, _INT32)
        out = self.temporary(tokens, table.inputs, self._dtype)
        return self.emit(launches.Embed(out, tokens, table, scale, overrides, override_rows))

    def scale_bytes(self, source: Buffer, scales: Buffer, offsets: Buffer) -> Buffer:
        """source * scales + offsets, column by column."""
        _expect(source, source.rows, source.columns, DType.BYTE)
        _expect(scales, 1, source.columns, _FLOAT32)
        _expect(offsets, 1, source.columns, _FLOAT32)
        out = self.temporary(source, source.columns, self._dtype)
        return self.emit(launches.ScaleBytes(out, source, scales, offsets))

    def gather(self, source: Buffer, indices: Buffer) -> Buffer:
        """source[indices[i]] for each i."""
        _expect(source, source.rows, source.columns, self._dtype)
        _expect(indices, indices.rows, 1, _INT32)
        out = self.temporary(indices, source.columns, self._dtype)
        return self.emit(launches.Gather(out, source, indices))

    def scatter(self, source: Buffer, indices: Buffer, target: Buffer) -> None:
        """target[indices[i]] = source[i] for each i. A negative index is not written."""
        _expect(source, indices.rows, target.columns, self._dtype)
        _expect(indices, indices.rows, 1, _INT32)
        _expect(target, target.rows, target.columns, self._dtype)
        self.emit(launches.Scatter(target, source, indices))

    def layer_norm(self, source: Buffer, weight: Buffer, bias: Buffer, epsilon: float) -> Buffer:
        _expect(source, source.rows, source.columns, self._dtype)
        _expect(weight, 1, source.columns, _FLOAT32)
        _expect(bias, 1, source.columns, _FLOAT32)
        out = self.temporary(source, source.columns, self._dtype)
        return self.emit(launches.LayerNorm(out, source, weight, bias, epsilon))

    def concatenate(self, left: Buffer, right: Buffer) -> Buffer:
        """Side by side."""
        _expect(left, right.rows, left.columns, self._dtype)
        _expect(right, left.rows, right.columns, self._dtype)
        out = self.temporary(left, left.columns + right.columns, self._dtype)
        return self.emit(launches.Concatenate(out, left, right))

    def rms_norm(
        self,
        source: Buffer,
        weight: Buffer,
        epsilon: float,
        gate: Buffer | None = None,
        groups: int = 1,
    ) -> Buffer:
        """Of source * silu(gate) if there is a gate, and of each group of columns on its own."""
        if source.columns % groups:
            raise ValueError(f"{source.columns} columns do not make {groups} groups")
        if gate:
            _expect(gate, source.rows, source.columns, self._dtype)
        _expect(weight, 1, source.columns, _FLOAT32)
        _expect(source, source.rows, source.columns, self._dtype)
        out = self.temporary(source, source.columns, self._dtype)
        return self.emit(launches.RmsNorm(out, source, weight, epsilon, gate, groups))

    def linear(
        self,
        source: Buffer,
        weight: Matrix,
        bias: Buffer | None = None,
        residual: Buffer | None = None,
        activation: Activation = Activation.NONE,
        scale: float = 1,
    ) -> Buffer:
        """activation(source x weight + bias) * scale + residual. With a gated weight, the
        activation is of the gate, and is multiplied by the up. A bias that is an op's output has a
        row for each of the source's."""
        _expect(source, source.rows, weight.inputs, self._dtype)
        if bias and bias.live:
            _expect(bias, source.rows, weight.stored_rows, self._dtype)
        elif bias:
            _expect(bias, 1, weight.stored_rows, _FLOAT32)
        if residual:
            _expect(residual, source.rows, weight.outputs, self._dtype)
        out = self.temporary(source, weight.outputs, self._dtype)
        return self.emit(launches.Linear(out, source, weight, bias, residual, activation, scale))

    def route(
        self,
        logits: Buffer,
        choices: int,
        renormalize: bool,
        bias: Buffer | None = None,
        least_share: float = 0,
    ) -> Buffer:
        """Each row's best experts, weighted by a softmax over them alone if `renormalize`, and
        otherwise over all. A `bias` is added to the latter for picking only. Renormalizing divides
        by no less than `least_share`."""
        if bias:
            _expect(bias, 1, logits.columns, _FLOAT32)
        _expect(logits, logits.rows, logits.columns, self._dtype)
        if not 0 < choices <= logits.columns <= MAX_EXPERTS:
            raise ValueError(f"cannot choose {choices} of {logits.columns} experts")
        out = self.temporary(logits, 2 * choices, _INT32)
        return self.emit(launches.Route(out, logits, renormalize, bias, least_share))

    def grouped_linear(
        self,
        source: Buffer,
        routing: Buffer,
        weight: Matrix,
        activation: Activation = Activation.NONE,
    ) -> Buffer:
        """`linear` with each chosen expert's weight, the results side by side. A row of `source` is
        one input for all its choices, or an input for each."""
        choices = routing.columns // 2
        inputs = weight.inputs * (1 if source.columns == weight.inputs else choices)
        _expect(source, source.rows, inputs, self._dtype)
        _expect(routing, source.rows, 2 * choices, _INT32)
        out = self.temporary(source, choices * weight.outputs, self._dtype)
        return self.emit(launches.GroupedLinear(out, source, routing, weight, activation))

    def combine_experts(
        self, source: Buffer, routing: Buffer, residual: Buffer, scale: float = 1
    ) -> Buffer:
        """The weighted sum of what `grouped_linear` put side by side, * scale + residual."""
        choices = routing.columns // 2
        _expect(source, source.rows, choices * residual.columns, self._dtype)
        _expect(routing, source.rows, 2 * choices, _INT32)
        _expect(residual, source.rows, residual.columns, self._dtype)
        out = self.temporary(source, residual.columns, self._dtype)
        return self.emit(launches.CombineExperts(out, source, routing, residual, scale))

    def rope_angles(self, positions: Buffer, frequencies: Buffer, scale: float) -> Buffer:
        """The cosines, then the sines, of positions x frequencies, times `scale`. A position has a
        column, and the frequencies a row, for each axis."""
        _expect(positions, positions.rows, frequencies.rows, _INT32)
        _expect(frequencies, frequencies.rows, frequencies.columns, _FLOAT32)
        out = self.temporary(positions, 2 * frequencies.columns, _FLOAT32)
        return self.emit(launches.RopeAngles(out, positions, frequencies, scale))

    def rope_and_cache(
        self,
        projected: Buffer,
        angles: Buffer | None,
        slots: Buffer,
        cache: KVCache,
        norms: HeadNorms | None = None,
        interleaved: bool = False,
    ) -> Buffer:
        """Split rows of [queries, keys, values], rotate the first two if there are angles, cache
        the last two at `slots`, and return the queries. A negative slot is not written.
        `interleaved` turns neighbours, not halves, and may reorder queries and keys alike."""
        head_size = cache.shape.head_size
        query_columns = projected.columns - 2 * cache.shape.heads * head_size
        _expect_heads(query_columns, cache)
        _expect(projected, projected.rows, projected.columns, self._dtype)
        if angles:
            _expect(angles, projected.rows, head_size, _FLOAT32)
        _expect(slots, projected.rows, 1, _INT32)
        if norms:
            _expect(norms.query, 1, head_size, _FLOAT32)
            _expect(norms.key, 1, head_size, _FLOAT32)
        out = self.temporary(projected, query_columns, self._dtype)
        return self.emit(
            launches.RopeAndCache(out, projected, angles, slots, cache, norms, interleaved)
        )

    def paged_attention(
        self,
        queries: Buffer,
        sequences: Sequences,
        cache: KVCache,
        scale: float,
        window: int | None = None,
        skipped_keys: int = 0,
    ) -> Buffer:
        """Causal attention. A `window` counts the token itself. No token sees the first
        `skipped_keys` positions."""
        capacity = sequences.table_rows.rows
        _expect_heads(queries.columns, cache)
        _expect(queries, queries.rows, queries.columns, self._dtype)
        _expect(sequences.query_offsets, capacity + 1, 1, _INT32)
        _expect(sequences.context_lengths, capacity, 1, _INT32)
        out = self.temporary(queries, queries.columns, self._dtype)
        return self.emit(
            launches.PagedAttention(out, queries, sequences, cache, scale, window, skipped_keys)
        )

    def segment_attention(
        self,
        projected: Buffer,
        angles: Buffer | None,
        offsets: Buffer,
        heads: int,
        precision: DType,
    ) -> Buffer:
        """Over rows of [queries, keys, values], each seeing all of its own segment. `offsets` are
        cumulative. The back end may round keys and values to `precision`."""
        head_size = projected.columns // (3 * heads)
        if head_size > MAX_HEAD_SIZE:
            raise ValueError(f"a head of {head_size} is too large")
        _expect(projected, projected.rows, 3 * heads * head_size, self._dtype)
        _expect(offsets, offsets.rows, 1, _INT32)
        if angles:
            _expect(angles, projected.rows, head_size, _FLOAT32)
        out = self.temporary(projected, heads * head_size, self._dtype)
        return self.emit(
            launches.SegmentAttention(out, projected, angles, offsets, heads, precision)
        )

    def causal_conv(
        self,
        source: Buffer,
        recurrence: Recurrence,
        state: Buffer,
        taps: Buffer,
        bias: Buffer | None,
    ) -> Buffer:
        """silu(bias + each column's last few values, weighted by the rows of `taps`, oldest first).
        A row of `state` is a slot, which keeps the values that the next step needs, and must have
        room for those of drafts."""
        channels = source.columns
        _expect_recurrence(recurrence)
        _expect(source, source.rows, channels, self._dtype)
        _expect(taps, min(taps.rows, MAX_CONV_TAPS), channels, _FLOAT32)
        _expect(
            state, state.rows, max(taps.rows - 1, state.columns // channels) * channels, _FLOAT32
        )
        if bias:
            _expect(bias, 1, channels, _FLOAT32)
        out = self.temporary(source, channels, self._dtype)
        return self.emit(launches.CausalConv(out, source, recurrence, state, taps, bias))

    def selective_scan(
        self,
        source: Buffer,
        steps: Buffer,
        recurrence: Recurrence,
        state: Buffer,
        weights: ScanWeights,
    ) -> Buffer:
        """Mamba-2's recurrence over rows of [x, B, C]. A row of `state` is a slot."""
        shape = weights.shape
        if shape.heads % shape.groups or shape.head_floats > MAX_HEAD_STATE_FLOATS:
            raise ValueError(f"cannot scan {shape}")
        _expect_recurrence(recurrence)
        _expect(source, source.rows, shape.input_columns, self._dtype)
        _expect(steps, source.rows, shape.heads, self._dtype)
        _expect(state, state.rows, shape.heads * shape.head_floats, _FLOAT32)
        for vector in (weights.step_bias, weights.log_rates, weights.skips):
            _expect(vector, 1, shape.heads, _FLOAT32)
        out = self.temporary(source, shape.heads * shape.head_size, self._dtype)
        return self.emit(launches.SelectiveScan(out, source, steps, recurrence, state, weights))

    def sample(
        self,
        logits: Buffer,
        table_rows: Buffer,
        indices: Buffer,
        settings: Buffer,
        history: Buffer,
        results: Buffer,
        masks: Buffer | None = None,
        mask_rows: Buffer | None = None,
    ) -> None:
        """Choose history[table_rows[i], indices[i]] from logits[i], or only score it if it is part
        of the prompt. backends/sampling.py lays out the rows of `settings` and `results`. An
        entry of `mask_rows` may name a row of `masks`, with a bit for each allowed token."""
        if masks and mask_rows:
            _expect(masks, masks.rows, -(-logits.columns // 32), _INT32)
            _expect(mask_rows, results.rows, 1, _INT32)
        _expect(logits, results.rows, logits.columns, self._dtype)
        _expect(table_rows, results.rows, 1, _INT32)
        _expect(indices, results.rows, 1, _INT32)
        _expect(settings, history.rows, SETTINGS_WORDS, _INT32)
        _expect(results, results.rows, RESULT_WORDS, _INT32)
        self.emit(
            launches.Sample(
                results, logits, table_rows, indices, settings, history, masks, mask_rows
            )
        )


def _expect(buffer: Buffer, rows: int, columns: int, dtype: DType) -> None:
    if buffer.rows != rows or buffer.columns != columns or buffer.dtype is not dtype:
        raise ValueError(
            f"expected {rows} x {columns} {dtype.label}, "
            f"got {buffer.rows} x {buffer.columns} {buffer.dtype.label}"
        )


def _expect_recurrence(recurrence: Recurrence) -> None:
    _expect(recurrence.moves, recurrence.moves.rows, MOVE_WORDS, _INT32)
    _expect(recurrence.query_offsets, recurrence.moves.rows + 1, 1, _INT32)


def _expect_heads(query_columns: int, cache: KVCache) -> None:
    heads, size = cache.shape.heads, cache.shape.head_size
    if query_columns <= 0 or query_columns % (heads * size) or size % 2 or size > MAX_HEAD_SIZE:
        raise ValueError(f"{query_columns} query columns do not fit {heads} KV heads of {size}")
