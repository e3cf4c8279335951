"""Adds a family, a tool dialect and a device to Ritorno. Install it with pip."""

from ritorno.checkpoint.model_config import Positive
from ritorno.core.config import EngineConfig
from ritorno.devices.base.device import Device
from ritorno.devices.base.interface import Backend
from ritorno.ir.buffers import Buffer, DType
from ritorno.ir.ops import Ops
from ritorno.layers.blueprint import Blueprint
from ritorno.models.dense.llama import Llama, LlamaConfig
from ritorno.models.family import Family
from ritorno.text.dialects.description import CallDialect, Slot


class CappedConfig(LlamaConfig):
    logit_cap: Positive = 30


class CappedLlama(Llama):
    """A Llama whose logits are softly capped. Its `model_type` is the entry point's name."""

    def __init__(self, config: CappedConfig, blueprint: Blueprint) -> None:
        super().__init__(config, blueprint)
        self._cap = config.logit_cap

    def logits(self, ops: Ops, hidden: Buffer) -> Buffer:
        return ops.soft_cap(super().logits(ops, hidden), self._cap)


FAMILY = Family(CappedConfig, CappedLlama)

# A call is <<name {"key": "value"}>>. A template that holds the sign is taken to speak it.
DIALECT = CallDialect(
    "angle_json",
    signs=("<<name arguments>>",),
    opening="<<",
    call=(Slot.NAME, " ", Slot.ARGUMENTS),
    closing=">>",
)


def _create(config: EngineConfig, dtype: DType, beside: Backend | None) -> Backend:
    """For an accelerator, pass torch's name for it, and the back end of `torch.compile` for it."""
    import torch

    from ritorno.devices.torch.backend import TorchBackend

    torch.set_num_threads(1)
    backend = TorchBackend("cpu", dtype, compiler=None)
    backend.description = "one core"
    return backend


DEVICE = Device(_create)
