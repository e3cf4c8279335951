"""Runs the audio encoder, from frames to rows of the media cache."""

import random
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from ritorno.core.limits import MediaLimits
from ritorno.core.messages import MediaItem
from ritorno.core.step import NO_SLOT, Encoding
from ritorno.devices.base.interface import Backend
from ritorno.graphs.dispatch import StepShape
from ritorno.graphs.executor import GraphExecutor
from ritorno.graphs.plan import Kind
from ritorno.graphs.recorder import Recorder
from ritorno.graphs.self_check import Footprint, Mismatch, State
from ritorno.ir.buffers import Buffer, KVCache
from ritorno.ir.host_arrays import from_float32
from ritorno.ir.ops import Ops
from ritorno.ir.splits import Place
from ritorno.layers.audio import AudioEncoder, AudioInputs, Taps
from ritorno.layers.caches import CrossSpec
from ritorno.runner import audio_layout
from ritorno.runner.image_layout import batches
from ritorno.runner.step_buffer import StepBuffer


class AudioRunner:
    def __init__(
        self,
        backend: Backend,
        encoder: AudioEncoder,
        limits: MediaLimits,
        cache: Buffer,
        cross_caches: Mapping[CrossSpec, KVCache],
        passes: bool,
        place: Place,
    ) -> None:
        self._backend, self._encoder, self._limits = backend, encoder, limits
        self._cache, self._cross_caches = cache, cross_caches
        shape, tokens = encoder.shape, limits.audio_budgets[-1]
        self._step_buffer = StepBuffer(
            backend, audio_layout.sections(shape, limits.batch_items), tokens
        )
        self._cells = backend.allocate(
            tokens * audio_layout.cells_per_token(shape)[0],
            shape.frame_values // shape.widths[0],
            backend.activation_dtype,
        )
        each = (one.blocks.rows * one.block_size for one in cross_caches.values())
        self._clip_slots = next(each, 0) // limits.cache_tokens
        self._is_idle = place.stage > 0  # The first stage encodes.
        self.recorder = Recorder(backend, self._trace, tokens, passes, place)

    def encode(
        self, encodings: Sequence[Encoding], executor: GraphExecutor
    ) -> list[Mismatch | None]:
        mismatches = []
        for batch in batches(encodings, self.recorder.max_tokens, self._limits.batch_items):
            step = StepShape(Kind.AUDIO, self._load(batch))
            mismatches.append(executor.run(step, partial(self._footprint, batch)))
        return mismatches

    def load_random(self, tokens: int, budget: int, writes: bool = True) -> tuple[int, Footprint]:
        """A made-up batch of about `tokens` within `budget`. Returns its live tokens too."""
        shape, rng = self._encoder.shape, np.random.default_rng(tokens)
        free_rows = random.Random(tokens).sample(range(self._limits.cache_tokens), tokens)
        batch: list[Encoding] = []
        while free_rows and len(batch) < self._limits.batch_items:
            frames = shape.item_frames
            while shape.tokens(frames) > len(free_rows):
                frames = frames * 2 // 3
            values = rng.standard_normal(frames * shape.frame_values, np.float32).tobytes()
            item = MediaItem(0, 1, shape.tokens(frames), values, b"", is_audio=True)
            targets = [free_rows.pop() for _ in range(item.tokens)]
            batch.append(Encoding(item, tuple(row if writes else NO_SLOT for row in targets)))
        return self._load(batch), self._footprint(batch)

    def _load(self, batch: Sequence[Encoding]) -> int:
        contents, frames = audio_layout.contents(self._encoder.shape, batch, self._clip_slots)
        self._step_buffer.upload(contents)
        self._backend.write(self._cells, from_float32(frames, self._cells.dtype))
        return sum(encoding.item.tokens for encoding in batch)

    def _trace(self, ops: Ops) -> None:
        views, convolutions = self._step_buffer.views, range(len(self._encoder.shape.strides))
        inputs = AudioInputs(
            self._cells,
            [
                Taps(views[f"sources {number}"], views[f"outputs {number}"])
                for number in convolutions
            ],
            views["places"],
            views["earlier"],
            views["item_offsets"],
            self._cross_caches,
            views["cross_slots"],
        )
        ops.scatter(self._encoder.forward(ops, inputs), views["cache_rows"], self._cache)
        self.launches, ops.launches = ops.launches, [] if self._is_idle else ops.launches

    def _footprint(self, batch: Sequence[Encoding]) -> Footprint:
        rows, count = [row for one in batch for row in one.cache_rows], self._limits.cache_tokens
        buffers = {"media cache row": self._cache} | {
            f"layer {layer}'s clip": cache.blocks
            for layer, cache in enumerate(self._cross_caches.values())
        }
        return Footprint(
            [
                State(name, one.joined(one.rows // count, None), rows)
                for name, one in buffers.items()
            ]
        )
