"""A mixture of feed-forward experts, routed on the device."""

from dataclasses import dataclass
from typing import Literal

from ritorno.checkpoint.adapter_sites import AdapterSite
from ritorno.checkpoint.model_config import Config, Positive, Size
from ritorno.checkpoint.specs import MatrixSpec
from ritorno.checkpoint.tensors import Tensor
from ritorno.checkpoint.weights import Weights
from ritorno.ir.buffers import Buffer, DType, Matrix
from ritorno.ir.launch import Activation
from ritorno.ir.ops import Ops
from ritorno.ir.ops.clamped_glu import Clamping
from ritorno.ir.ops.route import RouterSpec
from ritorno.layers.configs import ExpertCount
from ritorno.layers.linear import Linear, exact_linear


@dataclass(frozen=True)
class ExpertsSpec:
    count: int
    hidden: int
    inner: int
    activation: Activation | Clamping
    gated: bool = True
    has_inputs_first: bool = False
    """Whether stacks are known to be saved as [expert, input, output]."""


@dataclass(frozen=True)
class Router:
    logits: Linear
    spec: RouterSpec
    picking_bias: Buffer | None = None
    scales: Buffer | None = None
    cap: float = 0

    def __call__(self, ops: Ops, source: Buffer) -> Buffer:
        logits = self.logits(ops, source)
        logits = ops.soft_cap(logits, self.cap) if self.cap else logits
        return ops.route(logits, self.spec, self.picking_bias, self.scales)


@dataclass(frozen=True)
class _Products:
    """One product of each expert."""

    weight: Matrix
    site: AdapterSite | None

    def __call__(self, ops: Ops, source: Buffer, routing: Buffer) -> Buffer:
        outputs = ops.grouped_linear(source, routing, self.weight)
        if self.site and self.site.applies(ops, source):
            return ops.add_low_rank(outputs, source, self.site.slots, routing)
        return outputs


class ExpertMlps:
    def __init__(self, weights: Weights, name: str, spec: ExpertsSpec) -> None:
        """Each expert has its own tensors, or else they are stacked, in either orientation."""
        count, hidden, inner, parts = spec.count, spec.hidden, spec.inner, ["up"]
        if spec.gated:
            parts = ["gate", "up"]
        up = Tensor(f"{name}.{'_'.join(parts)}_proj", (count, len(parts) * inner, hidden))
        down = Tensor(f"{name}.down_proj", (count, hidden, inner))
        ups, downs = [up], [down]
        halves = [Tensor(f"{name}.{part}_proj", (count, inner, hidden)) for part in parts]
        gates: list[Tensor] = []
        if not weights.has(up.name) and weights.has(halves[0].name):
            gates, ups = halves[:1], halves[1:]
        elif not weights.has(up.name):
            experts = [f"{name}.{number}" for number in range(count)]
            names = [f"{expert}.{part}_proj" for expert in experts for part in parts]
            ups = [Tensor(f"{half}.weight", (inner, hidden)) for half in names]
            downs = [Tensor(f"{expert}.down_proj.weight", (hidden, inner)) for expert in experts]
        elif spec.has_inputs_first or any(
            weights.shape_of(one.name) == _swapped(one).shape != one.shape for one in (up, down)
        ):
            ups, downs = [_swapped(up)], [_swapped(down)]
        if spec.gated and len(weights.alike(ups[:2])) > 1:
            gates, ups = ups[::2], ups[1::2]

        def products(tensors: list[Tensor], parts: list[str], shape: tuple[int, int]) -> _Products:
            matrix = weights.matrix(MatrixSpec(tuple(tensors), len(parts) > 1, count))
            room, own = weights.adapter_room, [Tensor(f"{part}_proj", shape) for part in parts]
            site = room.for_experts(name, count, own) if room else None
            if site:
                site.takes_stacks = not spec.has_inputs_first
            return _Products(matrix, site)

        self._gate = products(gates, ["gate"], (inner, hidden)) if gates else None
        self._up = products(ups, ["up"] if gates else parts, (inner, hidden))
        self._down = products(downs, ["down"], (hidden, inner))
        self._spec = spec

    def __call__(self, ops: Ops, source: Buffer, routing: Buffer) -> Buffer:
        return ops.combine_experts(self.each(ops, source, routing), routing)

    def each(self, ops: Ops, source: Buffer, routing: Buffer) -> Buffer:
        """Return the outputs of a row's experts side by side."""
        inner, activation = self._up(ops, source, routing), self._spec.activation
        gate, top_k = self._gate and self._gate(ops, source, routing), routing.columns // 2
        if isinstance(activation, Clamping):
            both = ops.concatenate(gate, inner, top_k) if gate else inner
            inner = ops.clamped_glu(both, activation, top_k)
        elif gate:
            inner = ops.multiply(ops.activate(gate, activation), inner)
        elif self._spec.gated:
            inner = ops.glu(inner, activation, top_k)
        else:
            inner = ops.activate(inner, activation)
        return self._down(ops, inner, routing)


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
