"""Tells each token's linear layers which adapter slot is its own, and fills the slots."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ritorno.core.messages import Adapter
from ritorno.ir.buffers import DType
from ritorno.ir.ops import Ops
from ritorno.layers.step_inputs import StepInputs
from ritorno.runner.components.component import BuiltModel, Component, Contents, Shared, Views
from ritorno.runner.step_buffer import Section
from ritorno.runner.step_layout import StepLayout


class Adapters(Component):
    """A graph reads the slots from the step buffer, so no adapter needs a graph of its own."""

    def __init__(self, shared: Shared, built: BuiltModel) -> None:
        super().__init__(shared, built)
        self._sites = built.blueprint.weights.adapter_sites
        self._slot_of_row = np.zeros(shared.limits.max_num_seqs + 1, np.float32)
        self._loaded: dict[int, bytes] = {}

    def sections(self) -> Mapping[str, Section]:
        outputs = Section(capacity=self._shared.limits.logit_rows)
        return {"adapter_slots": Section(), "output_adapter_slots": outputs}

    def contents(self, layout: StepLayout) -> Contents:
        for chunk in layout.chunks:
            if admission := chunk.admission:
                self._slot_of_row[chunk.row] = admission.adapter_slot
                if admission.request.adapter:
                    self._load(admission.request.adapter, admission.adapter_slot)
        slots = self._slot_of_row.view(np.int32)
        return {
            "adapter_slots": slots[layout.token_rows],
            "output_adapter_slots": slots[layout.output_rows],
        }

    def before_model(self, ops: Ops, views: Views, step: StepInputs) -> None:
        # As floats, they can be gathered with the activations when a pass drops unused rows.
        ops.adapter_slots = replace(views["adapter_slots"], dtype=DType.FLOAT32)

    def _load(self, adapter: Adapter, slot: int) -> None:
        if self._loaded.get(slot) == adapter.load_id:
            return
        self._loaded.pop(slot, None)  # An interrupt may leave it half written.
        for site, rows in zip(self._sites, adapter.rows, strict=True):
            self._shared.backend.write(site.slots.parts, rows.parts, slot)
            if len(rows.weights):
                self._shared.backend.write(site.slots.weights, rows.weights, slot)
        self._loaded[slot] = adapter.load_id
