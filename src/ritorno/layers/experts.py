"""A mixture of feed-forward experts, routed on the device."""

from dataclasses import dataclass
from typing import Literal

from ritorno.checkpoint.model_config import Config, Positive, Size
from ritorno.checkpoint.specs import MatrixSpec
from ritorno.checkpoint.tensors import Tensor
from ritorno.checkpoint.weights import Weights
from ritorno.ir.buffers import Buffer, DType
from ritorno.ir.launch import Activation
from ritorno.ir.ops import Ops
from ritorno.ir.ops.route import RouterSpec
from ritorno.layers.configs import ExpertCount
from ritorno.layers.linear import Linear, exact_linear


@dataclass(frozen=True)
class ExpertsSpec:
    count: int
    hidden: int
    inner: int
    activation: Activation
    gated: bool = True


@dataclass(frozen=True)
class Router:
    logits: Linear
    spec: RouterSpec
    picking_bias: Buffer | None = None
    scales: Buffer | None = None

    def __call__(self, ops: Ops, source: Buffer) -> Buffer:
        return ops.route(self.logits(ops, source), self.spec, self.picking_bias, self.scales)


class ExpertMlps:
    def __init__(self, weights: Weights, name: str, spec: ExpertsSpec) -> None:
        """Each expert has its own tensors, or else two stack them all, in either orientation."""
        count, hidden, inner, parts = spec.count, spec.hidden, spec.inner, ["up"]
        if spec.gated:
            parts = ["gate", "up"]
        up = Tensor(f"{name}.{'_'.join(parts)}_proj", (count, len(parts) * inner, hidden))
        down = Tensor(f"{name}.down_proj", (count, hidden, inner))
        ups, downs = [up], [down]
        if not weights.has(up.name):
            experts = [f"{name}.{number}" for number in range(count)]
            halves = [f"{expert}.{part}_proj" for expert in experts for part in parts]
            ups = [Tensor(f"{half}.weight", (inner, hidden)) for half in halves]
            downs = [Tensor(f"{expert}.down_proj.weight", (hidden, inner)) for expert in experts]
        elif any(
            weights.shape_of(one.name) == _swapped(one).shape != one.shape for one in (up, down)
        ):
            ups, downs = [_swapped(up)], [_swapped(down)]
        self._gate = None
        if spec.gated and len(weights.alike(ups[:2])) > 1:
            self._gate, ups = weights.matrix(MatrixSpec(tuple(ups[::2]), experts=count)), ups[1::2]
        self._up = weights.matrix(MatrixSpec(tuple(ups), spec.gated and not self._gate, count))
        self._down = weights.matrix(MatrixSpec(tuple(downs), experts=count))
        self._spec = spec

    def __call__(self, ops: Ops, source: Buffer, routing: Buffer) -> Buffer:
        inner, activation = ops.grouped_linear(source, routing, self._up), self._spec.activation
        if self._gate:
            gate = ops.activate(ops.grouped_linear(source, routing, self._gate), activation)
            inner = ops.multiply(gate, inner)
        elif self._spec.gated:
            inner = ops.glu(inner, activation, groups=routing.columns // 2)
        else:
            inner = ops.activate(inner, activation)
        return ops.combine_experts(ops.grouped_linear(inner, routing, self._down), routing)


def _swapped(stack: Tensor) -> Tensor:
    """The same stack, saved as [expert, input, output]."""
    count, outputs, inputs = stack.shape
    return Tensor(stack.name, (count, inputs, outputs)).transposed()


class Experts:
    """The usual layout, with the router under `gate` and the MLPs under `experts`."""

    def __init__(
        self,
        weights: Weights,
        name: str,
        spec: ExpertsSpec,
        routing: RouterSpec,
        picking_bias: Buffer | None = None,
        router_dtype: DType | None = None,
    ) -> None:
        router = Tensor(f"{name}.gate.weight", (spec.count, spec.hidden))
        logits = exact_linear(weights, router, dtype=router_dtype)
        self._router = Router(logits, routing, picking_bias)
        self._mlps = ExpertMlps(weights, f"{name}.experts", spec)

    def __call__(self, ops: Ops, source: Buffer) -> Buffer:
        return self._mlps(ops, source, self._router(ops, source))


class GroupedRouterConfig(Config):
    """DeepSeek-V3's sigmoid router, which several families have taken over with its keys."""

    n_routed_experts: ExpertCount
    num_experts_per_tok: Size
    n_group: Size = 1
    topk_group: Size = 1
    norm_topk_prob: bool = True
    routed_scaling_factor: Positive = 1
    scoring_func: Literal["sigmoid"] = "sigmoid"
    topk_method: Literal["noaux_tc"] = "noaux_tc"

    def router(self, weights: Weights, name: str, hidden: int) -> Router:
        count, groups, top_k = self.n_routed_experts, self.n_group, self.num_experts_per_tok
        self.require(count % groups == 0, "n_group", f"it must divide {count:,} experts")
        self.require(self.topk_group <= groups, "topk_group", f"there are {groups:,} groups")
        competing = count // groups * self.topk_group
        self.require(top_k <= competing, "num_experts_per_tok", f"{competing:,} experts compete")
        return Router(
            exact_linear(weights, Tensor(f"{name}.weight", (count, hidden)), dtype=DType.FLOAT32),
            RouterSpec(
                top_k,
                self.norm_topk_prob,
                sum_epsilon=1e-20,
                is_sigmoid=True,
                groups=groups,
                top_groups=self.topk_group,
            ),
            weights.vector(Tensor(f"{name}.e_score_correction_bias", (count,))),
        )
