"""Every tile size that a GPU run may want to change. `benchmarks/gpu_tuning.py` tries others.

They are for 16-bit values and heads of 128 on an H100, and follow FlashAttention-2, Mamba-2's SSD,
flash-linear-attention and vLLM's Triton kernels. The lowerings shrink them for float32, for wider
heads, and for a GPU with less shared memory.
"""

from dataclasses import dataclass, replace

from ritorno.devices.cuda.calls import Gpu

_MOST_THREAD_REGISTERS, _MULTIPROCESSOR_REGISTERS = 255, 2**16


@dataclass(frozen=True)
class Tiles:
    rows: int
    columns: int = 0
    depth: int = 0
    warps: int = 4
    stages: int = 1
    """How many rounds of a loop have their loads under way at once."""
    programs: int = 0
    """Work that is too little to fill the GPU is split into about so many a multiprocessor."""

    @property
    def options(self) -> dict[str, int]:
        # Left to itself, ptxas spills a few registers so that one more program fits.
        registers = min(_MOST_THREAD_REGISTERS, _MULTIPROCESSOR_REGISTERS // (32 * self.warps))
        return {"num_warps": self.warps, "num_stages": self.stages, "maxnreg": registers}

    def within(self, shared_bytes: int, stage_bytes: int) -> "Tiles":
        """Keep as many stages as fit."""
        return replace(self, stages=max(1, min(self.stages, shared_bytes // stage_bytes)))


TILES = {
    # Columns are keys, and the depth is the fewest keys that are worth a split.
    "decode attention": Tiles(16, 64, depth=128, warps=4, stages=3, programs=4),
    "prefill attention": Tiles(128, 64, depth=512, warps=8, stages=3, programs=2),
    "sparse attention": Tiles(16, 64, depth=128, warps=4, stages=2, programs=4),
    "encoder attention": Tiles(64, 64, warps=4, stages=3),
    "key selection": Tiles(1, 64, warps=4, stages=2, programs=2),
    # Columns are outputs, and the depth is the bytes of a weight's row that one round takes.
    "product of 16 rows": Tiles(16, 64, depth=256, warps=4, stages=4, programs=4),
    "wide plain product": Tiles(16, 64, depth=512, warps=4, stages=4, programs=1),
    "narrow plain product": Tiles(16, 64, depth=256, warps=4, stages=4, programs=1),
    "product of 64 rows": Tiles(64, 64, depth=256, warps=4, stages=4, programs=2),
    "product of 256 rows": Tiles(64, 128, depth=128, warps=8, stages=4, programs=1),
    "product of more rows": Tiles(128, 128, depth=128, warps=8, stages=4),
    "FP8 product of more rows": Tiles(128, 64, depth=128, warps=4, stages=4),  # A wider one spills.
    # Rows are a chunk's tokens, columns are channels, and the depth is a span's tokens.
    "scan": Tiles(32, 64, depth=256, warps=8, stages=2),
    "delta rule": Tiles(64, warps=4, stages=2),
    # Rows are runs of 128 tokens.
    "sampler": Tiles(32, warps=8),
    # Rows are the floats of a state that one round takes.
    "recurrent step": Tiles(4096),
}

# Only Hopper's tensor cores read both operands from shared memory. Elsewhere these would spill.
_OFF_HOPPER = {
    "prefill attention": {"columns": 32},
    "product of more rows": {"depth": 64},
    "scan": {"columns": 32},
    "delta rule": {"rows": 32},
}


def tiles_on(gpu: Gpu, name: str) -> Tiles:
    return TILES[name] if gpu.is_hopper else replace(TILES[name], **_OFF_HOPPER.get(name, {}))
