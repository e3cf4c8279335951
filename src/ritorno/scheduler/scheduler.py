"""Spends each step's token budget on decoding first, and then on prefills in their turn."""

import functools
import itertools
import sys
import time
import weakref
from collections.abc import Container
from dataclasses import dataclass, field, replace

from ritorno.core.limits import Limits
from ritorno.core.messages import EngineRequest, Failure, FinishReason, Guide, TokenEvent
from ritorno.core.step import Admission, Chunk, EarlyStop, Encoding, StateMove, Step, StepResult
from ritorno.scheduler.adapter_slots import AdapterSlots
from ritorno.scheduler.allocators import HeldBlocks
from ritorno.scheduler.drafts import DraftPlanner
from ritorno.scheduler.fairness import FairQueue, SequenceGroup
from ritorno.scheduler.kv_blocks import KvBlocks
from ritorno.scheduler.media_cache import media_cache_for
from ritorno.scheduler.scores import take_scores, waits_for_scores
from ritorno.scheduler.sequence import Sequence
from ritorno.scheduler.states import StatePlanner

_MAX_PASSED_OVER = 16  # Of waiting groups that cannot start, a step looks past so many.
_SCORED_TOKEN_COST = 3  # A prompt token with log probabilities also takes the LM head and a sort.
_NOT_FINITE = Failure(
    "the model's logits are not finite: its weights hold a NaN, or a value overflowed its dtype",
    "logits_not_finite",
    status=500,
)


@dataclass(slots=True)
class ScheduledStep:
    """The scheduler's own record of a step, which it needs back with the result."""

    sequences: list[Sequence] = field(default_factory=list)
    chunks: list[Chunk] = field(default_factory=list)
    encodings: list[Encoding] = field(default_factory=list)
    early_stop: EarlyStop | None = None

    def for_runner(self) -> Step:
        return Step(tuple(self.chunks), tuple(self.encodings), self.early_stop)


