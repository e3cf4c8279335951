"""States each elementwise op as one formula, so that a back end needs one kernel for them all."""

from dataclasses import dataclass

from ritorno.ir.buffers import Buffer
from ritorno.ir.launch import Activation
from ritorno.ir.ops.activate import Activate
from ritorno.ir.ops.activate_and_multiply import ActivateAndMultiply
from ritorno.ir.ops.add import Add
from ritorno.ir.ops.glu import Glu
from ritorno.ir.ops.multiply import Multiply
from ritorno.ir.ops.repeat import Repeat
from ritorno.ir.ops.scale import Scale

Elementwise = Add | Multiply | Scale | Activate | ActivateAndMultiply | Glu | Repeat


@dataclass(frozen=True)
class Formula:
    """activation(source) * factor * scale + addend, for the start of each group of columns."""

    activation: Activation = Activation.NONE
    factor: Buffer | None = None
    scale: float = 1
    addend: Buffer | None = None
    groups: int = 1
    group_stride: int = 0
    """In the source, and in a factor that has a value for each column."""
    factor_per_group: bool = False


def formula_of(op: Elementwise) -> Formula:
    match op:
        case Add():
            return Formula(addend=op.addend)
        case Scale():
            return Formula(scale=op.scale)
        case Activate():
            return Formula(op.activation)
        case Repeat():
            return Formula(groups=op.out.columns // op.source.columns)
        case Multiply() | ActivateAndMultiply():
            activation = Activation.NONE if isinstance(op, Multiply) else op.activation
            if (groups := op.factor.columns) == op.out.columns:
                return Formula(activation, op.factor)
            stride = op.out.columns // groups
            return Formula(
                activation, op.factor, groups=groups, group_stride=stride, factor_per_group=True
            )
        case Glu():
            half = op.out.columns // op.groups
            _, ups = op.source.split_columns(half, op.source.columns - half)
            return Formula(op.activation, ups, groups=op.groups, group_stride=2 * half)
