"""The passes in which a drafter catches up with a step's requests and then drafts for them."""

from collections.abc import Iterator, Sequence

from ritorno.core.limits import Limits
from ritorno.core.step import NO_SLOT, Chunk, StateMove
from ritorno.layers.draft_heads import BlockDrafter
from ritorno.runner.components.component import BuiltModel


def draft_passes(
    chunks: Sequence[Chunk], limits: Limits, drafter: BuiltModel
) -> Iterator[list[Chunk]]:
    """Each logit position yields one draft token. A recurrent drafter's own slot takes only certain
    tokens, and it drafts on a spare one. A self-drafter starts from the target's slot."""
    drafting = [chunk for chunk in chunks if chunk.drafts and not chunk.draft_tokens]
    if isinstance(drafter.model, BlockDrafter):
        if drafting:
            yield [_block(chunk, drafter.model.predicts_next) for chunk in drafting]
        return
    if drafter.catches_up:
        yield from _catching_up(drafting, limits.max_num_batched_tokens)
    first, first_spare = (1, limits.max_num_seqs) if drafter.catches_up else (0, limits.state_slots)
    for ahead in range(first, max((chunk.drafts for chunk in drafting), default=0)):
        pieces = []
        for chunk in (chunk for chunk in drafting if chunk.drafts > ahead):
            spare, at = first_spare + chunk.row, chunk.start + ahead
            if ahead > first:
                move = StateMove(spare, spare)
            elif drafter.borrows_caches:
                move = StateMove(chunk.state.source, spare, accepted=chunk.state.accepted)
            else:
                move = StateMove(chunk.row, spare)
            pieces.append(_piece(chunk, at, at + 1, range(at, at + 1), move))
        yield pieces


def _block(chunk: Chunk, predicts_next: bool) -> Chunk:
    end = chunk.end - predicts_next
    return _piece(chunk, chunk.start, end, range(end - chunk.drafts, end), StateMove())


def _catching_up(chunks: Sequence[Chunk], most_tokens: int) -> Iterator[list[Chunk]]:
    """In order, since a later request may count on blocks that an earlier one fills."""
    pieces: list[Chunk] = []
    room = most_tokens
    for chunk in chunks:
        start = chunk.drafter_start
        while start <= chunk.start:
            end = min(chunk.start + 1, start + room)
            move = StateMove(chunk.row if start else NO_SLOT, chunk.row)
            pieces.append(_piece(chunk, start, end, range(chunk.start, end), move))
            room, start = room - (end - start), end
            if not room:
                yield pieces
                pieces, room = [], most_tokens
    if pieces:
        yield pieces


def _piece(chunk: Chunk, start: int, end: int, logits: range, move: StateMove) -> Chunk:
    piece = Chunk(chunk.row, start, end, False, logits, state=move, drafter_start=chunk.start)
    return piece._replace(clip_slot=chunk.clip_slot) if chunk.clip_slot else piece
