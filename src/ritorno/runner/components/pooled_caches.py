"""The pooled keys of sparse and compressed attention. They have rows beside each block of the full
cache group, so they are shared and freed with its blocks."""

from collections.abc import Mapping, Sequence

import numpy as np

from ritorno.core.step import NO_SLOT, Chunk
from ritorno.devices.base.interface import Backend
from ritorno.graphs.self_check import State
from ritorno.ir.buffers import Buffer, PooledKeys
from ritorno.ir.host_arrays import HostArray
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
from ritorno.runner.components.media import grid_positions
from ritorno.runner.costs import Costs
from ritorno.runner.step_buffer import Padding, Section
from ritorno.runner.step_layout import StepLayout


class PooledCaches(Component):
    def __init__(self, shared: Shared, built: BuiltModel) -> None:
        super().__init__(shared, built)
        backend, limits = shared.backend, shared.limits
        self._group_sizes = sorted({spec.group_keys for spec in built.blueprint.pooled})

        def allocate(spec: PooledSpec) -> Buffer:
            rows = limits.num_blocks * self._block_rows(spec.group_keys)
            own_rows = rows * (spec not in built.elsewhere)
            return backend.allocate(own_rows, spec.size, backend.activation_dtype)

        self._keys = own_or_targets(built, built.blueprint.pooled, shared.pooled_keys, allocate)

    @staticmethod
    def costs(backend: Backend, built: BuiltModel, block_size: int) -> Costs:
        if built.borrows_caches:
            return Costs()
        own = [spec for spec in built.blueprint.pooled if spec not in built.elsewhere]
        values = sum(-(-block_size // spec.group_keys) * spec.size for spec in own)
        return Costs({None: values * backend.activation_dtype.itemsize})

    def memory(self) -> Mapping[PooledSpec, Buffer]:
        return self._keys

    def cached(self) -> Sequence[tuple[int, Buffer]]:
        return [(0, keys) for keys in self._in_blocks()]

    def sections(self) -> Mapping[str, Section]:
        slots = {f"slots of {size}": Section(Padding.NO_SLOT) for size in self._group_sizes}
        starts = Section(width=self._built.model.position_axes)
        return slots | {f"starts of {size}": starts for size in self._group_sizes}

    def contents(self, layout: StepLayout) -> Contents:
        slots = self._shared.tables.slots(None, layout.token_rows, layout.positions)
        blocks, offsets = np.divmod(slots, self._shared.limits.block_size)
        contents = {}
        for size in self._group_sizes:
            places, rows = layout.positions % size, blocks * self._block_rows(size)
            ends_group = (places == size - 1) & (slots != NO_SLOT)
            contents[f"slots of {size}"] = np.where(ends_group, rows + offsets // size, NO_SLOT)
            contents[f"starts of {size}"] = self._on_each_axis(layout, layout.positions - places)
        return contents

    def _on_each_axis(self, layout: StepLayout, starts: HostArray) -> HostArray:
        if (axes := self._built.model.position_axes) == 1:
            return starts
        positions = starts[:, None].repeat(axes, 1)
        for number, chunk in enumerate(layout.chunks):
            if images := self._shared.tables.requests[chunk.row].media:
                own = slice(*layout.query_offsets[number : number + 2])
                span = range(first := int(starts[own][0]), chunk.end)
                grid = np.reshape(grid_positions(images, span), (-1, axes))
                positions[own] = grid[starts[own] - first]
        return positions.ravel()

    def before_model(self, ops: Ops, views: Views, step: StepInputs) -> None:
        block_size, table = self._shared.limits.block_size, self._shared.tables.block_tables[None]
        for spec, rows in self._keys.items():
            keys = PooledKeys(rows, size := spec.group_keys, block_size, table)
            own = views[f"slots of {size}"], views[f"starts of {size}"]
            step.pooled[spec] = PooledCache(keys, *own)

    def written(self, chunks: Sequence[Chunk]) -> list[State]:
        blocks = self._shared.tables.written_blocks(None, chunks)
        return [State("block of pooled keys", keys, blocks) for keys in self._in_blocks()]

    def context(self, chunks: Sequence[Chunk]) -> Rows:
        blocks = self._shared.tables.context_blocks(None, chunks)
        return [(keys, blocks) for keys in self._in_blocks()]

    def _in_blocks(self) -> list[Buffer]:
        own = ((spec.group_keys, keys) for spec, keys in self._keys.items() if keys.rows)
        return [keys.joined(self._block_rows(size), None) for size, keys in own]

    def _block_rows(self, group_keys: int) -> int:
        return -(-self._shared.limits.block_size // group_keys)
