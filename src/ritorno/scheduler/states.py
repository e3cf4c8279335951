"""Where each request's recurrent state comes from, and where it leaves snapshots.

A prefix hit needs a snapshot at its end. A request leaves one where its prompt parts from a cached
prefix, one at its prompt's last full block, and a rolling one at each block boundary of its reply.
Chat templates rewrite parts of earlier turns, so one also stays just before each such part.
"""

from ritorno.core.limits import Limits
from ritorno.core.step import NO_SLOT, STATE, Chunk, OnCached, StateMove
from ritorno.scheduler.sequence import Sequence
from ritorno.scheduler.snapshot_pool import SnapshotPool


class StatePlanner:
    def __init__(self, limits: Limits, on_cached: OnCached) -> None:
        self._on_cached = on_cached
        self._block_size = limits.block_size
        self.pool = SnapshotPool(range(limits.max_num_seqs, limits.state_slots))
        self._unpublished: dict[int, tuple[Sequence, int, bytes | None]] = {}
        """By slot: the sequence and position that a submitted step writes, and any digest."""

    def begin_step(self) -> None:
        self.pool.begin_step()

    def resumable_blocks(self, sequence: Sequence, cached_blocks: int) -> int:
        """The most of its cached blocks that end at a snapshot."""
        digests = sequence.digests(cached_blocks, self._block_size)
        counts = range(cached_blocks, 0, -1)
        return next((count for count in counts if digests[count - 1] in self.pool), 0)

    def is_worth_waiting(self, sequence: Sequence, cached_blocks: int) -> bool:
        """Whether a submitted step is writing a better snapshot for it than any there is."""
        digests = sequence.digests(cached_blocks, self._block_size)
        better = digests[self.resumable_blocks(sequence, cached_blocks) : cached_blocks]
        return not {digest for *_, digest in self._unpublished.values()}.isdisjoint(better)

    def admit(self, sequence: Sequence, cached_blocks: int) -> None:
        size, start = self._block_size, sequence.computed
        sequence.state_source = (
            self.pool.resume(sequence.digest_at(start, size)) if start else NO_SLOT
        )
        rewrites = {at // size * size for at in sequence.request.rewrite_positions}
        for position in rewrites:
            if 0 < position < start:
                self.pool.keep(sequence.digest_at(position, size))
        wanted = {cached_blocks * size, (sequence.length - 1) // size * size, *rewrites}
        sequence.snapshot_positions = sorted(at for at in wanted if at > start and self.pool.slots)

    def furthest_end(self, sequence: Sequence) -> int:
        """Of its next chunk, which can leave only one snapshot."""
        positions = sequence.snapshot_positions
        return positions[0] if len(positions) > 1 else sequence.length

    def move(self, sequence: Sequence, row: int, end: int) -> StateMove:
        """Plan for the sequence's next chunk, before any drafts are added to it."""
        accepted = sequence.accepted_in_last_step
        move = StateMove(sequence.state_source, row, accepted=accepted)
        sequence.state_source = row
        positions, digest = sequence.snapshot_positions, None
        if positions and positions[0] <= end:
            position = positions.pop(0)
            digest = sequence.digest_at(position, self._block_size)
        elif not sequence.is_prefilling and end % self._block_size <= accepted:
            position = end - end % self._block_size
        else:
            return move
        if (digest and digest in self.pool) or (slot := self.pool.reserve()) is None:
            return move
        self._unpublished[slot] = sequence, position, digest
        return move._replace(snapshot=slot, snapshot_tokens=position - sequence.computed)

    def commit(self, sequence: Sequence, chunk: Chunk) -> None:
        """A snapshot is published only now: its last token may not have been known before, and no
        other request could have read it in the step that wrote it."""
        slot, position = chunk.state.snapshot, chunk.start + chunk.state.snapshot_tokens
        if slot not in self._unpublished or self._unpublished[slot][:2] != (sequence, position):
            return
        del self._unpublished[slot]
        if position > len(sequence.tokens):  # It was aborted with steps in flight.
            self.pool.give_back(slot)
            return
        digest = sequence.digest_at(position, self._block_size)
        is_new = self.pool.publish(slot, digest)
        if chunk.is_prefill:
            self._on_cached(STATE, digest)
        else:
            passed = sequence.tokens[max(position - self._block_size, 0) : position]
            is_kept = not sequence.rewrite_tokens.isdisjoint(passed)
            sequence.rewrite_tokens = sequence.rewrite_tokens.difference(passed)
            if sequence.rolling_snapshot and not is_kept:
                self.pool.supersede(sequence.rolling_snapshot)
            else:
                self.keep_rolling_snapshot(sequence)
            sequence.rolling_snapshot = digest if is_new else None

    def keep_rolling_snapshot(self, sequence: Sequence) -> None:
        """A snapshot is large, so the tiers get only those that no later one replaces."""
        if sequence.rolling_snapshot:
            self._on_cached(STATE, sequence.rolling_snapshot)

    def forget_snapshots(self) -> None:
        self.pool = SnapshotPool(self.pool.slots)
        self._unpublished.clear()
