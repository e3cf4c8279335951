"""Finds where a model can be cut into stages, and leaves a rank only what its own stage uses."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from ritorno.checkpoint.weights import DeviceWeights
from ritorno.core.errors import ConfigError
from ritorno.runner.components.component import BuiltModel
from ritorno.runner.network import Network
from ritorno.runner.runner import Runner


def cut_into_stages(
    probe: Callable[[BuiltModel, BuiltModel | None], Runner],
    target: BuiltModel,
    drafter: BuiltModel | None,
    weights: Sequence[DeviceWeights],
) -> tuple[BuiltModel, BuiltModel | None]:
    """A self-drafter is cut as its target is. Any other drafter stays in the first stage."""
    whole, stages = probe(target, drafter), target.place.stages
    if stages > (most := len(possible := whole.target.possible_cuts()) + 1):
        raise ConfigError(
            f"--pipeline-parallel-size is {stages}, and for this model it can be 1 to {most}: a "
            "stage has whole layers, and those that share a cache or read images stay together"
        )
    encoders = whole.encoders.by_kind.values() if whole.encoders else ()
    others = [launch for encoder in encoders for launch in encoder.launches]
    if whole.drafter and not whole.drafter.built.is_self_drafter:
        others += whole.drafter.all_stages.launches
    cuts = whole.target.all_stages.even_cuts(possible, stages, others)
    if drafter and drafter.is_self_drafter:
        drafter = replace(drafter, cuts=cuts)
    own = probe(replace(target, cuts=cuts), drafter)
    launches = (launch for recorder in own.recorders.values() for launch in recorder.largest)
    used = {buffer.storage for launch in launches for buffer in launch.buffers()}
    for one in weights:
        one.keep_only(used)

    def trimmed(network: Network) -> BuiltModel:
        elsewhere = {spec for spec, storage in network.memory().items() if storage not in used}
        return replace(network.built, elsewhere=elsewhere)

    return trimmed(own.target), trimmed(own.drafter) if own.drafter else None
