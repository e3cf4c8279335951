"""The ops that layers call. Each checks its shapes and appends a launch; none runs a kernel."""

from ritorno.ir import launches
from ritorno.ir.buffers import (
    MOVE_WORDS,
    Buffer,
    DType,
    KVCache,
    Matrix,
    PooledKeys,
    Recurrence,
    RowTable,
    Sequences,
)
from ritorno.ir.launches import (
    DeltaWeights,
    Distances,
    NgramHashing,
    Rotation,
    ScanWeights,
    Visibility,
)
from ritorno.ir.row_ops import RowOps, expect, expect_groups
from ritorno.ir.sampling import RESULT_WORDS, SETTINGS_WORDS

MAX_HEAD_SIZE = 576
MAX_CONV_TAPS = 16
SPAN_WORDS = 3
MAX_HEAD_STATE_FLOATS = 2**18
KEY_GROUP_SIZES = (2, 4, 8, 16)  # Each divides any block size.

_ANY_DISTANCE = Distances()
_CAUSAL = Visibility()
_INT32 = DType.INT32
_FLOAT32 = DType.FLOAT32


class Ops(RowOps):
    """Each op does one thing. Passes fuse the list afterwards, so a model need not."""

    def lookup(
        self,
        table: Buffer,
        rows: Buffer,
        columns: Buffer,
        unless: Buffer | None = None,
        otherwise: int = 0,
    ) -> Buffer:
        """Take table[rows[i], columns[i]] for each i, or `otherwise` where unless[i] >= 0."""
        expect(table, table.rows, table.columns, _INT32)
        for indices in filter(None, (rows, columns, unless)):
            expect(indices, rows.rows, 1, _INT32)
        out = self.temporary(rows, 1, _INT32)
        return self.emit(launches.Lookup(out, table, rows, columns, unless, otherwise))

    def hash_ngrams(
        self, history: Buffer, rows: Buffer, positions: Buffer, hashing: NgramHashing
    ) -> Buffer:
        """For each head, find the row of a table that the n-gram ending at history[rows[i],
        positions[i]] hashes to. The heads of 2-grams come first. An n-gram stops at a separator or
        at the start, and is filled up with the separator."""
        heads = (hashing.longest - 1) * hashing.heads_per_length
        expect(hashing.constants, 1, 2 * (hashing.longest + 2 * heads), _INT32)
        expect(positions, rows.rows, 1, _INT32)
        out = self.temporary(rows, heads, _INT32)
        return self.emit(launches.HashNgrams(out, history, rows, positions, hashing))

    def table_rows(self, indices: Buffer, table: RowTable | Matrix) -> Buffer:
        """Put side by side the rows that each row of `indices` names. An index past the table's end
        takes its last row."""
        expect(indices, indices.rows, indices.columns, _INT32)
        if isinstance(table, Matrix):
            out = self.temporary(indices, indices.columns * table.inputs, self._dtype)
            return self.emit(launches.Embed(out, indices, table))
        out = self.temporary(indices, indices.columns * table.columns, self._dtype)
        return self.emit(launches.TableRows(out, indices, table))

    def position_scales(self, positions: Buffer, period: int, growth: float) -> Buffer:
        """Compute 1 + growth * ln(1 + position // period)."""
        expect(positions, positions.rows, 1, _INT32)
        out = self.temporary(positions, 1, self._dtype)
        return self.emit(launches.PositionScales(out, positions, period, growth))

    def embed(self, tokens: Buffer, table: Matrix) -> Buffer:
        expect(tokens, tokens.rows, 1, _INT32)
        out = self.temporary(tokens, table.inputs, self._dtype)
        return self.emit(launches.Embed(out, tokens, table))

    def gather(self, source: Buffer, indices: Buffer, otherwise: Buffer | None = None) -> Buffer:
        """Take source[indices[i]] for each i, or otherwise[i] where the index is negative."""
        expect(source, source.rows, source.columns, self._dtype)
        expect(indices, indices.rows, 1, _INT32)
        if otherwise:
            expect(otherwise, indices.rows, source.columns, self._dtype)
        out = self.temporary(otherwise or indices, source.columns, self._dtype)
        return self.emit(launches.Gather(out, source, indices, otherwise))

    def scatter(self, source: Buffer, indices: Buffer, target: Buffer) -> None:
        """target[indices[i]] = source[i] for each i. A negative index is not written."""
        expect(source, indices.rows, target.columns, self._dtype)
        expect(indices, indices.rows, 1, _INT32)
        expect(target, target.rows, target.columns, self._dtype)
        self.emit(launches.Scatter(target, source, indices))

    def rope_angles(self, positions: Buffer, frequencies: Buffer, scale: float) -> Buffer:
        """The cosines, then the sines, of positions x frequencies, times `scale`. A position has a
        column, and the frequencies a row, for each axis."""
        expect(positions, positions.rows, frequencies.rows, _INT32)
        expect(frequencies, frequencies.rows, frequencies.columns, _FLOAT32)
        out = self.temporary(positions, 2 * frequencies.columns, _FLOAT32)
        return self.emit(launches.RopeAngles(out, positions, frequencies, scale))

    def rope(self, source: Buffer, rotation: Rotation, head_size: int) -> Buffer:
        """Rotate each head of a row by the row's angles."""
        turned = rotation.angles.columns
        if source.columns % head_size or not turned <= head_size <= MAX_HEAD_SIZE:
            raise ValueError(
                f"cannot turn {turned} of each {head_size} of {source.columns} columns"
            )
        expect(rotation.angles, source.rows, turned, _FLOAT32)
        return self.emit(launches.Rope(self._like(source), source, rotation, head_size))

    def store_kv(self, keys: Buffer, values: Buffer | None, slots: Buffer, cache: KVCache) -> None:
        """Write each row to its slot, unless that is negative. A latent cache takes no values."""
        shape = cache.shape
        if max(shape.key_size, shape.value_size) > MAX_HEAD_SIZE or shape.is_latent == bool(values):
            raise ValueError(f"cannot store these keys and values in {shape}")
        expect(keys, keys.rows, shape.heads * shape.key_size, self._dtype)
        if values:
            expect(values, keys.rows, shape.heads * shape.value_size, self._dtype)
        expect(slots, keys.rows, 1, _INT32)
        self.emit(launches.StoreKv(cache.blocks, keys, values, slots, cache))

    def select_keys(
        self,
        queries: Buffer,
        pooled: PooledKeys,
        rows: Buffer,
        positions: Buffer,
        most_groups: int,
        max_positions: int,
    ) -> Buffer:
        """Give each token a bit for each group of keys that it is to see: its best whole groups,
        the earliest winning a tie, and its own unfinished one. A group scores the sum over the
        query heads of relu(query x its pooled key)."""
        expect_groups(queries, pooled.rows.columns)
        expect(rows, queries.rows, 1, _INT32)
        expect(positions, queries.rows, 1, _INT32)
        out = self.temporary(queries, -(-max_positions // (32 * pooled.group_keys)), _INT32)
        return self.emit(launches.SelectKeys(out, queries, pooled, rows, positions, most_groups))

    def paged_attention(
        self,
        queries: Buffer,
        sequences: Sequences,
        cache: KVCache,
        scale: float,
        visible: Visibility = _CAUSAL,
        sinks: Buffer | None = None,
    ) -> Buffer:
        """A sink is one more score in its head's softmax. It is not scaled, and has no value."""
        capacity, shape = sequences.table_rows.rows, cache.shape
        expect_groups(queries, shape.heads * shape.key_size)
        expect(sequences.query_offsets, capacity + 1, 1, _INT32)
        expect(sequences.context_lengths, capacity, 1, _INT32)
        heads = queries.columns // shape.key_size
        if sinks:
            expect(sinks, 1, heads, _FLOAT32)
        if visible.selected and visible.group_keys not in KEY_GROUP_SIZES:
            raise ValueError(f"keys cannot be selected in groups of {visible.group_keys}")
        out = self._like(queries, heads * shape.value_size)
        return self.emit(
            launches.PagedAttention(out, queries, sequences, cache, scale, visible, sinks)
        )

    def segment_attention(
        self,
        projected: Buffer,
        angles: Buffer | None,
        offsets: Buffer,
        heads: int,
        precision: DType,
        distances: Distances = _ANY_DISTANCE,
    ) -> Buffer:
        """Over rows of [queries, keys, values], each seeing all of its own segment. `offsets` are
        cumulative. The back end may round keys and values to `precision`."""
        head_size = projected.columns // (3 * heads)
        if head_size > MAX_HEAD_SIZE:
            raise ValueError(f"a head of {head_size} is too large")
        expect(projected, projected.rows, 3 * heads * head_size, self._dtype)
        expect(offsets, offsets.rows, 1, _INT32)
        if angles:
            expect(angles, projected.rows, head_size, _FLOAT32)
        out = self.temporary(projected, heads * head_size, self._dtype)
        return self.emit(
            launches.SegmentAttention(out, projected, angles, offsets, heads, precision, distances)
        )

    def pool_rows(self, source: Buffer, spans: Buffer, mode: str) -> Buffer:
        """Reduce each span of rows to one, by a mode of sentence-transformers: mean, max,
        mean_sqrt_len_tokens or weightedmean. A span is its first row, the row after its last, and
        its first row's position in the text."""
        expect(source, source.rows, source.columns, self._dtype)
        expect(spans, spans.rows, SPAN_WORDS, _INT32)
        out = self.temporary(spans, source.columns, self._dtype)
        return self.emit(launches.PoolRows(out, source, spans, mode))

    def causal_conv(
        self,
        source: Buffer,
        recurrence: Recurrence,
        state: Buffer,
        taps: Buffer,
        bias: Buffer | None,
    ) -> Buffer:
        """Add to the bias each column's last few values, times the rows of `taps`, oldest first.
        A row of `state` is a slot, which keeps the values that the next step needs, and must have
        room for those of drafts."""
        channels = source.columns
        _expect_recurrence(recurrence)
        expect(taps, min(taps.rows, MAX_CONV_TAPS), channels, _FLOAT32)
        expect(
            state, state.rows, max(taps.rows - 1, state.columns // channels) * channels, _FLOAT32
        )
        if bias:
            expect(bias, 1, channels, _FLOAT32)
        return self.emit(
            launches.CausalConv(self._like(source), source, recurrence, state, taps, bias)
        )

    def selective_scan(
        self,
        source: Buffer,
        dt: Buffer,
        recurrence: Recurrence,
        state: Buffer,
        weights: ScanWeights,
    ) -> Buffer:
        """Mamba-2's recurrence over rows of [x, B, C]. A row of `state` is a slot."""
        shape = weights.shape
        if shape.heads % shape.groups or shape.head_floats > MAX_HEAD_STATE_FLOATS:
            raise ValueError(f"cannot scan {shape}")
        _expect_recurrence(recurrence)
        expect(source, source.rows, shape.input_columns, self._dtype)
        expect(dt, source.rows, shape.heads, self._dtype)
        expect(state, state.rows, shape.heads * shape.head_floats, _FLOAT32)
        for vector in (weights.dt_bias, weights.a_log, weights.skip_weights):
            expect(vector, 1, shape.heads, _FLOAT32)
        out = self.temporary(source, shape.heads * shape.head_size, self._dtype)
        return self.emit(launches.SelectiveScan(out, source, recurrence, state, dt, weights))

    def delta_rule(
        self,
        source: Buffer,
        a: Buffer,
        b: Buffer,
        recurrence: Recurrence,
        state: Buffer,
        weights: DeltaWeights,
    ) -> Buffer:
        """The gated delta rule over rows of [q, k, v]. For each value head, `a` sets how much of
        the state decays, and `b` how much of v is written. A row of `state` is a slot."""
        shape = weights.shape
        if shape.value_heads % shape.key_heads or shape.head_floats > MAX_HEAD_STATE_FLOATS:
            raise ValueError(f"the delta rule cannot take {shape}")
        _expect_recurrence(recurrence)
        expect(source, source.rows, sum(shape.input_widths), self._dtype)
        expect(state, state.rows, shape.value_heads * shape.head_floats, _FLOAT32)
        for gate, vector in ((a, weights.dt_bias), (b, weights.a_log)):
            expect(gate, source.rows, shape.value_heads, self._dtype)
            expect(vector, 1, shape.value_heads, _FLOAT32)
        out = self._like(source, shape.input_widths[-1])
        return self.emit(launches.DeltaRule(out, source, recurrence, state, a, b, weights))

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
        of the prompt. ir/sampling.py lays out the rows of `settings` and `results`. An
        entry of `mask_rows` may name a row of `masks`, with a bit for each allowed token."""
        if masks and mask_rows:
            expect(masks, masks.rows, -(-logits.columns // 32), _INT32)
            expect(mask_rows, results.rows, 1, _INT32)
        expect(logits, results.rows, logits.columns, self._dtype)
        expect(table_rows, results.rows, 1, _INT32)
        expect(indices, results.rows, 1, _INT32)
        expect(settings, history.rows, SETTINGS_WORDS, _INT32)
        expect(results, results.rows, RESULT_WORDS, _INT32)
        self.emit(
            launches.Sample(
                results, logits, table_rows, indices, settings, history, masks, mask_rows
            )
        )


def _expect_recurrence(recurrence: Recurrence) -> None:
    expect(recurrence.moves, recurrence.moves.rows, MOVE_WORDS, _INT32)
    expect(recurrence.query_offsets, recurrence.moves.rows + 1, 1, _INT32)
