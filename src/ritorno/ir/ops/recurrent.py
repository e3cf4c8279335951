"""What the ops that carry a state from step to step share."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from ritorno.ir.buffers import MOVE_WORDS, Buffer, DType, Recurrence
from ritorno.ir.launch import Launch
from ritorno.ir.reference import Frame, PaddedSequences, Tensor, torch
from ritorno.ir.trace import expect

MAX_HEAD_STATE_FLOATS = 2**18


@dataclass(eq=False)
class Recurrent(Launch):
    """A row of `state` is a slot, which carries one sequence from step to step."""

    cuts_pieces = writes_state = True
    extent_fields = ("sequences", "query")

    source: Buffer
    recurrence: Recurrence
    state: Buffer


class Timeline:
    """For a reference: each sequence's drafts of the last step, and then its tokens of this one.

    A slot holds the state after its certain tokens, and beside it the inputs of its drafts.
    """

    def __init__(self, frame: Frame, op: Recurrent, most_drafts: int) -> None:
        recurrence, self._frame, self._state = op.recurrence, frame, frame(op.state)
        self.layout = PaddedSequences(
            frame, recurrence.query_offsets, recurrence.moves, op.out.rows
        )
        self.most_drafts = most_drafts
        moves = frame(recurrence.moves)[: self.layout.count].long()
        source, self._target, self._snapshot, seen, self.accepted, drafts = moves.unbind(1)
        self.accepted = self.accepted.clamp(0, most_drafts)
        self.certain = self.accepted + self.layout.lengths - drafts
        """How many inputs the target is to have seen, and the snapshot likewise."""
        self.snapshotted = self.accepted + seen
        slots = self._state.index_select(0, source.clamp(0, op.state.rows - 1))
        self.slots = torch.where((source >= 0)[:, None], slots, 0)
        self.place = frame.range(most_drafts + self.layout.width)

    def joined(self, stashed: Tensor, own: Tensor, kept: int = 0) -> Tensor:
        """Follow the first `kept` stashed inputs, and the accepted ones, with the step's own. Each
        is [sequence, token, ...]."""
        place, count = self._frame.range(kept + len(self.place)), kept + self.accepted[:, None]
        skipped = (place >= count) * (stashed.shape[1] - count)
        return taken(torch.cat([stashed, own], 1), place + skipped)

    def outputs(self, values: Tensor) -> Tensor:
        """Return the rows of the step's own tokens."""
        return self.layout.flat(taken(values, self.accepted[:, None] + self.layout.places))

    def save(self, slot_after: Callable[[Tensor], Tensor]) -> None:
        """`slot_after` gives the slots as they are after so many inputs each."""
        for slots, count in (self._target, self.certain), (self._snapshot, self.snapshotted):
            is_wanted = self.layout.is_live & (slots >= 0)
            self._frame.put(self._state, slots, slot_after(count[:, None]), is_wanted)

    def slot_of(self, states: Tensor, inputs: Tensor, count: Tensor) -> Tensor:
        """Lay out each head's state, and the inputs that follow the first `count`."""
        drafts = taken(inputs, count + self._frame.range(self.most_drafts)).transpose(1, 2)
        heads = torch.cat([states.flatten(2), drafts.flatten(2)], 2)
        room = self._state.shape[1] // heads.shape[1] - heads.shape[2]
        return torch.nn.functional.pad(heads, (0, room)).flatten(1)

    def parts(self, heads: int, shape: tuple[int, int], width: int) -> tuple[Tensor, Tensor]:
        """Undo `slot_of`. An input of a head has `width` values."""
        own, floats = self.slots.unflatten(1, (heads, -1)), math.prod(shape)
        drafts = own[..., floats : floats + self.most_drafts * width]
        drafts = drafts.reshape(len(own), heads, self.most_drafts, width).transpose(1, 2)
        return own[..., :floats].unflatten(2, shape), drafts


def taken(values: Tensor, places: Tensor) -> Tensor:
    """Take each sequence's own places along its tokens."""
    places = places.clamp(0, values.shape[1] - 1)
    return values.take_along_dim(places.view(*places.shape, *[1] * (values.ndim - 2)), 1)


def decays(logs: Tensor) -> tuple[Tensor, Tensor]:
    """From each token's log decay, as [..., token], return the decay from the start through each
    token, and that from after each earlier token through each, as [..., later, earlier]."""
    # In float32 a difference of two long sums would lose the last tokens' share.
    steps = logs[..., None].expand(*logs.shape, logs.shape[-1]).tril(-1)
    return logs.cumsum(-1).exp(), steps.cumsum(-2).exp().tril()


def expect_recurrence(recurrence: Recurrence) -> None:
    expect(recurrence.moves, recurrence.moves.rows, MOVE_WORDS, DType.INT32)
    expect(recurrence.query_offsets, recurrence.moves.rows + 1, 1, DType.INT32)
