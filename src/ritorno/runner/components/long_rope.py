"""LongRoPE turns all of a sequence by its short factors, or all of it by its long ones."""

from collections.abc import Mapping

import numpy as np

from ritorno.ir.ops import Ops
from ritorno.layers.step_inputs import StepInputs
from ritorno.runner.components.component import Component, Contents, Views
from ritorno.runner.step_buffer import Section
from ritorno.runner.step_layout import StepLayout


class LongRopePositions(Component):
    """A sequence that outgrows the short factors is admitted again by the scheduler."""

    def sections(self) -> Mapping[str, Section]:
        return {"long_rope_positions": Section(width=2)}

    def contents(self, layout: StepLayout) -> Contents:
        lengths = self._shared.tables.admitted_lengths[layout.token_rows]
        is_long = lengths > (self._built.blueprint.short_rope_length or 0)
        both = np.stack([layout.positions * ~is_long, layout.positions * is_long], axis=1)
        return {"long_rope_positions": both.ravel()}

    def before_model(self, ops: Ops, views: Views, step: StepInputs) -> None:
        step.long_rope_positions = views["long_rope_positions"]
