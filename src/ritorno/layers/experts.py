"""A mixture of gated feed-forward experts, routed on the device."""

from dataclasses import dataclass

from ritorno.backends.buffers import Buffer, Matrix
from ritorno.backends.launches import Activation
from ritorno.backends.ops import MAX_EXPERTS, Ops
from ritorno.checkpoint.weights import Weights
from ritorno.core.errors import CheckpointError
from ritorno.layers.mlp import Mlp


@dataclass(frozen=True)
class ExpertsSpec:
    count: int
    choices: int
    hidden: int
    inner: int
    activation: Activation
    renormalize: bool
    least_share: float = 0

    def __post_init__(self) -> None:
        if not self.choices <= self.count <= MAX_EXPERTS:
            raise CheckpointError(
                f"a token takes {self.choices} of {self.count:,} experts; there must be at least "
                f"that many, and at most {MAX_EXPERTS:,}"
            )


@dataclass(frozen=True)
class Experts:
    spec: ExpertsSpec
    router: Matrix
    up: Matrix
    down: Matrix
    shared: Mlp | None = None
    """Every token takes it, with a weight of 1."""
    picking_bias: Buffer | None = None

    def __call__(self, ops: Ops, source: Buffer, residual: Buffer, scale: float = 1) -> Buffer:
        spec = self.spec
        if self.shared:
            residual = self.shared(ops, source, residual, scale)
        logits = ops.linear(source, self.router)
        routing = ops.route(
            logits, spec.choices, spec.renormalize, self.picking_bias, spec.least_share
        )
        inner = ops.grouped_linear(source, routing, self.up, spec.activation)
        outputs = ops.grouped_linear(inner, routing, self.down)
        return ops.combine_experts(outputs, routing, residual, scale)


def stacked_experts(
    weights: Weights, up: str, down: str, spec: ExpertsSpec
) -> tuple[Matrix, Matrix]:
    """From two tensors that each hold all the experts."""
    count, hidden, inner = spec.count, spec.hidden, spec.inner
    return (
        weights.experts({up: (count, 2 * inner, hidden)}, count, gated=True),
        weights.experts({down: (count, hidden, inner)}, count),
    )


def listed_experts(weights: Weights, name: str, spec: ExpertsSpec) -> tuple[Matrix, Matrix]:
    """From three tensors for each expert, or from the stacked form that transformers 5 can save."""
    if weights.has(f"{name}.gate_up_proj"):
        return stacked_experts(weights, f"{name}.gate_up_proj", f"{name}.down_proj", spec)
    experts = [f"{name}.{number}" for number in range(spec.count)]
    ups = [f"{expert}.{half}_proj.weight" for expert in experts for half in ("gate", "up")]
    downs = [f"{expert}.down_proj.weight" for expert in experts]
    return (
        weights.experts(dict.fromkeys(ups, (spec.inner, spec.hidden)), spec.count, gated=True),
        weights.experts(dict.fromkeys(downs, (spec.hidden, spec.inner)), spec.count),
    )
