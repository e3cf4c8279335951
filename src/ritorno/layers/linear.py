"""Linear layers: weights from the checkpoint, and the op that uses them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from ritorno.checkpoint.adapter_sites import AdapterSite
from ritorno.checkpoint.pooling import Dense
from ritorno.checkpoint.specs import MatrixSpec
from ritorno.checkpoint.tensors import Tensor
from ritorno.checkpoint.weights import Weights
from ritorno.ir.buffers import Buffer, DType, Matrix
from ritorno.ir.ops import Ops

Layer = Callable[[Ops, Buffer], Buffer]


@dataclass(frozen=True)
class Linear:
    weight: Matrix
    bias: Buffer | None = None
    rest: "Linear | None" = None
    """It gives the later outputs, if their weights are in another format."""
    gated: bool = False
    site: AdapterSite | None = None

    def __call__(self, ops: Ops, source: Buffer) -> Buffer:
        bias = self.bias
        if self.site and self.site.applies(ops, source):
            # As a bias for each row, an adapter's share leaves the product and its fusions alone.
            bias = ops.low_rank(source, self.site.slots, self.weight.whole_rows, bias)
        own = ops.linear(source, self.weight, bias)
        return ops.concatenate(own, self.rest(ops, source)) if self.rest else own


def linear(
    weights: Weights,
    outputs: Mapping[str, int],
    inputs: int,
    bias: bool = False,
    gated: bool = False,
) -> Linear:
    """Join the checkpoint's linear layers of these names and widths into one product. If it is
    `gated`, its two halves are laid out for `ops.glu`."""
    matrices = [Tensor(f"{name}.weight", (width, inputs)) for name, width in outputs.items()]
    biases = [Tensor(f"{name}.bias", (width,)) for name, width in outputs.items()]
    return linear_of(weights, matrices, biases if bias else (), gated)


def linear_of(
    weights: Weights, matrices: Sequence[Tensor], biases: Sequence[Tensor] = (), gated: bool = False
) -> Linear:
    count, *others = weights.alike(matrices)
    matrix = weights.matrix(MatrixSpec(tuple(matrices[:count]), gated and not others))
    rest = linear_of(weights, matrices[count:], biases[count:]) if others else None
    bias = weights.vector(*biases[:count]) if biases else None
    return Linear(matrix, bias, rest, gated, weights.adapter_site(matrices[:count]))


def exact_linear(
    weights: Weights, *matrices: Tensor, dtype: DType | None = None, takes_adapters: bool = False
) -> Linear:
    """Make one that is never quantized, since it is small and decides much."""
    matrix = weights.matrix(MatrixSpec(matrices, is_exact=True, dtype=dtype))
    return Linear(matrix, site=weights.adapter_site(matrices) if takes_adapters else None)


def dense_layer(weights: Weights, spec: Dense) -> Layer:
    """Make one of a head's layers, which are never quantized."""
    with weights.exactly():
        product = linear(weights, {spec.name: spec.outputs}, spec.inputs, spec.bias)
    return lambda ops, source: ops.activate(product(ops, source), spec.activation)
