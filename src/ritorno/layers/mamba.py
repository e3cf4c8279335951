"""The Mamba-2 mixer: a short causal convolution, a selective scan and a gated norm."""

from dataclasses import dataclass

from ritorno.checkpoint.model_config import Config
from ritorno.checkpoint.tensors import Tensor
from ritorno.core.speculation import MAX_DRAFT_TOKENS
from ritorno.ir.buffers import Buffer, ScanShape
from ritorno.ir.launch import Activation
from ritorno.ir.ops import Ops
from ritorno.ir.ops.recurrent import MAX_HEAD_STATE_FLOATS
from ritorno.ir.ops.selective_scan import ScanWeights
from ritorno.layers.blueprint import Blueprint
from ritorno.layers.convolution import CausalConv
from ritorno.layers.linear import linear
from ritorno.layers.norms import RmsNorm
from ritorno.layers.step_inputs import StepInputs


@dataclass(frozen=True)
class MambaSpec:
    hidden: int
    inner: int
    heads: int
    groups: int
    state_size: int
    taps: int
    conv_bias: bool
    projection_bias: bool
    norm_epsilon: float
    dt_limits: tuple[float, float]
    """Applied in prefill and in decode alike. transformers leaves decode unclamped."""

    def scan(self, drafts: int) -> ScanShape:
        return ScanShape(self.heads, self.inner // self.heads, self.groups, self.state_size, drafts)

    def check(self, config: Config, heads_key: str, groups_key: str, state_key: str) -> None:
        """Each family has its own keys for these three settings."""
        config.require(
            not self.inner % self.heads, heads_key, f"it must divide {self.inner} channels"
        )
        config.require(
            not self.heads % self.groups, groups_key, f"it must divide {self.heads} heads"
        )
        config.require(
            self.scan(MAX_DRAFT_TOKENS).head_floats <= MAX_HEAD_STATE_FLOATS,
            state_key,
            f"a head's state may have {MAX_HEAD_STATE_FLOATS:,} values at most",
        )


class Mamba:
    def __init__(self, blueprint: Blueprint, name: str, spec: MambaSpec) -> None:
        weights, bias = blueprint.weights, spec.projection_bias
        scan = spec.scan(blueprint.draft_tokens)
        channels = scan.input_columns
        self._widths = spec.inner, channels, spec.heads
        self._input = linear(weights, {f"{name}.in_proj": sum(self._widths)}, spec.hidden, bias)
        self._conv = CausalConv(blueprint, f"{name}.conv1d", channels, spec.taps, spec.conv_bias)
        dt_bias, a_log, skip_weights = (
            weights.vector(Tensor(f"{name}.{part}", (spec.heads,)))
            for part in ("dt_bias", "A_log", "D")
        )
        self._scan = ScanWeights(scan, dt_bias, a_log, skip_weights, spec.dt_limits)
        self._state = blueprint.add_state(
            blueprint.add_heads(scan.groups, scan.heads) * scan.head_floats
        )
        self._norm = RmsNorm(weights, f"{name}.norm", spec.inner, spec.norm_epsilon)
        self._output = linear(weights, {f"{name}.out_proj": spec.hidden}, spec.inner, bias)

    def __call__(
        self, ops: Ops, source: Buffer, step: StepInputs, angles: Buffer | None = None
    ) -> Buffer:
        gate, inputs, dt = self._input(ops, source).split_columns(*self._widths)
        inputs = ops.activate(self._conv(ops, inputs, step), Activation.SILU)
        scanned = ops.selective_scan(inputs, dt, *step.states[self._state], self._scan)
        gated = ops.multiply(scanned, ops.activate(gate, Activation.SILU))
        return self._output(ops, self._norm(ops, gated, self._scan.shape.groups))
