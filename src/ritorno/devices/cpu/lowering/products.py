"""Linear layers, experts and adapters."""

from ritorno.devices.cpu.calls import ACTIVATIONS, LOWERINGS, Call, kernel_call, row_call
from ritorno.devices.cpu.memory import address_of
from ritorno.ir.adapter_layout import PART_WORDS
from ritorno.ir.buffers import Buffer, DType
from ritorno.ir.ops.combine_experts import CombineExperts
from ritorno.ir.ops.grouped_linear import GroupedLinear
from ritorno.ir.ops.linear import Linear
from ritorno.ir.ops.low_rank import AddLowRank, LowRank
from ritorno.ir.ops.route import Route
from ritorno.ir.ops.spread import Spread


@LOWERINGS.register
def _linear(op: Linear, scratch: int) -> Call:
    epilogue = {
        "bias": op.bias,
        "activation": ACTIVATIONS[op.activation],
        "glu": op.glu,
        "scale": op.scale,
        "residual": op.residual,
        "output": op.out,
    }
    return kernel_call(
        "linear", rows=op.out, input=op.source, weight=op.weight, epilogue=epilogue, scratch=scratch
    )


@LOWERINGS.register
def _route(op: Route, scratch: int) -> Call:
    rules = dict(vars(op.spec))
    top_k = rules.pop("top_k")
    return kernel_call(
        "route",
        rows=op.out,
        logits=op.source,
        experts=op.source.columns,
        **rules,
        bias=op.bias,
        scales=op.scales,
        table=op.table,
        tokens=op.tokens,
        routing={"words": op.out, "top_k": top_k},
    )


@LOWERINGS.register
def _grouped_linear(op: GroupedLinear, scratch: int) -> Call:
    weight, out = op.weight, op.out
    epilogue = {
        "bias": op.bias and op.bias.repeated(),
        "activation": ACTIVATIONS[op.activation],
        "glu": op.glu,
        "scale": 1,
        "residual": None,
        # The kernel writes a row for each expert of each token.
        "output": Buffer(out.storage, out.rows * op.top_k, out.columns // op.top_k, out.dtype),
    }
    return kernel_call(
        "grouped_linear",
        rows=out,
        input=op.source,
        choice_stride=0 if op.source.columns == weight.inputs else weight.inputs,
        routing={"words": op.routing, "top_k": op.top_k},
        first_weight=weight,
        experts=weight.data.rows,
        expert_bytes=weight.data.row_bytes,
        epilogue=epilogue,
        scratch=scratch,
    )


@LOWERINGS.register
def _combine_experts(op: CombineExperts, scratch: int) -> Call:
    routing = {"words": op.routing, "top_k": op.source.columns // op.out.columns}
    return row_call("combine_experts", op, routing=routing, scale=op.scale, residual=op.residual)


@LOWERINGS.register
def _low_rank(op: LowRank, scratch: int) -> Call:
    return _adapted(op, scratch, op.source, op.bias and op.bias.repeated())


@LOWERINGS.register
def _add_low_rank(op: AddLowRank, scratch: int) -> Call:
    return _adapted(op, scratch, op.given, op.source, op.routing)


def _adapted(
    op: LowRank | AddLowRank,
    scratch: int,
    inputs: Buffer,
    bias: Buffer | None,
    routing: Buffer | None = None,
) -> Call:
    adapters, are_tokens = op.adapters, inputs.dtype is DType.INT32
    return kernel_call(
        "low_rank",
        rows=op.out,
        input=None if are_tokens else inputs,
        inputs=adapters.inputs,
        slots=op.slots,
        slot_count=adapters.parts.rows,
        parts=adapters.parts,
        part_count=adapters.parts.columns // PART_WORDS,
        weights=address_of(adapters.weights),
        slot_bytes=adapters.weights.row_bytes,
        is_bfloat16=adapters.weights.dtype is DType.BFLOAT16,
        bias=bias,
        tokens=inputs if are_tokens else None,
        routing={"words": routing, "top_k": routing.columns // 2 if routing else 0},
        experts=adapters.experts,
        input_step=0 if inputs.columns == adapters.inputs else adapters.inputs,
        output=op.out,
        scratch=scratch,
    )


@LOWERINGS.register
def _spread(op: Spread, scratch: int) -> Call:
    width = op.places.columns
    routing = {"words": op.routing, "top_k": op.source.columns // width}
    return row_call("spread", op, routing=routing, places=op.places, group_width=width)
