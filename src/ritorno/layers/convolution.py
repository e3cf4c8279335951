"""The short causal convolution of recurrent layers."""

from ritorno.checkpoint.tensors import Tensor
from ritorno.ir.buffers import Buffer
from ritorno.ir.ops import Ops
from ritorno.layers.blueprint import Blueprint
from ritorno.layers.step_inputs import StepInputs


class CausalConv:
    def __init__(
        self,
        blueprint: Blueprint,
        name: str,
        channels: int,
        taps: int,
        bias: bool = False,
        dilation: int = 1,
    ) -> None:
        weights = blueprint.weights
        kernel = Tensor(f"{name}.weight", (channels, 1, taps))
        self._taps = weights.taps(kernel, dilation)
        self._bias = weights.vector(Tensor(f"{name}.bias", (channels,))) if bias else None
        self._state = blueprint.add_state((self._taps.rows - 1 + blueprint.draft_tokens) * channels)

    def __call__(self, ops: Ops, source: Buffer, step: StepInputs) -> Buffer:
        return ops.causal_conv(source, *step.states[self._state], self._taps, self._bias)
