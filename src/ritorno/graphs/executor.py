"""Owns the graphs: captures the plan, then replays or runs eagerly each step it is given."""

import dataclasses
import functools
import logging
import time
from collections.abc import Callable, Mapping

from ritorno.core.errors import ConfigError, GraphError
from ritorno.core.graph_config import GraphConfig, GraphMode
from ritorno.core.team import ALONE, Team
from ritorno.devices.base.buckets import Buckets, StaticShapes
from ritorno.devices.base.host import collector_paused
from ritorno.graphs.arena import allocate_arenas
from ritorno.graphs.dispatch import StepShape, choose
from ritorno.graphs.plan import (
    ENCODER_KINDS,
    TARGET_KINDS,
    CapturePlan,
    Fallback,
    GraphKey,
    Kind,
    StepLimits,
    make_plan,
)
from ritorno.graphs.recorder import Recorder, Recording
from ritorno.graphs.self_check import Footprint, Mismatch, check_replay
from ritorno.graphs.statistics import GraphReport, GraphRow, Statistics, StepCounts
from ritorno.graphs.timeline import Timeline
from ritorno.ir.launch import Support

logger = logging.getLogger(__name__)


class GraphExecutor:
    plan: CapturePlan
    graphs: dict[GraphKey, Recording]

    def __init__(
        self,
        recorders: Mapping[Kind, Recorder],
        config: GraphConfig,
        limits: StepLimits,
        load_warm_up: Callable[[GraphKey], None],
        verify_every: int | None = None,
        team: Team = ALONE,
    ) -> None:
        """`load_warm_up` fills the step's inputs with work for a graph that changes no state."""
        self.recorders = recorders
        arenas = [recorder.arena for recorder in recorders.values()]
        backend = recorders[Kind.MIXED].backend
        self.memory = allocate_arenas(backend, arenas)
        self._warmups = backend.defaults.warmups if config.warmups is None else config.warmups
        self._team, weakest = team, min(one.weakest_op for one in recorders.values())
        self._support, weakest_op = min(team.share(weakest, tuple[Support, str]))
        self._config = config
        self._limits = limits
        self._load_warm_up = load_warm_up
        self._verify_every = verify_every
        self.statistics = Statistics()
        self.timeline: Timeline | None = None
        steps = [one.largest for one in dict.fromkeys(recorders.values())]
        self._kernel_notes = backend.kernel_notes([launch for step in steps for launch in step])
        for note in self._kernel_notes:
            logger.info("%s", note)
        if backend.compiles_on_first_use:
            for recorder in set(recorders.values()):
                recorder.prepare()
            for kind in recorders:
                for size in {limits.smallest(kind), limits.largest(kind)}:
                    self._warm_up(GraphKey(kind, size))
        self._capture(config)
        if self.plan.mode is not (wanted := config.mode or GraphMode.FULL):
            logger.warning(
                "graph mode %s steps down to %s: the op %s supports only %s",
                wanted,
                self.plan.mode,
                weakest_op,
                self._support.name,
            )

    def require_graphs(self) -> None:
        if not self.plan.sizes:
            raise ConfigError(f"there are no graphs to recapture: the mode is {self.plan.mode}")

    def recapture(self, sizes: tuple[int, ...]) -> None:
        """Replace every graph. If that fails, the old ones stay."""
        self._capture(dataclasses.replace(self._config, capture_sizes=sizes))

    def add_drafter(self, recorder: Recorder) -> None:
        """Capture a drafter's graphs, and keep the others."""
        if recorder.arena.nbytes <= self.memory.rows:
            recorder.arena.occupy(self.memory)
        else:
            allocate_arenas(recorder.backend, [recorder.arena])
        self.recorders = {**self.recorders, Kind.DRAFT: recorder}
        limits = dataclasses.replace(self._limits, has_drafter=True)
        plan = make_plan(self._config, limits, self._support)
        with collector_paused():
            added = self._capture_plan(
                plan, [key for key in plan.graph_keys() if key not in self.graphs]
            )
        self.graphs, self._limits, self.plan = self.graphs | added, limits, plan

    def run(
        self, step: StepShape, footprint: Callable[[], Footprint], recorder: Recorder | None = None
    ) -> Mismatch | None:
        """Run the step whose inputs are loaded. If its replay was checked and found wrong, the
        step has the eager result all the same, and the mismatch is returned. A step too large for
        the arena brings a `recorder` of its own."""
        recorder = recorder or self.recorders[step.kind]
        choice = choose(step, self.plan, self._retired)
        mismatch, started = None, time.perf_counter()
        if isinstance(choice, Fallback):
            recorder.run_eagerly(step.tokens)
        elif self._is_check_due():
            mismatch = self.check(choice, step.tokens, footprint())
            if mismatch:
                logger.error("%s; the graph is retired", mismatch)
                self._retired.add(choice)
                choice = Fallback.RETIRED
        else:
            recorder.run(self.graphs[choice])
        self.statistics.count(step, choice)
        if self.timeline:
            name = f"eager {step.kind} ({choice})" if isinstance(choice, Fallback) else str(choice)
            self.timeline.add(name, step.tokens, started, time.perf_counter())
        if logger.isEnabledFor(logging.DEBUG):
            steps = self.statistics.steps(
                TARGET_KINDS if step.kind in TARGET_KINDS else [step.kind]
            )
            how = "eager" if isinstance(choice, Fallback) else "replayed"
            logger.debug(
                "%s step of %d tokens: %s (%s); %d of %d steps replayed",
                step.kind,
                step.tokens,
                how,
                choice,
                steps.replayed,
                steps.total,
            )
        return mismatch

    def check(self, key: GraphKey, tokens: int, footprint: Footprint) -> Mismatch | None:
        """Run the loaded step both eagerly and on the graph `key`, and compare."""
        return check_replay(
            self.recorders[key.kind], key, self.graphs[key], tokens, footprint, self._team
        )

    def report(self) -> GraphReport:
        statistics = self.statistics
        rows = [
            GraphRow(
                kind=str(key.kind),
                size=key.size,
                piecewise=self.plan.is_piecewise(key.kind),
                replays=statistics.replays[key],
                live_tokens=statistics.live_tokens[key],
                retired=key in self._retired,
            )
            for key in sorted(self.graphs, key=lambda key: (key.kind, key.size))
        ]
        return GraphReport(
            mode=str(self.plan.mode),
            capture_seconds=self._capture_seconds,
            arena_bytes=self.memory.rows,
            graphs=rows,
            steps=statistics.steps(TARGET_KINDS),
            histogram=statistics.sorted_histogram(self._limits.kinds),
            draft_steps=self._side_steps(Kind.DRAFT),
            encoder_steps=self._side_steps(*ENCODER_KINDS),
            kernel_notes=self._kernel_notes,
        )

    def _warm_up(self, key: GraphKey) -> None:
        self._load_warm_up(key)
        self.recorders[key.kind].run_eagerly(key.size)

    def _side_steps(self, *kinds: Kind) -> StepCounts | None:
        return self.statistics.steps(kinds) if self.recorders.keys() & kinds else None

    def _is_check_due(self) -> bool:
        every = self._verify_every
        return every is not None and (self.statistics.replays.total() + 1) % every == 0

    def _capture(self, config: GraphConfig) -> None:
        started = time.perf_counter()
        plan = make_plan(config, self._limits, self._support)
        if isinstance(backend := self.recorders[Kind.MIXED].backend, StaticShapes):
            limits = self._limits
            backend.set_buckets(
                Buckets(limits.max_context, limits.draft_tokens + 1, plan.prefill_limit)
            )
        with collector_paused():  # Capture makes many objects and no garbage.
            graphs = self._capture_plan(plan, plan.graph_keys())
        if missing := [str(key) for key in plan.graph_keys() if key not in graphs]:
            raise GraphError(f"planned but not captured: {', '.join(missing)}")
        self._config, self.plan, self.graphs = config, plan, graphs
        self._retired: set[GraphKey] = set()
        self._capture_seconds = time.perf_counter() - started
        logger.info(
            "graphs: mode %s, %d captured in %.3f s, arena %s bytes",
            plan.mode,
            len(graphs),
            self._capture_seconds,
            f"{self.memory.rows:,}",
        )
        for kind, sizes in plan.sizes.items():
            logger.info("%s graph sizes: %s", kind, list(sizes))

    def _capture_plan(self, plan: CapturePlan, keys: list[GraphKey]) -> dict[GraphKey, Recording]:
        graphs = {}
        full = functools.cache(Recorder.full)  # Decode and mixed steps of one size share a graph.
        for key in keys:
            recorder = self.recorders[key.kind]
            for done in range(1, self._warmups + 1):
                self._warm_up(key)
                logger.debug("warm-up %d of %d for the %s", done, self._warmups, key)
            if plan.is_piecewise(key.kind):
                needed = self._limits.support_needed(key.kind)
                graphs[key] = recorder.piecewise(key.size, needed)
            else:
                graphs[key] = full(recorder, key.size)
            logger.debug("captured the %s, %d of %d", key, len(graphs), len(keys))
        return graphs
