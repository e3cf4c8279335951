"""What passes between ranks."""

from typing import Any

from ritorno.devices.cpu.calls import LOWERINGS, Call, kernel_call, row_call
from ritorno.ir.ops.all_gather import AllGather
from ritorno.ir.ops.gather_owned import GatherOwned
from ritorno.ir.ops.own_indices import OwnIndices
from ritorno.ir.ops.transfer import Transfer
from ritorno.ir.splits import Channel, Split


@LOWERINGS.register
def _all_gather(op: AllGather | Transfer, scratch: int) -> Call:
    ends = {"input": op.source, "output": op.out if op.out.columns else None}
    fields = _among(op.channel, op.split)
    return kernel_call("all_gather", rows=op.out, **fields, **ends, width=op.out.columns)


@LOWERINGS.register
def _gather_owned(op: GatherOwned, scratch: int) -> Call:
    owners = op.owners
    return kernel_call(
        "gather_owned",
        rows=op.out,
        **_among(op.channel, owners.split),
        ranks=op.channel.size,
        indices=owners.indices,
        choices=owners.choices,
        input=op.source,
        output=op.out,
        group_width=op.out.columns // owners.choices,
        scratch=scratch,
    )


@LOWERINGS.register
def _own_indices(op: OwnIndices, scratch: int) -> Call:
    own = {"first": op.own.start, "count": len(op.own)}
    return row_call("own_indices", op, **own, total=op.total, otherwise=op.otherwise)


def _among(channel: Channel, split: Split) -> dict[str, Any]:
    """Before the ranks have met, a launch is lowered only to learn how much scratch it needs."""
    address = channel.owner and channel.owner.address
    return {"channel": address, "split_table": split.table.ctypes.data}
