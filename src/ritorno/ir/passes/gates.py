"""Merges a gate's activation with the product that it gates, and that with a norm that follows."""

from dataclasses import replace

from ritorno.ir.launch import Activation, Launch
from ritorno.ir.ops.activate import Activate
from ritorno.ir.ops.activate_and_multiply import ActivateAndMultiply
from ritorno.ir.ops.multiply import Multiply
from ritorno.ir.ops.rms_norm import RmsNorm
from ritorno.ir.passes.fusion import Dataflow


def fuse_gate(op: Launch, flow: Dataflow) -> Launch | None:
    if isinstance(op, Multiply):
        for gate, other in ((op.factor, op.source), (op.source, op.factor)):
            if gate.columns == op.out.columns and (activate := flow.producer(gate, Activate)):
                flow.absorb(activate)
                return ActivateAndMultiply(op.out, activate.source, activate.activation, other)
    if isinstance(op, RmsNorm) and (gated := flow.producer(op.source, ActivateAndMultiply)):
        is_whole = gated.factor.live and gated.factor.columns == op.out.columns
        if is_whole and gated.activation is Activation.SILU:
            flow.absorb(gated)
            return replace(op, source=gated.factor, gate=gated.source)
    return None
