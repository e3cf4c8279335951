"""Finds out how a model would run here, without reading any weight."""

from dataclasses import dataclass, replace

from ritorno.checkpoint.checkpoint import Checkpoint
from ritorno.core.config import EngineConfig
from ritorno.core.errors import CheckpointError
from ritorno.core.limits import Limits
from ritorno.engine.declaring import Declared, backend_for, declare
from ritorno.engine.default_drafting import LEAST_BYTES, default_head, expects_late_drafter
from ritorno.engine.drafters import MtpDrafter
from ritorno.engine.loading import require_room_for_step, share_memory


@dataclass(frozen=True)
class Forecast:
    """With several ranks, it is the first one's."""

    declared: Declared
    limits: Limits
    memory_bytes: int
    step_bytes: int
    spare_bytes: int
    has_tensors: bool
    """Without them, their shapes and formats are those that the config implies."""

    def drafter(self) -> str:
        declared, config = self.declared, self.declared.config
        if not (chosen := config.speculation):
            return "none"
        if not chosen.is_default:
            return chosen.model or chosen.method.value
        matches = "matches in a request's own text"
        if not expects_late_drafter(config) or declared.weight_bytes < LEAST_BYTES:
            return matches
        if self._has_head():
            return f"{matches}, and its MTP head{'' if self.has_tensors else ' if it is saved'}"
        return f"{matches}, and a copy of the weights in 4 bits if it is smaller and fits"

    def _has_head(self) -> bool:
        one, room = self.declared, (self.limits, self.spare_bytes)
        if self.has_tensors:
            return bool(default_head(one.config, one.checkpoint, one.backend, one.target, *room))
        assert one.config.speculation
        try:
            MtpDrafter(one.config, one.config.speculation, one.checkpoint).check()
        except CheckpointError:
            return False
        return True


def forecast(config: EngineConfig, checkpoint: Checkpoint) -> Forecast:
    """Raise the error that loading the model would, as far as its files are here."""
    has_tensors = config.load_format != "dummy" and checkpoint.has_weights()
    if not has_tensors:
        config = replace(config, load_format="dummy")
    if config.ranks > 1:
        from ritorno.engine.rank import declare_part

        declared = declare_part(config, checkpoint)
    else:
        declared = declare(config, checkpoint, backend_for(config, checkpoint))
    memory_bytes = declared.backend.available_bytes()
    limits, spare_bytes = share_memory(declared, memory_bytes)
    require_room_for_step(step_bytes := declared.step_bytes(), spare_bytes)
    return Forecast(declared, limits, memory_bytes, step_bytes, spare_bytes, has_tensors)
