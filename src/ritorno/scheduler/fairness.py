"""Shares a step's tokens, the rows and the KV blocks among clients' requests.

A request may have many sequences, one for each choice of each prompt. They form a group, and all
sharing goes by group. None of this changes a reply: it only decides when a token is computed.
"""

import itertools
from bisect import bisect_left, insort
from collections import Counter, deque
from collections.abc import Container, Iterator
from dataclasses import dataclass, field

from ritorno.scheduler.sequence import Sequence

_LONG_PREFILL_STEPS = 4  # A prefill is long if it would fill more than so many steps.
_LEAST_LONG_CHUNK = 16  # Tokens. Reading a long context for fewer would be mostly waste.
_LONG_CHUNK_PARTS = 8  # However long its context, a chunk keeps one part in so many of its budget.
_WARY_STEPS = 16  # For so long after other requests have left, a long prefill expects more.
_LONG_PREFILL_PARTS = 4  # Beside other requests, long prefills get one part in so many of a step.

Arrival = tuple[int, int]
"""A request's priority and its number. One with a lower priority value counts as older."""


@dataclass(eq=False)
class SequenceGroup:
    arrival: Arrival
    prefill_tokens: int
    """Of its prompts, less the prefix that was cached when it arrived."""
    is_long: bool
    waiting: deque[Sequence]
    running: list[Sequence] = field(default_factory=list)
    """In order of admission."""

    @property
    def has_prefill(self) -> bool:
        return bool(self.waiting) or any(sequence.is_prefilling for sequence in self.running)

    def affordable_tokens(self, budget: int, break_even_context: int) -> int:
        """How many of its prefill's tokens cost as much as `budget` tokens at a prompt's start."""
        context = max((one.computed for one in self.running if one.is_prefilling), default=0)
        least = min(budget, max(budget // _LONG_CHUNK_PARTS, _LEAST_LONG_CHUNK))
        return max(budget - budget * context // (break_even_context + context), least)


def _by_size(group: SequenceGroup) -> tuple[int, int, int]:
    return group.arrival[0], group.prefill_tokens, group.arrival[1]


def _by_age(group: SequenceGroup) -> Arrival:
    return group.arrival


class FairQueue:
    """Holds every unfinished sequence. Its length is the number that are waiting."""

    def __init__(self, step_tokens: int) -> None:
        self._step_tokens = step_tokens
        self._arrivals = itertools.count()
        self._group_of: dict[Sequence, SequenceGroup] = {}
        self._oldest_first: list[SequenceGroup] = []
        self._smallest_first: list[SequenceGroup] = []
        self._running: dict[SequenceGroup, None] = {}
        self._waiting_sequences = 0
        self._wary_steps = 0

    def __len__(self) -> int:
        return self._waiting_sequences

    def add(self, sequences: list[Sequence], prefill_tokens: int) -> None:
        is_long = prefill_tokens > _LONG_PREFILL_STEPS * self._step_tokens
        arrival = sequences[0].request.params.priority, next(self._arrivals)
        group = SequenceGroup(arrival, prefill_tokens, is_long, deque(sequences))
        self._group_of |= dict.fromkeys(sequences, group)
        insort(self._oldest_first, group, key=_by_age)
        insort(self._smallest_first, group, key=_by_size)
        self._waiting_sequences += len(sequences)

    def start_next(self, group: SequenceGroup) -> None:
        group.running.append(group.waiting.popleft())
        self._running[group] = None
        self._waiting_sequences -= 1

    def put_back(self, sequence: Sequence) -> None:
        """Make a running sequence the next of its group to start."""
        group = self._group_of[sequence]
        group.running.remove(sequence)
        if not group.running:
            del self._running[group]
        group.waiting.appendleft(sequence)
        self._waiting_sequences += 1

    def remove(self, sequence: Sequence) -> None:
        """Of a sequence that is not running."""
        group = self._group_of.pop(sequence)
        group.waiting.remove(sequence)
        self._waiting_sequences -= 1
        if not group.waiting and not group.running:
            del self._oldest_first[bisect_left(self._oldest_first, group.arrival, key=_by_age)]
            del self._smallest_first[
                bisect_left(self._smallest_first, _by_size(group), key=_by_size)
            ]

    def prefill_turns(self) -> Iterator[tuple[SequenceGroup, bool]]:
        """The groups that have a prefill to compute, and whether each must leave half of its tokens
        to others. The oldest goes first, so that none starves, and then the smallest."""
        oldest = next((group for group in self._oldest_first if group.has_prefill), None)
        if oldest is None:
            return
        smaller = itertools.takewhile(lambda group: group is not oldest, self._smallest_first)
        yield oldest, any(one.is_long == oldest.is_long and one.has_prefill for one in smaller)
        for group in self._smallest_first:
            if group is not oldest and group.has_prefill:
                yield group, False

    def long_prefill_tokens(self) -> int:
        """The most that long prefills may take of this step. A step's time follows its tokens, and
        every other request waits for it, as does one that arrives during the step. Call it once
        for each step."""
        is_alone = all(group.is_long and group.has_prefill for group in self._oldest_first)
        has_long = any(group.is_long for group in self._running)
        self._wary_steps = max(self._wary_steps - 1, 0) if is_alone else _WARY_STEPS * has_long
        if is_alone and not self._wary_steps:
            return self._step_tokens
        return max(self._step_tokens // _LONG_PREFILL_PARTS, 1)

    def decode_turns(self, decoding: list[Sequence]) -> list[Sequence]:
        """Those that get a token in this step. Where they would leave too little of it for others'
        prefills, the groups with most sequences give way."""
        usual = self._step_tokens - self._step_tokens // _LONG_PREFILL_PARTS
        if len(decoding) <= min(usual, self._step_tokens - 1) or len(self._oldest_first) == 1:
            return decoding[: self._step_tokens]
        counts: Counter[SequenceGroup] = Counter()
        rank = {}
        for sequence in decoding:
            counts[group := self._group_of[sequence]] += 1
            rank[sequence] = counts[group]
        most = self._step_tokens
        if any(group.has_prefill and group not in counts for group in self._oldest_first):
            most = min(most, max(min(usual, most - 1), len(counts)))
        return sorted(decoding, key=rank.__getitem__)[:most]

    def is_owed_rows(self, free_rows: int, by: SequenceGroup) -> bool:
        """Whether all the free rows are owed to waiting groups that run fewer sequences."""
        if not by.running or not free_rows:
            return False
        count = len(by.running)
        owed = (one for one in self._oldest_first if one.waiting and len(one.running) < count)
        return next(itertools.islice(owed, free_rows - 1, None), None) is not None

    def victims(self, spared: Container[Sequence]) -> Iterator[tuple[Sequence, int, Arrival]]:
        """The running sequences in the order in which to preempt them: the newest of the group that
        runs most, and of equal groups the newest. Each comes with how many its group would still be
        running, itself included, and with its group's arrival."""
        ranked = [
            (sequence, count, group.arrival)
            for group in self._running
            for count, sequence in enumerate(group.running, 1)
            if sequence not in spared
        ]
        return iter(sorted(ranked, key=lambda victim: victim[1:], reverse=True))

    def displaceable(
        self, by: SequenceGroup, spared: Container[Sequence], has_seniority: bool
    ) -> list[Sequence]:
        """The sequences that a group may preempt in order to start one of its own: those of groups
        that run at least two more, and with seniority those of all later groups."""
        least = len(by.running) + 2
        if not has_seniority and all(len(group.running) < least for group in self._running):
            return []
        return [
            sequence
            for sequence, count, arrival in self.victims(spared)
            if count >= least or (has_seniority and arrival > by.arrival)
        ]
