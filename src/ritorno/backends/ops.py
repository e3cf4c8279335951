"""The ops that layers call. Each checks its shapes and appends a launch; none runs a kernel."""

from ritorno.backends import launches
from ritorno.backends.buffers import Buffer, DType, KVCache, Matrix, Sequences, Storage
from ritorno.backends.launches import HeadNorms, Launch
from ritorno.backends.sampling import RESULT_WORDS, SETTINGS_WORDS

MAX_HEAD_SIZE = 512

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

    def embed(self, tokens: Buffer, table: Matrix) -> Buffer:
        _expect(tokens, tokens.rows, 1, _INT32)
        out = self.temporary(tokens, table.inputs, self._dtype)
        return self.emit(launches.Embed(out, tokens, table))

    def gather(self, source: Buffer, indices: Buffer) -> Buffer:
        """source[indices[i]] for each i."""
        _expect(source, source.rows, source.columns, self._dtype)
        _expect(indices, indices.rows, 1, _INT32)
        out = self.temporary(indices, source.columns, self._dtype)
        return self.emit(launches.Gather(out, source, indices))

    def rms_norm(self, source: Buffer, weight: Buffer, epsilon: float) -> Buffer:
        _expect(weight, 1, source.columns, _FLOAT32)
        _expect(source, source.rows, source.columns, self._dtype)
        out = self.temporary(source, source.columns, self._dtype)
        return self.emit(launches.RmsNorm(out, source, weight, epsilon))

    def linear(
        self,
        source: Buffer,
        weight: Matrix,
        bias: Buffer | None = None,
        residual: Buffer | None = None,
    ) -> Buffer:
        """source x weight + bias; then silu(gate) * up if the weight is gated; then + residual."""
        _expect(source, source.rows, weight.inputs, self._dtype)
        if bias:
            _expect(bias, 1, weight.stored_rows, _FLOAT32)
        if residual:
            _expect(residual, source.rows, weight.outputs, self._dtype)
        out = self.temporary(source, weight.outputs, self._dtype)
        return self.emit(launches.Linear(out, source, weight, bias, residual))

    def rope_angles(self, positions: Buffer, frequencies: Buffer, scale: float) -> Buffer:
        """The cosines, then the sines, of each position times each frequency, times `scale`."""
        _expect(positions, positions.rows, 1, _INT32)
        _expect(frequencies, 1, frequencies.columns, _FLOAT32)
        out = self.temporary(positions, 2 * frequencies.columns, _FLOAT32)
        return self.emit(launches.RopeAngles(out, positions, frequencies, scale))

    def rope_and_cache(
        self,
        projected: Buffer,
        angles: Buffer,
        slots: Buffer,
        cache: KVCache,
        norms: HeadNorms | None = None,
    ) -> Buffer:
        """Split rows of [queries, keys, values], rotate the first two, cache the last two at
        `slots`, and return the queries. A negative slot is not written."""
        head_size = cache.shape.head_size
        query_columns = projected.columns - 2 * cache.shape.heads * head_size
        _expect_heads(query_columns, cache)
        _expect(projected, projected.rows, projected.columns, self._dtype)
        _expect(angles, projected.rows, head_size, _FLOAT32)
        _expect(slots, projected.rows, 1, _INT32)
        if norms:
            _expect(norms.query, 1, head_size, _FLOAT32)
            _expect(norms.key, 1, head_size, _FLOAT32)
        out = self.temporary(projected, query_columns, self._dtype)
        return self.emit(launches.RopeAndCache(out, projected, angles, slots, cache, norms))

    def paged_attention(
        self,
        queries: Buffer,
        sequences: Sequences,
        cache: KVCache,
        scale: float,
        window: int | None = None,
    ) -> Buffer:
        """Causal attention. A `window` counts the token itself."""
        capacity = sequences.table_rows.rows
        _expect_heads(queries.columns, cache)
        _expect(queries, queries.rows, queries.columns, self._dtype)
        _expect(sequences.query_offsets, capacity + 1, 1, _INT32)
        _expect(sequences.context_lengths, capacity, 1, _INT32)
        out = self.temporary(queries, queries.columns, self._dtype)
        return self.emit(launches.PagedAttention(out, queries, sequences, cache, scale, window))

    def sample(
        self,
        logits: Buffer,
        table_rows: Buffer,
        indices: Buffer,
        settings: Buffer,
        history: Buffer,
        results: Buffer,
    ) -> None:
        """Choose history[table_rows[i], indices[i]] from logits[i], or only score it if it is part
        of the prompt. backends/sampling.py lays out the rows of `settings` and `results`."""
        _expect(logits, results.rows, logits.columns, self._dtype)
        _expect(table_rows, results.rows, 1, _INT32)
        _expect(indices, results.rows, 1, _INT32)
        _expect(settings, history.rows, SETTINGS_WORDS, _INT32)
        _expect(results, results.rows, RESULT_WORDS, _INT32)
        self.emit(launches.Sample(results, logits, table_rows, indices, settings, history))


def _expect(buffer: Buffer, rows: int, columns: int, dtype: DType) -> None:
    if buffer.rows != rows or buffer.columns != columns or buffer.dtype is not dtype:
        raise ValueError(
            f"expected {rows} x {columns} {dtype.label}, "
            f"got {buffer.rows} x {buffer.columns} {buffer.dtype.label}"
        )


def _expect_heads(query_columns: int, cache: KVCache) -> None:
    heads, size = cache.shape.heads, cache.shape.head_size
    if query_columns <= 0 or query_columns % (heads * size) or size % 2 or size > MAX_HEAD_SIZE:
        raise ValueError(f"{query_columns} query columns do not fit {heads} KV heads of {size}")
