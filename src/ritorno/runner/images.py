"""Runs the vision encoder, from pixels to rows of the media cache."""

import math
import random
from collections.abc import Sequence
from functools import partial

from ritorno.core.limits import MediaLimits
from ritorno.core.messages import MediaItem
from ritorno.core.step import NO_SLOT, Encoding
from ritorno.devices.base.interface import Backend
from ritorno.graphs.arena import allocate_arenas
from ritorno.graphs.dispatch import StepShape
from ritorno.graphs.executor import GraphExecutor
from ritorno.graphs.plan import Kind
from ritorno.graphs.recorder import Recorder
from ritorno.graphs.self_check import Footprint, Mismatch, State
from ritorno.ir.buffers import Buffer, DType
from ritorno.ir.ops import Ops
from ritorno.ir.splits import Place
from ritorno.layers.vision import EncoderInputs, VisionEncoder
from ritorno.runner import image_layout
from ritorno.runner.step_buffer import StepBuffer


class _Batcher:
    """The input buffers for batches of up to so many tokens and items, and their recorder."""

    def __init__(
        self,
        backend: Backend,
        encoder: VisionEncoder,
        cache: Buffer,
        tokens: int,
        items: int,
        passes: bool,
        place: Place,
    ) -> None:
        shape = encoder.shape
        self._backend, self._encoder, self._cache = backend, encoder, cache
        self._step_buffer = StepBuffer(backend, image_layout.sections(shape, items), tokens)
        self._pixels = backend.allocate(
            tokens * shape.token_patches, shape.patch_values, DType.BYTE
        )
        self._is_idle = place.stage > 0  # The first stage encodes.
        self.recorder = Recorder(backend, self._trace, tokens, passes, place)

    def load(self, batch: Sequence[Encoding]) -> None:
        contents, pixels = image_layout.contents(self._encoder.shape, batch)
        self._step_buffer.upload(contents)
        self._backend.write(self._pixels, pixels)

    def _trace(self, ops: Ops) -> None:
        views = dict(self._step_buffer.views)
        cache_rows = views.pop("cache_rows")
        pixels = self._pixels.joined(1, views["patch_positions"].live)
        maps = {name: views.pop(name) for name in self._encoder.shape.maps}
        inputs = EncoderInputs(pixels, tokens=cache_rows, maps=maps, **views)
        embeddings = self._encoder.forward(ops, inputs)
        ops.scatter(embeddings, cache_rows, self._cache)
        self.launches, ops.launches = ops.launches, [] if self._is_idle else ops.launches


class ImageRunner:
    def __init__(
        self,
        backend: Backend,
        encoder: VisionEncoder,
        limits: MediaLimits,
        cache: Buffer,
        passes: bool,
        place: Place,
    ) -> None:
        self._passes, self._place = passes, place
        self._backend, self._encoder, self._limits = backend, encoder, limits
        self._cache = cache
        self._batcher = _Batcher(
            backend, encoder, self._cache, limits.budgets[-1], limits.batch_items, passes, place
        )
        self.recorder = self._batcher.recorder
        self.launches = self._batcher.launches
        """As they were traced, even on a stage that runs none."""

    def borrowed_bytes(self) -> int:
        """About what the largest image would take beside the arena."""
        times = self._limits.item_tokens / self.recorder.max_tokens
        return int(self.recorder.arena.nbytes * times) if times > 1 else 0

    def encode(
        self, encodings: Sequence[Encoding], executor: GraphExecutor
    ) -> list[Mismatch | None]:
        mismatches = []
        most_tokens = self.recorder.max_tokens
        for batch in image_layout.batches(encodings, most_tokens, self._limits.batch_items):
            batcher, tokens = self._batcher, _tokens(batch)
            if tokens > most_tokens:
                # It borrows memory for this run alone, so nothing that a graph uses has to grow.
                batcher = _Batcher(
                    self._backend, self._encoder, self._cache, tokens, 1, self._passes, self._place
                )
                allocate_arenas(self._backend, [batcher.recorder.arena])
            batcher.load(batch)
            footprint = partial(self._footprint, batch)
            mismatches.append(
                executor.run(StepShape(Kind.ENCODER, tokens), footprint, batcher.recorder)
            )
        return mismatches

    def load_random(self, tokens: int, budget: int, writes: bool = True) -> tuple[int, Footprint]:
        """A made-up batch of about `tokens` within `budget`. Returns its live tokens too."""
        shape, rng = self._encoder.shape, random.Random(tokens)
        if shape.tile_tokens:
            side = math.isqrt(shape.tile_tokens)
            grids = [(side, side)] * min(-(-tokens // side**2), budget // side**2)
        else:
            # Ragged windows, then the rest as a strip, which has the most windows.
            rows = math.isqrt(tokens // 2) + 1
            columns = tokens * 3 // 4 // rows
            grids = [grid for grid in [(rows, columns), (1, tokens - rows * columns)] if all(grid)]
        free_rows = rng.sample(range(self._cache.rows), budget)
        batch = []
        for rows, columns in grids[: self._limits.batch_items]:
            pixels = rng.randbytes(rows * columns * shape.token_patches * shape.patch_values)
            targets = [free_rows.pop() if writes else NO_SLOT for _ in range(rows * columns)]
            batch.append(Encoding(MediaItem(0, rows, columns, pixels, b""), tuple(targets)))
        self._batcher.load(batch)
        return _tokens(batch), self._footprint(batch)

    def _footprint(self, batch: Sequence[Encoding]) -> Footprint:
        rows = [row for encoding in batch for row in encoding.cache_rows]
        return Footprint([State("media cache row", self._cache, rows)])


def _tokens(batch: Sequence[Encoding]) -> int:
    return sum(encoding.item.tokens for encoding in batch)
