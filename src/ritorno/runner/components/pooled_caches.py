"""The pooled keys by which sparse attention picks what to read. They have a row for each group of
slots in the full cache group, so they are shared and freed with its blocks."""

from collections.abc import Mapping, Sequence

import numpy as np

from ritorno.core.step import NO_SLOT, Chunk
from ritorno.devices.base.interface import Backend
from ritorno.graphs.self_check import State
from ritorno.ir.buffers import Buffer, PooledKeys
from ritorno.ir.ops import Ops
from ritorno.layers.caches import PooledSpec
from ritorno.layers.step_inputs import PooledCache, StepInputs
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


class PooledCaches(Component):
    def __init__(self, shared: Shared, built: BuiltModel) -> None:
        super().__init__(shared, built)
        backend, limits = shared.backend, shared.limits
        (self._group_keys,) = {spec.group_keys for spec in built.blueprint.pooled}
        self._block_groups = limits.block_size // self._group_keys
        rows = limits.num_blocks * self._block_groups
        self._keys = own_or_targets(
            built,
            built.blueprint.pooled,
            shared.pooled_keys,
            lambda spec: backend.allocate(
                rows * (spec not in built.elsewhere), spec.size, backend.activation_dtype
            ),
        )

    @staticmethod
    def costs(backend: Backend, built: BuiltModel, block_size: int) -> Costs:
        if built.borrows_caches:
            return Costs()
        own = [spec for spec in built.blueprint.pooled if spec not in built.elsewhere]
        values = sum(block_size // spec.group_keys * spec.size for spec in own)
        return Costs({None: values * backend.activation_dtype.itemsize})

    def memory(self) -> Mapping[PooledSpec, Buffer]:
        return self._keys

    def cached(self) -> Sequence[tuple[int, Buffer]]:
        return [(0, keys) for keys in self._in_blocks()]

    def sections(self) -> Mapping[str, Section]:
        return {"pooled_slots": Section(Padding.NO_SLOT), "group_starts": Section()}

    def contents(self, layout: StepLayout) -> Contents:
        slots = self._shared.tables.slots(None, layout.token_rows, layout.positions)
        places = layout.positions % self._group_keys
        ends_group = places == self._group_keys - 1
        return {
            "pooled_slots": np.where(ends_group, slots // self._group_keys, NO_SLOT),
            "group_starts": layout.positions - places,
        }

    def before_model(self, ops: Ops, views: Views, step: StepInputs) -> None:
        block_size, table = self._shared.limits.block_size, self._shared.tables.block_tables[None]
        for spec, rows in self._keys.items():
            keys = PooledKeys(rows, self._group_keys, block_size, table)
            step.pooled[spec] = PooledCache(keys, views["pooled_slots"], views["group_starts"])

    def written(self, chunks: Sequence[Chunk]) -> list[State]:
        blocks = self._shared.tables.written_blocks(None, chunks)
        return [State("block of pooled keys", keys, blocks) for keys in self._in_blocks()]

    def context(self, chunks: Sequence[Chunk]) -> Rows:
        blocks = self._shared.tables.context_blocks(None, chunks)
        return [(keys, blocks) for keys in self._in_blocks()]

    def _in_blocks(self) -> list[Buffer]:
        return [keys.joined(self._block_groups, None) for keys in self._keys.values() if keys.rows]
