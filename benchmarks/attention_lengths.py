"""Decode attention by batch size and context length, as a share of memory bandwidth.

The heads are SmolLM2-360M's. Keys and values are random and lie in shuffled blocks. A measurement
runs as many launches, on different blocks, as it takes to read 1 GiB, so that no cache helps, and
alternates with a plain read of 1 GiB.
"""

import argparse
import time
from collections.abc import Callable
from statistics import median

import numpy as np
from harness import Hardware, Table, alternate, print_table

from ritorno.devices.base.interface import Backend
from ritorno.graphs.arena import allocate_arenas
from ritorno.graphs.recorder import Recorder
from ritorno.ir.buffers import Buffer, CacheShape, DType, Sequences
from ritorno.ir.host_arrays import HostArray
from ritorno.ir.ops import Ops

SMOLLM2_HEADS = 15, CacheShape(heads=5, key_size=64, value_size=64)
BLOCK_SIZE = 32
BATCH_SIZES = (1, 4, 16, 64, 256)
LENGTHS = (1024, 4096, 16_384, 65_536, 131_072, 131_073, 262_144, 1_048_576)


class Bench:
    def __init__(
        self,
        backend: Backend,
        bandwidth: Callable[[], float],
        cache_bytes: int,
        heads: tuple[int, CacheShape] = SMOLLM2_HEADS,
        read_bytes: int = 2**30,
    ) -> None:
        self._query_heads, shape = heads
        self._token_bytes = 2 * shape.heads * shape.key_size * DType.BFLOAT16.itemsize
        self._read_bytes = read_bytes
        self._backend, self._bandwidth = backend, bandwidth
        self._rng = np.random.default_rng(0)
        blocks = cache_bytes // (BLOCK_SIZE * self._token_bytes)
        self._cache = self._backend.allocate_cache(shape, blocks, BLOCK_SIZE, DType.BFLOAT16)
        bits = _bits(self._rng.standard_normal((min(blocks, 200), self._cache.blocks.columns)))
        for first in range(0, blocks, len(bits)):
            self._backend.write(self._cache.blocks, bits[: blocks - first], first)

    def share(self, batch_size: int, length: int, rounds: int) -> float | None:
        """None if the cache is too small."""
        launch_bytes = batch_size * length * self._token_bytes
        launches = -(-self._read_bytes // launch_bytes)
        table_shape = launches, batch_size, -(-length // BLOCK_SIZE)
        if np.prod(table_shape) > self._cache.blocks.rows:
            return None
        tables = self._rng.permutation(self._cache.blocks.rows)[: np.prod(table_shape)]
        count = self._upload(np.array([batch_size]))
        rows = self._upload(np.arange(batch_size)).counted_by(count)
        offsets = self._upload(np.arange(batch_size + 1))
        lengths = self._upload(np.full(batch_size, length))
        sequences = [
            Sequences(rows, offsets, lengths, self._upload(table))
            for table in tables.reshape(table_shape)
        ]
        head_size = self._cache.shape.key_size
        queries = self._rng.standard_normal((batch_size, self._query_heads * head_size))
        dtype = self._backend.activation_dtype
        query_buffer = self._upload(
            queries if dtype is DType.FLOAT32 else _bits(queries), dtype
        ).counted_by(count)

        def trace(ops: Ops) -> None:
            for one in sequences:
                ops.paged_attention(query_buffer, one, self._cache, head_size**-0.5)

        recorder = Recorder(self._backend, trace, batch_size)
        allocate_arenas(self._backend, [recorder.arena])
        recorder.run_eagerly(batch_size)
        programs = recorder.programs(recorder.full(batch_size))

        def bytes_per_second() -> float:
            self._backend.read(count)()
            started = time.perf_counter()
            self._backend.run(programs)
            self._backend.read(count)()  # It waits for a GPU.
            return launches * launch_bytes / (time.perf_counter() - started)

        results = alternate({"attention": bytes_per_second, "plain": self._bandwidth}, rounds)
        return median(a / b for a, b in zip(*results.values(), strict=True))

    def table(self, rounds: int, lengths: tuple[int, ...] = LENGTHS) -> Table:
        def row(batch_size: int) -> list[object]:
            shares = (self.share(batch_size, length, rounds) for length in lengths)
            return [batch_size, *("" if share is None else f"{share:.0%}" for share in shares)]

        return ["batch", *(f"{length:,}" for length in lengths)], map(row, BATCH_SIZES)

    def _upload(self, values: HostArray, dtype: DType = DType.INT32) -> Buffer:
        buffer = self._backend.allocate(len(values), values.size // len(values), dtype)
        self._backend.write(buffer, values)
        return buffer


def _bits(values: HostArray) -> HostArray:
    """As bfloat16."""
    return (values.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cache-gib", type=float, default=6, help="larger cells are left empty")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    hardware = Hardware()
    bandwidth = median(hardware.bytes_per_second() for _ in range(options.rounds))
    print(f"{hardware.describe()}; memory bandwidth {bandwidth / 1e9:.1f} GB/s\n")
    bench = Bench(hardware.backend, hardware.bytes_per_second, int(options.cache_gib * 2**30))
    print_table(*bench.table(options.rounds))


if __name__ == "__main__":
    main()
