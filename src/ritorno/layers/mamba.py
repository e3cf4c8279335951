"""The Mamba-2 mixer: a short causal convolution, a selective scan and a gated norm."""

import math
from dataclasses import dataclass

from ritorno.backends.buffers import Buffer, ScanShape
from ritorno.backends.launches import Activation, ScanWeights
from ritorno.backends.ops import MAX_CONV_TAPS, MAX_HEAD_STATE_FLOATS, Ops
from ritorno.checkpoint.model_config import ModelConfig
from ritorno.core.errors import CheckpointError
from ritorno.layers.blueprint import Blueprint
from ritorno.layers.mlp import hidden_activation
from ritorno.layers.projection import Projection, RmsNorm
from ritorno.layers.step_inputs import Pass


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
    step_limits: tuple[float, float]
    """Applied in prefill and in decode alike. transformers leaves decode unclamped."""

    def __post_init__(self) -> None:
        if self.inner % self.heads or self.heads % self.groups:
            raise CheckpointError(
                f"{self.inner} Mamba channels do not divide into {self.heads} heads in "
                f"{self.groups} groups"
            )
        if not 2 <= self.taps <= MAX_CONV_TAPS:
            raise CheckpointError(
                f"the Mamba convolution has {self.taps} taps; it must have 2 to {MAX_CONV_TAPS}"
            )

    def scan(self, drafts: int) -> ScanShape:
        shape = ScanShape(
            self.heads, self.inner // self.heads, self.groups, self.state_size, drafts
        )
        if shape.head_floats > MAX_HEAD_STATE_FLOATS:
            raise CheckpointError(
                f"a Mamba head's state has {shape.head_floats:,} values; the limit is "
                f"{MAX_HEAD_STATE_FLOATS:,}"
            )
        return shape


def step_limits(config: ModelConfig) -> tuple[float, float]:
    low, high = config.get("time_step_limit", tuple[float, float], (0, math.inf))
    return low, high


def require_silu(config: ModelConfig) -> None:
    """For families whose convolution follows hidden_act."""
    if hidden_activation(config) is not Activation.SILU:
        raise CheckpointError("a hidden_act other than silu is not supported in Mamba layers")


class Mamba:
    def __init__(self, blueprint: Blueprint, name: str, spec: MambaSpec) -> None:
        weights, bias, scan = (
            blueprint.weights,
            spec.projection_bias,
            spec.scan(blueprint.draft_tokens),
        )
        channels = scan.input_columns
        self._widths = spec.inner, channels, spec.heads
        self._input = Projection(weights, {f"{name}.in_proj": sum(self._widths)}, spec.hidden, bias)
        self._taps = weights.taps(f"{name}.conv1d.weight", channels, spec.taps)
        self._conv_bias = (
            weights.vector({f"{name}.conv1d.bias": channels}) if spec.conv_bias else None
        )
        self._scan = ScanWeights(
            scan,
            step_bias=weights.vector({f"{name}.dt_bias": spec.heads}),
            log_rates=weights.vector({f"{name}.A_log": spec.heads}),
            skips=weights.vector({f"{name}.D": spec.heads}),
            step_limits=spec.step_limits,
        )
        self._norm = RmsNorm(weights, f"{name}.norm", spec.inner, spec.norm_epsilon, spec.groups)
        self.output = Projection(weights, {f"{name}.out_proj": spec.hidden}, spec.inner, bias)
        self._conv_state = blueprint.add_state((spec.taps - 1 + scan.drafts) * channels)
        self._scan_state = blueprint.add_state(scan.heads * scan.head_floats)

    def mix(self, ops: Ops, source: Buffer, current: Pass) -> Buffer:
        recurrence, states = current.step.recurrence, current.step.states
        gate, inputs, steps = self._input(ops, source).split_columns(*self._widths)
        inputs = ops.causal_conv(
            inputs, recurrence, states[self._conv_state], self._taps, self._conv_bias
        )
        scanned = ops.selective_scan(
            inputs, steps, recurrence, states[self._scan_state], self._scan
        )
        return self._norm(ops, scanned, gate)
