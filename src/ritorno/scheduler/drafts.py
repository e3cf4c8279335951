"""Adds drafts to a step's decoding requests, and settles which were accepted.

A draft token is accepted if it is the token that the target samples in its place. So drafts decide
only how many tokens a step yields, and never which.
"""

from collections import defaultdict
from dataclasses import replace

from ritorno.core.speculation import Cost, DrafterFacts, DraftStyle, Method, Speculation
from ritorno.core.step import Chunk, EarlyStop, StepResult
from ritorno.scheduler.acceptance import AcceptanceByMargin, AcceptanceRate, DraftCounts
from ritorno.scheduler.draft_lengths import (
    DraftProposal,
    choose_lengths,
    has_slack,
    least_chances,
    longest_lengths,
    speed_alone,
)
from ritorno.scheduler.kv_blocks import KvBlocks
from ritorno.scheduler.measured_costs import CostMeter, MeasuredCost
from ritorno.scheduler.ngram import look_up
from ritorno.scheduler.sequence import Sequence
from ritorno.scheduler.suffix import SuffixLookup

_DRAFTER = 0  # Stands for the length of a match, where there is none.
_FIRST_RATE, _PRIOR_TOKENS = 0.6, 2
# A model agrees with its own copy about as often on any text, so a few misses mean little.
_SELF_FIRST_RATE, _SELF_PRIOR_TOKENS = 0.85, 24
# What is left of the evidence after each step: a request's own, and all requests'.
_OWN_MEMORY, _SHARED_MEMORY = 0.92, 0.99
_PROBING_SHARE = 0.015  # Of the time, for trying a drafter that has not been paying.
_USUAL_REPLY_TOKENS = 128


