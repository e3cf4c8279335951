"""Times each entry of the CUDA back end's table of tiles against its neighbours, on a GPU.

An entry's rows come fastest first. Copy a better one into devices/cuda/tuning.py, and run again.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from unittest import mock

from gpu_harness import Harness, parser_for, profile, profile_batch
from harness import Table, encoding_seconds
from triton.runtime.errors import OutOfResources

from ritorno.devices.cuda.tuning import TILES, Tiles

_DENSE = "llama-3.1-8b", {"hf_overrides": {"num_hidden_layers": 2, "vocab_size": 1024}}
_FP8 = _DENSE[0], _DENSE[1] | {"quantization": "fp8"}
_ONE_LAYER = {"hf_overrides": {"num_hidden_layers": 1}}
# The model, the op that counts, and a batch with its tokens in and out, whose last step is timed.
CASES = {
    "decode attention": (_DENSE, "PagedAttention", (1, 30_000, 2)),
    "prefill attention": (_DENSE, "PagedAttention", (1, 8192, 1)),
    "encoder attention": (("qwen2.5-vl-3b", _ONE_LAYER), "SegmentAttention", None),
    "sparse attention": (("qwen4-at-0.8b-widths", {}), "PagedAttention", (1, 30_000, 2)),
    "key selection": (("qwen4-at-0.8b-widths", {}), "SelectKeys", (1, 30_000, 2)),
    "product of 16 rows": (_FP8, "Linear", (1, 8, 2)),
    "wide plain product": (_DENSE, "Linear", (1, 8, 2)),
    "narrow plain product": (_DENSE, "Linear", (1, 8, 2)),
    "product of 64 rows": (_FP8, "Linear", (32, 8, 2)),
    "product of 256 rows": (_FP8, "Linear", (1, 256, 1)),
    "product of more rows": (("granite-64-experts", {}), "GroupedLinear", (1, 8192, 1)),
    "FP8 product of more rows": (_FP8, "Linear", (1, 8192, 1)),
    "scan": (("granite-4.0-h-350m", {}), "SelectiveScan", (1, 8192, 1)),
    "delta rule": (("qwen3.5-0.8b", {}), "DeltaRule", (1, 8192, 1)),
    "sampler": (("llama-3.2-1b", _ONE_LAYER), "Sample", (32, 8, 2)),
    "recurrent step": (("granite-4.0-h-350m", {}), "SelectiveScan", (32, 8, 2)),
}


def neighbours(tiles: Tiles) -> Iterator[Tiles]:
    least = {"rows": 16, "columns": 32, "depth": 64, "warps": 4, "programs": 1}
    for name, smallest in least.items():
        for value in (getattr(tiles, name) // 2, getattr(tiles, name) * 2):
            if value >= smallest:
                yield replace(tiles, **{name: value})
    if tiles.stages > 1:
        yield from (replace(tiles, stages=tiles.stages + change) for change in (-1, 1))


def seconds_with(harness: Harness, name: str, tiles: Tiles) -> float:
    (shape, flags), op, batch = CASES[name]
    with mock.patch.dict(TILES, {name: tiles}):
        try:
            engine = harness.load(shape, {"cudagraph_mode": "NONE"}, max_num_seqs=32, **flags)
        except OutOfResources:
            return float("inf")
        if batch:
            return profile_batch(engine, *batch)[op]
        return profile(engine, partial(encoding_seconds, engine, 36))[op]


def table(harness: Harness, name: str) -> Table:
    tried = [TILES[name], *neighbours(TILES[name])][: 1 if harness.is_dry else None]
    seconds = {tiles: seconds_with(harness, name, tiles) for tiles in tried}
    return ["tiles", "ms", "against the table's"], (
        [tiles, f"{own * 1e3:.3f}", f"{seconds[TILES[name]] / own:.2f}x"]
        for tiles, own in sorted(seconds.items(), key=lambda item: item[1])
    )


def main() -> None:
    options = parser_for(__doc__, [*TILES]).parse_args()
    harness = Harness(options.dry_run)
    harness.run({name: partial(table, harness, name) for name in options.only})


if __name__ == "__main__":
    main()
