"""The short causal convolution of recurrent layers."""

from collections.abc import Sequence

from ritorno.checkpoint.tensors import Tensor
from ritorno.ir.buffers import Buffer
from ritorno.ir.ops import Ops
from ritorno.layers.blueprint import Blueprint
from ritorno.layers.step_inputs import StepInputs


class CausalConv:
    def __init__(
        self,
        blueprint: Blueprint,
        name: str | Sequence[str],
        channels: int,
        taps: int,
        bias: bool = False,
        dilation: int = 1,
    ) -> None:
        """With several names, each has an equal run of the channels."""
        weights, names = blueprint.weights, [name] if isinstance(name, str) else name
        kernels = (Tensor(f"{one}.weight", (channels // len(names), 1, taps)) for one in names)
        self._taps = weights.taps(*kernels, dilation=dilation)
        self._bias = weights.vector(Tensor(f"{name}.bias", (channels,))) if bias else None
        self._state = blueprint.add_state((self._taps.rows - 1 + blueprint.draft_tokens) * channels)

    def __call__(self, ops: Ops, source: Buffer, step: StepInputs) -> Buffer:
        return ops.causal_conv(source, *step.states[self._state], self._taps, self._bias)