class DraftPlanner:
    def __init__(
        self, config: Speculation, block_size: int, target: Cost, drafter: DrafterFacts | None
    ) -> None:
        self.counts = DraftCounts()
        self._config, self._block_size = config, block_size
        self._meter = CostMeter()
        self._target = MeasuredCost(target) if config.is_default else target
        self._drafter: DrafterFacts | None = None
        if drafter:
            self.add_drafter(drafter)
        self._shared_acceptance: defaultdict[int, AcceptanceRate] = defaultdict(AcceptanceRate)
        self._by_margin = AcceptanceByMargin()
        self._probing_credit = 0.0
        has_suffixes = config.method in (Method.SELF, Method.SUFFIX)
        self._suffixes = SuffixLookup(config.suffix) if has_suffixes else None

    def add_drafter(self, facts: DrafterFacts) -> None:
        is_measured = self._config.is_default
        self._drafter = replace(facts, cost=MeasuredCost(facts.cost)) if is_measured else facts

    def has_slack(self, step_tokens: int) -> bool:
        return has_slack(step_tokens, self._target)

    def learn_costs(self, chunks: list[Chunk], result: StepResult) -> None:
        """A prefill's time depends on much besides its tokens, so it ends a run of comparisons."""
        if not isinstance(self._target, MeasuredCost):
            return
        if any(chunk.is_prefill for chunk in chunks):
            self._meter.pause()
            return
        *drafters, targets = result.timings
        for tokens, seconds in drafters:
            assert self._drafter and isinstance(self._drafter.cost, MeasuredCost)
            self._meter.add(self._drafter.cost, tokens, seconds)
        self._meter.add(self._target, *targets)

    def plan(
        self, decoding: list[Sequence], step_tokens: int, budget: int, kv: KvBlocks
    ) -> tuple[dict[Sequence, int], EarlyStop | None]:
        """How many tokens each should draft at most, of `budget` in all."""
        if not decoding or (self._config.adaptive and not self.has_slack(step_tokens)):
            return {}, None
        proposals = {
            one: proposal
            for one in decoding
            if (proposal := self._propose(one, step_tokens, kv)).most > 0
        }
        if self._config.adaptive:
            cost = self._drafter.cost if self._drafter else None
            lengths = choose_lengths([*proposals.values()], step_tokens, budget, self._target, cost)
        else:
            lengths = longest_lengths([*proposals.values()], budget)
        plan = {
            sequence: count for sequence, count in zip(proposals, lengths, strict=True) if count
        }
        drafter = self._drafter
        if len(plan) == 1 and self._config.adaptive and drafter and drafter.can_stop_early:
            ((sequence, count),) = plan.items()
            if not (proposal := proposals[sequence]).is_free:
                least = least_chances(proposal, count, step_tokens, self._target, drafter.cost)
                stop = EarlyStop(self._by_margin.chances(proposal.rate), least)
                return {sequence: min(proposal.most, budget)}, stop
        return plan or self._probe([*proposals], step_tokens, kv), None

    def with_drafts(self, sequence: Sequence, chunk: Chunk, count: int, kv: KvBlocks) -> Chunk:
        """Return a decoding chunk with so many more positions, which hold drafts."""
        drafter_start, drafting = 0, sequence.drafting
        drafter = None if drafting.follows_guess else self._drafter
        if drafter and drafter.style is DraftStyle.CATCHING_UP:
            drafter_start = self._drafter_start(sequence, kv)
            if not drafter.is_recurrent:
                kv.note_drafter_fills(sequence, drafter_start, chunk.end)
        return chunk.with_drafts(count)._replace(
            draft_tokens=tuple(drafting.guess[:count]) if drafting.follows_guess else (),
            drafter_start=drafter_start,
        )

    def settle(self, sequence: Sequence, chunk: Chunk, result: StepResult, certain: int) -> int:
        """How many drafts were accepted. `certain` is the entry of the token before them."""
        drafting = sequence.drafting
        drafts = chunk.draft_tokens or result.drafts.get(chunk.row, [])
        guess, drafting.guess, accepted = drafting.guess, [], 0
        if chunk.row not in result.unmasked_drafts:
            source = drafting.match_length if chunk.draft_tokens else _DRAFTER
            accepted = self._score(sequence, source, drafts, result.tokens, certain)
            if not chunk.draft_tokens:
                self._by_margin.add(result.margins, accepted)
                # A guess that was not verified still shows, for nothing, how good guesses are.
                known = guess[: accepted + 1]
                self._score(sequence, drafting.match_length, known, result.tokens, certain)
        sequence.accepted_in_last_step = accepted
        if drafts:
            self.counts.add(chunk.drafts, accepted)
            drafting.draft_tokens += chunk.drafts
            drafting.accepted_tokens += accepted
            if (drafter := self._drafter) and not chunk.draft_tokens:
                # A recurrent drafter has committed no draft, and a head saw only guessed states.
                keeps_drafts = not (drafter.is_recurrent or drafter.reads_hidden_states)
                kept = min(accepted, chunk.drafts - 1) if keeps_drafts else 0
                drafting.drafter_computed = sequence.computed + kept
            sequence.computed += accepted
            sequence.next_logit = sequence.computed
        return accepted

    def remember_reply(self, sequence: Sequence) -> None:
        if self._suffixes:
            prompt_tokens = len(sequence.request.prompt)
            self._suffixes.remember(sequence.salt_digest, sequence.tokens, prompt_tokens)

    def forget_replies(self) -> None:
        if self._suffixes:
            self._suffixes.replies.forget()

    def _score(
        self,
        sequence: Sequence,
        match_length: int,
        tried: list[int] | tuple[int, ...],
        sampled: list[int],
        first: int,
    ) -> int:
        """Count how many of the tokens were sampled from `first` on, and learn from that."""
        matched = 0
        while matched < len(tried) and tried[matched] == sampled[first + matched]:
            matched += 1
        if tried:
            sequence.drafting.acceptance[match_length].add(len(tried), matched, _OWN_MEMORY)
            self._shared_acceptance[match_length].add(len(tried), matched, _SHARED_MEMORY)
        return matched

    def _rate(self, sequence: Sequence, match_length: int) -> float:
        first, weight = _FIRST_RATE, _PRIOR_TOKENS
        if match_length == _DRAFTER:
            if self._drafter and self._drafter.style is DraftStyle.SELF:
                first, weight = _SELF_FIRST_RATE, _SELF_PRIOR_TOKENS
        elif self._suffixes:
            first = match_length**2 / (match_length**2 + 8)  # From 0.1 for one token up to 0.99.
        prior = self._shared_acceptance[match_length].rate(first, weight)
        return sequence.drafting.acceptance[match_length].rate(prior, weight)

    def _propose(self, sequence: Sequence, step_tokens: int, kv: KvBlocks) -> DraftProposal:
        length, drafting = len(sequence.tokens), sequence.drafting
        left = sequence.max_length - length - 1
        most = min(self._config.tokens, left)
        drafting.follows_guess = not self._drafter
        if not self._drafter:
            return self._guess(sequence, most)
        # A reply that has gone on for long is likely to go on for as long again.
        horizon = min(left, max(_USUAL_REPLY_TOKENS, length - len(sequence.request.prompt)))
        drafted = DraftProposal(
            self._rate(sequence, _DRAFTER),
            min(most, self._drafter.max_positions - length, self._drafter.most_drafts),
            self._catching_up_cost(sequence, kv) / max(horizon / 2, 1),
            in_one_pass=self._drafter.style is DraftStyle.BLOCK,
        )
        if not self._suffixes or not (guessed := self._guess(sequence, most)).most:
            return drafted
        costs = step_tokens, self._target, self._drafter.cost
        drafting.follows_guess = speed_alone(guessed, *costs) > speed_alone(drafted, *costs)
        return guessed if drafting.follows_guess else drafted

    def _guess(self, sequence: Sequence, most: int) -> DraftProposal:
        config, drafting = self._config, sequence.drafting
        text = sequence.tokens, drafting.searched
        if self._suffixes:
            found = self._suffixes.look_up(sequence.salt_digest, *text, most)
        else:
            found = look_up(*text, range(config.shortest_match, config.longest_match + 1), most)
        drafting.match_length, drafting.guess = found
        rate = self._rate(sequence, drafting.match_length)
        return DraftProposal(rate, len(drafting.guess), is_free=True)

    def _probe(
        self, sequences: list[Sequence], step_tokens: int, kv: KvBlocks
    ) -> dict[Sequence, int]:
        """An acceptance rate is learnt only by drafting, so a little of the time goes to that."""
        if not self._drafter or not sequences:
            return {}
        self._probing_credit += _PROBING_SHARE * self._target(step_tokens)
        sequence = min(sequences, key=lambda one: one.drafting.draft_tokens)
        cost = self._drafter.cost(1) + self._catching_up_cost(sequence, kv)
        cost += self._target(step_tokens + 1) - self._target(step_tokens)
        if cost > self._probing_credit:
            return {}
        self._probing_credit -= cost
        sequence.drafting.follows_guess = False
        return {sequence: 1}

    def _catching_up_cost(self, sequence: Sequence, kv: KvBlocks) -> float:
        assert self._drafter
        if self._drafter.style is not DraftStyle.CATCHING_UP:
            return 0
        behind = len(sequence.tokens) - self._drafter_start(sequence, kv)
        return self._drafter.cost(behind) - self._drafter.cost(1)

    def _drafter_start(self, sequence: Sequence, kv: KvBlocks) -> int:
        """It shares the target's blocks, so it need not redo those that it filled for others."""
        assert self._drafter
        start, last = sequence.drafting.drafter_computed, len(sequence.tokens) - 1
        while not self._drafter.is_recurrent and start < last:
            if not kv.drafter_has_filled(sequence, start):
                break
            start += self._block_size - start % self._block_size
        return max(min(start, last), int(self._drafter.reads_hidden_states))
