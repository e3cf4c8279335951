"""Runs single ops on a back end, through the same recorder as a model's steps."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from ritorno.core.config import EngineConfig
from ritorno.devices.base.matrices import allocate_matrix
from ritorno.devices.registry import create_backend
from ritorno.graphs.arena import allocate_arenas
from ritorno.graphs.recorder import Recorder
from ritorno.ir.buffers import CacheShape, DType, Sequences
from ritorno.ir.host_arrays import as_float32
from ritorno.ir.ops import Ops
from ritorno.ir.ops.linear import Linear
from ritorno.ir.ops.paged_attention import Visibility
from ritorno.ir.passes import run_passes
from tests.support import HAS_GPU, INTERPRETS, STAND_IN, reference

FORMATS = [DType.FLOAT32, DType.FLOAT16, DType.BFLOAT16]
# A process has Triton's compiler or its interpreter, and not both.
ON_INTERPRETER = pytest.mark.skipif(not INTERPRETS, reason="Triton is not interpreting")
GPU = pytest.param("gpu", marks=pytest.mark.gpu)
CUDA = [pytest.param("interpreter", marks=ON_INTERPRETER), GPU]

try:
    from ritorno.devices.cpu import _native
    from ritorno.devices.cpu.backend import CpuBackend

    BASES = {one.name: one.base for one in _native.supported_instruction_sets()}
except ImportError:
    if not (HAS_GPU or STAND_IN):
        raise
    BASES = {}  # The GPU tests need no native core.

INSTRUCTION_SETS = [*BASES]
# These share every kernel but their products with another set.
PRODUCT_SETS = {name for name, base in BASES.items() if name != base and base in BASES}


class Device:
    def __init__(self, name=None, threads=3, dtype=None, **flags):
        """`name` is an instruction set, one of CUDA, or `reference`. A GPU is in bfloat16."""
        self.is_cuda = name in ("interpreter", "gpu")
        self.is_interpreted = self.is_cuda and INTERPRETS
        self.dtype = dtype or (DType.BFLOAT16 if name == "gpu" else DType.FLOAT32)
        self.is_reference = name == "reference"
        if self.is_reference:
            self.backend = create_backend(EngineConfig(device="torch:cpu"), self.dtype)
        elif self.is_cuda:
            self.backend = create_backend(EngineConfig(device="cuda", **flags), self.dtype)
        else:
            self.backend = CpuBackend(threads, name)

    def rounded(self, values):
        return reference.rounded(values, self.dtype)

    def assert_close(self, actual, expected, atol, rtol=1e-7):
        """bfloat16 may also be off by a few roundings, of the value or of a usual one."""
        if self.dtype is DType.BFLOAT16:
            usual = np.sqrt(np.mean(np.square(expected)))
            atol, rtol = max(atol, usual / 32), max(rtol, 1 / 64)
        assert_allclose(actual, expected, atol=atol, rtol=rtol)

    def tolerance(self, dtype):
        """Tensor cores, and a bfloat16 dot product, round their other operand too."""
        if dtype is DType.BFLOAT16 and (
            self.is_cuda or self.is_reference or "bf16" in self.backend.description
        ):
            return 3e-2
        return 4e-3 if dtype is DType.FLOAT16 and (self.is_cuda or self.is_reference) else 3e-5

    def assert_same(self, actual, expected):
        """For results of different batches: the same bits, where the back end promises that."""
        if self.backend.is_batch_invariant:
            assert_array_equal(actual, expected)
        self.assert_close(actual, expected, atol=2e-4, rtol=2e-4)

    def write(self, buffer, values):
        if buffer.dtype is DType.BFLOAT16:
            values = reference.rounded(values, buffer.dtype).view(np.uint32) >> 16
        self.backend.write(buffer, values)

    def upload(self, values, dtype=DType.FLOAT32):
        values = np.asarray(values)
        buffer = self.backend.allocate(len(values), values.size // len(values), dtype)
        self.write(buffer, values)
        return buffer

    def integers(self, values):
        return self.upload(values, DType.INT32)

    def live(self, values, dtype=None, padding=3):
        """The values as the live rows of a larger buffer, whose other rows are NaN or -1."""
        values = np.asarray(values)
        buffer = self.backend.allocate(len(values) + padding, values[0].size, dtype or self.dtype)
        self.backend.fill_with_nan(buffer)
        self.write(buffer, values)
        return buffer.counted_by(self.integers([len(values)]))

    def matrix(self, values, dtype, gated=False):
        outputs, inputs = values.shape
        matrix = allocate_matrix(self.backend, outputs // (1 + gated), inputs, dtype, gated)
        cut = outputs // 3  # In two parts, as fused weights arrive.
        self.backend.fill_matrix(matrix, 0, values[:cut], DType.FLOAT32)
        self.backend.fill_matrix(matrix, cut, values[cut:], DType.FLOAT32)
        return matrix

    def capture(self, call, passes=True):
        """Capture `call(ops)`, and return a function that replays it and gives its live rows."""
        outputs = []
        recorder = Recorder(self.backend, lambda ops: outputs.append(call(ops)), 0, passes)
        allocate_arenas(self.backend, [recorder.arena])
        recorder.prepare()
        if self.backend.compiles_on_first_use and self.backend.kernel_notes(recorder.largest):
            recorder.run_eagerly(0)  # Another library compiles at its first call.
        graph = recorder.full(0)

        def replay():
            out = outputs[-1]
            self.backend.fill_with_nan(recorder.arena.memory)
            self.backend.fill_with_nan(out)
            recorder.run(graph)
            values, live = self.backend.read(out)(), self.backend.read(out.live.total)().item()
            # References, and torch's dense products, do compute padded rows.
            is_dense = self.is_reference or (self.is_cuda and type(graph.launches[0]) is Linear)
            is_dense |= bool(self.is_cuda and self.backend.kernel_notes(recorder.largest))
            if len(graph.launches) == 1 and not is_dense:
                assert (values[live:].view(np.uint8) == 0xFF).all(), "a padded row was written"
            is_bits = out.dtype is DType.BFLOAT16
            return as_float32(values[:live], out.dtype) if is_bits else values[:live]

        return replay

    def run(self, call):
        return self.capture(call)()

    def execute(self, call):
        """Run ops that give no output."""
        recorder = Recorder(self.backend, call, 0)
        allocate_arenas(self.backend, [recorder.arena])
        recorder.run_eagerly(0)

    def run_fused(self, call, launches):
        """Check that the passes leave these launches, and that the result does not need them."""
        ops = Ops(self.dtype)
        call(ops)
        assert [launch.name for launch in run_passes(ops.launches)] == launches
        fused, plain = self.run(call), self.capture(call, passes=False)()
        self.assert_same(fused, plain)
        return fused


class PagedCache:
    """Sequences' keys and values in shuffled blocks of a cache that is otherwise NaN."""

    def __init__(self, device, lengths, heads, head_size, dtype, block_size=16, shape=None):
        self.device = device
        counts = [-(-length // block_size) for length in lengths]
        shape = shape or CacheShape(heads, head_size, head_size)
        self.cache = device.backend.allocate_cache(shape, sum(counts) + 2, block_size, dtype)
        device.backend.fill_with_nan(self.cache.blocks)
        order = np.random.default_rng(0).permutation(sum(counts)) + 1
        self.table = np.zeros((len(lengths), max(counts)), int)
        for row, blocks in enumerate(np.split(order, np.cumsum(counts)[:-1])):
            self.table[row, : len(blocks)] = blocks
        self.table_buffer = device.integers(self.table)

    def store(self, row, keys, values, first=0):
        """Write [token, head, dimension] from position `first` on."""
        positions, size = np.arange(first, first + len(keys)), self.cache.block_size
        slots = self.table[row, positions // size] * size + positions % size
        parts = [keys] if self.cache.shape.is_latent else [keys, values]
        if self.device.is_interpreted and len(keys) > 20:
            # A row takes the interpreter milliseconds, so only the last few go through the op.
            self._store_directly([part[:-5] for part in parts], slots[:-5])
            parts, slots = [part[-5:] for part in parts], slots[-5:]
        buffers = [self.device.live(part.reshape(len(part), -1)) for part in parts] + [None]
        slot_buffer = self.device.live(slots, DType.INT32)
        self.device.execute(lambda ops: ops.store_kv(*buffers[:2], slot_buffer, self.cache))

    def _store_directly(self, parts, slots):
        import torch

        from ritorno.devices.base.tensors import tensor_of

        size, blocks = self.cache.block_size, tensor_of(self.cache.blocks)
        block, offset = np.divmod(slots, size)
        regions = blocks.split([part[0].size * size for part in parts], dim=1)
        for part, region in zip(parts, regions, strict=True):
            cells = region.unflatten(1, (part.shape[1], size, part.shape[2]))
            cells[block, :, offset] = torch.from_numpy(part.copy()).to(blocks.dtype)

    def sequences(self, rows, query_lengths, context_lengths):
        live = self.device.live
        return Sequences(
            table_rows=live(rows, DType.INT32),
            query_offsets=live(np.cumsum([0, *query_lengths]), DType.INT32),
            context_lengths=live(context_lengths, DType.INT32),
            block_table=self.table_buffer,
        )

    def attend(self, queries, sequences, window=None, sinks=None, **visible):
        buffer = self.device.live(queries.reshape(len(queries), -1))
        scale, seen = queries.shape[-1] ** -0.5, Visibility(window, **visible)
        return self.device.run(
            lambda ops: ops.paged_attention(buffer, sequences, self.cache, scale, seen, sinks)
        )
