"""Runs single ops on a back end, through the same recorder as a model's steps."""

import numpy as np

from ritorno.backends.buffers import CacheShape, DType, Sequences
from ritorno.backends.cpu.backend import CpuBackend
from ritorno.graphs.arena import allocate_arenas
from ritorno.graphs.recorder import Recorder

FORMATS = [DType.FLOAT32, DType.FLOAT16, DType.BFLOAT16]


class Device:
    def __init__(self, instruction_set=None, threads=3):
        self.backend = CpuBackend(threads, instruction_set)

    def tolerance(self, dtype):
        """A bfloat16 dot product rounds its other operand too."""
        return 3e-2 if dtype is DType.BFLOAT16 and "bf16" in self.backend.description else 3e-5

    def upload(self, values, dtype=DType.FLOAT32):
        values = np.asarray(values)
        buffer = self.backend.allocate(len(values), values.size // len(values), dtype)
        self.backend.write(buffer, values)
        return buffer

    def integers(self, values):
        return self.upload(values, DType.INT32)

    def live(self, values, dtype=DType.FLOAT32, padding=3):
        """The values as the live rows of a larger buffer, whose other rows are NaN or -1."""
        values = np.asarray(values)
        buffer = self.backend.allocate(len(values) + padding, values[0].size, dtype)
        self.backend.fill_with_nan(buffer)
        self.backend.write(buffer, values)
        return buffer.counted_by(self.integers([len(values)]))

    def matrix(self, values, dtype, gated=False):
        outputs, inputs = values.shape
        matrix = self.backend.allocate_matrix(outputs // (1 + gated), inputs, dtype, gated)
        cut = outputs // 3  # In two parts, as fused weights arrive.
        self.backend.fill_matrix(matrix, 0, values[:cut], DType.FLOAT32)
        self.backend.fill_matrix(matrix, cut, values[cut:], DType.FLOAT32)
        return matrix

    def capture(self, call):
        """Capture `call(ops)`, and return a function that replays it and gives its live rows."""
        outputs = []
        recorder = Recorder(self.backend, lambda ops, _: outputs.append(call(ops)), 0)
        allocate_arenas(self.backend, [recorder.arena])
        graph = recorder.full(0)

        def replay():
            out = outputs[-1]
            self.backend.fill_with_nan(recorder.arena.memory)
            self.backend.fill_with_nan(out)
            recorder.run(graph)
            values, live = self.backend.read(out)(), self.backend.read(out.live.total)().item()
            if len(graph.launches) == 1:
                assert (values[live:].view(np.uint8) == 0xFF).all(), "a padded row was written"
            return values[:live]

        return replay

    def run(self, call):
        return self.capture(call)()


class PagedCache:
    """Sequences' keys and values in shuffled blocks of a cache that is otherwise NaN."""

    def __init__(self, device, lengths, heads, head_size, dtype, block_size=16):
        self.device = device
        counts = [-(-length // block_size) for length in lengths]
        shape = CacheShape(heads, head_size)
        self.cache = device.backend.allocate_cache(shape, sum(counts) + 2, block_size, dtype)
        device.backend.fill_with_nan(self.cache.blocks)
        order = np.random.default_rng(0).permutation(sum(counts)) + 1
        self.table = np.zeros((len(lengths), max(counts)), int)
        for row, blocks in enumerate(np.split(order, np.cumsum(counts)[:-1])):
            self.table[row, : len(blocks)] = blocks
        self.table_buffer = device.integers(self.table)

    def store(self, row, keys, values, first=0):
        """Write [token, head, dimension] from position `first` on, rotated by no angle."""
        count, _, head_size = keys.shape
        positions, size = np.arange(first, first + count), self.cache.block_size
        slots = self.table[row, positions // size] * size + positions % size
        live = self.device.live
        projected = live(np.concatenate([keys, keys, values], axis=1).reshape(count, -1))
        angles = live(np.tile(np.repeat(np.float32([1, 0]), head_size // 2), (count, 1)))
        slot_buffer = live(slots, DType.INT32)
        self.device.run(lambda ops: ops.rope_and_cache(projected, angles, slot_buffer, self.cache))

    def sequences(self, rows, query_lengths, context_lengths):
        live = self.device.live
        return Sequences(
            table_rows=live(rows, DType.INT32),
            query_offsets=live(np.cumsum([0, *query_lengths]), DType.INT32),
            context_lengths=live(context_lengths, DType.INT32),
            block_table=self.table_buffer,
        )

    def attend(self, queries, sequences, window=None):
        buffer = self.device.live(queries.reshape(len(queries), -1))
        scale = queries.shape[-1] ** -0.5
        return self.device.run(
            lambda ops: ops.paged_attention(buffer, sequences, self.cache, scale, window)
        )
