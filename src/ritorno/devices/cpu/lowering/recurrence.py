"""The ops that carry a state from step to step."""

from typing import Any

from ritorno.devices.cpu.calls import ACTIVATIONS, LOWERINGS, Call, kernel_call
from ritorno.ir.ops.causal_conv import CausalConv
from ritorno.ir.ops.delta_rule import DeltaRule
from ritorno.ir.ops.pool_groups import PoolGroups
from ritorno.ir.ops.recurrent import Recurrent
from ritorno.ir.ops.selective_scan import SelectiveScan


def _recurrent_call(kernel: str, op: Recurrent, /, **fields: Any) -> Call:
    moves, offsets = op.recurrence.moves, op.recurrence.query_offsets
    recurrence = {"sequences": moves, "moves": moves, "query_offsets": offsets, "slots": op.state}
    return kernel_call(kernel, recurrence=recurrence, input=op.source, output=op.out, **fields)


@LOWERINGS.register
def _causal_conv(op: CausalConv, scratch: int) -> Call:
    return _recurrent_call(
        "causal_conv",
        op,
        weights=op.taps,
        bias=op.bias,
        taps=op.taps.rows,
        channels=op.taps.columns,
        activation=ACTIVATIONS[op.activation],
    )


@LOWERINGS.register
def _selective_scan(op: SelectiveScan, scratch: int) -> Call:
    weights, shape = op.weights, op.weights.shape
    return _recurrent_call(
        "selective_scan",
        op,
        dt=op.dt,
        dt_bias=weights.dt_bias,
        a_log=weights.a_log,
        skip_weights=weights.skip_weights,
        min_dt=weights.dt_limits[0],
        max_dt=weights.dt_limits[1],
        heads=shape.heads,
        head_size=shape.head_size,
        groups=shape.groups,
        state_size=shape.state_size,
        head_floats=shape.head_floats,
    )


@LOWERINGS.register
def _delta_rule(op: DeltaRule, scratch: int) -> Call:
    shape = op.weights.shape
    return _recurrent_call(
        "delta_rule",
        op,
        a=op.a,
        b=op.b,
        dt_bias=op.weights.dt_bias,
        a_log=op.weights.a_log,
        key_heads=shape.key_heads,
        value_heads=shape.value_heads,
        key_size=shape.key_size,
        value_size=shape.value_size,
        decays_by_channel=shape.decays_by_channel,
        decay_floor=op.weights.decay_floor,
        head_floats=shape.head_floats,
    )


@LOWERINGS.register
def _pool_groups(op: PoolGroups, scratch: int) -> Call:
    sizes = {"group_keys": op.group_keys, "groups": op.groups, "channels": op.out.columns}
    return _recurrent_call("pool_groups", op, positions=op.positions, biases=op.biases, **sizes)
