"""A kind of device, as `--device` names it."""

from collections.abc import Callable
from dataclasses import dataclass

from ritorno.core.config import EngineConfig
from ritorno.devices.base.interface import Backend
from ritorno.ir.buffers import DType


@dataclass(frozen=True)
class Device:
    """The module that defines one should import no framework, since every start may load it."""

    create: Callable[[EngineConfig, DType, Backend | None], Backend]
    """Its last argument is the back end of a model that the process serves already."""
    obstacle: Callable[[], str | None] = lambda: None
    """Says why it cannot run here, if it cannot."""
    is_present: Callable[[], bool] = lambda: False
    """Quickly says whether the machine seems to have one, which `--device auto` then prefers."""
    ray_resource: str | None = None
    """What Ray calls the units that one engine reserves: CPU for cores, or an accelerator's name.
    With none, Ray cannot place engines on it."""
