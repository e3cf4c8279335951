"""Starts a model that has several ranks, as the first of them."""

import logging
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

from ritorno.checkpoint.checkpoint import Checkpoint
from ritorno.core.config import EngineConfig
from ritorno.core.errors import ConfigError
from ritorno.engine.declaring import Declared
from ritorno.engine.follower import follow
from ritorno.engine.rank import declare_part, load_part
from ritorno.ranks.leader import Leader
from ritorno.ranks.on_ray import reserve
from ritorno.runner.runner import Runner

logger = logging.getLogger(__name__)


@contextmanager
def leading(config: EngineConfig, checkpoint: Checkpoint) -> Iterator[tuple[Declared, Runner]]:
    """The other ranks end when the runner is dropped, or at once if the block raises."""
    if config.node_rank:
        raise ConfigError("only host 0 takes requests; on the others, run `ritorno serve`")
    leader = Leader(config)
    try:
        on_ray = config.distributed_executor_backend == "ray"
        if reservation := reserve(config, leader.on_close) if on_ray else None:
            leader.config = config = reservation.config
        declared = declare_part(config, checkpoint)
        port = leader.start()
        if reservation:
            reservation.start(follow, port)
        elif config.nnodes > 1:
            logger.info("waiting for the other hosts at %s:%d", config.master_addr, port)
        runner = load_part(declared, leader)
        logger.info(
            "%d ranks, in %d stages of %d; the figures above are the most for one rank",
            *(config.ranks, config.pipeline_parallel_size, config.tensor_parallel_size),
        )
        leader.begin_serving()
        weakref.finalize(runner, leader.close)
        yield declared, runner
    except BaseException as problem:
        leader.abandon(problem)
        raise
