"""The scheduler against a pretend device, which knows what each slot of the cache holds."""

import zlib
from collections import deque
from dataclasses import dataclass, field

from hypothesis import given, settings
from hypothesis import strategies as st

from ritorno import SamplingParams
from ritorno.core.limits import Limits
from ritorno.core.messages import EngineRequest, TokenLogprobs
from ritorno.core.speculation import Method, Speculation, StepCost
from ritorno.core.step import NO_SLOT, StepResult
from ritorno.scheduler.drafts import DraftPlanner
from ritorno.scheduler.scheduler import Scheduler

BLOCK_SIZE = 4
STOP = 0


def next_token(prefix):
    """Often the last token again, so that some drafts are accepted."""
    choice = zlib.crc32(bytes(prefix)) % 20
    return choice if choice < 9 else prefix[-1]


@dataclass
class PretendDevice:
    limits: Limits
    slots: dict = field(default_factory=dict)
    history: dict = field(default_factory=dict)
    tables: dict = field(default_factory=dict)
    requests: dict = field(default_factory=dict)
    states: dict = field(default_factory=dict)

    def run(self, chunks):
        assert (
            sum(chunk.end - chunk.start for chunk in chunks) <= self.limits.max_num_batched_tokens
        )
        assert len({chunk.row for chunk in chunks}) == len(chunks)
        logit_rows = sum(len(chunk.logit_positions) - chunk.drafts for chunk in chunks)
        assert logit_rows <= self.limits.logit_rows(self.limits.max_num_batched_tokens)
        written = [slot for chunk in chunks for slot in self._write(chunk)]
        assert len(set(written)) == len(written), "two tokens share a slot"
        if self.limits.state_snapshots is not None:
            self._move_states(chunks)
        result = StepResult([], {})
        for chunk in chunks:
            history, request = self.history[chunk.row], self.requests[chunk.row]
            for window in self.limits.windows:
                for position in range(max(chunk.start + 1 - window, 0) if window else 0, chunk.end):
                    assert self.slots[self._slot(chunk, window, position)] == self._content(
                        chunk, position
                    )
            inputs = list(history)
            for position in chunk.logit_positions:
                assert chunk.start <= position < chunk.end
                if position + 1 >= len(request.prompt):
                    history[position + 1 :] = [next_token(inputs[: position + 1])]
                token = history[position + 1]
                result.logprobs[len(result.tokens)] = TokenLogprobs(token, position, 1, [])
                result.tokens.append(token)
        return result

    def _move_states(self, chunks):
        written = {}
        for chunk in chunks:
            source, target, snapshot, snapshot_tokens, accepted, drafts = chunk.state
            assert (target, drafts) == (chunk.row, chunk.drafts)
            assert (source == NO_SLOT) == (chunk.start == 0)
            if chunk.start:
                (salt, seen), stashed = self.states[source]
                assert (salt, seen + stashed[:accepted]) == self._content(chunk, chunk.start - 1)
            written[target] = self._content(chunk, chunk.end - drafts - 1), list(chunk.draft_tokens)
            if snapshot != NO_SLOT:
                assert self.limits.max_num_seqs <= snapshot < self.limits.state_slots
                assert -accepted < snapshot_tokens <= chunk.end - drafts - chunk.start
                assert snapshot not in written
                assert snapshot not in [other.state.source for other in chunks]
                written[snapshot] = self._content(chunk, chunk.start + snapshot_tokens - 1), []
        self.states |= written

    def _write(self, chunk):
        assert 0 <= chunk.row < self.limits.max_num_seqs
        if chunk.admission:
            self.history[chunk.row] = list(chunk.admission.tokens)
            self.requests[chunk.row], self.tables[chunk.row] = chunk.admission.request, {}
        for window, first, blocks in chunk.new_blocks:
            self.tables[chunk.row] |= {(window, at): one for at, one in enumerate(blocks, first)}
        certain = chunk.end - chunk.drafts
        assert chunk.is_prefill or chunk.start + 1 == certain > len(self.requests[chunk.row].prompt)
        if chunk.drafts:
            self.history[chunk.row][certain:] = chunk.draft_tokens
        for window in self.limits.windows:
            for position in chunk.span:
                self.slots[slot := self._slot(chunk, window, position)] = self._content(
                    chunk, position
                )
                yield slot

    def _slot(self, chunk, window, position):
        block = self.tables[chunk.row][window, position // BLOCK_SIZE]
        assert 0 <= block < self.limits.pool_blocks(window)
        return window, block, position % BLOCK_SIZE

    def _content(self, chunk, position):
        return self.requests[chunk.row].cache_salt, self.history[chunk.row][: position + 1]


def request(number, prompt, max_tokens, salt=None, scores_prompt=False, stops=()):
    params = SamplingParams(prompt_logprobs=0 if scores_prompt else None)
    return EngineRequest(number, prompt, params, max_tokens, frozenset(stops), 0, salt)


def solo_reply(request):
    tokens = list(request.prompt)
    for _ in range(request.max_tokens):
        tokens.append(next_token(tokens))
        if tokens[-1] in request.stop_tokens:
            break
    return tokens[len(request.prompt) :]


prompts = st.builds(
    lambda shared, own: [1] * shared + own,
    st.integers(0, 14),
    st.lists(st.integers(1, 2), min_size=1, max_size=6),
)
arrivals = st.tuples(
    st.tuples(
        prompts,
        st.integers(0, 12),
        st.sampled_from([None, "a"]),
        st.booleans(),
        st.sampled_from([(), (STOP,)]),
    ),
    st.integers(0, 6),  # The step it arrives at.
    st.none() | st.integers(0, 20),  # The steps until it is aborted.
)


@st.composite
def all_limits(draw):
    windows = draw(st.sampled_from([(None,), (None,), (None, 6), (None, 9, 1), (5,), (10, 3)]))
    fewest_blocks = -(-(windows[0] - 1) // BLOCK_SIZE) + 1 if windows[0] else 8
    return Limits(
        max_model_len=32,
        max_num_seqs=draw(st.integers(1, 6)),
        max_num_batched_tokens=draw(st.integers(1, 24)),
        block_size=BLOCK_SIZE,
        num_blocks=draw(st.integers(fewest_blocks, fewest_blocks + 6)),
        state_snapshots=draw(st.none() | st.integers(0, 4)),
        windows=windows,
        scored_tokens=draw(st.none() | st.integers(1, 5)),
    )


@settings(max_examples=2000)
@given(
    traffic=st.lists(arrivals, min_size=1, max_size=10),
    limits=all_limits(),
    prefix_caching=st.booleans(),
    steps_in_flight=st.integers(1, 2),
    drafts=st.sampled_from([0, 0, 1, 3, 6]),
)
def test_every_request_ends_rightly_and_nothing_leaks_or_is_shared_wrongly(
    traffic, limits, prefix_caching, steps_in_flight, drafts
):
    planner = None
    if drafts:
        config = Speculation(Method.NGRAM, drafts, adaptive=False, shortest_match=1)
        planner, steps_in_flight = DraftPlanner(config, BLOCK_SIZE, StepCost(1, 0), None), 1
    scheduler, device = Scheduler(limits, prefix_caching, planner), PretendDevice(limits)
    requests = [request(number, *fields) for number, (fields, _, _) in enumerate(traffic)]
    events = {one.id: [] for one in requests}
    submitted, pools = deque(), [allocator.pool for allocator in scheduler.kv.allocators]
    for now in range(2000):
        for one, (_, arrival, patience) in zip(requests, traffic, strict=True):
            if now == arrival:
                scheduler.add(one)
            if patience is not None and now == arrival + patience:
                scheduler.abort(one.id)
        while len(submitted) < steps_in_flight and (step := scheduler.schedule()):
            submitted.append((step, device.run(step.chunks)))
        assert submitted or not scheduler.has_requests, "stalled"
        if submitted:
            for event in scheduler.commit(*submitted.popleft()):
                events[event.request_id].append(event)
        elif now > 6:
            break
        for group, pool in enumerate(pools):
            held = {block for one in scheduler.running for block in one.held[group].blocks}
            assert pool.free_blocks == pool.num_blocks - len(held)

    assert not scheduler.has_requests
    for pool in pools:
        assert sorted(pool.allocate() for _ in range(pool.num_blocks)) == [*range(pool.num_blocks)]
    if scheduler.states:
        snapshots = scheduler.states.pool
        snapshots.begin_step()
        assert sorted(snapshots.reserve() for _ in snapshots.slots) == [*snapshots.slots]
    for one, (_, _, patience) in zip(requests, traffic, strict=True):
        own, expected = events[one.id], solo_reply(one)
        tokens = [event.token for event in own if event.token is not None]
        finished = [event.finish_reason is not None for event in own]
        assert not any(finished[:-1])
        if patience is None:
            assert finished[-1]
        assert tokens == (expected if any(finished) else expected[: len(tokens)])
        if own and one.params.prompt_logprobs is not None:
            assert [entry.logprob for entry in own[0].prompt_logprobs] == [
                *range(len(one.prompt) - 1)
            ]


def run_to_the_end(scheduler, device):
    steps, events = [], []
    while step := scheduler.schedule():
        pairs = zip(step.sequences, step.chunks, strict=True)
        steps.append([(s.request.id, c.start, c.end, c.is_prefill) for s, c in pairs])
        events += scheduler.commit(step, device.run(step.chunks))
    return steps, events


def test_running_requests_go_first_and_a_one_token_tail_is_still_prefill():
    limits = Limits(32, 4, 6, BLOCK_SIZE, 16)
    scheduler = Scheduler(limits, prefix_caching=False)
    scheduler.add(request(0, [1], 3))
    scheduler.add(request(1, [2] * 11, 1))
    assert run_to_the_end(scheduler, PretendDevice(limits))[0] == [
        [(0, 0, 1, True), (1, 0, 5, True)],
        [(0, 1, 2, False), (1, 5, 10, True)],
        [(0, 2, 3, False), (1, 10, 11, True)],
    ]


def test_the_newest_request_is_preempted_and_its_recomputing_is_prefill():
    limits = Limits(8, 4, 16, BLOCK_SIZE, 2)
    scheduler = Scheduler(limits, prefix_caching=False)
    scheduler.add(request(0, [1] * 4, 2))
    scheduler.add(request(1, [2] * 4, 2))
    steps, _ = run_to_the_end(scheduler, PretendDevice(limits))
    assert steps[1:] == [[(0, 4, 5, False)], [(1, 0, 5, True)]]


def test_a_prefix_is_kept_until_its_blocks_are_needed_and_loses_its_end_first():
    limits = Limits(16, 1, 16, BLOCK_SIZE, 4)
    scheduler = Scheduler(limits, prefix_caching=True)
    for number, (token, length, salt) in enumerate(
        [(1, 13, None), (1, 13, None), (1, 12, None), (2, 7, None), (1, 13, None), (1, 13, "a")]
    ):
        scheduler.add(request(number, [token] * length, 1, salt))
    _, events = run_to_the_end(scheduler, PretendDevice(limits))
    assert [event.cached_tokens for event in events] == [0, 12, 8, 0, 8, 0]


def recurrent_hits(prompts, max_tokens=1, snapshots=8, sequences=1):
    limits = Limits(64, sequences, 64, BLOCK_SIZE, 64, snapshots)
    scheduler, device = Scheduler(limits, prefix_caching=True), PretendDevice(limits)
    for number, prompt in enumerate(prompts):
        scheduler.add(request(number, prompt, max_tokens))
    _, events = run_to_the_end(scheduler, device)
    return [event.cached_tokens for event in events if event.finish_reason]


def test_a_recurrent_hit_needs_a_snapshot_and_one_is_left_where_prompts_part():
    assert recurrent_hits([[1] * 9 + [own] * 9 for own in (2, 3, 4, 2)]) == [0, 0, 8, 16]


def test_requests_that_arrive_together_wait_one_step_for_the_first_ones_snapshot():
    assert recurrent_hits([[1] * 18] * 3, sequences=3) == [0, 16, 16]


def test_the_least_recently_used_snapshot_makes_way():
    prompts = [[token] * 5 for token in (1, 2, 1, 3, 1, 2)]
    assert recurrent_hits(prompts, snapshots=2) == [0, 0, 4, 0, 4, 0]


def test_a_long_reply_keeps_one_rolling_snapshot_and_the_next_turn_starts_there():
    first = request(0, [1] * 6, 30)
    next_turn = first.prompt + solo_reply(first) + [2]
    limits = Limits(64, 1, 64, BLOCK_SIZE, 64, state_snapshots=3)
    scheduler = Scheduler(limits, prefix_caching=True)
    for one in (first, request(1, next_turn, 1), request(2, first.prompt, 1)):
        scheduler.add(one)
    _, events = run_to_the_end(scheduler, PretendDevice(limits))
    assert [event.cached_tokens for event in events[-2:]] == [32, 4]


def test_a_lower_priority_value_starts_first():
    scheduler = Scheduler(Limits(64, 1, 16, BLOCK_SIZE, 32), prefix_caching=False)
    for number, priority in enumerate([0, 5, -1, 0]):
        params = SamplingParams(priority=priority)
        scheduler.add(EngineRequest(number, [1, 2], params, 1, frozenset(), 0))
    order = []
    while step := scheduler.schedule():
        order += [event.request_id for event in scheduler.commit(step, StepResult([1], {}))]
    assert order == [2, 0, 3, 1]
