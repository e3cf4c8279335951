"""Takes each of a row's results from the rank that holds the expert or the table row behind it."""

from dataclasses import dataclass

from ritorno.ir.buffers import Buffer
from ritorno.ir.launch import RowWise
from ritorno.ir.reference import Frame, Tensor, torch
from ritorno.ir.splits import Channel, Split


@dataclass(frozen=True)
class Owners:
    """A row has a group of columns for each of its first `choices` indices. Only the rank that
    holds an index has computed its group."""

    indices: Buffer
    choices: int
    split: Split


@dataclass(eq=False)
class GatherOwned(RowWise):
    owners: Owners
    channel: Channel

    def reference(self, frame: Frame) -> Tensor:
        owners, split = self.owners, self.owners.split
        own = next((one for one in split.pieces() if one.rank == self.channel.rank), None)
        start, stop = (own.start, own.start + own.length) if own else (0, 0)
        indices = frame(owners.indices)[:, : owners.choices, None].clamp(0, split.width - 1)
        groups = frame(self.source).unflatten(1, (owners.choices, -1))
        values = torch.where((indices >= start) & (indices < stop), groups, 0).flatten(1)
        # Bytes that are added to zeros stay as they are, and floats would lose the sign of a zero.
        return self.channel.owner.add_up(values.view(torch.uint8)).view(values.dtype)
