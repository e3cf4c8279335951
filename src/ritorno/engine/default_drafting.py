"""What drafts when no flag says: matches in a request's own text, and the checkpoint's MTP head or
else a 4-bit copy of the weights. Those are loaded while the engine serves."""

import logging
import time
from collections.abc import Iterator
from dataclasses import replace

from ritorno.checkpoint.checkpoint import Checkpoint
from ritorno.checkpoint.weights import DeviceWeights
from ritorno.core.config import EngineConfig
from ritorno.core.errors import CheckpointError, RitornoError
from ritorno.core.limits import Limits
from ritorno.core.speculation import Method, Speculation
from ritorno.devices.base.interface import Backend
from ritorno.engine.drafters import MtpDrafter, SelfDrafter
from ritorno.ir.buffers import DType
from ritorno.models.registry import pooling_of
from ritorno.runner.components.component import BuiltModel
from ritorno.runner.components.states import RecurrentStates
from ritorno.runner.runner import Runner, memory_costs
from ritorno.scheduler.drafts import DraftPlanner

logger = logging.getLogger(__name__)

LEAST_BYTES = 256 << 20  # A smaller model's step is too short for a copy to gain much.
_MEMORY_SHARE = 0.5  # Of what the model and its caches leave.
_AMPLE_SHARE = 0.25  # Of the memory: weights that take no more need not be packed.
_BUSY_SHARE = 0.1  # Of the time of the steps that a drafter could have helped.


def with_default_speculation(
    config: EngineConfig, checkpoint: Checkpoint, backend: Backend
) -> EngineConfig:
    """Only where drafts cannot change a bit of any reply."""
    is_open = config.speculate and not config.speculation
    if not is_open or not backend.is_batch_invariant or pooling_of(config, checkpoint):
        return config
    method = Method.SELF if config.ranks == 1 else Method.SUFFIX
    config = replace(config, speculation=Speculation.by_default(method))
    if method is Method.SELF and _is_faster_unpacked(config, checkpoint, backend):
        return replace(config, pack_weights=False)
    return config


def _is_faster_unpacked(config: EngineConfig, checkpoint: Checkpoint, backend: Backend) -> bool:
    """With a drafter, most steps have several tokens. Packing goes only if memory is ample."""
    is_open = config.pack_weights is None and config.load_format != "dummy"
    if not is_open or backend.defaults.packs_beside_drafts:
        return False
    nbytes = DType.BFLOAT16.itemsize * checkpoint.open_tensors().value_count()
    return LEAST_BYTES <= nbytes <= _AMPLE_SHARE * config.memory_share * backend.available_bytes()


def expects_late_drafter(config: EngineConfig) -> bool:
    chosen = config.speculation
    return bool(chosen and chosen.is_default and chosen.method is Method.SELF)


def default_head(
    config: EngineConfig,
    checkpoint: Checkpoint,
    backend: Backend,
    target: BuiltModel,
    limits: Limits,
    spare_bytes: int,
) -> BuiltModel | None:
    """Declare the MTP head, if there is one that fits beside the caches that the model would have
    without it."""
    weights = target.blueprint.weights
    assert config.speculation and isinstance(weights, DeviceWeights)
    if weights.nbytes < LEAST_BYTES or config.load_format == "dummy":
        return None
    try:
        drafter = MtpDrafter(config, config.speculation, checkpoint)
        head, (own,) = drafter.declare(backend, target, weights)
    except CheckpointError as problem:
        logger.debug("no MTP head will draft: %s", problem)
        return None
    with_head, without = (
        memory_costs(backend, target, one, limits.block_size).total_bytes(limits)
        for one in (head, None)
    )
    fits = own.nbytes + with_head - without <= _MEMORY_SHARE * spare_bytes * config.memory_share
    return head if fits and None in limits.windows else None


class LateDrafter:
    """Loads the drafter a little at a time, on the engine's own thread."""

    def __init__(
        self,
        config: EngineConfig,
        checkpoint: Checkpoint,
        runner: Runner,
        planner: DraftPlanner,
        spare_bytes: int,
    ) -> None:
        self._work: Iterator[None] | None = _making(
            config, checkpoint, runner, planner, spare_bytes
        )
        self._earned_seconds = 0.0

    @property
    def has_work(self) -> bool:
        return self._work is not None

    def after_step(self, seconds: float) -> None:
        """A reply that ends before the drafter is ready is slowed by only a small share."""
        self._earned_seconds += _BUSY_SHARE * seconds
        if self._earned_seconds > 0:
            self._earned_seconds -= self.work(self._earned_seconds)

    def work(self, seconds: float) -> float:
        """Go on for about so long, and return how long it took."""
        started, work, self._work = time.monotonic(), self._work, None  # An interrupt ends it.
        try:
            for _ in work or ():
                if time.monotonic() - started >= seconds:
                    self._work = work
                    break
        except (MemoryError, OSError, RitornoError) as problem:
            logger.info("only matches will draft, since %s", problem)
        return time.monotonic() - started


def _making(
    config: EngineConfig,
    checkpoint: Checkpoint,
    runner: Runner,
    planner: DraftPlanner,
    spare_bytes: int,
) -> Iterator[None]:
    built = runner.late_head or _declare_copy(config, checkpoint, runner, spare_bytes)
    own = built.blueprint.weights
    assert isinstance(own, DeviceWeights)
    yield from own.loading()
    planner.add_drafter(runner.add_late_drafter(built).drafter_facts())
    what = "an MTP head" if runner.late_head else "weights in 4 bits"
    logger.info("%s: %.0f MB of %s now draft", config.model, own.nbytes / 1e6, what)


def _declare_copy(
    config: EngineConfig, checkpoint: Checkpoint, runner: Runner, spare_bytes: int
) -> BuiltModel:
    backend, target, limits = runner.backend, runner.target.built, runner.limits
    weights = target.blueprint.weights
    assert config.speculation and isinstance(weights, DeviceWeights)
    built, (own,) = SelfDrafter(config, config.speculation, checkpoint).declare(
        backend, target, weights
    )
    states = RecurrentStates.costs(backend, built, limits.block_size).drafter_state_bytes
    room = min(spare_bytes * config.memory_share, backend.available_bytes())
    if own.nbytes + states * limits.max_num_seqs > _MEMORY_SHARE * room:
        raise MemoryError("there is too little memory for a copy of the weights in 4 bits")
    return built
