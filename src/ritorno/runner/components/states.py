"""The recurrent states of a network's Mamba, delta rule and convolution layers."""

from collections.abc import Mapping, Sequence

from ritorno.core.limits import Limits
from ritorno.core.step import NO_SLOT, STATE, Chunk
from ritorno.devices.base.interface import Backend
from ritorno.graphs.self_check import State
from ritorno.ir.buffers import MOVE_WORDS, Buffer, DType, Recurrence
from ritorno.ir.ops import Ops
from ritorno.layers.caches import StateSpec
from ritorno.layers.step_inputs import StepInputs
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


class RecurrentStates(Component):
    def __init__(self, shared: Shared, built: BuiltModel) -> None:
        super().__init__(shared, built)
        slots = state_slots(built, shared.limits)
        if shared.lends_states:
            slots += shared.limits.max_num_seqs
        self.states = own_or_targets(
            built,
            built.blueprint.states,
            shared.states,
            lambda spec: shared.backend.allocate(
                slots * (spec not in built.elsewhere), spec.floats, DType.FLOAT32
            ),
        )

    @staticmethod
    def costs(backend: Backend, built: BuiltModel, block_size: int) -> Costs:
        own = [spec for spec in built.blueprint.states if spec not in built.elsewhere]
        nbytes = sum(spec.floats for spec in own) * DType.FLOAT32.itemsize
        if not built.is_drafter:
            return Costs(state_bytes=nbytes)
        return Costs(drafter_state_bytes=nbytes * (2 if built.catches_up else 1))

    def memory(self) -> Mapping[StateSpec, Buffer]:
        return self.states

    def cached(self) -> Sequence[tuple[int, Buffer]]:
        return [(STATE, slots) for slots in self.states.values()]

    def sections(self) -> Mapping[str, Section]:
        return {"state_moves": Section(Padding.NO_SLOT, MOVE_WORDS, self._shared.sequences)}

    def contents(self, layout: StepLayout) -> Contents:
        return {"state_moves": [word for chunk in layout.chunks for word in chunk.state]}

    def before_model(self, ops: Ops, views: Views, step: StepInputs) -> None:
        recurrence = Recurrence(views["state_moves"], views["query_offsets"])
        step.states = {spec: (recurrence, slots) for spec, slots in self.states.items()}

    def written(self, chunks: Sequence[Chunk]) -> list[State]:
        slots = {slot for one in chunks for slot in (one.state.target, one.state.snapshot)}
        return [
            State(f"recurrent state {number}'s slot", state, sorted(slots - {NO_SLOT}))
            for number, state in enumerate(self.states.values())
            if state.rows
        ]

    def context(self, chunks: Sequence[Chunk]) -> Rows:
        slots = sorted({chunk.state.source for chunk in chunks} - {NO_SLOT})
        return [(state, slots) for state in self.states.values() if state.rows]


def state_slots(built: BuiltModel, limits: Limits) -> int:
    """A drafter has a slot for each request, and a second one to draft on. A self-drafter has the
    target's slots, and drafts on some more after those."""
    if not built.blueprint.states:
        return 0
    return 2 * limits.max_num_seqs if built.catches_up else limits.state_slots
