"""Which part of the model each rank holds, and which channels join the ranks."""

from ritorno.core.config import EngineConfig
from ritorno.ir.splits import Channel, Place

Members = tuple[int, ...]


def place_of(config: EngineConfig, rank: int) -> Place:
    size, stages = config.tensor_parallel_size, config.pipeline_parallel_size
    stage, own = divmod(rank, size)
    group = Channel(tuple(range(stage * size, (stage + 1) * size)), own)
    before, after = (rank - size) % config.ranks, (rank + size) % config.ranks
    ring = (Channel((before, rank), 1), Channel((rank, after), 0)) if stages > 1 else ()
    return Place(group, config.enable_expert_parallel, stage, stages, ring)


def channels_of(place: Place) -> list[Channel]:
    """All ranks connect their channels in one order, so that none waits for another in a circle."""
    channels = (one for one in (place.group, *place.ring) if one.size > 1)
    return sorted(channels, key=lambda channel: channel.members)


def channels_within_host(config: EngineConfig) -> set[Members]:
    first = config.node_rank * config.ranks_per_host
    own = range(first, first + config.ranks_per_host)
    channels = (one for rank in own for one in channels_of(place_of(config, rank)))
    return {one.members for one in channels if all(rank in own for rank in one.members)}
