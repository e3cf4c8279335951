"""The cache of hidden states, which a target fills and its draft head reads.

It has a row for each slot of the full cache group, so the head can catch up at any time.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from ritorno.core.step import Chunk
from ritorno.devices.base.interface import Backend
from ritorno.graphs.self_check import State
from ritorno.ir.buffers import Buffer
from ritorno.ir.host_arrays import HostArray
from ritorno.ir.ops import Ops
from ritorno.layers.draft_heads import DraftHead
from ritorno.layers.step_inputs import StepInputs
from ritorno.runner.components.component import BuiltModel, Component, Contents, Rows, Shared, Views
from ritorno.runner.costs import Costs
from ritorno.runner.step_buffer import Padding, Section
from ritorno.runner.step_layout import StepLayout


class _HiddenStates(Component):
    def written(self, chunks: Sequence[Chunk]) -> list[State]:
        blocks = self._shared.tables.written_blocks(None, chunks)
        return [State("block of hidden states", self._in_blocks, blocks)]

    def cached(self) -> Sequence[tuple[int, Buffer]]:
        return [(0, self._in_blocks)]

    def context(self, chunks: Sequence[Chunk]) -> Rows:
        return [(self._in_blocks, self._shared.tables.context_blocks(None, chunks))]

    def _slots(self, rows: HostArray, positions: HostArray) -> HostArray:
        return self._shared.tables.slots(None, rows, positions)

    @property
    def _cache(self) -> Buffer:
        assert self._shared.hidden_cache
        return self._shared.hidden_cache

    @property
    def _in_blocks(self) -> Buffer:
        return self._cache.joined(self._shared.limits.block_size, None)


class HiddenStateWriter(_HiddenStates):
    def __init__(self, shared: Shared, built: BuiltModel) -> None:
        super().__init__(shared, built)
        backend, slots = shared.backend, shared.limits.num_blocks * shared.limits.block_size
        head = shared.drafter and shared.drafter.model
        assert isinstance(head, DraftHead)
        self._head = head
        shared.hidden_cache = backend.allocate(slots, head.state_size, backend.activation_dtype)

    def sections(self) -> Mapping[str, Section]:
        return {"hidden_slots": Section(Padding.NO_SLOT)}

    def contents(self, layout: StepLayout) -> Contents:
        return {"hidden_slots": self._slots(layout.token_rows, layout.positions)}

    def before_model(self, ops: Ops, views: Views, step: StepInputs) -> None:
        self._taps = step.taps

    def after_model(self, ops: Ops, views: Views, hidden: Buffer, outputs: Buffer) -> None:
        states = self._head.read_target(ops, self._taps, hidden)
        ops.scatter(states, views["hidden_slots"], self._cache)


class HiddenStateReader(_HiddenStates):
    @staticmethod
    def costs(backend: Backend, built: BuiltModel, block_size: int) -> Costs:
        assert isinstance(built.model, DraftHead)
        state_bytes = built.model.state_size * backend.activation_dtype.itemsize
        return Costs({None: block_size * state_bytes})

    def sections(self) -> Mapping[str, Section]:
        outputs = Section(Padding.NO_SLOT, capacity=self._shared.limits.logit_rows)
        return {"hidden_slots": outputs, "previous_slots": Section()}

    def contents(self, layout: StepLayout) -> Contents:
        previous = self._slots(layout.token_rows, layout.positions - 1)
        return {
            "previous_slots": previous.clip(min=0),  # A warm-up has no slots.
            "hidden_slots": self._slots(layout.output_rows, layout.output_positions),
        }

    def before_model(self, ops: Ops, views: Views, step: StepInputs) -> None:
        step.previous_hidden = ops.gather(self._cache, views["previous_slots"])

    def after_model(self, ops: Ops, views: Views, hidden: Buffer, outputs: Buffer) -> None:
        # It stands in for the target's in the next draft, until the target writes over it.
        assert isinstance(self._built.model, DraftHead)
        guessed = self._built.model.guess_state(ops, outputs)
        ops.scatter(guessed, views["hidden_slots"], self._cache)


class AnchoredPositions(Component):
    """Every pass of the drafter stands at the last certain token, and sees the keys before it."""

    def sections(self) -> Mapping[str, Section]:
        return {"anchors": Section()}

    def contents(self, layout: StepLayout) -> Contents:
        # A made-up step has no anchors.
        anchors = np.array([one.drafter_start or one.end for one in layout.chunks], np.int32)
        each_token = anchors.repeat(np.diff(layout.query_offsets))
        return {"anchors": each_token, "context_lengths": anchors, "output_ends": anchors}

    def before_model(self, ops: Ops, views: Views, step: StepInputs) -> None:
        step.positions = views["anchors"]
