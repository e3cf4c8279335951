"""The paged caches of a network's attention layers."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ritorno.core.step import Chunk
from ritorno.devices.base.interface import Backend
from ritorno.graphs.self_check import State
from ritorno.ir.buffers import Buffer, CacheShape, KVCache, Sequences
from ritorno.ir.ops import Ops
from ritorno.ir.splits import Split
from ritorno.layers.caches import KvSpec
from ritorno.layers.step_inputs import PagedKv, StepInputs
from ritorno.runner.components.component import (
    BuiltModel,
    Component,
    Contents,
    Rows,
    Shared,
    Views,
    own_or_targets,
)
from ritorno.runner.costs import Costs
from ritorno.runner.step_buffer import Padding, Section
from ritorno.runner.step_layout import StepLayout


def _group_of(spec: KvSpec, built: BuiltModel) -> int | None:
    """A drafter with its own caches may have to catch up from any position, so it keeps even a
    window's past."""
    return None if built.catches_up else spec.window


def own_heads(shape: CacheShape, built: BuiltModel) -> tuple[CacheShape, Split | None]:
    if (group := built.place.group).size == 1:
        return shape, None
    split = Split.evenly(shape.heads, group.size)
    return replace(shape, heads=split.count(group.rank)), split


class KvCaches(Component):
    def __init__(self, shared: Shared, built: BuiltModel) -> None:
        super().__init__(shared, built)
        limits = shared.limits
        self._groups = {spec: _group_of(spec, built) for spec in built.blueprint.caches}
        self._slot_sections = {
            window: f"slots in group {window}" for window in self._groups.values()
        }

        def allocate(spec: KvSpec) -> KVCache:
            blocks = 0 if spec in built.elsewhere else limits.pool_blocks(self._groups[spec])
            shape, split = own_heads(spec.shape, built)
            cache = shared.backend.allocate_cache(
                shape, blocks, limits.block_size, built.cache_dtype
            )
            return replace(cache, head_split=split)

        self.caches = own_or_targets(built, built.blueprint.caches, shared.caches, allocate)

    @staticmethod
    def costs(backend: Backend, built: BuiltModel, block_size: int) -> Costs:
        block_bytes: Counter[int | None] = Counter()
        for spec in () if built.borrows_caches else built.blueprint.caches:
            shape, _ = own_heads(spec.shape, built)
            own = backend.cache_block_bytes(shape, block_size, built.cache_dtype)
            block_bytes[_group_of(spec, built)] += own * (spec not in built.elsewhere)
        return Costs(block_bytes)

    def memory(self) -> Mapping[KvSpec, Buffer]:
        return {spec: cache.blocks for spec, cache in self.caches.items()}

    def cached(self) -> Sequence[tuple[int, Buffer]]:
        return [(window or 0, self.caches[spec].blocks) for spec, window in self._groups.items()]

    def sections(self) -> Mapping[str, Section]:
        per_sequence = Section(capacity=self._shared.sequences)
        slots = dict.fromkeys(self._slot_sections.values(), Section(Padding.NO_SLOT))
        sections = {"table_rows": per_sequence, "context_lengths": per_sequence, **slots}
        if self._built.blueprint.has_shared_caches:
            offsets = Section(Padding.REPEAT_LAST, capacity=lambda n: self._shared.sequences(n) + 1)
            sections |= {"output_offsets": offsets, "output_ends": per_sequence}
        return sections

    def contents(self, layout: StepLayout) -> Contents:
        contents = {"table_rows": layout.rows, "context_lengths": layout.ends}
        contents |= {"output_offsets": layout.output_offsets, "output_ends": layout.output_ends}
        for window, name in self._slot_sections.items():
            contents[name] = self._shared.tables.slots(window, layout.token_rows, layout.positions)
        return contents

    def before_model(self, ops: Ops, views: Views, step: StepInputs) -> None:
        rows, sequences = views["table_rows"], {}
        for window, table in self._shared.tables.block_tables.items():
            # With these, layers that store nothing can skip the tokens that nobody samples from.
            of_outputs = None
            if "output_ends" in views:
                of_outputs = Sequences(rows, views["output_offsets"], views["output_ends"], table)
            layout = views["query_offsets"], views["context_lengths"]
            sequences[window] = Sequences(rows, *layout, table, of_outputs)
        for spec, window in self._groups.items():
            slots = views[self._slot_sections[window]]
            step.caches[spec] = PagedKv(self.caches[spec], slots, sequences[window])

    def written(self, chunks: Sequence[Chunk]) -> list[State]:
        blocks = self._shared.tables.written_blocks
        return [
            State(f"layer {layer}'s KV block", self.caches[spec].blocks, blocks(window, chunks))
            for layer, (spec, window) in enumerate(self._groups.items())
            if self.caches[spec].blocks.rows
        ]

    def context(self, chunks: Sequence[Chunk]) -> Rows:
        blocks = self._shared.tables.context_blocks
        return [
            (self.caches[spec].blocks, blocks(window, chunks))
            for spec, window in self._groups.items()
            if self.caches[spec].blocks.rows
        ]
