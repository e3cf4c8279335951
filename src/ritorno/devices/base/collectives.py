"""What a device also offers if one model can span several of its kind."""

from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from ritorno.ir.splits import Channel


@dataclass(frozen=True)
class Meeting:
    """How a channel's members can find each other."""

    shared_file: int | None
    """An empty file in memory that they all have, if they are on one host."""
    store: Any
    """Otherwise one of torch's stores, which only they use."""
    address: str
    """This rank's own, on the network that they share."""
    timeout_seconds: int


class Connection(Protocol):
    """A channel's `owner`. After a failure its collectives end at once, with wrong results."""

    @property
    def failure(self) -> str | None: ...

    def close(self) -> None:
        """Any thread may call it, and so end a collective that waits for a lost rank."""


@runtime_checkable
class Collectives(Protocol):
    def connect(self, channel: Channel, meeting: Meeting) -> Connection:
        """It may wait for the other members."""
