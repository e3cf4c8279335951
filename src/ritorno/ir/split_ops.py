"""Records one rank's part of a step, from the same calls that record the whole.

Layers see only whole buffers. Where a rank has computed a part of one, the collective that makes it
whole is recorded just before the first launch that reads it. An op that takes each head or each
column alone goes on with the part instead, so a usual layer needs four collectives. Any op that is
not listed here runs whole on every rank.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from ritorno.ir.buffers import (
    Buffer,
    DType,
    KVCache,
    Matrix,
    Recurrence,
    RowTable,
    Sequences,
    Storage,
)
from ritorno.ir.host_arrays import HostArray
from ritorno.ir.launch import Activation, Launch
from ritorno.ir.ops import Ops
from ritorno.ir.ops.all_gather import AllGather
from ritorno.ir.ops.clamped_glu import Clamping
from ritorno.ir.ops.delta_rule import DeltaWeights
from ritorno.ir.ops.gather_owned import GatherOwned, Owners
from ritorno.ir.ops.own_indices import OwnIndices
from ritorno.ir.ops.paged_attention import CAUSAL, Visibility
from ritorno.ir.ops.rope import Rotation
from ritorno.ir.ops.segment_attention import ANY_DISTANCE, Distances
from ritorno.ir.ops.selective_scan import ScanWeights
from ritorno.ir.splits import Channel, Split, split_heads

CutWeights = Callable[[Buffer, HostArray], Buffer]
"""Copies the columns of a vector of weights that a mask picks."""


class _Part(NamedTuple):
    own: Buffer
    split: Split


class SplitOps(Ops):
    """Whether a collective is recorded must never depend on which rank this is."""

    def __init__(self, activation_dtype: DType, channel: Channel, cut_weights: CutWeights) -> None:
        super().__init__(activation_dtype)
        self._channel, self._rank, self._cut_weights = channel, channel.rank, cut_weights
        self._collectives: dict[Storage, AllGather | GatherOwned] = {}
        self._unrecorded: set[Storage] = set()
        self._own_routings: dict[Buffer, Buffer] = {}

    def emit(self, launch: Launch) -> Buffer:
        for buffer in launch.inputs():
            if buffer.storage in self._unrecorded:
                self._unrecorded.remove(buffer.storage)
                super().emit(self._collectives[buffer.storage])
        return super().emit(launch)

    # Ops whose weights or states are split.

    def linear(self, source: Buffer, weight: Matrix, bias: Buffer | None = None) -> Buffer:
        if not (split := weight.output_split):
            return super().linear(source, weight, bias)
        return self._whole(super().linear(source, weight, bias and self._own(bias, split)), split)

    def grouped_linear(
        self, source: Buffer, routing: Buffer | None, weight: Matrix, bias: Buffer | None = None
    ) -> Buffer:
        choices = routing.columns // 2 if routing else weight.whole_experts
        if split := weight.output_split:
            bias = bias and self._own(bias, split.repeated(weight.whole_experts))
            own = super().grouped_linear(source, routing, weight, bias)
            return self._whole(own, split.repeated(choices))
        if not (experts := weight.expert_split):
            return super().grouped_linear(source, routing, weight, bias)
        outputs = experts.scaled(weight.stored_rows)
        bias = bias and self._own(bias, outputs)
        if not routing:
            if source.columns != weight.inputs:
                source = self._own(source, experts.scaled(weight.inputs))
            return self._whole(super().grouped_linear(source, None, weight, bias), outputs)
        if routing not in self._own_routings:
            self._own_routings[routing] = self._own_indices(routing, experts, otherwise=-1)
        owners, owned = Owners(routing, choices, experts), self._owned(source)
        source = owned.source if owned and owned.owners == owners else source
        own = super().grouped_linear(source, self._own_routings[routing], weight, bias)
        return self._from_owners(own, owners)

    def embed(self, tokens: Buffer, table: Matrix) -> Buffer:
        return self.table_rows(tokens, table)

    def table_rows(self, indices: Buffer, table: RowTable | Matrix) -> Buffer:
        if not (isinstance(table, Matrix) and (split := table.output_split)):
            return super().table_rows(indices, table)
        own = super().table_rows(self._own_indices(indices, split, otherwise=0), table)
        return self._from_owners(own, Owners(indices, indices.columns, split))

    def store_kv(self, keys: Buffer, values: Buffer | None, slots: Buffer, cache: KVCache) -> None:
        assert cache.head_split
        keys = self._own(keys, cache.head_split.scaled(cache.shape.key_size))
        values = values and self._own(values, cache.head_split.scaled(cache.shape.value_size))
        super().store_kv(keys, values, slots, cache)

    def paged_attention(
        self,
        queries: Buffer,
        sequences: Sequences,
        cache: KVCache,
        scale: float,
        visible: Visibility = CAUSAL,
        sinks: Buffer | None = None,
        cap: float = 0,
    ) -> Buffer:
        assert cache.head_split
        _, heads = self._heads(cache.head_split.width, queries.columns // cache.shape.key_size)
        queries = self._own(queries, heads.scaled(cache.shape.key_size))
        sinks = sinks and self._own(sinks, heads)
        if (selected := visible.selected) and selected.sets > 1:
            words = cache.head_split.scaled(selected.bits.columns // selected.sets)
            own_bits = replace(selected, bits=self._own(selected.bits, words))
            visible = replace(visible, selected=replace(own_bits, sets=cache.shape.heads))
        own = super().paged_attention(queries, sequences, cache, scale, visible, sinks, cap)
        return self._whole(own, heads.scaled(cache.shape.value_size))

    def segment_attention(
        self,
        projected: Buffer,
        angles: Buffer | None,
        offsets: Buffer,
        heads: int,
        precision: DType,
        distances: Distances = ANY_DISTANCE,
    ) -> Buffer:
        by_head, _ = self._heads(heads, heads)
        split = by_head.scaled(projected.columns // (3 * heads))
        if biases := distances.biases:
            own_biases = self._own(biases, by_head.repeated(biases.columns // heads))
            distances = replace(distances, biases=own_biases)
        projected, count = self._own(projected, split.repeated(3)), by_head.count(self._rank)
        own = super().segment_attention(projected, angles, offsets, count, precision, distances)
        return self._whole(own, split)

    def selective_scan(
        self,
        source: Buffer,
        dt: Buffer,
        recurrence: Recurrence,
        state: Buffer,
        weights: ScanWeights,
    ) -> Buffer:
        shape = weights.shape
        groups, heads = self._heads(shape.groups, shape.heads)
        outputs, each_group = heads.scaled(shape.head_size), groups.scaled(shape.state_size)
        source = self._own(source, Split.joined([outputs, each_group, each_group]))
        dt, dt_bias, a_log, skip_weights = (
            self._own(one, heads)
            for one in (dt, weights.dt_bias, weights.a_log, weights.skip_weights)
        )
        shape = replace(shape, heads=heads.count(self._rank), groups=groups.count(self._rank))
        weights = ScanWeights(shape, dt_bias, a_log, skip_weights, weights.dt_limits)
        return self._whole(super().selective_scan(source, dt, recurrence, state, weights), outputs)

    def delta_rule(
        self,
        source: Buffer,
        a: Buffer,
        b: Buffer,
        recurrence: Recurrence,
        state: Buffer,
        weights: DeltaWeights,
    ) -> Buffer:
        shape, rank = weights.shape, self._rank
        key_heads, heads = self._heads(shape.key_heads, shape.value_heads)
        keys, outputs = key_heads.scaled(shape.key_size), heads.scaled(shape.value_size)
        source = self._own(source, Split.joined([keys, keys, outputs]))
        b, a_log = (self._own(one, heads) for one in (b, weights.a_log))
        decays = heads.scaled(shape.head_decays)
        a, dt_bias = (self._own(one, decays) for one in (a, weights.dt_bias))
        shape = replace(shape, key_heads=key_heads.count(rank), value_heads=heads.count(rank))
        weights = DeltaWeights(shape, dt_bias, a_log, weights.decay_floor)
        return self._whole(super().delta_rule(source, a, b, recurrence, state, weights), outputs)

    # Ops that can go on with a part.

    def activate(self, source: Buffer, activation: Activation) -> Buffer:
        if owned := self._owned(source):
            return self._from_owners(super().activate(owned.source, activation), owned.owners)
        if part := self._ungathered(source):
            return self._whole(super().activate(part.own, activation), part.split)
        return super().activate(source, activation)

    def glu(self, source: Buffer, activation: Activation, groups: int = 1) -> Buffer:
        return self._gated(source, groups, lambda one: Ops.glu(self, one, activation, groups))

    def clamped_glu(self, source: Buffer, clamping: Clamping, groups: int = 1) -> Buffer:
        return self._gated(source, groups, lambda one: Ops.clamped_glu(self, one, clamping, groups))

    def multiply(self, source: Buffer, factor: Buffer) -> Buffer:
        owned, other = self._owned(source), self._owned(factor)
        if owned and other and owned.owners == other.owners and source.columns == factor.columns:
            return self._from_owners(super().multiply(owned.source, other.source), owned.owners)
        part, factors = self._ungathered(source), self._ungathered(factor)
        if part and factors and part.split == factors.split:
            return self._whole(super().multiply(part.own, factors.own), part.split)
        return super().multiply(source, factor)

    def combine_experts(self, source: Buffer, routing: Buffer) -> Buffer:
        part = self._ungathered(source)
        if part and (split := _repeating(part.split, routing.columns // 2)):
            return self._whole(super().combine_experts(part.own, routing), split)
        return super().combine_experts(source, routing)

    def rope(self, source: Buffer, rotation: Rotation, head_size: int) -> Buffer:
        if (part := self._ungathered(source)) and part.split.in_units(head_size):
            return self._whole(super().rope(part.own, rotation, head_size), part.split)
        return super().rope(source, rotation, head_size)

    def rms_norm(self, source: Buffer, weight: Buffer, epsilon: float, groups: int = 1) -> Buffer:
        part = self._ungathered(source)
        if not (part and (by_group := part.split.in_units(source.columns // groups))):
            return super().rms_norm(source, weight, epsilon, groups)
        if weight.columns == source.columns:
            weight = self._own(weight, part.split)
        own = super().rms_norm(part.own, weight, epsilon, by_group.count(self._rank))
        return self._whole(own, part.split)

    def concatenate(self, left: Buffer, right: Buffer, groups: int = 1) -> Buffer:
        if (first := self._ungathered(left)) and (second := self._ungathered(right)):
            if groups == 1:
                split = Split.joined([first.split, second.split])
                return self._whole(super().concatenate(first.own, second.own), split)
            by_group = first.split.in_units(left.columns // groups)
            if by_group and by_group == second.split.in_units(right.columns // groups):
                own = super().concatenate(first.own, second.own, by_group.count(self._rank))
                return self._whole(own, by_group.scaled((left.columns + right.columns) // groups))
        return super().concatenate(left, right, groups)

    def _gated(self, source: Buffer, groups: int, gate: Callable[[Buffer], Buffer]) -> Buffer:
        if (owned := self._owned(source)) and owned.owners.choices == groups:
            return self._from_owners(gate(owned.source), owned.owners)
        if (part := self._ungathered(source)) and (half := _repeating(part.split, 2 * groups)):
            return self._whole(gate(part.own), half.repeated(groups))
        return gate(source)

    # From parts to whole buffers, and back.

    def _whole(self, own: Buffer, split: Split) -> Buffer:
        return self._postpone(AllGather(self.like(own, split.width), own, split, self._channel))

    def _from_owners(self, own: Buffer, owners: Owners) -> Buffer:
        return self._postpone(GatherOwned(self.like(own), own, owners, self._channel))

    def _postpone(self, collective: AllGather | GatherOwned) -> Buffer:
        self._collectives[collective.out.storage] = collective
        self._unrecorded.add(collective.out.storage)
        return collective.out

    def _own(self, whole: Buffer, split: Split) -> Buffer:
        """Return this rank's columns of some activations, or of a vector of weights."""
        if not whole.live:
            return self._cut_weights(whole, split.mask(self._rank))
        if (part := self._part_of(whole)) and part.split == split:
            return part.own
        runs = (_columns(whole, run.start, len(run)) for run in split.runs[self._rank])
        return functools.reduce(super().concatenate, runs)

    def _own_indices(self, indices: Buffer, split: Split, otherwise: int) -> Buffer:
        (own,), out = split.runs[self._rank], self.temporary(indices, indices.columns, DType.INT32)
        return self.emit(OwnIndices(out, indices, own, split.width, otherwise))

    def _part_of(self, view: Buffer) -> _Part | None:
        """Find this rank's share of some columns of a gathered buffer, if every rank has one."""
        gather = self._collectives.get(view.storage)
        if not isinstance(gather, AllGather):
            return None
        if view is (whole := gather.out):
            return _Part(gather.source, gather.split)
        if view.live is not whole.live or (view.rows, view.stride) != (whole.rows, whole.stride):
            return None
        start = view.offset_bytes // view.dtype.itemsize
        if not all((split := gather.split.window(start, start + view.columns)).runs):
            return None
        skipped = gather.split.window(0, start).count(self._rank)
        return _Part(_columns(gather.source, skipped, split.count(self._rank)), split)

    def _ungathered(self, view: Buffer) -> _Part | None:
        """Once a buffer has been gathered, going on with its part would cost another collective."""
        return self._part_of(view) if view.storage in self._unrecorded else None

    def _owned(self, buffer: Buffer) -> GatherOwned | None:
        gather = self._collectives.get(buffer.storage)
        return gather if isinstance(gather, GatherOwned) and gather.out is buffer else None

    def _heads(self, groups: int, heads: int) -> tuple[Split, Split]:
        return split_heads(groups, heads, self._channel.size)


def _columns(buffer: Buffer, start: int, count: int) -> Buffer:
    return buffer.split_columns(start, count, buffer.columns - start - count)[1]


def _repeating(split: Split, times: int) -> Split | None:
    """Return the split of each of so many equal groups of columns, if they all have the same."""
    first = split.window(0, split.width // times)
    return first if first.repeated(times) == split else None