class Scheduler:
    """Steps must run, and be committed, in the order in which they were scheduled."""

    def __init__(
        self,
        limits: Limits,
        prefix_caching: bool,
        drafts: DraftPlanner | None = None,
        break_even_context: int = sys.maxsize,
    ) -> None:
        """At `break_even_context` tokens, a token's attention costs as much as its weights do."""
        self._break_even_context = break_even_context
        self.preemptions = self.queried_tokens = self.hit_tokens = 0
        self.drafts = drafts
        self.has_tiers = False
        self.tier_hits = {"device": 0}
        """`hit_tokens` by where they were found, the fastest first."""
        self._limits = limits
        self._prefix_caching = prefix_caching
        self._by_id: dict[int, Sequence] = {}
        self.clear()

    def clear(self) -> None:
        """Drop every request and every cached prefix. It works from any state, even one that an
        exception left half changed."""
        for sequence in self._by_id.values():
            if sequence.request.guide:
                sequence.request.guide.close()
        limits = self._limits
        self.unsaved: list[tuple[int, bytes]] = []
        """The kind and the digest of each item that was cached since the tiers last took these."""
        self.asking_tiers: list[Sequence] = []
        """Those whose turn has come, and that the tiers have yet to hear of."""
        note = functools.partial(_note, weakref.proxy(self))
        self.kv = KvBlocks(limits, self._prefix_caching, note)
        self.running: list[Sequence] = []  # In order of admission.
        self.waiting = FairQueue(limits.max_num_batched_tokens)
        self.states = None if limits.state_snapshots is None else StatePlanner(limits, note)
        self.media = media_cache_for(limits.media, note) if limits.media else None
        self._adapters = AdapterSlots(limits.adapter_slots)
        self.awaited_guides: dict[Guide, Sequence] = {}
        """The guides whose next mask has yet to come."""
        self._free_rows = list(reversed(range(limits.max_num_seqs)))
        self._next_digests: set[bytes] = set()
        self._tokens_left = self._scored_tokens_left = 0
        self._by_id = {}

    @property
    def has_requests(self) -> bool:
        return bool(self._by_id)

    def add(self, *requests: EngineRequest) -> None:
        """Add the choices of all the prompts of one client's request, which share its turn."""
        sequences: list[Sequence] = []
        prefill_tokens, short_length = len(requests), self._limits.short_rope_length
        for _, choices in itertools.groupby(requests, lambda request: id(request.prompt)):
            digests: list[bytes] = []
            first = len(sequences)
            sequences += (Sequence(request, digests, short_length) for request in choices)
            sequences[first].asks_tiers = self.has_tiers
            is_scored = sequences[first].request.params.prompt_logprobs is not None
            prefill_tokens += sequences[-1].length * (_SCORED_TOKEN_COST if is_scored else 1)
        if sequences:
            prefill_tokens -= self.kv.longest_hit(sequences[0]) * self._limits.block_size
            self._by_id |= {sequence.request.id: sequence for sequence in sequences}
            self.waiting.add(sequences, prefill_tokens)

    def abort(self, request_id: int) -> None:
        """Does nothing if the request has ended already."""
        if sequence := self._by_id.get(request_id):
            self._finish(sequence)

    def resume(self, guide: Guide) -> TokenEvent | None:
        """For an awaited guide that has its mask. If it has failed instead, its request ends."""
        sequence = self.awaited_guides.pop(guide)
        sequence.awaits_mask = False
        return self._fail(sequence, guide.failure) if guide.failure else None

    def schedule(self) -> ScheduledStep | None:
        if self.states:
            self.states.begin_step()
        if self.media:
            self.media.begin_step(self.running)
        self._adapters.begin_step()
        if self._limits.short_rope_length:
            for sequence in [one for one in self.running if one.length > one.furthest]:
                if sequence.can_decode():
                    self._release(sequence)
        self.kv.slide_windows(self.running)
        decoding = self.waiting.decode_turns([one for one in self.running if one.can_decode()])
        block_size = self._limits.block_size
        for sequence in [one for one in decoding if not one.computed % block_size]:
            if sequence.row is not None:
                self._make_room(sequence, sequence.length, spared=())
        decoding = [sequence for sequence in decoding if sequence.row is not None]
        # Prefills are planned before the decoding is, since they may preempt some of it.
        prefills, step = ScheduledStep(), ScheduledStep()
        if self.waiting or len(decoding) < len(self.running):
            self._add_prefills(prefills, self._limits.max_num_batched_tokens - len(decoding))
            prefilling = set(prefills.sequences)
            decoding = [one for one in decoding if one.row is not None and one not in prefilling]
        self._add_decoding(step, decoding)
        step.sequences += prefills.sequences
        step.chunks += prefills.chunks
        step.encodings += prefills.encodings
        if self.drafts:
            self._add_drafts(step, self.drafts)
        return step if step.chunks else None

    def commit(self, step: ScheduledStep, result: StepResult) -> list[TokenEvent]:
        events, entry, drafts = [], 0, self.drafts
        if kept := len(result.margins):
            step.chunks = [one.with_drafts(kept) if one.drafts else one for one in step.chunks]
        for sequence, chunk in zip(step.sequences, step.chunks, strict=True):
            first, entry = entry, entry + len(chunk.logit_positions)
            if self.states:
                self.states.commit(sequence, chunk)
            if sequence.finished:
                continue
            if chunk.is_prefill and not take_scores(sequence, chunk, result, first):
                events.append(self._fail(sequence, _NOT_FINITE))
            elif chunk.end - chunk.drafts == len(sequence.tokens):
                certain = entry - chunk.drafts - 1
                accepted = drafts.settle(sequence, chunk, result, certain) if drafts else 0
                sequence.uncollected -= 1
                events.append(self._hand_out(sequence, result, certain))
                while accepted and not sequence.finished:
                    certain, accepted = certain + 1, accepted - 1
                    events.append(self._hand_out(sequence, result, certain))
        if drafts:
            drafts.learn_costs(step.chunks, result)
        if result.state_lost:
            self.start_over()
        return events

    def resumable_blocks(self, sequence: Sequence, cached_blocks: int) -> int:
        """Return the most of its cached blocks after which it could start."""
        count = cached_blocks
        while self.states and (fewer := self.states.resumable_blocks(sequence, count)) < count:
            count = self.kv.longest_hit(sequence, fewer)
        return count

    def start_over(self) -> None:
        """Trust no cached state: recompute every running request, and forget every prefix."""
        while self.running:
            self._preempt(self.running[-1])
        self.forget_prefixes()

    def forget_prefixes(self) -> None:
        """Running requests keep what they hold."""
        self.kv.forget_prefixes()
        if self.drafts:
            self.drafts.forget_replies()
        if self.states:
            self.states.forget_snapshots()
        if self.media:
            self.media.forget()

    def _add_decoding(self, step: ScheduledStep, decoding: list[Sequence]) -> None:
        """On a GPU this loop is much of the host's time. Most tokens are inside a block, so they
        take no block and fill none."""
        block_size, media = self._limits.block_size, self._limits.media
        is_plain = not (self.states or self.drafts or (media and media.is_cross_attended))
        for sequence in decoding:
            start, row = sequence.computed, sequence.row
            if not is_plain or row is None or (start + 1) % block_size < 2:
                self._advance(step, sequence, start + 1)
                continue
            sequence.uncollected += 1
            sequence.computed = sequence.next_logit = end = start + 1
            step.sequences.append(sequence)
            step.chunks.append(Chunk(row, start, end, False, range(start, end)))

    def _add_prefills(self, step: ScheduledStep, budget: int) -> None:
        long_budget, passed_over = self.waiting.long_prefill_tokens(), 0
        self._next_digests.clear()
        self._tokens_left, self._scored_tokens_left = budget, self._limits.scored_tokens or budget
        for turn, (group, takes_half) in enumerate(self.waiting.prefill_turns()):
            if not (budget := self._tokens_left):
                break
            share, affordable = budget, long_budget
            if group.is_long:
                affordable = group.affordable_tokens(long_budget, self._break_even_context)
                share = min(budget, affordable)
            share -= share // 2 * takes_half
            may_admit = bool(group.running) or passed_over < _MAX_PASSED_OVER
            if not share or not may_admit:
                continue
            tokens = self._prefill_group(step, group, share, is_oldest=turn == 0)
            passed_over += not group.running
            if group.is_long:
                long_budget -= min(tokens, affordable) * long_budget // affordable

    def _prefill_group(
        self, step: ScheduledStep, group: SequenceGroup, share: int, is_oldest: bool
    ) -> int:
        """Returns how many tokens it adds to the step."""
        left = share
        for sequence in [one for one in group.running if one.is_prefilling]:
            if left > 0 and sequence.row is not None:
                end = self._chunk_end(sequence, left)
                if end > sequence.computed and self._make_room(sequence, end, set(step.sequences)):
                    left -= self._advance(step, sequence, end)
        while left > 0 and group.waiting and (admission := self._admit(step, group, is_oldest)):
            sequence = group.running[-1]
            self.kv.grow(sequence, end := self._chunk_end(sequence, left))
            left -= self._advance(step, sequence, end, admission)
        return share - left

    def _chunk_end(self, sequence: Sequence, share: int) -> int:
        if self._limits.takes_whole_texts:
            return sequence.length
        start, share = sequence.computed, min(share, self._limits.chunk_tokens or share)
        end = self.states.furthest_end(sequence) if self.states else sequence.length
        last_scored = sequence.next_logit + self._scored_tokens_left
        end = min(end, start + share, last_scored + 1, self.kv.furthest_end(sequence))
        return self._end_among_media(sequence, start, end)

    def _end_among_media(self, sequence: Sequence, start: int, end: int) -> int:
        """An item that must not be cut may take more than its request's share of the step."""
        if not self.media:
            return end
        limit = min(start + self._tokens_left, sequence.next_logit + self._scored_tokens_left + 1)
        return self.media.whole_end(sequence, start, self.media.reach(sequence, start, end), limit)

    def _add_drafts(self, step: ScheduledStep, planner: DraftPlanner) -> None:
        """They take only the tokens and the blocks that are left, and so displace nobody."""
        step_tokens = sum(chunk.end - chunk.start for chunk in step.chunks)
        if not (budget := self._limits.max_num_batched_tokens - step_tokens):
            return
        decoding = {
            sequence: at
            for at, (sequence, chunk) in enumerate(zip(step.sequences, step.chunks, strict=True))
            if not chunk.is_prefill and (not (guide := sequence.request.guide) or guide.is_quick)
        }
        plan, step.early_stop = planner.plan([*decoding], step_tokens, budget, self.kv)
        for sequence, wanted in plan.items():
            chunk = step.chunks[at := decoding[sequence]]
            if count := min(wanted, min(self.kv.room(sequence), sequence.furthest) - chunk.end):
                self.kv.grow(sequence, chunk.end + count)
                chunk = chunk._replace(
                    new_blocks=chunk.new_blocks + self.kv.take_new_blocks(sequence)
                )
                step.chunks[at] = planner.with_drafts(sequence, chunk, count, self.kv)

    def _hand_out(self, sequence: Sequence, result: StepResult, entry: int) -> TokenEvent:
        request = sequence.request
        reason: FinishReason | None = "length"
        if not request.max_tokens:
            event = sequence.event(None, None, reason)
        elif entry in result.not_finite:
            return self._fail(sequence, _NOT_FINITE)
        elif result.vectors is not None:
            event = sequence.event(None, None, reason := "stop")
            event.vector = sequence.token_vectors or result.vectors[entry]
        else:
            reason = sequence.append(token := result.tokens[entry])
            event = sequence.event(token, result.logprobs.get(entry), reason)
            event.alignment = result.alignments.get(entry)
        if sequence.owes_prompt_logprobs:
            event.prompt_logprobs, sequence.owes_prompt_logprobs = sequence.prompt_logprobs, False
        if reason:
            self._finish(sequence)
        elif request.guide:
            self.awaited_guides[request.guide], sequence.awaits_mask = sequence, True
        return event

    def _fail(self, sequence: Sequence, failure: Failure) -> TokenEvent:
        event = sequence.event(None, None, "error")
        event.failure = failure
        self._finish(sequence)
        return event

    def _admit(
        self, step: ScheduledStep, group: SequenceGroup, is_oldest: bool
    ) -> Admission | None:
        """Start the group's next sequence, if it can start in this step."""
        sequence, block_size = group.waiting[0], self._limits.block_size
        if sequence.uncollected or sequence.awaits_mask or waits_for_scores(sequence, group):
            return None
        if sequence.awaits_tiers:
            return None
        if sequence.length > sequence.furthest:
            sequence.take_long_rope()
        if self._limits.takes_whole_texts and sequence.length > self._tokens_left:
            return None
        if not self._adapters.can_start(sequence.request.adapter):
            return None
        if self.waiting.is_owed_rows(len(self._free_rows), by=group):
            return None
        # Later requests may start before the oldest, but cannot keep it from its blocks.
        has_seniority = is_oldest and not group.running and bool(self._free_rows)
        if not self._free_rows and not self.waiting.displaceable(group, (), has_seniority):
            return None
        cached_blocks = self.kv.longest_hit(sequence)
        if self._next_digests and cached_blocks < sequence.next_logit // block_size:
            missing = sequence.digest_at((cached_blocks + 1) * block_size, block_size)
            if missing in self._next_digests:
                return None  # Another sequence is about to compute the rest of their prefix.
        if self.states and self.states.is_worth_waiting(sequence, cached_blocks):
            return None
        skipped = self.resumable_blocks(sequence, cached_blocks)
        hits, start = self.kv.hits(sequence, skipped), skipped * block_size
        if self._end_among_media(sequence, start, start + 1) == start:
            return None
        if not self._make_way(step, group, hits, has_seniority):
            return None
        if sequence.asks_tiers and (sequence.next_logit >= block_size or sequence.request.media):
            sequence.asks_tiers, sequence.awaits_tiers = False, True
            sequence.device_hit_tokens = start
            self.asking_tiers.append(sequence)
            return None
        self.kv.admit(sequence, hits)
        sequence.row = self._free_rows.pop()
        sequence.computed, sequence.prefill_end = start, sequence.length
        if self.states:
            self.states.admit(sequence, cached_blocks)
        if sequence.cached_tokens is None:
            sequence.cached_tokens, sequence.admitted_at = start, time.monotonic()
            self.queried_tokens += sequence.length * self._prefix_caching
            self.hit_tokens += start
            self.tier_hits["device"] += (own := min(start, sequence.device_hit_tokens))
            self.tier_hits[sequence.restored_from] += start - own
        self.running.append(sequence)
        self.waiting.start_next(group)
        request, slot = sequence.request, self._adapters.take(sequence.request.adapter)
        return Admission(
            replace(request, guide=None) if request.guide else request, tuple(sequence.tokens), slot
        )

    def _make_way(
        self, step: ScheduledStep, group: SequenceGroup, hits: list[HeldBlocks], has_seniority: bool
    ) -> bool:
        """Free a row for the group's next sequence, and blocks for all its tokens, since one that
        could not finish its prefill would be preempted. If that cannot be done, nothing is."""
        # A short prefill may use blocks that a running one will need later.
        prefilling = [one for one in self.running if one.is_prefilling] if group.is_long else []
        lacking = self.kv.lacking_to_start(group.waiting[0], hits, prefilling)
        if max(lacking) <= 0 and self._free_rows:
            return True
        victims = self.waiting.displaceable(group, set(step.sequences), has_seniority)
        count = self.kv.victims_needed(lacking, hits, victims)
        for sequence in victims[: count or 0]:
            self._preempt(sequence)
        return count is not None

    def _make_room(self, sequence: Sequence, end: int, spared: Container[Sequence]) -> bool:
        """Give a running sequence blocks up to `end`, preempting others if there are too few.
        False if it was preempted itself."""
        if self.kv.holds(sequence, end):
            return True
        while self.kv.room(sequence) < end:
            victim, *_ = next(self.waiting.victims(spared))
            self._preempt(victim)
            if victim is sequence:
                return False
        self.kv.grow(sequence, end)
        return True

    def _advance(
        self,
        step: ScheduledStep,
        sequence: Sequence,
        end: int,
        admission: Admission | None = None,
    ) -> int:
        """Add a chunk whose blocks the sequence holds. Returns how many tokens it has."""
        row, start, is_prefill = sequence.row, sequence.computed, sequence.is_prefilling
        assert row is not None
        logits = range(sequence.next_logit, min(end, sequence.max_length - 1))
        self._tokens_left -= end - start
        self._scored_tokens_left -= max(len(logits) - 1, 0)
        state = self.states.move(sequence, row, end) if self.states else StateMove()
        new_blocks = self.kv.take_new_blocks(sequence)
        chunk = Chunk(row, start, end, is_prefill, logits, new_blocks, admission, state)
        if self.media and sequence.request.media:
            chunk, encodings = self.media.attach(sequence, chunk)
            step.encodings += encodings
        step.sequences.append(sequence)
        step.chunks.append(chunk)
        sequence.uncollected += end == sequence.length
        sequence.computed = end
        sequence.next_logit = max(sequence.next_logit, end)
        # A later request of this very step may share these: each layer writes before it attends.
        self.kv.offer_full_blocks(sequence)
        if sequence.is_prefilling and self._prefix_caching:
            block_size = self._limits.block_size
            if (boundary := end - end % block_size + block_size) <= len(sequence.tokens):
                self._next_digests.add(sequence.digest_at(boundary, block_size))
        return end - start

    def _preempt(self, sequence: Sequence) -> None:
        self._release(sequence)
        self.preemptions += 1
        sequence.asks_tiers = self.has_tiers

    def _finish(self, sequence: Sequence) -> None:
        sequence.finished = True
        del self._by_id[sequence.request.id]
        if sequence.row is not None:
            self._release(sequence)
        self.waiting.remove(sequence)
        if self.states:
            self.states.keep_rolling_snapshot(sequence)
        if self.drafts:
            self.drafts.remember_reply(sequence)
        if guide := sequence.request.guide:
            self.awaited_guides.pop(guide, None)
            guide.close()

    def _release(self, sequence: Sequence) -> None:
        assert sequence.row is not None
        self.kv.release(sequence)
        self._adapters.release(sequence.request.adapter)
        self.running.remove(sequence)
        self.waiting.put_back(sequence)
        self._free_rows.append(sequence.row)
        sequence.row, sequence.computed = None, 0
        sequence.accepted_in_last_step = sequence.drafting.drafter_computed = 0


def _note(scheduler: Scheduler, kind: int, digest: bytes) -> None:
    if scheduler.has_tiers:
        scheduler.unsaved.append((kind, digest))
