"""Joins the columns that the ranks of a channel hold."""

from dataclasses import dataclass

from ritorno.ir.launch import RowWise
from ritorno.ir.reference import Frame, Tensor, torch
from ritorno.ir.splits import Channel, Split


@dataclass(eq=False)
class AllGather(RowWise):
    split: Split
    channel: Channel

    def reference(self, frame: Frame) -> Tensor:
        spare = max(map(self.split.count, range(self.channel.size))) - self.source.columns
        each = self.channel.owner.all_gather(
            torch.nn.functional.pad(frame(self.source), (0, spare))
        )
        pieces = self.split.pieces()
        return torch.cat(
            [each[one.rank].narrow(1, one.start_in_rank, one.length) for one in pieces], 1
        )
