"""What a device must offer. Writes, runs and reads take effect in the order they were called."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from ritorno.ir.buffers import (
    Buffer,
    CacheShape,
    DType,
    KVCache,
    Matrix,
    RowTable,
    WeightFormat,
)
from ritorno.ir.host_arrays import HostArray
from ritorno.ir.launch import Launch, Support

Program = Any
"""Launches in the back end's own form, with every address and scalar frozen."""


@dataclass(frozen=True)
class Defaults:
    """For the flags that a user leaves out."""

    sequences: int
    batched_tokens: int
    warmups: int
    cache_share: float
    """The KV cache's share of the memory that the weights leave."""
    cache_share_beside_states: float
    """The same for a model that has recurrent states too."""
    scored_tokens: int | None = None
    """No flag sets this one. See Limits."""
    capture_sizes: tuple[int, ...] = ()
    """For a device on which the usual graphs would be too many."""
    packs_beside_drafts: bool = True
    """Whether packed weights keep up with plain ones in the steps that verify drafts."""


class Traits(Protocol):
    """What the code above a device may ask about it."""

    defaults: Defaults
    description: str
    kernels: str
    """Names the instruction set or the GPU, which the bits of a result depend on."""
    activation_dtype: DType
    steps_in_flight: int
    """How many steps may be submitted before the first is collected."""
    is_batch_invariant: bool
    """Whether a row's result is the same bits at any capacity."""
    compiles_on_first_use: bool
    """If so, start-up prepares steps of every size, and runs a smallest and a largest."""
    eager_multiple: int
    """A larger eager step is padded to a multiple of this, so that few sizes need lowering."""
    width_multiple: int
    """An MLP is padded to a multiple of this width."""
    quantizations: tuple[str, ...]
    """The values of --quantization that it can round weights to."""
    logit_group_rows: tuple[int, int]
    """The least and the most rows of logits to compute at a time."""
    maps_tables: bool
    """Whether it reads a RowTable where it is, so that the table takes none of its memory."""
    packs_by_default: bool
    has_fp8_cache: bool
    """If not, `--kv-cache-dtype fp8` gives the int8 cache."""
    has_own_memory: bool
    """Whether its memory is there for the model alone, so that the caches may take all that a step
    leaves. A host's memory is shared with other programs."""
    weaker_support: Mapping[type[Launch], Support]
    """The ops that it can freeze into graphs for fewer steps than their own `support` says."""
    multiplies_per_byte: float
    """About how many weights it multiplies by one row in the time that reading a byte takes."""


class Memory(Protocol):
    """Buffers and KV caches."""

    def available_bytes(self) -> int: ...

    def allocate(self, rows: int, columns: int, dtype: DType) -> Buffer:
        """Zeroed memory that never moves."""

    def cache_block_bytes(self, shape: CacheShape, block_size: int, dtype: DType) -> int: ...

    def allocate_cache(
        self, shape: CacheShape, blocks: int, block_size: int, dtype: DType
    ) -> KVCache: ...

    def write(self, buffer: Buffer, values: HostArray, row: int = 0, column: int = 0) -> None:
        """Store `values` from (row, column) on, in row order. The caller may reuse them at once."""

    def fill_with_nan(self, buffer: Buffer) -> None:
        """Set every bit, which is NaN in each float format and -1 as an integer."""

    def read(self, buffer: Buffer) -> Callable[[], HostArray]:
        """Start a copy to the host. The function returned waits for it."""

    def checksum_rows(self, buffer: Buffer) -> HostArray: ...


@runtime_checkable
class ReleasesMemory(Protocol):
    """What a device needs for a model to sleep."""

    def release(self, buffers: Iterable[Buffer]) -> None:
        """Give their memory back until it is next used. They keep their addresses, and not their
        values."""


class MatrixStore(Protocol):
    """Weights, in the device's own layout."""

    def format_for(self, wanted: WeightFormat, is_table: bool) -> WeightFormat:
        """The nearest that it has, for a matrix that `embed` may read if `is_table`."""

    def lay_out(self, matrix: Matrix) -> Buffer:
        """Return an unplaced buffer that can be the matrix's `data`, with a row for each expert."""

    def place_matrix(self, matrix: Matrix) -> None:
        """Give zeroed memory to a matrix that has been laid out."""

    def fill_matrix(self, matrix: Matrix, first_row: int, values: HostArray, dtype: DType) -> None:
        """Store some of a plain matrix's rows, converting them from `dtype`."""

    def open_table(self, parts: Sequence[HostArray], dtype: DType) -> RowTable:
        """The parts may be mapped from files."""


class EncodedMatrices(Protocol):
    """What a store also has if `format_for` can give other formats than the plain one."""

    def fill_codes(
        self,
        matrix: Matrix,
        first_row: int,
        codes: HostArray,
        scalings: HostArray,
        order: HostArray | None = None,
    ) -> None:
        """Store some rows of one expert in a coded format, once. A code is a byte, and a row of
        `scalings` is a float32 factor and its groups' fields, all in uint16. If the matrix is
        permuted, `order` names the input that each column of codes takes."""

    def encode_matrix(self, matrix: Matrix, plain: Matrix, scales: HostArray | None = None) -> bool:
        """Fill one expert, once, from a plain matrix. With `scales`, a row of them for each of its
        rows, `plain` holds the codes' values. False if the values do not pack."""


class Executor(Protocol):
    """Turns launches into programs, and runs those."""

    def scratch_bytes(self, launches: Sequence[Launch]) -> int:
        """The most working memory that any one of the launches needs."""

    def kernel_notes(self, launches: Sequence[Launch]) -> list[str]:
        """Say which launches do not run on its own kernels, or on those that were asked for."""

    def prepare(self, steps: Sequence[Sequence[Launch]], scratch: Buffer) -> None:
        """Have ready every kernel that these steps need, so that no request waits for one."""

    def compile(self, launches: Sequence[Launch], scratch: Buffer) -> Program:
        """Make a program to run once. The caller keeps its buffers alive."""

    def capture(self, launches: Sequence[Launch], scratch: Buffer) -> Program:
        """Make a program to replay. No kernel runs."""

    def split(self, program: Program) -> list[Program]:
        """A program for each launch, exactly as it was frozen."""

    def run(self, programs: Sequence[Program]) -> None: ...

    def set_profiling(self, on: bool) -> None:
        """Start or stop the device's own profiler, if it has one."""

    def time(self, programs: Sequence[Program]) -> list[float]:
        """Run, and return each launch's seconds."""


class Backend(Traits, Memory, MatrixStore, Executor, Protocol):
    """One model's use of a device."""
