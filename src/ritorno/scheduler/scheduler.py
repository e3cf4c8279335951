"""Spends each step's token budget on running requests first, then on waiting ones."""

import time
from collections import deque
from dataclasses import dataclass

from ritorno.core.config import Limits
from ritorno.core.messages import EngineRequest, FinishReason, TokenEvent
from ritorno.core.step import Admission, Chunk, StepResult
from ritorno.scheduler.block_pool import BlockPool
from ritorno.scheduler.drafts import DraftPlanner
from ritorno.scheduler.image_cache import ImageCache
from ritorno.scheduler.sequence import Sequence
from ritorno.scheduler.states import StatePlanner


@dataclass(slots=True)
class ScheduledStep:
    sequences: list[Sequence]
    chunks: list[Chunk]


class Scheduler:
    """Steps must run, and be committed, in the order in which they were scheduled."""

    def __init__(
        self, limits: Limits, prefix_caching: bool, drafts: DraftPlanner | None = None
    ) -> None:
        self.pool = BlockPool(limits.num_blocks)
        self.running: list[Sequence] = []  # Oldest first.
        self.waiting: deque[Sequence] = deque()
        self.preemptions = self.queried_tokens = self.hit_tokens = 0
        self._limits = limits
        self._prefix_caching = prefix_caching
        self.states = None if limits.state_snapshots is None else StatePlanner(limits)
        self.images = ImageCache(limits.images) if limits.images else None
        self.drafts = drafts
        self._by_id: dict[int, Sequence] = {}
        self._free_rows = list(reversed(range(limits.max_num_seqs)))

    @property
    def has_requests(self) -> bool:
        return bool(self._by_id)

    def add(self, request: EngineRequest) -> None:
        self._by_id[request.id] = sequence = Sequence(request)
        self.waiting.append(sequence)

    def abort(self, request_id: int) -> None:
        """Does nothing if the request has ended already."""
        if sequence := self._by_id.get(request_id):
            self._finish(sequence)

    def schedule(self) -> ScheduledStep | None:
        step = ScheduledStep([], [])
        budget = self._limits.max_num_batched_tokens
        if self.states:
            self.states.begin_step()
        if self.images:
            self.images.begin_step()
        # Preemption shortens the list from its end while this loop walks it from its start.
        for sequence in self.running:
            if sequence.awaits_last_token or not budget:
                continue
            end = self._chunk_end(sequence, budget)
            if end > sequence.computed and self._make_room(sequence, end):
                budget -= self._advance(step, sequence, end)
        while budget and self.waiting and (admission := self._admit(self.waiting[0])):
            sequence = self.waiting.popleft()
            end = self._chunk_end(sequence, budget)
            budget -= self._advance(step, sequence, end, admission)
        if self.drafts and budget:
            self._add_drafts(step, self.drafts, budget)
        return step if step.chunks else None

    def commit(self, step: ScheduledStep, result: StepResult) -> list[TokenEvent]:
        events = []
        entry = 0
        for sequence, chunk in zip(step.sequences, step.chunks, strict=True):
            first, entry = entry, entry + len(chunk.logit_positions)
            if self.states:
                self.states.commit(sequence, chunk)
            if sequence.finished:
                continue
            request = sequence.request
            scored = min(chunk.logit_positions.stop, len(request.prompt) - 1)
            for offset in range(scored - chunk.logit_positions.start):
                sequence.prompt_logprobs.append(result.logprobs[first + offset])
            if chunk.end - chunk.drafts != len(sequence.tokens):
                continue
            certain = entry - chunk.drafts - 1
            accepted = self.drafts.settle(sequence, chunk, result, certain) if self.drafts else 0
            sequence.uncollected -= 1
            for sampled in range(certain, certain + accepted + 1):
                if not sequence.finished:
                    events.append(self._hand_out(sequence, result, sampled))
        if result.state_lost:
            self.start_over()
        return events

    def start_over(self) -> None:
        """Trust no cached state: recompute every running request, and forget every prefix."""
        while self.running:
            self._preempt_newest()
        self.forget_prefixes()

    def forget_prefixes(self) -> None:
        """Running requests keep what they hold."""
        self.pool.forget_prefixes()
        if self.states:
            self.states.forget_snapshots()
        if self.images:
            self.images.forget()

    def _chunk_end(self, sequence: Sequence, budget: int) -> int:
        start = sequence.computed
        end = min(
            self.states.furthest_end(sequence) if self.states else sequence.length, start + budget
        )
        return self.images.reach(sequence, start, end) if self.images else end

    def _add_drafts(self, step: ScheduledStep, planner: DraftPlanner, budget: int) -> None:
        """They take only the tokens and the blocks that are left, and so displace nobody."""
        chunks = dict(zip(step.sequences, step.chunks, strict=True))
        decoding = [sequence for sequence, chunk in chunks.items() if not chunk.is_prefill]
        step_tokens = self._limits.max_num_batched_tokens - budget
        for sequence, wanted in planner.plan(decoding, step_tokens, budget, self.pool).items():
            chunk, blocks = chunks[sequence], sequence.blocks
            room = (len(blocks) + self.pool.free_blocks) * self._limits.block_size - chunk.end
            if count := min(wanted, room):
                planner.extend(sequence, chunk, count, self.pool)
                chunk.new_blocks += self._grow(sequence, chunk.end)

    def _grow(self, sequence: Sequence, end: int) -> int:
        """Give it blocks up to `end`. Returns how many of them the block table lacks."""
        blocks, known = sequence.blocks, sequence.blocks_in_table
        while len(blocks) * self._limits.block_size < end:
            blocks.append(self.pool.allocate())
        sequence.blocks_in_table = len(blocks)
        return len(blocks) - known

    def _hand_out(self, sequence: Sequence, result: StepResult, entry: int) -> TokenEvent:
        request = sequence.request
        is_first = len(sequence.tokens) == len(request.prompt)
        token = logprobs = None
        reason: FinishReason | None = "length"
        if request.max_tokens:
            token, logprobs = result.tokens[entry], result.logprobs.get(entry)
            reason = sequence.append(token)
        event = TokenEvent(request.id, token, logprobs, reason, sequence.cached_tokens or 0)
        event.draft_tokens = sequence.drafting.draft_tokens
        event.accepted_tokens = sequence.drafting.accepted_tokens
        event.admitted_at = sequence.admitted_at
        if is_first and request.params.prompt_logprobs is not None:
            event.prompt_logprobs = sequence.prompt_logprobs
        if reason:
            self._finish(sequence)
        return event

    def _admit(self, sequence: Sequence) -> Admission | None:
        """Only if all its tokens fit: one that could not finish its prefill would be preempted."""
        if not self._free_rows or sequence.uncollected:
            return None
        block_size = self._limits.block_size
        hits = []
        if self._prefix_caching:
            usable = sequence.next_logit // block_size
            hits = self.pool.cached_prefix(sequence.digests(usable, block_size)[:usable])
        cached_blocks = len(hits)
        if self.states:
            if self.states.is_worth_waiting(sequence, cached_blocks):
                return None
            del hits[self.states.resumable_blocks(sequence, cached_blocks) :]
        shared = sum(map(self.pool.is_held, hits))
        if self._limits.blocks_for(sequence.length) - shared > self.pool.free_blocks:
            return None
        start = len(hits) * block_size
        if self.images and self.images.reach(sequence, start, start + 1) == start:
            return None
        self.pool.share(hits)
        sequence.row = self._free_rows.pop()
        sequence.blocks = hits
        sequence.blocks_in_table, sequence.blocks_offered = 0, len(hits)
        sequence.computed, sequence.prefill_end = start, sequence.length
        if self.states:
            self.states.admit(sequence, cached_blocks)
        if sequence.cached_tokens is None:
            sequence.cached_tokens, sequence.admitted_at = start, time.monotonic()
            self.queried_tokens += sequence.length * self._prefix_caching
            self.hit_tokens += start
        self.running.append(sequence)
        return Admission(sequence.request, sequence.tokens)

    def _make_room(self, sequence: Sequence, end: int) -> bool:
        """Preempt the newest requests until this one fits up to `end`. False if it was this one."""
        needed = self._limits.blocks_for(end) - len(sequence.blocks)
        while needed > self.pool.free_blocks:
            if self._preempt_newest() is sequence:
                return False
        return True

    def _advance(
        self,
        step: ScheduledStep,
        sequence: Sequence,
        end: int,
        admission: Admission | None = None,
    ) -> int:
        """Returns how many tokens it adds to the step."""
        start, blocks = sequence.computed, sequence.blocks
        logits = range(sequence.next_logit, min(end, sequence.max_length - 1))
        new_blocks = self._grow(sequence, end)
        is_prefill = start < sequence.prefill_end
        assert sequence.row is not None
        chunk = Chunk(sequence.row, start, end, is_prefill, logits, blocks, new_blocks, admission)
        if self.states:
            chunk.state = self.states.move(sequence, chunk)
        if self.images and is_prefill:
            self.images.claim(sequence, chunk)
        step.sequences.append(sequence)
        step.chunks.append(chunk)
        sequence.uncollected += end == sequence.length
        sequence.computed = end
        sequence.next_logit = max(sequence.next_logit, end)
        # A later request of this very step may share these: each layer writes before it attends.
        self._offer_full_blocks(sequence)
        return end - start

    def _offer_full_blocks(self, sequence: Sequence) -> None:
        block_size = self._limits.block_size
        full = min(sequence.computed, len(sequence.tokens)) // block_size
        if self._prefix_caching and full > sequence.blocks_offered:
            digests = sequence.digests(full, block_size)
            for index in range(sequence.blocks_offered, full):
                self.pool.cache(sequence.blocks[index], digests[index])
            sequence.blocks_offered = full

    def _preempt_newest(self) -> Sequence:
        sequence = self.running[-1]
        self._release(sequence)
        self.waiting.appendleft(sequence)
        self.preemptions += 1
        return sequence

    def _finish(self, sequence: Sequence) -> None:
        sequence.finished = True
        del self._by_id[sequence.request.id]
        if sequence.row is None:
            self.waiting.remove(sequence)
        else:
            self._release(sequence)

    def _release(self, sequence: Sequence) -> None:
        assert sequence.row is not None
        self._offer_full_blocks(sequence)
        self.pool.release(sequence.blocks)
        self.running.remove(sequence)
        self._free_rows.append(sequence.row)
        sequence.row, sequence.blocks, sequence.computed = None, [], 0
        sequence.accepted_in_last_step = sequence.drafting.drafter_computed = 0
