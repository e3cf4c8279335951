"""The start-up that every rank of a model goes through, in step with the others."""

from dataclasses import replace

from ritorno.checkpoint.checkpoint import Checkpoint
from ritorno.checkpoint.digests import digest
from ritorno.checkpoint.identity import ModelIdentity
from ritorno.core.config import EngineConfig
from ritorno.core.errors import ConfigError
from ritorno.devices.base.collectives import Collectives
from ritorno.engine.declaring import Declared, backend_for, declare
from ritorno.engine.loading import load_runner
from ritorno.ranks.member import Member
from ritorno.ranks.places import place_of
from ritorno.ranks.terms import Terms, require_alike
from ritorno.runner.costs import Costs
from ritorno.runner.runner import Runner


def declare_part(config: EngineConfig, checkpoint: Checkpoint) -> Declared:
    """It needs no other rank, so the leader can refuse a size before it starts any."""
    backend = backend_for(config, checkpoint)
    if not isinstance(backend, Collectives):
        raise ConfigError(
            f"a model cannot span several of {backend.description}, so the tensor and pipeline "
            "sizes can only be 1"
        )
    return declare(config, checkpoint, backend, place_of(config, config.rank))


def load_part(declared: Declared, team: Member) -> Runner:
    """All the ranks choose the same limits, since they start from the same figures."""
    config, checkpoint, backend = declared.config, declared.checkpoint, declared.backend
    terms = {"the instruction set or GPU": backend.kernels}
    if config.nnodes > 1:  # Those of one host read the same files.
        identities = ModelIdentity(config, checkpoint), *(one.identity for one in declared.weights)
        terms["the model"] = digest([one.weights for one in identities if one]).hex()[:16]
    each = team.share(terms, Terms)
    for rank, others in enumerate(each):
        require_alike(each[0], others, rank)
    assert isinstance(backend, Collectives)
    team.connect(backend, declared.target.place)
    declared = replace(
        declared,
        costs=Costs.most_of(team.share(declared.costs, Costs)),
        weight_bytes=max(team.share(declared.weight_bytes, int)),
        team=team,
    )
    runner = load_runner(declared, min(team.share(backend.available_bytes(), int)))
    each = team.share({"the plan of its memory": repr(runner.limits)}, Terms)
    require_alike(each[0], each[config.rank], config.rank)
    return runner
