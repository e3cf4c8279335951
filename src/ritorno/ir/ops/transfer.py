"""Hands a buffer from one stage to the next. A channel's first member sends."""

from dataclasses import dataclass

from ritorno.ir.buffers import Buffer
from ritorno.ir.launch import Launch
from ritorno.ir.reference import Frame, Tensor, torch
from ritorno.ir.splits import Channel, Split


@dataclass(eq=False)
class Transfer(Launch):
    """The receiver has no `source`. The sender's `out` has no columns."""

    source: Buffer | None
    split: Split
    """It gives the sender every column."""
    channel: Channel

    def reference(self, frame: Frame) -> Tensor | None:
        if self.source:
            self.channel.owner.send(frame(self.source).contiguous())
            return None
        return self.channel.owner.receive(torch.empty_like(frame(self.out)))
