"""What the runner needs of a model."""

from collections.abc import Sequence
from typing import Protocol

from ritorno.backends.buffers import Buffer, CacheShape, KVCache
from ritorno.backends.ops import Ops
from ritorno.layers.step_inputs import StepInputs


class Model(Protocol):
    vocab_size: int
    max_positions: int
    cache_shapes: list[CacheShape]

    def forward(self, ops: Ops, step: StepInputs, caches: Sequence[KVCache]) -> Buffer:
        """The final hidden states of `step.output_rows`. There is a cache for each shape."""

    def logits(self, ops: Ops, hidden: Buffer) -> Buffer: ...
