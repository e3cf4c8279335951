"""The life of a rank that is not the first. As a program, it is a child of its host's first."""

import contextlib
import logging
import sys

from ritorno.core.config import EngineConfig
from ritorno.core.errors import CheckpointError, ConfigError, RitornoError
from ritorno.core.step import Step
from ritorno.engine.live_weights import LiveWeights
from ritorno.engine.models import locate_checkpoint
from ritorno.engine.rank import declare_part, load_part
from ritorno.ranks.follower import Follower
from ritorno.ranks.links import Link
from ritorno.ranks.processes import SharedFiles, begin_as_child
from ritorno.runner.inspection import check_graph, time_launches
from ritorno.runner.orders import (
    Check,
    Draft,
    Flush,
    Recapture,
    Restore,
    Save,
    Sleep,
    Submit,
    Time,
    Update,
    Wake,
)
from ritorno.runner.runner import Runner

logger = logging.getLogger(__name__)


def follow(
    config: EngineConfig, files: SharedFiles | None = None, parent: Link | None = None
) -> None:
    """Return when the leader ends in good order. Otherwise raise the reason."""
    logger.info("joining host 0 at %s:%d", config.master_addr, config.master_port)
    team = Follower(config, files or {}, parent)
    try:
        checkpoint = locate_checkpoint(config)
        team.start()
        runner = load_part(declared := declare_part(config, checkpoint), team)
        logger.info("rank %d is ready", config.rank)
        _obey(team, runner, LiveWeights(declared, runner))
    except BaseException as problem:
        team.report(problem)
        raise
    finally:
        team.close()


def _obey(team: Follower, runner: Runner, weights: LiveWeights) -> None:
    drafted = Step(())
    for order in team.orders():
        match order:
            case Draft(step):
                runner.draft(drafted := step)
            case Submit(step, masks):
                runner.submit(step or drafted, masks)
            case Recapture(sizes):
                runner.recapture(sizes)
            case Check(key, tokens):
                check_graph(runner, key, tokens)
            case Time(key, repeats):
                time_launches(runner, key, repeats)
            case Save(items) if runner.tiers:
                runner.tiers.save(items)
            case Restore(items) if runner.tiers:
                runner.tiers.restore(items, {})
            case Flush(clears) if runner.tiers:
                runner.tiers.flush(clears)
            case Update(folder):
                with contextlib.suppress(CheckpointError, ConfigError):  # The leader says why.
                    weights.update(folder)
            case Sleep(keeps_weights):
                with contextlib.suppress(CheckpointError, ConfigError):
                    weights.sleep(keeps_weights)
            case Wake():
                weights.wake()


if __name__ == "__main__":
    try:
        follow(*begin_as_child())
    except (EOFError, RitornoError):
        sys.exit(1)  # The leader says why.
