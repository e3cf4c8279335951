"""What passes between ranks. The references call NCCL, whose kernels a graph captures."""

from ritorno.devices.cuda.calls import LOWERINGS, Call, ReferenceCall, Resources
from ritorno.ir.ops.all_gather import AllGather
from ritorno.ir.ops.gather_owned import GatherOwned
from ritorno.ir.ops.own_indices import OwnIndices
from ritorno.ir.ops.transfer import Transfer


@LOWERINGS.register
def among_ranks(
    op: AllGather | GatherOwned | OwnIndices | Transfer, device: Resources
) -> list[Call]:
    return [ReferenceCall(op)]
