"""Folds elementwise ops into the launch whose output they take, while it is still in registers.

An epilogue runs in a fixed order: bias, activation, scale, residual. An op is folded in only if
nothing that comes later in that order is there already, so every rounding stays where it was.
"""

from dataclasses import replace
from typing import Any

from ritorno.ir.buffers import Buffer
from ritorno.ir.launch import Launch
from ritorno.ir.ops.activate import Activate
from ritorno.ir.ops.add import Add
from ritorno.ir.ops.causal_conv import CausalConv
from ritorno.ir.ops.combine_experts import CombineExperts
from ritorno.ir.ops.glu import Glu
from ritorno.ir.ops.grouped_linear import GroupedLinear
from ritorno.ir.ops.linear import Linear
from ritorno.ir.ops.scale import Scale
from ritorno.ir.passes.fusion import Dataflow


def fuse_epilogue(op: Launch, flow: Dataflow) -> Launch | None:
    if not isinstance(op, Activate | Glu | Scale | Add):
        return None
    for source, addend in _operands(op):
        producer = flow.producer(source, Launch)
        if producer and (changes := _folded(op, producer, addend)):
            flow.absorb(producer)
            return replace(producer, out=op.out, **changes)
    return None


def _operands(op: Activate | Glu | Scale | Add) -> list[tuple[Buffer, Buffer | None]]:
    """List each input that the op could be folded into, with what would be added to it."""
    if not isinstance(op, Add):
        return [(op.source, None)]
    # The addend goes first, since in `add(hidden, layer(hidden))` it is the later launch.
    return [(op.addend, op.source), (op.source, op.addend)]


def _folded(op: Launch, producer: Launch, addend: Buffer | None) -> dict[str, Any]:
    """Return the producer's fields that would do the op's work, if it has such."""
    if isinstance(op, Activate | Glu):
        return _folded_activation(op, producer)
    if not isinstance(producer, Linear | CombineExperts) or producer.residual:
        return {}
    if isinstance(op, Scale):
        return {"scale": op.scale} if producer.scale == 1 else {}
    return {"residual": addend}


def _folded_activation(op: Activate | Glu, producer: Launch) -> dict[str, Any]:
    if not isinstance(producer, Linear | GroupedLinear | CausalConv) or producer.activation:
        return {}
    changes: dict[str, Any] = {"activation": op.activation}
    if isinstance(producer, CausalConv):
        return changes if isinstance(op, Activate) else {}
    if producer.glu:
        return {}
    if isinstance(op, Glu):
        groups = producer.top_k if isinstance(producer, GroupedLinear) else 1
        if not producer.weight.gated or op.groups != groups:
            return {}
        changes["glu"] = True
    if isinstance(producer, Linear):
        if producer.scale != 1 or (producer.residual and producer.bias):
            return {}
        # What is added before an activation is a bias, even if it differs from row to row.
        changes |= {"bias": producer.bias or producer.residual, "residual": None}
    return changes
