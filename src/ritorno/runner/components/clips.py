"""The cross-attention caches, which have a slot for each clip, and the words' alignment."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from ritorno.core.messages import Alignment
from ritorno.core.step import MEDIA, NO_SLOT, Chunk
from ritorno.devices.base.interface import Backend
from ritorno.ir.buffers import Buffer, DType, KVCache, Sequences
from ritorno.ir.host_arrays import as_float32
from ritorno.ir.ops import Ops
from ritorno.ir.ops.paged_attention import Visibility
from ritorno.layers.audio import AudioEncoder
from ritorno.layers.caches import CrossSpec
from ritorno.layers.step_inputs import Clips, StepInputs
from ritorno.runner.components.component import (
    BuiltModel,
    Component,
    Contents,
    Rows,
    Shared,
    Views,
    own_or_targets,
)
from ritorno.runner.components.kv_caches import own_heads
from ritorno.runner.costs import Costs
from ritorno.runner.step_buffer import Padding, Section
from ritorno.runner.step_layout import StepLayout


def _encoder_of(built: BuiltModel) -> AudioEncoder:
    assert built.model.audio_encoder
    return built.model.audio_encoder


class CrossCaches(Component):
    """A clip's blocks lie together, so the table of them never changes."""

    def __init__(self, shared: Shared, built: BuiltModel) -> None:
        super().__init__(shared, built)
        limits, backend = shared.limits, shared.backend
        assert limits.media
        self._keys, slots = _encoder_of(built).shape.token_rows, limits.media.cache_tokens
        self._table = backend.allocate(slots, limits.blocks_for(self._keys), DType.INT32)
        backend.write(self._table, np.arange(blocks := slots * self._table.columns, dtype=np.int32))

        def allocate(spec: CrossSpec) -> KVCache:
            shape, split = own_heads(spec.shape, built)
            cache = backend.allocate_cache(shape, blocks, limits.block_size, built.cache_dtype)
            return replace(cache, head_split=split)

        specs = built.blueprint.cross_caches
        self.cross_caches = own_or_targets(built, specs, shared.cross_caches, allocate)

    @staticmethod
    def costs(backend: Backend, built: BuiltModel, block_size: int) -> Costs:
        if built.borrows_caches:
            return Costs()
        shapes = (own_heads(spec.shape, built)[0] for spec in built.blueprint.cross_caches)
        each = (backend.cache_block_bytes(one, block_size, built.cache_dtype) for one in shapes)
        return Costs(clip_bytes=-(-_encoder_of(built).shape.token_rows // block_size) * sum(each))

    def cached(self) -> Sequence[tuple[int, Buffer]]:
        each = (cache.blocks for cache in self.cross_caches.values())
        return [(MEDIA, blocks.joined(self._table.columns, None)) for blocks in each]

    def sections(self) -> Mapping[str, Section]:
        per_sequence = Section(capacity=self._shared.sequences)
        return {"clip_slots": per_sequence, "clip_keys": per_sequence, "later_tokens": Section()}

    def contents(self, layout: StepLayout) -> Contents:
        """Attention takes a chunk for the end of its clip, and each token sees up to that end."""
        last_positions = layout.ends.repeat(np.diff(layout.query_offsets)) - 1
        return {
            "clip_slots": [chunk.clip_slot for chunk in layout.chunks],
            "clip_keys": [self._keys] * len(layout.chunks),
            "later_tokens": last_positions - layout.positions,
        }

    def before_model(self, ops: Ops, views: Views, step: StepInputs) -> None:
        slots, offsets, keys = (views[one] for one in ("clip_slots", "query_offsets", "clip_keys"))
        visible = Visibility(later_keys=views["later_tokens"], is_cross=True)
        step.clips = Clips(self.cross_caches, Sequences(slots, offsets, keys, self._table), visible)

    def context(self, chunks: Sequence[Chunk]) -> Rows:
        count, slots = self._table.columns, {chunk.clip_slot for chunk in chunks}
        blocks = [slot * count + block for slot in sorted(slots) for block in range(count)]
        return [(cache.blocks, blocks) for cache in self.cross_caches.values()]


class Alignments(Component):
    """The alignment heads' keys are in the media cache. Their queries are kept for one step."""

    def __init__(self, shared: Shared, built: BuiltModel) -> None:
        super().__init__(shared, built)
        rows, self._encoder = shared.limits.max_num_batched_tokens, _encoder_of(built)
        dtype = shared.backend.activation_dtype
        self._queries = shared.backend.allocate(rows, self._encoder.outputs, dtype)

    def sections(self) -> Mapping[str, Section]:
        return {"alignment_rows": Section(Padding.NO_SLOT)}

    def contents(self, layout: StepLayout) -> Contents:
        rows = np.full(len(layout.positions), NO_SLOT)
        rows[layout.output_tokens] = np.arange(len(layout.output_tokens))
        return {"alignment_rows": rows}

    def before_model(self, ops: Ops, views: Views, step: StepInputs) -> None:
        self._step = step

    def after_model(self, ops: Ops, views: Views, hidden: Buffer, outputs: Buffer) -> None:
        assert self._step.alignment_queries
        ops.scatter(self._step.alignment_queries, views["alignment_rows"], self._queries)

    def read(self, chunks: Sequence[Chunk]) -> Callable[[], dict[int, Alignment]]:
        """Start copying what the step's requests have asked for."""
        backend, cache, count = self._shared.backend, self._shared.media_cache, 0
        assert cache
        wanted, rows = {}, self._encoder.shape.token_rows
        for chunk in chunks:
            request = self._shared.tables.requests[chunk.row]
            for entry, position in enumerate(chunk.logit_positions, count):
                if request.wants_alignment:
                    clip = cache.slice(chunk.clip_slot * rows, (chunk.clip_slot + 1) * rows)
                    wanted[entry] = backend.read(clip) if position < len(request.prompt) else None
            count += len(chunk.logit_positions)
        if not wanted:
            return dict
        read_queries = backend.read(self._queries.slice(0, count))

        def collect() -> dict[int, Alignment]:
            queries = as_float32(read_queries(), cache.dtype)
            return {
                entry: Alignment(queries[entry], read and as_float32(read(), cache.dtype))
                for entry, read in wanted.items()
            }

        return collect
