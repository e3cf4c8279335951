"""What the runner needs of a model."""

from typing import Protocol

from ritorno.backends.buffers import Buffer
from ritorno.backends.ops import Ops
from ritorno.layers.step_inputs import StepInputs
from ritorno.layers.vision import VisionEncoder


class Model(Protocol):
    vocab_size: int
    hidden_size: int
    max_positions: int
    position_axes: int
    encoder: VisionEncoder | None

    def forward(self, ops: Ops, step: StepInputs) -> Buffer:
        """The final hidden states of `step.output_rows`."""

    def logits(self, ops: Ops, hidden: Buffer) -> Buffer: ...
