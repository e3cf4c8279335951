"""The step loop, driven by its caller."""

from collections import deque

from ritorno.core.messages import EngineRequest, TokenEvent
from ritorno.graphs.statistics import GraphReport
from ritorno.runner.runner import PendingResult, Runner
from ritorno.scheduler.scheduler import ScheduledStep, Scheduler


class Engine:
    """For one thread at a time, which is also worker 0 of the CPU's pool."""

    def __init__(self, runner: Runner, scheduler: Scheduler, steps_in_flight: int) -> None:
        self.runner = runner
        self.scheduler = scheduler
        self.limits = runner.limits
        self.vocab_size = runner.target.model.vocab_size
        self._steps_in_flight = steps_in_flight
        self._submitted: deque[tuple[ScheduledStep, PendingResult]] = deque()

    @property
    def is_busy(self) -> bool:
        return self.scheduler.has_requests or bool(self._submitted)

    def add(self, request: EngineRequest) -> None:
        """The request must come from a RequestBuilder, which has checked it against the limits."""
        self.scheduler.add(request)

    def abort(self, request_id: int) -> None:
        self.scheduler.abort(request_id)

    def step(self) -> list[TokenEvent]:
        try:
            return self._step()
        except BaseException:
            # Such as Ctrl-C. The scheduler has offered blocks that may never have been written.
            self.scheduler.start_over()
            raise

    def _step(self) -> list[TokenEvent]:
        while len(self._submitted) < self._steps_in_flight and (step := self.scheduler.schedule()):
            self._submitted.append((step, self.runner.submit(step.chunks)))
        if not self._submitted:
            return []
        step, collect = self._submitted.popleft()
        events = self.scheduler.commit(step, collect())
        if self.scheduler.drafts:
            self.scheduler.drafts.counts.log_now_and_then(is_idle=not self.is_busy)
        return events

    def forget_prefixes(self) -> None:
        self.scheduler.forget_prefixes()

    def graph_report(self) -> GraphReport:
        return self.runner.executor.report()

    def recapture(self, sizes: tuple[int, ...]) -> GraphReport:
        self.runner.executor.recapture(sizes)
        return self.graph_report()
