"""The step loop, driven by its caller."""

import logging
import math
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from functools import partial
from typing import Literal, Self

from ritorno.core.errors import RequestError
from ritorno.core.fields import convert
from ritorno.core.messages import EngineRequest, EngineStatistics, TokenEvent
from ritorno.engine.default_drafting import LateDrafter
from ritorno.engine.live_weights import LiveWeights
from ritorno.engine.masks import masks_of, wait_for_masks
from ritorno.engine.prefix_tiers import PrefixTiers
from ritorno.graphs.plan import Fallback
from ritorno.graphs.statistics import GraphReport
from ritorno.graphs.timeline import Timeline
from ritorno.runner.runner import PendingResult, Runner
from ritorno.scheduler.scheduler import ScheduledStep, Scheduler

logger = logging.getLogger(__name__)

# A step waits for masks for this share of the last step's time, and may always wait the least. A
# request whose mask is later than that sits the step out.
_MASK_WAIT_SHARE = 0.1
_LEAST_MASK_WAIT_SECONDS = 0.003
_SLEEP_TAGS = "weights", "kv_cache"
_TIER_WAIT_SECONDS = 0.005  # With nothing else to do. A new request then waits no longer.


class Engine:
    """For one thread at a time, which is also worker 0 of the CPU's pool."""

    def __init__(
        self,
        runner: Runner,
        scheduler: Scheduler,
        weights: LiveWeights,
        steps_in_flight: int,
        arithmetic: str,
        late_drafter: LateDrafter | None = None,
    ) -> None:
        self.arithmetic = arithmetic
        """Names all that a result's bits depend on, but for the model and the release."""
        self.late_drafter = late_drafter
        self.weights = weights
        self.is_paused = False
        """If so, no step starts, and requests wait as they are."""
        self._asleep: set[str] = set()
        self.runner = runner
        self.scheduler = scheduler
        self.limits = runner.limits
        self.tiers = runner.tiers and PrefixTiers(scheduler, runner.tiers, runner.limits.block_size)
        self.vocab_size = runner.target.model.vocab_size
        self.adapter_sites = runner.target.built.blueprint.weights.adapter_sites
        self.needs_clearing = False
        """Set by a caller that may be interrupted at any moment, for as long as it has requests."""
        self._steps_in_flight = steps_in_flight
        self._submitted: deque[tuple[ScheduledStep, PendingResult]] = deque()
        self._mask_wait_seconds = _LEAST_MASK_WAIT_SECONDS

    @property
    def is_busy(self) -> bool:
        """A lost rank counts as work, so that the next step reports it."""
        has_work = self.scheduler.has_requests and self.may_step
        return has_work or bool(self._submitted or self.runner.team.failure)

    @property
    def is_sleeping(self) -> bool:
        return bool(self._asleep)

    @property
    def may_step(self) -> bool:
        return self.weights.are_whole and not (self.is_paused or self._asleep)

    def require_awake(self) -> None:
        """For any thread."""
        if self._asleep:
            raise RequestError("the model is asleep until wake_up", status=503)
        if not self.weights.are_whole:
            raise RequestError("the model has no weights until they are updated", status=503)

    def pause(self, clears_caches: bool) -> None:
        self.is_paused = True
        if clears_caches:
            self.start_over()

    def resume(self) -> None:
        self.is_paused = False

    def update_weights(self, folder: str) -> None:
        """Unfinished requests go on from their tokens so far, with all caches computed anew."""
        self.finish_loading().weights.update(folder, self.start_over)

    def sleep(self, level: int) -> None:
        """At level 1 the weights come back on waking, and at 2 they must be given again."""
        if convert(level, Literal[0, 1, 2], "level", RequestError):
            self.finish_loading().weights.sleep(level == 1, self.start_over)
        self._asleep |= {*_SLEEP_TAGS} if level else {"scheduling"}

    def wake_up(self, tags: Sequence[str] | None = None) -> None:
        """With `tags`, it is awake once each of its parts has been named."""
        known = *_SLEEP_TAGS, "scheduling"
        if unknown := {*(tags := tags or known)} - {*known}:
            raise RequestError(f"the tag {min(unknown)[:99]!r} is not among {known}", "tags")
        if "weights" in tags:
            self.weights.wake()
        self._asleep -= {*tags}

    def start_over(self) -> None:
        """Trust nothing that is cached, or that is on its way from a tier."""
        if self.tiers:
            self.tiers.give_up()
        self.scheduler.start_over()

    def finish_loading(self) -> Self:
        """Load now the drafter that would have come while it serves."""
        if self.late_drafter:
            self.late_drafter.work(math.inf)
        return self

    def add(self, *requests: EngineRequest) -> None:
        """Add all the choices of one client's request. They must come from a RequestBuilder, which
        has checked them against the limits."""
        self.scheduler.add(*requests)

    def abort(self, request_id: int) -> None:
        self.scheduler.abort(request_id)

    def clear(self) -> None:
        """Drop every request, and every prefix, since a step that was cut short has offered blocks
        that it never wrote. After an exception from any other method, only this one is safe."""
        self._submitted.clear()
        self.scheduler.clear()
        if self.tiers:
            self.tiers.give_up()
        self.needs_clearing = False

    def step(self) -> list[TokenEvent]:
        """May return no events, as when every request is waiting for a mask."""
        self.runner.team.require_whole()
        events = self._resume_guided()
        if self.tiers:
            self.tiers.before_step()
        started = time.monotonic()
        most = self._steps_in_flight * self.may_step
        while len(self._submitted) < most and (step := self.scheduler.schedule()):
            if self.tiers:
                self.tiers.start_fetches()  # So that they go on during the step.
            plain = step.for_runner()
            masks = masks_of(step, self._mask_wait_seconds, partial(self.runner.draft, plain))
            self._submitted.append((step, self.runner.submit(plain, masks)))
        if self._submitted:
            step, collect = self._submitted.popleft()
            result = collect()
            self.runner.team.require_whole()
            events += self.scheduler.commit(step, result)
            seconds = time.monotonic() - started
            self._mask_wait_seconds = max(_MASK_WAIT_SHARE * seconds, _LEAST_MASK_WAIT_SECONDS)
            self._work_on_drafter(step, seconds)
        elif self.scheduler.awaited_guides:
            next(iter(self.scheduler.awaited_guides)).wait(_LEAST_MASK_WAIT_SECONDS)
        elif self.tiers:
            self.tiers.start_fetches()
            self.tiers.wait(_TIER_WAIT_SECONDS)
        if self.tiers:
            self.tiers.start_fetches()
            self.tiers.save()
        if self.scheduler.drafts:
            self.scheduler.drafts.counts.log_now_and_then(is_idle=not self.is_busy)
        for event in events:
            if event.failure:
                logger.error("request %d failed: %s", event.request_id, event.failure.message)
        return events

    def _work_on_drafter(self, step: ScheduledStep, seconds: float) -> None:
        """Never while a request waits for its first token, or under a load that leaves no room."""
        late, scheduler = self.late_drafter, self.scheduler
        if not (late and late.has_work and scheduler.drafts) or scheduler.waiting:
            return
        if not any(one.is_prefill for one in step.chunks) and scheduler.drafts.has_slack(
            len(step.chunks)
        ):
            late.after_step(seconds)

    def _resume_guided(self) -> list[TokenEvent]:
        """Returns the events of the requests whose guides have failed."""
        guides = dict.fromkeys(self.scheduler.awaited_guides, ())
        ready = wait_for_masks(guides, self._mask_wait_seconds)
        return [event for guide in ready if (event := self.scheduler.resume(guide))]

    def forget_prefixes(self) -> None:
        self.scheduler.forget_prefixes()

    def flush_tiers(self, clears: bool = False) -> Future[None] | None:
        """The result comes once the tiers have all that is cached, or have been cleared."""
        if not self.tiers:
            return None
        self.tiers.save()
        return self.tiers.memory.flush(clears)

    def cache_owner(self) -> str:
        """For any thread."""
        return self.tiers.memory.owner.hex()[:16] if self.tiers else ""

    def statistics(self) -> EngineStatistics:
        """The one method that any thread may call, so that a scrape never waits for a step."""
        scheduler, graphs = self.scheduler, self.runner.executor.statistics
        # Copies, since the engine's thread may add a key meanwhile.
        replays, eager = dict(graphs.replays), dict(graphs.eager)
        drafts = scheduler.drafts.counts if scheduler.drafts else None
        return EngineStatistics(
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            cache_usage=scheduler.kv.usage,
            preemptions=scheduler.preemptions,
            queried_tokens=scheduler.queried_tokens,
            hit_tokens=scheduler.hit_tokens,
            drafts=(drafts.drafts, drafts.draft_tokens, drafts.accepted_tokens) if drafts else None,
            tier_hits=dict(scheduler.tier_hits),
            replays={(key.kind, key.size): count for key, count in replays.items()},
            eager_steps={
                reason: sum(count for (_, why), count in eager.items() if why is reason)
                for reason in Fallback
            },
        )

    def start_profile(self, marks_device: bool) -> None:
        if self.runner.executor.timeline:
            raise RequestError("a profile is running", status=409)
        self.runner.executor.timeline = Timeline()
        if marks_device:
            self.runner.backend.set_profiling(True)

    def stop_profile(self, marks_device: bool) -> Timeline:
        if not (timeline := self.runner.executor.timeline):
            raise RequestError("no profile is running", status=409)
        self.runner.executor.timeline = None
        if marks_device:
            self.runner.backend.set_profiling(False)
        return timeline

    def graph_report(self) -> GraphReport:
        return self.runner.executor.report()

    def recapture(self, sizes: tuple[int, ...]) -> GraphReport:
        self.require_awake()
        self.runner.recapture(sizes)
        return self.graph_report()
